"""Queries as people type them, on programs whose weights the test sets."""

import random
import string

import pytest
from conftest import acting
from hypothesis import given, settings
from hypothesis import strategies as st

import avatar_engine as ae
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import Lexicon, policy_for

COLUMNS = ("id", "name", "text", "price", "weight", "released")
PRODUCTS = [
    (
        "a",
        "Norvik XR-500 laptop",
        "A red laptop with bluetooth.",
        "$450.00",
        "1.2 kg",
        "2019-05-01",
    ),
    ("b", "Norvik XR550 laptop", "A black laptop with a camera.", "$1,200", "900 g", "2021-11-30"),
    ("c", "Altura K7 laptop", "A red laptop with no bluetooth.", "$800", "2 kg", "2020-01-15"),
    ("d", "Altura Kettle", "A steel kettle.", "$30", "1 kg", "2018-02-01"),
    ("e", "Under 500 Recipes", "The best cookbook.", "$900", "1 lb", "2015-07-01"),
]
SHOP = ae.KnowledgeBase(
    ae.Node(row[0], name=row[1], text=row[2], fields=dict(zip(COLUMNS[3:], row[3:], strict=True)))
    for row in PRODUCTS
)
SIZES = {"Avalon": 90, "Brabant": 20, "Cascadia": 55, "United Provinces of Dor": 7}
ATLAS = ae.KnowledgeBase(
    [
        *(ae.Node(name, "state", name, fields={"area": area}) for name, area in SIZES.items()),
        *(
            ae.Node(n, "river", n, fields={"length": len(n)})
            for n in ("Ob", "Tamar", "Little Ouse")
        ),
        *(ae.Node(n, "city", n) for n in ("Port Ellen", "Saint Anne's Bay", "Marfan Springs")),
    ],
    [
        *(("Ob", "flows_through", state) for state in ("Avalon", "Brabant")),
        *(("Tamar", "flows_through", state) for state in ("Brabant", "Cascadia")),
        ("Little Ouse", "flows_through", "Brabant"),
        ("Avalon", "capital", "Port Ellen"),
        ("Brabant", "capital", "Saint Anne's Bay"),
        ("United Provinces of Dor", "capital", "Marfan Springs"),
    ],
)
BUILT_IN = [(s.Alone(), 60), (s.Limits(), 30), (s.Negated(), -30), (s.Superlative(), 3)]


def program(kb, *signals, senses=()):
    listed = [s.Signal(recipe=recipe, weight=weight) for recipe, weight in (*signals, *BUILT_IN)]
    return acting(policy_for(listed).but(lexicon=Lexicon(senses=senses)), kb)


@pytest.fixture
def shop():
    return program(SHOP, (s.Match(method="tokens"), 20))


@pytest.fixture
def atlas():
    names = s.Trait(of="name_cue")
    return program(ATLAS, (s.OfType(), 20), (s.Walk(length=1), 12), (names, 20), (s.Closest(), 30))


def best(reply):
    """The ids that tie for first place."""
    return {n for n, x in zip(reply.ids, reply.scores, strict=True) if x > reply.scores[0] - 0.01}


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("laptop under $500", "a"),
        ("laptops below 800 dollars", "a"),
        ("laptop up to $800", "ac"),
        ("laptop for no more than $800", "ac"),
        ("laptop, $800 or more", "bc"),
        ("laptop over $1k", "b"),
        ("laptop between $500 and $1,000", "c"),
        ("laptop $400-$900", "ac"),
        ("laptop cheaper than 500", "a"),
        ("laptop lighter than 1 kg", "b"),
        ("laptop that weighs more than 3 lbs", "c"),
        ("laptop from 1000 to 1500 grams", "a"),
        ("laptop released after 2020", "b"),
        ("laptop since 2020", "bc"),
        ("laptop older than 2020", "a"),
        ("laptop over $500 and under 1.5kg", "b"),
        ("laptop cheaper than the Altura K7 laptop", "a"),
        ("laptop for up to 6 people", "abc"),
        ("cheapest laptop", "a"),
        ("the most expensive red laptop", "c"),
        ("least expensive laptop over $500", "c"),
        ("heaviest laptop", "c"),
        ("laptop with the lowest weight", "b"),
        ("newest laptop", "b"),
        ("oldest laptop", "a"),
        ("laptop without bluetooth", "c"),
        ("laptop that isn't red", "b"),
        ("laptop not made by Norvik", "c"),
        ("Under 500 Recipes", "e"),
    ],
)
def test_limits_superlatives_and_negations(shop, query, ids):
    assert best(shop.ask(query)) == set(ids)


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("the largest state", ["Avalon"]),
        ("which state is the smallest", ["United Provinces of Dor"]),
        ("the shortest river in Brabant", ["Ob"]),
        ("the smallest state on the Tamar", ["Brabant"]),
        ("the state with the most rivers", ["Brabant"]),
        ("states with no rivers", ["United Provinces of Dor"]),
        ("states with at least two rivers", ["Brabant"]),
        ("rivers that flow through more than 1 state", ["Ob", "Tamar"]),
        ("rivers in the largest state", ["Ob"]),
        ("rivers in Brabant but not in Avalon", ["Tamar", "Little Ouse"]),
        ("states larger than Cascadia", ["Avalon"]),
    ],
)
def test_constraints_on_a_graph(atlas, query, ids):
    assert best(atlas.ask(query)) == set(ids)


@pytest.mark.parametrize(
    ("query", "node"),
    [
        ("rivers in Cascadai", "Tamar"),
        ("rivres in Casscadia", "Tamar"),
        ("Cascadia's river", "Tamar"),
        ("city of the UPD", "Marfan Springs"),
        ("what is saint anne bay", "Saint Anne's Bay"),
        ("PortEllen", "Port Ellen"),
        ("marfan", "Marfan Springs"),
        ("the state of marfan", "United Provinces of Dor"),
    ],
)
def test_names_as_people_type_them(atlas, query, node):
    assert best(atlas.ask(query)) == {node}


@pytest.mark.parametrize(("typed", "node"), [("XR500", "a"), ("xr 550", "b"), ("XR-550", "b")])
def test_model_numbers_with_or_without_hyphens(shop, typed, node):
    assert best(shop.ask(typed)) == {node}


def test_a_correction_is_shown_and_no_right_word_or_other_code_is_changed(shop):
    assert shop.ask("steel kettel").corrections == (("kettel", "kettle"),)
    assert shop.ask("a real stool for the XR555 kettles").corrections == ()


def test_a_learned_sense_gives_a_word_its_meaning():
    price = s.Measure(field="price")
    senses = (
        s.Sense(role="superlative", word="flagship", measure=price, high=True),
        s.Sense(role="limit", word="budget", measure=price, high=False),
    )
    ask = program(SHOP, (s.Match(method="tokens"), 20), senses=senses).ask
    assert (best(ask("flagship laptop")), best(ask("laptop on a budget of 460"))) == ({"b"}, {"a"})


@pytest.mark.parametrize("query", ["xqzvw", "?!", "laptop under $5"])
def test_nothing_matches(shop, query):
    reply = shop.ask(query)
    assert (reply.ids, reply.scores, reply.answer, reply.steps) == ((), (), "", ())


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({"price": {"$lt": 800}}, "a"),
        ({"price": {"$gte": "$800", "$lte": 1200}}, "bc"),
        ({"weight": {"$lt": "1000 g"}}, "b"),
        ({"released": {"$gt": "2020-06-01"}}, "b"),
        ({"id": ["a", "c"], "name": {"$ne": "altura k7 LAPTOP"}}, "a"),
        ({"price": 1}, ""),
    ],
)
def test_hard_filters(shop, where, ids):
    assert set(shop.ask("laptop", where=where).ids) - {"d", "e"} == set(ids)


def test_a_filter_comes_before_the_superlative_and_can_name_a_relation(atlas):
    assert atlas.ask("longest river", where={"flows_through": "Avalon"}).ids == ("Ob",)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"prise": 3}, "Did you mean 'price'"),
        ({"name": {"$lt": 3}}, "no field of numbers"),
        ({"price": {"$lt": "cheap"}}, "no number"),
        ({"price": {"$lt": "3 kg"}}, "not in a unit"),
        ({"price": {"under": 3}}, "none of"),
        ({"type": "book"}, "no node has the type"),
        ({"name": [{"a": 1}]}, "a text or a number"),
    ],
)
def test_a_bad_filter_is_explained(shop, where, message):
    with pytest.raises(ae.InputError, match=message):
        shop.ask("laptop", where=where)


WORDS = "no not t under over between and to k m kg most least est than at by the largest state"
MORE = "river rivers Ob laptop price or more with other of 's Avalon fewest number"
PIECES = [*WORDS.split(), *MORE.split(), "'", "-", "$", "5", "1,000", ".5", "+", ",", "?"]


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*PIECES, *(f"{p} " for p in PIECES * 3)]), min_size=1, max_size=12)
)
def test_any_query_is_parsed_and_its_parts_add_up_to_its_score(pieces):
    for kb in (SHOP, ATLAS):
        signals = (s.Match(method="bm25"), 5), (s.Walk(length=1), 8), (s.Closest(), 30)
        reply = program(kb, *signals).ask("".join(pieces))
        assert list(reply.scores) == sorted(reply.scores, reverse=True)
        parts = sum(step.contribution for step in reply.steps)
        assert parts == pytest.approx(reply.scores[0] if reply.ids else 0, abs=0.05)


def test_only_so_many_words_of_a_long_query_are_corrected(shop):
    rng = random.Random(0)
    words = ("kettel" + rng.choice(string.whitespace) for _ in range(2000))
    assert len(shop.ask("".join(words)).corrections) == 32
