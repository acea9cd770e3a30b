import itertools
import shutil
from pathlib import Path

import bm25s
import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import avatar_engine as ae
from avatar_engine import InputError, KnowledgeBase, Node, load_task, retrieval_tools
from avatar_engine.core import text
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.retrieval.knowledge.vectors import cosines


@pytest.fixture(scope="module")
def kb():
    return load_task("starter").kb


def without_vectors(*nodes, edges=()):
    return retrieval_tools(KnowledgeBase(nodes, edges), "none")


def test_graph_and_text_tools(kb):
    tools = retrieval_tools(kb, "none")
    assert tools.get_node_type_by_id("dunmere") == "town"
    assert len(tools.get_node_ids_by_type("author")) == 10
    assert tools.get_related_nodes("mara-voss", "inverse written_by") == ["copper-sky", "salt-road"]
    assert tools.follow_path(["salt-road"], ["written_by", "born_in"]) == ["alder-bay"]
    assert tools.get_relation_dict("mara-voss")["born_in"] == ["alder-bay"]
    assert "born_in: Alder Bay" in tools.get_full_info("mara-voss")
    assert tools.get_text_info("low-tide", "name") == "Low Tide"
    assert tools.compute_exact_match_score("A DESERT", ["salt-road", "low-tide"]) == [1, 0]
    assert tools.compute_recall_score("merchant desert moon unheard", ["salt-road"]) == [0.5]
    assert list(tools.search("detectives")) == ["low-tide"]
    assert list(tools.search("tide low, or winter orchard", method="exact", field="name")) == [
        "winter-orchard"
    ]
    tools.debug_print("x" * 2000)
    assert len(tools.debug_log) == 1024


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda t: t.get_related_nodes("dunmere", "born in"), "Did you mean 'born_in'"),
        (lambda t: t.get_node_ids_by_type("towns"), "Did you mean 'town'"),
        (lambda t: t.get_text_info("nowhere"), "no node has the id"),
        (lambda t: t.search("x", method="vector"), "needs an embedding model"),
    ],
)
def test_a_wrong_argument_says_what_is_wrong(kb, call, said):
    with pytest.raises(InputError, match=said):
        call(retrieval_tools(kb, "none"))


def test_bm25_equals_the_librarys_own_scores(kb):
    reference = bm25s.BM25()
    reference.index([text.terms(d) for d in kb.nodes.column("*")], show_progress=False)
    query = "a novel about a detective, a detective on the beach"
    expected = reference.get_scores(text.terms(query))
    assert kb.index().bm25([query])[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("query", "linked"),
    [
        ("from new york city to York", ["nyc", "york"]),
        ("the BIG APPLE's mayor", ["nyc"]),
        ("zurich or Lodz", ["zurich", "lodz"]),
        ("who directed Heat?", ["film"]),
        ("speed", ["speed"]),
        ("it was it", []),
        ("who wrote It?", ["it"]),
        ("北京市在哪里", ["beijing"]),
    ],
)
def test_entity_linking(query, linked):
    names = {"york": "York", "zurich": "Zürich", "film": "Heat (1995 film)", "it": "It"}
    names |= {"speed": "Speed", "speed-film": "Speed (film)", "beijing": "北京市", "lodz": "Łódź"}
    nodes = [Node(i, name=name) for i, name in names.items()]
    tools = without_vectors(*nodes, Node("nyc", name="New York City", aliases=("Big Apple",)))
    assert tools.link_entities(query) == linked


def test_a_name_is_searched_even_if_the_text_begins_with_its_letters():
    assert list(without_vectors(Node("a", name="Cat", text="Category: pets")).search("cat")) == [
        "a"
    ]


@pytest.mark.parametrize(
    ("values", "order"),
    [
        (["10", "9.5", "-3", "1e3"], [2, 1, 0, 3]),
        (["£1,234.50", "£99", "£1,000"], [1, 2, 0]),
        (["1.234,5 €", "99,9 €", "1.000 €"], [1, 2, 0]),
        (["1\u202f234,5", "99,9", "1\u202f000"], [1, 2, 0]),
        (["8", "N/A", "2"], [2, 1, 0]),
        (["500 g", "2 kg", "1 lb"], [2, 0, 1]),
        (["500 g", "2 km", "1 h"], None),
        (["2020-03-01", "2019-12-31", "2020-02"], [1, 2, 0]),
        (["red", "3", "blue"], None),
    ],
)
def test_numeric_fields(values, order):
    kb = KnowledgeBase(Node(n, fields={"x": value}) for n, value in enumerate(values))
    measures = kb.measures
    assert (np.argsort(measures.percentiles("x")).tolist() if measures.fields else None) == order


def test_an_alias_given_as_a_number_is_text():
    assert without_vectors(Node("a", name="Bond", aliases=[7])).link_entities("agent 7") == ["a"]


def test_without_edges_a_mention_is_an_edge():
    tools = without_vectors(
        Node("a", name="Ada Lovelace", text="Ada Lovelace worked with Charles Babbage."),
        Node("b", name="Charles Babbage", text="An inventor."),
    )
    assert tools.get_relation_dict("a") == {"mentions": ["b"]}
    assert tools.get_relation_dict("b") == {"inverse mentions": ["a"]}


def test_networkx_round_trip():
    graph = nx.MultiDiGraph()
    graph.add_node("1", type="person", name="Ada", text="A writer.", aliases=["AL"], born="1815")
    graph.add_node("2", type="person", name="Charles", text="")
    graph.add_edges_from([("1", "2", {"relation": "knows"}), ("1", "2", {"relation": "taught"})])
    assert nx.utils.graphs_equal(KnowledgeBase.from_networkx(graph).to_networkx(), graph)
    undirected = KnowledgeBase.from_networkx(nx.path_graph(2))
    assert sorted(undirected.edges()) == [("0", "related to", "1"), ("1", "related to", "0")]


ends = st.sampled_from("012345")


@pytest.mark.slow
@given(st.sets(st.tuples(ends, st.sampled_from("pq"), ends), min_size=1, max_size=12), ends, ends)
def test_following_and_mining_paths_agree_with_brute_force(edges, start, goal):
    kb = KnowledgeBase([Node(i, "ab"[int(i) % 2]) for i in "012345"], edges)
    graph, expected = kb.graph, set()
    for length in (1, 2, 3):
        for labels in itertools.product(range(len(graph.hops)), repeat=length):
            reached = {start}
            for hop in (graph.hops[label] for label in labels):
                pairs = [
                    (t, s) if hop.inverse else (s, t) for s, r, t in edges if r == hop.relation
                ]
                reached = {b for a, b in pairs if a in reached and "ab"[int(b) % 2] == hop.to}
            if length == 1:
                followed = graph.follow(graph.sets([int(start)]), labels[0])
                assert set(map(str, followed.indices)) == reached
            if goal in reached:
                expected.add(labels)
    assert graph.paths(int(start), [int(goal)]) == expected


@given(st.text("ab ", max_size=900))
def test_chunks_are_short_and_cover_the_text(content):
    pieces = text.chunks(content)
    assert all(len(piece) <= 256 and piece in content for piece in pieces)
    assert content.startswith(pieces[0])
    assert content.endswith(pieces[-1])
    assert sum(map(len, pieces)) >= len(content)


def test_vector_tools(kb, model):
    tools = retrieval_tools(kb)
    assert next(iter(tools.search("a cook starts an eatery", method="vector"))) == "small-fires"
    books = ["small-fires", "deep-field"]
    direct = tools.compute_query_node_similarity("stars", books)
    vectors = tools.get_text_embedding(["stars"]), tools.get_node_embedding(books)
    assert direct[1] > direct[0]
    assert tools.compute_cosine_similarity(*vectors)[0] == pytest.approx(direct, abs=1e-5)


def test_a_passage_deep_in_a_long_text_is_found(model):
    long = "The committee met to approve the budget. " * 60 + "Penguins huddle to keep warm."
    tools = retrieval_tools(KnowledgeBase([Node("long", text=long), Node("short", text="Snow.")]))
    query = "how penguins survive the cold"
    assert next(iter(tools.search(query, method="vector"))) == "short"
    assert next(iter(tools.search(query, method="chunks"))) == "long"
    assert "Penguins" in tools.get_relevant_chunk("long", query, threshold=0.1)[0]


def test_only_changed_texts_are_embedded_again(model, monkeypatch, tmp_path):
    monkeypatch.setenv("AVATAR_CACHE", str(tmp_path / "cache"))
    real, seen = OnnxEmbedder(str(model)), []

    class Counting:
        key = real.key

        def embed(self, texts):
            seen.extend(texts)
            return real.embed(texts)

    def vectors(*texts):
        nodes = [Node(str(n), text=content) for n, content in enumerate(texts)]
        return KnowledgeBase(nodes).embedded_by(Counting()).vectors.of_nodes().matrix

    first, second = vectors("cats", "dogs"), vectors("cats", "mice")
    assert seen == ["cats", "dogs", "mice"]
    assert (first[0] == second[0]).all()
    assert (first[0] == real.embed(["cats"])[0]).all()


@pytest.mark.parametrize("damage", [lambda p: p.write_bytes(b"junk"), lambda p: p.write_bytes(b"")])
def test_a_damaged_index_is_built_again(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("AVATAR_CACHE", str(tmp_path / "cache"))
    nodes = Node("a", text="red apple"), Node("b", text="green pear")
    expected = without_vectors(*nodes).search("pear")
    damage(next((tmp_path / "cache").glob("text/*/weights.npy")))
    assert without_vectors(*nodes).search("pear") == expected
    shutil.rmtree(tmp_path / "cache")
    assert without_vectors(*nodes).search("pear") == expected


@pytest.mark.slow
def test_ready_vectors_stand_in_for_the_nodes_own(model):
    vectors = dict(zip("ab", OnnxEmbedder(str(model)).embed(["a dog", "a violin"]), strict=True))
    nodes = [Node("a", text="violin"), Node("b", text="dog")]
    tools = retrieval_tools(KnowledgeBase(nodes, vectors=vectors))
    assert next(iter(tools.search("puppy", method="vector"))) == "a"
    with pytest.raises(InputError, match=r"3 numbers .* gives 384"):
        retrieval_tools(KnowledgeBase(nodes, vectors=dict.fromkeys("ab", np.ones(3))))


@pytest.mark.parametrize(("queries", "nodes"), [(1, 70), (3, 5), (3, 64), (16, 70), (17, 70)])
def test_cosines_are_the_same_in_any_batch(queries, nodes):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(count, 12)).astype("f4") for count in (queries, nodes))
    assert np.allclose(cosines(a, b), a @ b.T, atol=1e-5)


@pytest.mark.slow
def test_a_models_pooling_is_read_in_either_form(model):
    def embedded(pooling):
        Path("copy/1_Pooling/config.json").write_text(pooling)
        return OnnxEmbedder("copy").embed(["a dog"]).tolist()

    plain = OnnxEmbedder(str(model))
    plain.copy_to(Path("copy"))
    Path("copy/1_Pooling").mkdir()
    mean = embedded('{"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": false}')
    assert mean == plain.embed(["a dog"]).tolist() == embedded('{"pooling_mode": "mean"}')
    assert (
        embedded('{"pooling_mode": "cls"}') == embedded('{"pooling_mode_cls_token": true}') != mean
    )
    with pytest.raises(ae.AvatarError, match="only mean and cls"):
        embedded('{"pooling_mode_lasttoken": true}')
