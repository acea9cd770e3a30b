"""What large knowledge bases rely on, tried on small ones."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, quick
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import avatar_engine as ae
from avatar_engine.core import text
from avatar_engine.core.metrics import top
from avatar_engine.models.embedding import unit
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.knowledge.sparse import product
from avatar_engine.retrieval.knowledge.text_index import WordHasher, hash_words
from avatar_engine.retrieval.knowledge.vectors import NodeVectors


@given(st.lists(st.text("019aé\u0660 ", max_size=4), min_size=1, unique=True), st.text("01a"))
def test_every_id_is_found_whatever_their_order(ids, other):
    nodes = ae.KnowledgeBase(ae.Node(i, aliases=[i] * len(i), fields={i: "x"}) for i in ids).nodes
    for i in ids:
        assert nodes[nodes.position(i)] == ae.Node(i, aliases=[i] * len(i), fields={i: "x"})
    assert (other in nodes) == (other in ids)
    assert list(nodes.column("*")) == [nodes.column("*")[n] for n in range(len(ids))]


@given(st.lists(st.text(st.sampled_from("ab é北\u0301\xa0\n\x1c,-"), max_size=12), max_size=5))
def test_texts_in_bulk_are_split_as_queries_are(texts):
    words, owner = WordHasher(text.terms)(texts)
    for number, content in enumerate(texts):
        assert words[owner == number].tolist() == hash_words(text.terms(content)).tolist()


@pytest.mark.parametrize("method", ["bm25", "phrase", "tokens", "covered", "exact"])
def test_an_index_built_in_pieces_scores_any_nodes_the_same(monkeypatch, tmp_path, method):
    queries = ["a novel about a detective, a detective on the beach", "Low Tide", "", "unheard"]
    whole = ae.retrieval_tools(ae.load_task("starter").kb, "none").match(queries, method)
    monkeypatch.setenv("AVATAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("avatar_engine.retrieval.knowledge.text_index._CHARACTERS", 100)
    tools, some = ae.retrieval_tools(ae.load_task("starter").kb, "none"), np.arange(30)[::-2]
    assert (tools.match(queries, method) == whole).all()
    assert tools.match(queries, method, among=some) == pytest.approx(whole[:, some])


def test_top_documents_found_by_rare_words_have_their_whole_scores(monkeypatch):
    monkeypatch.setattr("avatar_engine.retrieval.knowledge.text_index._LEAD_POSTINGS", 5)
    texts = ["common rare", "rare", "common common", *["common filler"] * 20]
    index = ae.KnowledgeBase(ae.Node(n, text=t) for n, t in enumerate(texts)).index()
    nodes, scores = index.top_k("common rare", 2)
    assert nodes.tolist() == [0, 1]
    assert scores == pytest.approx(index.bm25(["common rare"])[0, :2])


def test_a_product_of_few_entries_is_scipys():
    left = sparse.random_array((5, 30), density=0.5, rng=0, format="csr")
    right = sparse.csr_array((np.ones(90), (np.arange(90) // 3, np.arange(90) % 7 * 99_999)))
    assert (product(left, right) != left @ right).nnz == 0


def test_the_approximate_index_finds_the_nearest_and_is_rebuilt_if_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("AVATAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("avatar_engine.retrieval.knowledge.vectors._WORTH_AN_INDEX", 0)
    rng = np.random.default_rng(0)
    matrix = unit(
        rng.normal(size=(100, 32))[rng.integers(100, size=8000)] + rng.normal(size=(8000, 32))
    )
    owners, queries = np.arange(8000, dtype=np.int32) * 2, unit(matrix[:20] + matrix[20:40] / 2)
    exact = [2 * top(matrix @ query, 10) for query in queries]
    for _ in range(2):
        found, _ = NodeVectors.precomputed(matrix, 16_000, owners).nearest(queries, 30)
        assert np.mean([np.isin(a, b) for a, b in zip(exact, found, strict=True)]) > 0.9
        [file] = tmp_path.glob("cache/nearest/*/index.faiss")
        file.write_bytes(b"junk")


@pytest.mark.slow
def test_a_pool_learns_and_explains_as_scoring_every_node_does(generated):
    task = ae.load_task(generated("two-conditions"))
    run = quick(task, pool=40, sample=400, epochs=2, priors=False)
    assert run.test.after["hit@1"] > 0.95
    program = [x.model_dump() for x in run.policy[PROGRAM]]
    program += [
        {"recipe": {"tool": "match", "method": m}, "weight": 0.3} for m in ("bm25", "tokens")
    ]
    pooled, whole = (ae.load_actor(run, program=program, pool=pool) for pool in (None, 0))
    queries = [e.query for e in task.test[:60]]
    together = list(pooled.ask_many(queries, k=60))
    for query, done in zip(queries, together, strict=True):
        exact = whole.ask(query)
        assert (done.ids[0], len(set(done.ids))) == (exact.ids[0], 60)
        assert done.ids == pooled.ask(query, k=60).ids
        for node in (done.ids[0], done.ids[-1]):
            parts = [[s.contribution for s in a.explain(query, node)] for a in (pooled, whole)]
            assert parts[0] == pytest.approx(parts[1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("pool", [0, 5])
def test_only_candidates_are_ranked(pool):
    nodes = [ae.Node(f"shop{n}", "shop", text=f"word{n} word{n}") for n in range(12)]
    nodes += [ae.Node(f"item{n}", "item", text=f"word{n} and more") for n in range(12)]
    kb = ae.KnowledgeBase(nodes, candidates=["item"])
    examples = [ae.Example(n, f"word{n}", f"item{n if n % 4 else 0}") for n in range(12)]
    run = quick(ae.Task(kb=kb, train=examples[:8], val=examples[8:]), pool=pool)
    assert run.record.baselines["bm25"] == 0.75
    assert sorted(ae.load_actor(run).ask("word1").ids) == sorted(n.id for n in nodes[12:])
    with pytest.raises(ae.InputError, match="not among the candidates"):
        ae.Task(kb=kb, train=[*examples, ae.Example("x", "x", "shop1")])
    with pytest.raises(ae.InputError, match="Did you mean 'item'"):
        ae.KnowledgeBase(nodes, candidates=["items"])


def test_a_large_knowledge_base_is_not_embedded_unasked(monkeypatch, caplog):
    monkeypatch.setattr("avatar_engine.retrieval.knowledge.nodes._LARGE", 10)
    run = ae.optimize("starter", epochs=0)
    assert run.record.embedding_model is None
    assert "can take hours to embed" in caplog.text


@pytest.mark.slow
def test_a_generated_mag_is_learned_exported_and_moved(model, monkeypatch):
    script = ROOT / "benchmarks" / "large_task.py"
    subprocess.run([sys.executable, script, "mag", "task", "--share", "0.003"], check=True)
    for name in ("nodes._LARGE", "vectors._WORTH_AN_INDEX", "saved._WORTH_LINKING"):
        monkeypatch.setattr(f"avatar_engine.retrieval.knowledge.{name}", 1000)
    run = ae.optimize("task", epochs=1, sample=200, priors=False)
    assert list(run.record.baselines) == ["bm25", "vector", "fusion"]
    assert run.test.gain.low > 0
    query = json.loads(Path("task/test.jsonl").read_text().splitlines()[0])["query"]
    ae.export(run, "bundle").rename("moved")
    monkeypatch.setenv("AVATAR_CACHE", "empty")
    assert ae.load_actor("moved").ask(query).ids == ae.load_actor(run).ask(query).ids
    tools = ae.retrieval_tools(ae.load_actor("moved").kb)
    nearest = top(tools.match([query], "vector")[0], 1)[0]
    assert list(tools.search(query, 1, "vector")) == [str(nearest)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nodes.arrow", "edges.npy", "knowledge.json"])
def test_a_runs_damaged_knowledge_base_is_named(name):
    file = quick("starter", epochs=0).path / "knowledge" / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ae.InputError, match="knowledge is missing or damaged"):
        ae.load_actor(file.parents[1])
