import gc
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import forked
import httpx2
import pytest
from hypothesis import HealthCheck, settings
from scripted import Server

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
AVATAR = [sys.executable, "-m", "avatar_engine"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Without cached bytecode, each new process compiles the package and the tests again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],  # it times the machine
)
settings.load_profile("seeded")


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def pytest_configure():
    """No test reaches a hub or a hosted model: models come from the local cache or loopback."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
    os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{hub.server_port}/v1"
    os.environ["SERPER_BASE_URL"] = os.environ["HF_ENDPOINT"]
    os.environ.pop("OPENAI_API_KEY", None)
    os.environ.pop("SERPER_API_KEY", None)
    os.environ.pop("AVATAR_API_KEY", None)
    os.environ["OMP_NUM_THREADS"] = "1"  # threads of several workers would spin on each other
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.set_threshold(50_000)  # at the usual 700, collecting takes a sixth of the time


def pytest_collection_finish(session):
    gc.freeze()
    forked.preload(training=any(item.get_closest_marker("slow") for item in session.items))


def hear_ctrl_c():
    """For `preexec_fn`: the children of a background job ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["AVATAR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def model():
    """The folder of the real default embedding model."""
    from huggingface_hub import try_to_load_from_cache

    from avatar_engine.models.embedding import DEFAULT_MODEL

    weights = try_to_load_from_cache(DEFAULT_MODEL, "onnx/model_quantized.onnx")
    if not isinstance(weights, str):
        missing("the embedding model is not downloaded; `avatar optimize starter` fetches it")
    return Path(weights).parent.parent


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A finished run on the starter task, for tests that only read it."""
    import avatar_engine

    folder = tmp_path_factory.mktemp("learned")
    return avatar_engine.optimize(
        "starter", out=folder / "run", store=folder / "store.duckdb", embedding_model="none"
    )


@pytest.fixture
def task(tmp_path):
    """A copy of the starter task to edit."""
    from avatar_engine.data.folder import copy_ready

    copy_ready(tmp_path / "task")
    return tmp_path / "task"


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """The folder of one of the generated tasks, by name."""
    folder, script = tmp_path_factory.mktemp("generated"), ROOT / "benchmarks" / "generated.py"
    write = runpy.run_path(str(script))["write"]
    return cache(lambda name: write(name, folder / name))


def avatar(*args, status=0, env=None):
    """With `env`, even an empty one, the command gets a new interpreter."""
    if env is None:
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, name) for name in ("out", "err")]
            (process := forked.started(args, outputs)).join()
            said = (path.read_text(encoding="utf-8") for path in outputs)
            done = subprocess.CompletedProcess(args, process.exitcode, *said)
    else:
        command = [*AVATAR, *map(str, args)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | env)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


class Serving:
    """`avatar serve` on a free port. With `env` or `command`, it gets a new interpreter."""

    def __init__(self, log, *args, env=None, command=AVATAR):
        self._log, arguments = log, ["serve", *map(str, args), "--port", "0"]
        with log.open("w") as stderr:
            if env is None and command is AVATAR:
                self.process = forked.started(arguments, [os.devnull, log])
            else:
                env = os.environ | (env or {})
                self.process = subprocess.Popen([*command, *arguments], stderr=stderr, env=env)
        while not re.search("The routes are at.*\n", self.said):
            assert self.process.poll() is None, self.said
            time.sleep(0.02)
        self.url = re.search(r"(http://\S+)/docs", self.said)[1]
        self.http = httpx2.Client(base_url=self.url, timeout=60)

    @property
    def said(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def post(self, route, status=200, **body):
        reply = self.http.post(f"/v1/{route}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.said
        assert "Traceback" not in self.said


@pytest.fixture
def serving(tmp_path_factory):
    servers = []

    def start(*args, **options):
        log = tmp_path_factory.mktemp("serving") / "stderr"
        servers.append(Serving(log, *args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.http.close()
        server.process.kill()
        server.process.wait()


def avatar_json(*args):
    return json.loads(avatar(*args, "--json").stdout)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def append(path, line):
    """Add a line to a file, and return its number."""
    path.write_text(path.read_text() + line + "\n")
    return path.read_text().count("\n")


def quick(task, **settings):
    import avatar_engine

    return avatar_engine.optimize(task, **{"embedding_model": "none", **settings})


@pytest.fixture
def serve():
    """Start scripted servers, which end with the test."""
    servers = []

    def start(script, port=0):
        servers.append(Server(script, port))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr("avatar_engine.models.budget._FIRST_WAIT", 0.001)


def numbered(train=10, val=10, test=0, **more):
    """A task whose query n has the answer `w{n}x`, which no rule could guess."""
    import avatar_engine as ae

    numbers = iter(range(1000, 9999))
    splits = {
        split: [
            ae.Example(str(n), f"What is item {n}?", answer=f"w{n}x") for n in islice(numbers, size)
        ]
        for split, size in (("train", train), ("val", val), ("test", test))
    }
    return ae.Task(**splits, **more)


def numbered_folder(train=10, val=10, test=0):
    task = numbered(train, val, test)
    for split in ("train", "val", "test"):
        if rows := [{"id": e.id, "query": e.query, "answer": e.answer} for e in task.split(split)]:
            write_jsonl(Path("items", f"{split}.jsonl"), rows)
    return Path("items")


def learner(asked):
    """An actor that is right on half of the items, and on more for each rule that says `helps`."""
    right = asked.number % 10 < 5 + asked.system.count("helps")
    return f"Answer: w{asked.number}x" if right else "Answer: no idea"


def found(run):
    """The validation score of the best policy that the search found, shipped or not."""
    return run.record.selection.after if run.record.selection else run.record.val


def with_model(task, server, **settings):
    return quick(task, **{"model": "openai:actor", "base_url": server.url, **settings})


def model_options(server, *more):
    return ["--model", "openai:actor", "--base-url", server.url, *more]


def sql(statement):
    import avatar_engine

    return [tuple(row.values()) for row in avatar_engine.open_store().query(statement)]


def downloaded(name, file="model.safetensors"):
    """The folder of a real model that `.ci/run` fetches."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache(name, file), str):
        missing(f"{name} is not downloaded; see .ci/run")
    return Path(path).parent


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a tiny model with random weights."""
    import tiny

    words = tiny.commonest_tokens(downloaded(SMOL), tmp_path_factory.mktemp("tokenizer"))
    return tiny.make(tmp_path_factory.mktemp("small"), words)


def acting(policy, kb):
    """A program's actor, with no run behind it."""
    import avatar_engine as ae
    from avatar_engine.config import Settings
    from avatar_engine.models.registry import ModelRegistry
    from avatar_engine.retrieval.encoders import Encoders
    from avatar_engine.runs.actors import ActorSource

    models = ModelRegistry({})
    context = ae.Context("task", Settings(), models, False, encoders=Encoders(kb, models, "none"))
    return ae.LoadedActor(ActorSource.of("program"), context, policy)
