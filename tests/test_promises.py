"""What was released keeps working: the public surface, and what users have stored."""

import inspect
import json
import runpy
import tarfile
from importlib import import_module
from pathlib import Path
from typing import get_args

import documented
import pytest
import typer.main
from conftest import ROOT, avatar, avatar_json, learner, numbered, sql
from ecosystem import examples, item, lm, reacting, same
from fixtures import make
from pydantic import BaseModel
from scripted import Asked, advice, call

import avatar_engine as ae
from avatar_engine.cli.app import app
from avatar_engine.config import EMBEDDING_KEYS, Settings
from avatar_engine.core.policy import Policy
from avatar_engine.data.config import TaskConfig
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.tools.toolbox import BUILT_IN
from avatar_engine.store.reader import named_queries

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "docs-ac35bf7"
"""The code blocks of that release's README and docs."""
PAGES = sorted(RELEASE.glob("*.md"))
ARCHIVES = sorted(FIXTURES.glob("*.tar.xz"))
WITH_STOPPED_RUNS = [x for x in ARCHIVES if x.name not in ("0.1.0.tar.xz", "format-2.tar.xz")]
POLICIES = [*map(json.loads, (FIXTURES / "policies-ac35bf7.jsonl").read_text().splitlines())]
LEAST_TRAINING = """
embedding_model = "none"
epochs = 0
max_steps = 2
roles.student = {dtype = "float32", max_output_tokens = 12}
distill.passes = 1
rl = {rounds = 1, pool = 4, batch = 4, group = 2, passes = 1}
"""

VIEWS = ("runs", "policies", "comparisons", "trajectories", "messages", "steps", "interventions")
KINDS = ("avatar", "setting", "task.toml", "view", "tool", "query", "json", "GET", "POST")
RETURNED = {
    "integrations.supervised_loop": ["Watch"],
    "core.policy": ["Policy", "Rule"],
    "core.record": ["RunRecord", "Outcome"],
    "core.stats": ["Difference"],
    "core.trajectory": ["Step", "Intervention"],
    "core.usage": ["Usage"],
    "optimizer.bench": ["Bench", "System"],
    "agents.comparators.diagnosis": ["Diagnosis", "Checked", "Fault"],
    "report.results": ["Estimate", "Spending"],
    "retrieval.tools.kb_tools": ["RetrievalTools"],
}
"""The classes of what public functions return. Their names and places are not promised."""


def parameters(name, function):
    """A position is promised only where it can be used."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        at = f" at {place}" * (each.kind is each.POSITIONAL_OR_KEYWORD)
        starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        given = str(each).partition(":")[0] if starred else each.name
        if given != "self":
            yield f"{name}({given}{at}){' required' * (each.default is each.empty and not starred)}"


def members(name, kind):
    fields = getattr(kind, "model_fields", ())
    for member in {*vars(kind), *vars(kind).get("__annotations__", ()), *fields}:
        yield f"{name}.{member}"
        public = member[0] != "_" or member == "__call__"
        if public and callable(method := getattr(kind, member, None)):
            yield from parameters(f"{name}.{member}", method)


def python(run):
    for name in ae.__all__:
        yield name
        value = getattr(ae, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from parameters(name, value)
        if inspect.isclass(value):
            yield from members(name, value)
    for module, names in RETURNED.items():
        for name in names:
            yield from members(name, getattr(import_module(f"avatar_engine.{module}"), name))
    for made in (ae.load_actor(run), ae.load_task("starter").kb, ae.DspyOptimizer(max)):
        yield from (f"{type(made).__name__}.{member}" for member in vars(made))


def keys(prefix, model):
    for name, field in model.model_fields.items():
        if prefix.endswith("embedding.") and name not in EMBEDDING_KEYS:
            continue
        yield f"{prefix}{name}"
        if inspect.isclass(kind := field.annotation) and issubclass(kind, BaseModel):
            yield from keys(f"{prefix}{name}.", kind)
        yield from (f"{prefix}{name} = {value}" for value in choices(kind))


def choices(kind):
    for each in get_args(kind):
        yield from [each] if isinstance(each, str) else choices(each)


def surface(run, schema):
    yield from python(run)
    yield from (f"tool {name}" for name in BUILT_IN)
    yield from (f"query {name}" for name in named_queries())
    yield from keys("setting ", Settings)
    yield from keys("task.toml ", TaskConfig)
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"avatar {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for view in VIEWS:
        for column in ae.open_store(run.record.store).query(f"DESCRIBE {view}"):
            yield f"view {view}.{column['column_name']} {column['column_type']}"
    for path, methods in schema["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for name, form in schema["components"]["schemas"].items():
        if not name.endswith("ValidationError"):  # FastAPI's own
            yield from (f"json {name}.{field}" for field in form["properties"])


def test_the_public_surface_only_grows(learned, serving):
    """Add a line to public_api.txt to promise something. None may change or go."""
    promised = set((ROOT / "tests/public_api.txt").read_text().splitlines())
    schema = serving(learned.path).http.get("/openapi.json").json()
    present = set(surface(learned, schema))
    assert promised - present == set()
    offered = {x for x in present if x.split()[0] in KINDS}  # whatever a user can type is promised
    assert {*ae.__all__, *offered} - promised == set()
    calls = {line.partition("(")[0] for line in promised if "(" in line}
    required = {x for x in present if x.endswith(" required") and x.partition("(")[0] in calls}
    assert required - promised == set()


@pytest.fixture
def reader(model, serve, serving, monkeypatch):
    """Of the release's docs, with a scripted model for each one that they name."""
    url = serve(lambda asked: "Answer: 5").url
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    stand_ins = {"$MODEL": f"--model openai:x --base-url {url}", "SPEC": "openai:x"}
    stand_ins["http://localhost:8001/v1"] = url
    return documented.Reader(stand_ins, serving, monkeypatch)


def test_every_command_in_the_releases_docs_is_understood():
    documented.parse_commands(PAGES)


def test_the_releases_sql_runs(learned):
    documented.run_sql(PAGES, learned.record.store)


@pytest.mark.slow
def test_the_releases_readme_and_what_builds_on_it_can_be_followed(reader):
    documented.write_logs()
    reader.stand_ins |= {"avatar evolve": "echo", "--from bundle": "--from bundle --epochs 1"}
    reader.stand_ins["show 1234"] = "show 234"  # these runs store fewer trajectories
    reader.follow(RELEASE / "README.md")
    for page in ("logs", "models", "store"):
        reader.follow(RELEASE / f"{page}.md")
    assert set(reader.ran) == {
        *("optimize", "ask", "bench", "show", "query", "init", "doctor", "resume", "export"),
        *("serve", "import", "diagnose", "prune"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("page", ["guide", "programs", "reference", "tasks"])
def test_a_page_of_the_release_can_be_followed(reader, page):
    reader.follow(RELEASE / f"{page}.md")
    assert reader.ran or reader.names


@pytest.mark.slow
def test_the_releases_supervisor_runs(reader):
    avatar("init", "my-agent", "--example", "shop")
    reader.follow(RELEASE / "supervisor.md")
    assert reader.ran == ["optimize", "bench", "query"] and reader.names["shown"]


@pytest.mark.slow
def test_the_releases_agent_and_reader_run(reader):
    reader.follow(RELEASE / "agents.md", "sh|py")
    assert reader.ran == ["optimize", "ask", "bench"]
    assert reader.names["run"].record.total.calls


@pytest.mark.slow
def test_the_releases_bundle_is_served_and_takes_feedback(reader):
    reader.stand_ins["avatar serve bundle --model"] = "echo"  # that one needs vLLM
    reader.follow(RELEASE / "deploying.md", "sh|py")
    reply = reader.names["reply"]
    assert reply.choices[0].message.content.startswith("1. Mara Voss [mara-voss]")
    reader.served.post("feedback", id=reply.id, answer_ids=["mara-voss"])


@pytest.mark.slow
def test_the_releases_programs_for_other_frameworks_run(learned, serve):
    import dspy
    import smolagents

    server = serve(lambda asked: advice() if asked["model"] == "NAME" else reacting(asked))
    sets = {"train": range(100, 104), "val": range(104, 106), "test": range(106, 108)}
    names = {name: examples(dspy, numbers) for name, numbers in sets.items()}
    names |= {"search": item, "metric": same, "lm": lm(dspy, server)}
    stand_ins = {
        'dspy.configure(lm=dspy.LM("openai/NAME"))': "",
        "max_calls=2000": f"max_calls=2000, base_url={server.url!r}",
        "runs/starter-1": str(learned.path),
        "runs/library-1": str(learned.path),
    }
    # The third block of ecosystem.md names the reader's own MCP servers.
    optimizing, retrieving, _ = documented.blocks("py", [RELEASE / "ecosystem.md"])
    supervising, delegating = documented.blocks("py", [RELEASE / "supervisor.md"])
    manager = serve(lambda asked: call("final_answer", answer="done"))
    model = smolagents.OpenAIModel(
        "x", api_base=manager.url, api_key="none", flatten_messages_as_text=True
    )
    names["manager"] = smolagents.ToolCallingAgent([], model)
    with dspy.context(lm=names["lm"]):
        for block in (optimizing, retrieving, supervising, delegating):
            for written, used in stand_ins.items():
                block = block.replace(written, used)
            exec(block, names)
    assert Path("program.json").is_file() and names["found"].ids[0] == "mara-voss"
    assert ("supervise",) in sql("SELECT job FROM runs") and names["librarian"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["training", "smart"])
def test_the_releases_training_commands_run_with_a_tiny_student(reader, small, serve, page):
    Path("least.toml").write_text(LEAST_TRAINING)
    avatar("init", "my-agent", "--example", "shop")
    for file in Path("my-agent").glob("*.csv"):
        if file.stem in ("train", "val", "test"):
            file.write_text("".join(file.read_text().splitlines(keepends=True)[:5]))
    answers = {example.query: example.answer for example in ae.load_task("my-agent").train}

    def teach(asked):
        if asked.get("tools") and not asked.results:
            return call("python", code="1")
        return f"Answer: {answers.get(asked.query)}"

    teacher = serve(teach)
    reader.stand_ins["openai:TEACHER"] = f"openai:x --base-url {teacher.url}"
    student = f"hf:{small} --config least.toml"
    reader.stand_ins |= {"hf:HuggingFaceTB/SmolLM2-135M-Instruct": student, "hf:NAME": student}
    reader.stand_ins["avatar evolve my-agent --config 7b.toml"] = "echo"  # that one needs a GPU
    reader.follow(RELEASE / f"{page}.md")
    assert reader.ran[:2] == ["evolve", "ask"]


def test_the_releases_settings_files_are_read():
    for page, command in (("models", "optimize"), ("training", "evolve")):
        [settings] = documented.blocks("toml", [RELEASE / f"{page}.md"])
        Path("c.toml").write_text(settings)
        assert avatar_json(command, "shop", "--config", "c.toml", "--dry-run")["likely"]


def unpacked(archive):
    """Returns what the version that wrote it read from it, as fixtures/make.py noted that."""
    with tarfile.open(archive) as files:
        files.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def each_of(archives):
    return pytest.mark.parametrize("archive", archives, ids=lambda path: path.name)


@each_of(ARCHIVES)
def test_an_earlier_store_has_the_same_rows(archive):
    expected, store = unpacked(archive), ae.open_store(make.STORE)
    for query, rows in expected["queries"].items():
        assert make.rows(store, query) == rows, query


@each_of(ARCHIVES)
def test_an_earlier_program_and_its_bundle_give_the_same_answers(archive):
    answers = unpacked(archive)["answers"]
    actors = [ae.load_actor("program"), ae.load_actor("bundle")]
    actors.append(runpy.run_path("bundle/program.py")["load"]())
    for actor in actors:
        assert {query: list(actor.ask(query, k=3).ids) for query in answers} == answers
    stored = ae.open_store(make.STORE).query("SELECT policy_id FROM runs WHERE actor = 'program'")
    assert {row["policy_id"] for row in stored} == {actor.policy.id for actor in actors[:2]}


@pytest.mark.slow
@each_of(ARCHIVES)
def test_earlier_finished_runs_are_reported_and_go_on(archive, serve):
    unpacked(archive)
    for run in ("program", "bundle", "agent"):
        assert ae.write_report(run, f"{run}.html", store=make.STORE).stat().st_size
    assert ae.resume("program", task="task", store=make.STORE, epochs=2).record.epochs == 2

    server = serve(learner)
    ae.load_actor("agent", base_url=server.url).ask("What is item 1001?")
    assert "Tip 0 helps." in server.requests[0].system
    moved = {"task": numbered(), "store": make.STORE, "base_url": server.url}
    assert ae.resume("agent", epochs=2, **moved).record.val >= 0.6


@pytest.mark.xdist_group("ports")
@each_of(WITH_STOPPED_RUNS)
@pytest.mark.parametrize("run", make.STOPPED)
def test_an_earlier_stopped_run_goes_on_and_repeats_no_paid_call(archive, run, serve):
    expected = unpacked(archive)
    resumed = make.resumed(run, serve(make.script, expected["port"]))
    assert not [asked for asked in resumed["requests"] if asked in expected["paid"][run]]
    then = expected["resumed"][run]
    assert (resumed["val"], resumed["playbook"]) == (then["val"], then["playbook"])
    assert all(row in resumed["trajectories"] for row in then["trajectories"])
    # Today's comparator is asked in other words, and its proposal is first tried on a few queries.
    more = [asked for asked in resumed["requests"] if asked not in then["requests"]]
    assert resumed["calls"] - then["calls"] == len(more)
    assert [asked["model"] for asked in more].count("coach") == 1
    training = {int(example.id) for example in ae.load_task("untested").train}
    assert {Asked(asked).number for asked in more if asked["model"] != "coach"} <= training


@pytest.mark.xdist_group("ports")
@each_of(WITH_STOPPED_RUNS)
def test_an_earlier_agents_bundle_sends_the_same_requests(archive, serve):
    expected = unpacked(archive)
    server = serve(make.script, expected["port"])
    assert make.agents_reply("agent-bundle", server) == expected["agent"]


@pytest.mark.slow
@each_of(WITH_STOPPED_RUNS)
def test_every_run_in_an_earlier_store_can_be_shown(archive):
    unpacked(archive)
    store = ae.open_store(make.STORE)
    for row in store.query("SELECT run_id, policy_id FROM policies"):
        assert store.policy(row["policy_id"]).id == row["policy_id"]
    longest = "SELECT arg_max(trajectory_id, tool_calls) AS n FROM trajectories JOIN runs"
    for row in store.query(f"{longest} USING (run_id) GROUP BY job"):
        assert avatar("show", row["n"], "--store", make.STORE).stdout
    for run in ("supervised", *make.STOPPED):
        assert avatar_json("show", run, "--store", make.STORE)["id"]


@pytest.mark.parametrize("known", POLICIES, ids=lambda known: known["name"])
def test_a_policy_of_the_release_keeps_its_id(known):
    """The release computed these ids. Its stores refer to policies and signals by them."""
    policy = Policy.from_data(known["saved"])
    assert policy.id == Policy.from_json(policy.to_json()).id == known["id"]
    assert [signal.id for signal in policy[PROGRAM]] == known["signals"]
