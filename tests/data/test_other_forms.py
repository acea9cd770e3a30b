import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from conftest import avatar, avatar_json, model_options, write_jsonl

import avatar_engine as ae
from avatar_engine.core.metrics import rank_metric

EDGES = [("Ada_King", "born in", "London"), ("London", "part of", "England")]


def with_queries(answer="London"):
    for split in ("train", "val"):
        write_jsonl(Path("t", f"{split}.jsonl"), [{"query": split, "answer_ids": [answer]}])
    return Path("t")


@pytest.mark.slow
def test_a_beir_folder_and_its_trec_run(data):
    folder = data / "samples" / "beir_scifact"
    judged = [line.split() for line in (folder / "qrels/test.tsv").read_text().splitlines()[1:]]
    options = ["--embedding-model", "none", "--metric", "ndcg@10"]
    avatar("optimize", folder, "--out", "run", "--epochs", 1, *options)
    result = avatar_json("bench", folder, "run", "--out", "ranked", *options)
    assert result["queries"] == len({query for query, *_ in judged})
    qrels = [line.split() for line in Path("ranked/test.qrels").read_text().splitlines()]
    assert sorted((q, node) for q, _, node, _ in qrels) == sorted((q, n) for q, n, _ in judged)
    rows = [line.split() for line in Path("ranked/run.test.trec").read_text().splitlines()]
    assert len(rows) == 100 * result["queries"]
    rank = {(query, node): int(place) for query, _, node, place, _, _ in rows}
    ndcg = [
        rank_metric("ndcg@10")(sorted(rank.get((q, n), 999) for q, n, _ in judged if q == query))
        for query in {query for query, *_ in judged}
    ]
    assert np.mean(ndcg) == pytest.approx(result["systems"][-1]["metrics"]["ndcg@10"])


def test_ndcg():
    assert rank_metric("ndcg@3")([2, 4]) == pytest.approx((1 / np.log2(3)) / (1 + 1 / np.log2(3)))
    assert rank_metric("ndcg@2")([1, 2, 3]) == 1


def test_a_beir_folder_with_only_test_queries_is_divided(data, caplog):
    shutil.copytree(data / "samples" / "beir_scifact", "beir", copy_function=shutil.copyfile)
    Path("beir/qrels").chmod(0o755)
    Path("beir/qrels/train.tsv").replace("beir/qrels/test.tsv")
    with Path("beir/qrels/test.tsv").open("a") as file:
        file.write("14\tabsent\t1\n17\t4983\t0\n")
    task = ae.load_task("beir")
    assert all(map(len, (task.train, task.val, task.test)))
    assert "only test queries" in caplog.text
    assert "the corpus lacks this document" in caplog.text
    assert not any("4983" in e.answer_ids for e in task.examples if e.id == "17")
    for rows, said in {"": "train.tsv has no rows", "17\t4983\tNaN": "must be a number"}.items():
        Path("beir/qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n" + rows)
        with pytest.raises(ae.InputError, match=said):
            ae.load_task("beir")


@pytest.mark.slow
def test_et_agents_test_sets_are_benchmarked_whole(data, serve):
    sets = {path.name: ae.load_task(path) for path in (data / "samples" / "et_agent").iterdir()}
    sizes = {"bamboogle": 125, "math500": 500, "amc23": 40, "aime24": 30, "aime25": 30}
    assert {name: len(task.test) for name, task in sets.items()} == sizes | dict.fromkeys(
        ["2wiki", "hotpotqa", "musique"], 200
    )
    assert "Big Apple" in sets["2wiki"].test[0].answers
    folder, right = (
        data / "samples/et_agent/aime25",
        {e.query: e.answer for e in sets["aime25"].test},
    )
    server = serve(lambda asked: f"So \\boxed{{{right[asked.query]}}}")
    [system] = avatar_json("bench", folder, *model_options(server))["systems"]
    assert (system["metrics"]["exact_match"], len(server.requests)) == (1, 30)
    assert "only be benchmarked" in avatar("optimize", folder, status=2).stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("triples.tsv", "Ada_King\tborn in\tLondon\nLondon\tpart of\tEngland\n"),
        ("triples.txt", "\ufeffAda_King|born in|London\r\n\r\nLondon|part of|England"),
        ("Triples.csv", 'Head,Tail,Relation\nAda_King,London,"born in"\nLondon,England,part of'),
    ],
)
def test_a_triple_file_is_a_knowledge_base(name, content):
    (with_queries() / name).write_text(content)
    kb = ae.load_task("t").kb
    assert sorted(kb.edges()) == EDGES
    assert ae.retrieval_tools(kb, "none").link_entities("ada king's town") == ["Ada_King"]
    write_jsonl(Path("t/nodes.jsonl"), [{"id": "London"}, {"id": "Ada_King"}])
    with pytest.raises(ae.InputError, match=f"{name}, line .: the edge's target 'England'"):
        ae.load_task("t")


def test_n_triples():
    (with_queries("http://x/London") / "graph.nt").write_text(
        "# a comment\n<http://x/Ada> <http://x/born_in> <http://x/London> .\n"
        '<http://x/London> <http://x#label> "Londres"@fr .\n'
        '<http://x/London> <http://x#label> "Lond\\u006Fn \\"\\U0001F600\\""@en .\n'
        "<http://x/Ada> <http://www.w3.org/1999/02/22-rdf-syntax-ns#type> <http://x/Person> .\n"
        '<http://x/Ada> <http://x/born> "1815"^^<http://x/year> .\n'
    )
    kb = ae.load_task("t").kb
    assert kb.nodes[0] == ae.Node("http://x/Ada", "Person", "Ada", fields={"born": "1815"})
    assert (kb.nodes[1].name, kb.nodes[1].aliases) == ('London "😀"', ("Londres",))
    assert list(kb.edges()) == [("http://x/Ada", "born_in", "http://x/London")]


def test_n_triples_keep_ids_and_values_as_they_are_written():
    (with_queries("_:b1") / "graph.nt").write_text(
        "_:b1\t<near>\t<http://x/Caf\\u00E9> . # a remark\r\n"
        '_:b1 <http://x/code> "007"^^<http://www.w3.org/2001/XMLSchema#integer> .\n'
        '_:b1 <http://x/note> "a\\\\nb" .'
    )
    kb = ae.load_task("t").kb
    assert list(kb.edges()) == [("_:b1", "near", "http://x/Caf\\u00E9")]
    assert kb.nodes[0].fields == {"code": "007", "note": "a\\nb"}


def test_graphml():
    graph = nx.MultiDiGraph([(a, b, {"label": relation}) for a, relation, b in EDGES])
    graph.add_node("London", Label="The City", type="town", size=9, aliases="Big Smoke; LDN")
    nx.write_graphml(graph, with_queries() / "graph.graphml")
    kb = ae.load_task("t").kb
    assert sorted(kb.edges()) == EDGES
    london = ae.Node("London", "town", "The City", "", ("Big Smoke", "LDN"), {"size": "9"})
    assert kb.nodes[kb.nodes.position("London")] == london


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("triples.tsv", "a\tb\tLondon\nc\td\n", "line 2: expected a head"),
        ("triples.tsv", "", "has no nodes"),
        ("g.nt", "<a> <b> c .", "line 1: this is not an N-Triples"),
        ("g.graphml", "<graphml><graph>", "not readable GraphML"),
    ],
)
def test_a_bad_graph_file_is_named(name, content, said):
    (with_queries() / name).write_text(content)
    with pytest.raises(ae.InputError, match=f"{name}.*{said}"):
        ae.load_task("t")


@pytest.mark.parametrize(
    ("suffix", "write"), [("parquet", pq.write_table), ("csv", pa.csv.write_csv)]
)
def test_large_files_read_by_column_and_from_the_cache_give_the_same(monkeypatch, suffix, write):
    rng, folder = np.random.default_rng(0), with_queries("7")
    ids, vectors = rng.permutation(50), rng.normal(size=(50, 40)).astype("f4")
    pq.write_table(pa.table({"id": ids, "vector": list(vectors)}), folder / "nodes.parquet")
    edges = {"Source": rng.integers(50, size=99), "relation": ["a", " b", None] * 33}
    edges["target"] = rng.integers(50, size=99)
    write(pa.table(edges), folder / f"edges.{suffix}")
    by_row = ae.load_task(folder).kb
    assert by_row.vectors_by_id()[str(ids[3])] == pytest.approx(
        vectors[3] / np.linalg.norm(vectors[3])
    )

    monkeypatch.setattr("avatar_engine.data.graph_files._LARGE_FILE", 0)
    monkeypatch.setattr("avatar_engine.data.graph_files._ROWS", 10)
    monkeypatch.setattr("avatar_engine.data.graph_files.checked", None)
    monkeypatch.setattr("avatar_engine.data.knowledge_files._WORTH_KEEPING", 0)
    assert ae.load_task(folder).kb.key == ae.load_task(folder).kb.key == by_row.key
    edges["target"][41] = 50
    write(pa.table(edges), folder / f"edges.{suffix}")
    with pytest.raises(ae.InputError, match="row 42: the edge's target '50'"):
        ae.load_task(folder)
