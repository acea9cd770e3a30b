"""Grades of relevance reach nDCG, and a query is not an answer to itself."""

from math import log2
from pathlib import Path

import pytest
from conftest import quick, write_jsonl

import avatar_engine as ae


def judged(content, toml=""):
    Path("nodes.csv").write_text("id\na\nb\nc\n")
    Path("test.csv").write_text(content)
    Path("task.toml").write_text(toml)
    return [(e.query, e.answer_ids, e.grades) for e in ae.load_task(".").test]


@pytest.mark.parametrize(
    "content",
    [
        "query,answer_ids,relevance\nq,a,3\nq,b,0\nq,c,0\n",
        "id,query,answer_id,Relevance\n1,q,b,0\n1,q,a,3.0\n1,q,c,-1\n",
        "id,query,answer_id,rel\n1,q,b,0\n2,q,a,3\n3,q,gone,0\n",
        "query;answer_ids;relevance\nq;a;3,0\nq;b;0,0\n",
        "query,answer_ids,relevance\nq,b|a|c,0|3|0\n",
        'query,answer_ids\nq,"{""a"": 3, ""b"": 0}"\n',
    ],
)
def test_only_nodes_graded_above_zero_are_right(content):
    assert judged(content) == [("q", ("a",), {"a": 3})]


def test_a_query_with_no_relevant_node_is_left_out_and_named(caplog):
    assert judged("query,answer_ids,relevant\np,a,no\nq,b,yes\n") == [("q", ("b",), {})]
    assert "line 2: a query with no relevant node is left out" in caplog.text
    with pytest.raises(ae.InputError, match="line 2: the relevance must be a number"):
        judged("query,answer_ids,relevance\nq,a,high\n")


@pytest.mark.parametrize("column", ["score", "label"])
def test_a_column_that_may_hold_grades_is_asked_about(column):
    content = f"query,answer_ids,{column}\nq,a,1\nq,b,0\n"
    with pytest.raises(ae.InputError, match=f'put relevance = "{column}"'):
        judged(content)
    assert judged(content, f'[columns]\nrelevance = "{column}"') == [("q", ("a",), {})]
    assert judged(content, 'format = "plain"') == [("q", ("a", "b"), {})]


def beir(documents, grades):
    """Each of 18 topics has a query, and a document for each of the `documents`."""
    words = {n: f"w{n}a w{n}b w{n}c".split() for n in range(18)}
    corpus = [
        {"_id": f"{name}{n}", "text": " ".join([*words[n][:shared], *["other"] * (3 - shared)])}
        for n in words
        for name, shared in documents.items()
    ]
    write_jsonl(Path("b/corpus.jsonl"), corpus)
    write_jsonl(
        Path("b/queries.jsonl"), ({"_id": f"q{n}", "text": " ".join(words[n])} for n in words)
    )
    Path("b/qrels").mkdir()
    for split, topics in (("train", range(12)), ("test", range(12, 18))):
        lines = (f"q{n}\t{name}{n}\t{grade}\n" for n in topics for name, grade in grades.items())
        Path(f"b/qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    run = quick("b", metric="ndcg@10", epochs=1)
    systems = ae.bench("b", run, out="ranked", baselines=["bm25"]).systems
    return run.test.before["ndcg@10"], *(system.metrics["ndcg@10"] for system in systems), run


def test_beirs_grades_are_the_gains_of_ndcg():
    before, bm25, own, run = beir({"x": 3, "y": 1}, {"x": 1, "y": 2})
    assert before == bm25 == pytest.approx((1 + 2 / log2(3)) / (2 + 1 / log2(3)))
    assert own == pytest.approx(run.test.after["ndcg@10"])
    assert "q12 0 y12 2\n" in Path("ranked/test.qrels").read_text()


def test_a_beir_query_that_is_also_a_document_is_not_ranked_for_itself():
    *figures, run = beir({"q": 3, "y": 2}, {"y": 1})
    assert [*figures, run.record.val, run.test.after["ndcg@10"]] == [1] * 5
    assert "q12 Q0 q12 1 " not in Path("ranked/bm25.test.trec").read_text()


def test_a_relevant_document_that_the_corpus_lacks_counts_as_missed():
    write_jsonl(Path("b/corpus.jsonl"), [{"_id": x, "text": x} for x in ("dog", "cat")])
    write_jsonl(Path("b/queries.jsonl"), [{"_id": n, "text": f"dog {n}"} for n in "123"])
    Path("b/qrels").mkdir()
    for split, rows in (("train", "1\tdog\t1\n2\tdog\t1\n"), ("test", "3\tdog\t1\n3\tgone\t1\n")):
        Path(f"b/qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + rows)
    [bm25] = ae.bench("b", metric="ndcg@10", embedding_model="none", out="ranked").systems
    assert (bm25.metrics["recall@20"], round(bm25.metrics["ndcg@10"], 3)) == (0.5, 0.613)
    assert "3 0 gone 1" in Path("ranked/test.qrels").read_text()
