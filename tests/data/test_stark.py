import ast
import csv
import hashlib
import os
import pickle
import runpy
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from conftest import ROOT, avatar, avatar_json, missing
from scripted import Raw

import avatar_engine as ae

torch = pytest.importorskip("torch")
stark_like = pytest.importorskip("stark_like")


@pytest.fixture
def package():
    if find_spec("stark_qa") is None:
        missing("run: pip install --no-deps stark-qa torchmetrics lightning-utilities")
    return Path(find_spec("stark_qa").origin).parent


def rankings(path):
    with Path(path).open(newline="") as file:
        return {row["query_id"]: ast.literal_eval(row["pred_rank"]) for row in csv.DictReader(file)}


@pytest.mark.parametrize("name", ["prime", "mag", "amazon"])
def test_documents_are_those_of_the_benchmarks_own_code(package, monkeypatch, name):
    ours = ae.load_task(stark_like.write("copy", name)).kb.nodes
    absent = ["gdown", "tdc", "tdc.resource", "langdetect", "bs4", "nltk", "nltk.corpus", "ogb"]
    absent += ["nltk.translate.bleu_score", "langchain.text_splitter", "langchain_text_splitters"]
    absent += ["ogb.nodeproppred", "ogb.utils.url", "torch_geometric.utils", "stark_qa.tools.graph"]
    for module in absent:
        monkeypatch.setitem(sys.modules, module, MagicMock())
    for module, path in (("stark_qa", package), ("stark_qa.skb", package / "skb")):
        monkeypatch.setitem(
            sys.modules, module, SimpleNamespace(__path__=[str(path)], __spec__=None)
        )
    source = runpy.run_path(str(package / "skb" / f"{name}.py"))
    theirs = object.__new__(source[f"{name.title()}SKB"])
    vars(theirs).update(stark_like.parts(name), max_entries=25)
    if name == "prime":
        theirs.node_info = source["clean_dict"](theirs.node_info)
    else:
        assert ours.candidate_types == theirs.candidate_types
    assert list(ours.texts) == [theirs.get_doc_info(n) for n in range(130)]
    assert [ours[n].type for n in range(130)] == [theirs.get_node_type_by_id(n) for n in range(130)]
    if name == "mag":
        assert ae.load_task("stark:mag:copy").kb.relations == [theirs.edge_type_dict[2]]


@pytest.mark.slow
def test_metrics_equal_the_benchmarks_evaluators(package, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    gap, *_ = runpy.run_path(str(ROOT / "benchmarks" / "evaluator.py"))["compare"](3000, 40)
    assert gap < 1e-6


@pytest.mark.slow
def test_one_command_gives_the_leaderboards_files(monkeypatch):
    stark_like.write("copy", "mag")
    monkeypatch.setenv("AVATAR_STARK", "copy")
    said = avatar("optimize", "stark:mag", "--embedding-model", "none", "--out", "run")
    assert "For the leaderboard: run/rankings/run.human_generated_eval.csv" in said.stdout
    ranked, task = rankings("run/rankings/run.test.csv"), ae.load_task("stark:mag:copy")
    assert list(ranked) == Path("copy/qa/mag/split/test.index").read_text().split()
    assert all(len(set(ids)) == 100 and min(ids) >= 10 for ids in ranked.values())  # papers only
    assert [str(ranked[e.id][0]) for e in task.test] == [e.answer_ids[0] for e in task.test]
    assert len(rankings("run/rankings/run.test-0.1.csv")) == 3
    monkeypatch.delenv("AVATAR_STARK")
    assert ae.resume("run", epochs=13).status == "finished"  # it knows where the copy is
    monkeypatch.setenv("AVATAR_STARK", "copy")

    shutil.rmtree("run/rankings")
    shown = avatar("bench", "stark:mag", "run").stdout
    assert next(x for x in shown.splitlines() if "AvaTaR (published)" in x).split()[-1] == "44.4"
    assert rankings("run/rankings/run.test.csv") == ranked
    human = avatar_json("bench", "stark:mag:copy", "run", "--split", "human_generated_eval")
    assert (human["queries"], human["published"]) == (4, {})


def test_the_packages_own_layout_reads_the_same_and_edges_run_both_ways():
    zipped = ae.load_task(stark_like.write("hub", "amazon"))
    stark_like.write("loose", "amazon", zipped=False)
    for part in ("qa", "skb"):
        shutil.copytree(f"loose/{part}", "root", dirs_exist_ok=True)
    loose = ae.load_task("stark:amazon:root")
    assert (loose.kb.key, loose.fingerprint) == (zipped.kb.key, zipped.fingerprint)
    assert {("10", "has_brand", "0"), ("0", "has_brand", "10")} <= set(loose.kb.edges())
    assert loose.kb.edge_count == 240


@pytest.mark.slow
def test_it_is_downloaded_from_the_hub_once():
    stark_like.write("hub/datasets/snap-stanford/stark/resolve/main", "prime")
    Path("hub/datasets/snap-stanford/stark/resolve/main/qa/prime/split/test-0.1.index").unlink()
    fetched = []

    class Hub(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(self.path.encode()).hexdigest()}"')
            if not Path(self.translate_path(self.path)).exists():
                self.send_header("X-Error-Code", "EntryNotFound")
            super().end_headers()

        def log_message(self, *args):
            fetched.extend([Path(self.path).name] * (self.command == "GET"))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory="hub")) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(Path.cwd()), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        env["HF_HUB_CACHE"] = f"{env['HF_HOME']}/downloads"
        for _ in range(2):
            shown = avatar("bench", "stark:prime", "--embedding-model", "none", env=env).stdout
        hub.shutdown()
    assert ("30 queries" in shown, fetched.count("processed.zip")) == (True, 1)
    assert len(rankings("rankings/bm25.test.csv")) == 30
    assert "AVATAR_STARK" in avatar("bench", "stark:mag", status=2, env=env).stderr


@pytest.mark.slow
def test_published_embeddings_are_used_and_only_queries_are_embedded(serve):
    spec, vectors = stark_like.write("copy", "mag"), torch.eye(120)
    folder = Path("copy/emb/mag/text-embedding-ada-002/doc")
    folder.mkdir(parents=True)
    saved = {10 + n: vectors[n].view(1, -1) for n in reversed(range(120))}
    torch.save(saved, folder / "candidate_emb_dict.pt")
    task = ae.load_task(spec)
    answers = {e.query: int(e.answer_ids[0]) - 10 for e in task.examples}

    def embeddings(asked):
        rows = [vectors[answers.get(text, 0)].tolist() for text in asked["input"]]
        return Raw(200, {"data": [{"index": n, "embedding": row} for n, row in enumerate(rows)]})

    server = serve(embeddings)
    run = ae.optimize(spec, base_url=server.url, epochs=1)
    assert (run.record.baselines["vector"], run.test.after["hit@1"]) == (1, 1)
    assert {asked["model"] for asked in server.requests} == {"text-embedding-ada-002"}
    assert not any("abstract" in text for asked in server.requests for text in asked["input"])
    query = task.test[0]
    assert ae.load_actor(run).ask(query.query).ids[0] == query.answer_ids[0]


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"node_info": {0: Command()}}, r"node_info.pkl: it asks for \w+.mkdir"),
        ({"node_types": Command()}, r"node_types.pt: it asks for \w+.mkdir"),
        ({"node_info": {0: {}}}, "has 1 nodes, and node_types.pt 130"),
        ({"node_info": {n: {} for n in range(130)}}, "node 0 is not as in STaRK's mag"),
        ({"edge_index": torch.tensor([[0], [130]])}, "whole numbers below 130"),
        ({"edge_types": torch.tensor([0])}, "do not match in size"),
    ],
)
def test_bad_files_are_refused_and_nothing_in_them_is_run(changes, said):
    with pytest.raises(ae.InputError, match=said):
        ae.load_task(stark_like.write("copy", "mag", **changes))
    assert not Path("ran").exists()


@pytest.mark.parametrize("protocol", range(2, 6))
def test_numpy_values_in_a_pickle_become_plain(protocol):
    from avatar_engine.data.stark.pickles import read_dict

    given = {1: np.float32(0.5), 2: np.str_("é"), 3: np.arange(2), 4: np.array(["a", 1], object)}
    Path("x.pkl").write_bytes(pickle.dumps(given | {5: np.str_("")}, protocol))
    assert read_dict(Path("x.pkl")) == {1: 0.5, 2: "é", 3: [0, 1], 4: ["a", 1], 5: ""}


def test_wrong_names_and_folders_say_what_to_do():
    assert "Did you mean 'prime'" in avatar("optimize", "stark:prim", status=2).stderr
    assert "holds qa/ and skb/" in avatar("optimize", "stark:prime:.", status=2).stderr


@pytest.mark.slow
def test_the_real_queries_and_splits(data):
    count = 129_375
    info = {n: {"type": "drug", "name": "", "source": ""} for n in range(count)}
    spec = stark_like.write("copy", "prime", node_info=info, node_types=torch.zeros(count).long())
    shutil.rmtree("copy/qa")
    shutil.copytree(data / "samples" / "stark", "copy/qa")
    task = ae.load_task(spec)
    assert (len(task.test), len(task.split("human_generated_eval"))) == (2801, 109)
    assert 6162 + 2241 - 20 < len(task.train) + len(task.val) <= 6162 + 2241
    assert next(e.answer_ids for e in task.examples if e.id == "10328") == ("18423",)
