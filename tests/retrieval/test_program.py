"""What programs mean, with weights set by the test."""

import itertools

import numpy as np
import pytest
from conftest import acting
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from avatar_engine import KnowledgeBase, Node
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import Answered, policy_for
from avatar_engine.retrieval.knowledge.sparse import above_cutoff
from avatar_engine.retrieval.parsing.parser import Parser
from avatar_engine.retrieval.program.cues import CueMatcher, CueWeights

SPOUSE, PARENT = s.Hop(relation="spouse"), s.Hop(relation="parent")
FAMILY = KnowledgeBase(
    [
        Node(name.lower(), name=name, fields={"age": str(age)})
        for name, age in [("Ada", 30), ("Ben", 31), ("Cy", 60), ("Di", 99), ("Ed", 62), ("Flo", 5)]
    ],
    [
        ("ada", "spouse", "ben"),
        ("ben", "parent", "cy"),
        ("ada", "parent", "di"),
        ("di", "spouse", "ed"),
        ("flo", "parent", "cy"),
        ("flo", "parent", "di"),
    ],
)


def actor(*signals, answered=()):
    program = [
        s.Signal(recipe=r, weight=w, when=when[0] if when else None) for r, w, *when in signals
    ]
    return acting(policy_for(program).but(answered=answered), FAMILY)


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("Ada's darling", "Ben"),
        ("Ada's darling's folks", "Cy"),
        ("the folks of Ada's darling", "Cy"),
        ("the folks of the darling of Ada", "Cy"),
        ("the darling of Ada's folks", "Ed"),
    ],
)
def test_cues_are_followed_in_reading_order(query, answer):
    cues = [(s.Cue(word="darling", hop=SPOUSE), 9), (s.Cue(word="folks", hop=PARENT), 9)]
    assert actor((s.Walk(length=1), 2), (s.Walk(length=2), -2), *cues).ask(query).answer == answer


def test_entities_add_up_and_the_steps_add_up_to_the_score():
    children = s.Path(hops=(s.Hop(relation="parent", inverse=True),))
    done = actor((children, 10), (s.Amount(field="age"), 1)).ask("child of Cy and Di")
    assert done.ids[:3] == ("flo", "ben", "ada")
    parts = [step.contribution for step in done.steps]
    assert parts == pytest.approx([np.log1p(np.exp(10 - 4))] * 2 + [1 / 12 - 0.5], abs=1e-4)


def test_two_spellings_of_a_cue_are_one_signal():
    cues = [(s.Cue(word="weds", hop=SPOUSE), 8), (s.Cue(word="Wed", hop=SPOUSE), 1)]
    with pytest.raises(ValueError, match="same recipe"):
        actor(*cues).ask("Who weds Ada?")


def test_a_condition_switches_a_signal_on():
    youngest = (s.Amount(field="age"), -2, s.Condition(test="says", value="babies"))
    ask = actor((s.Amount(field="age"), 1), youngest).ask
    assert [ask(query).answer for query in ("anyone", "the BABY")] == ["Di", "Flo"]


def test_a_spread_starts_from_text_matches():
    spread = s.Spread(source=s.Match(method="bm25", field="age"), hops=(SPOUSE,))
    assert actor((spread, 1)).ask("married to the one who is 99").answer == "Ed"


def test_a_query_does_not_draw_on_its_own_demo():
    answered = (
        Answered(query="who sings", answer_ids=("ed",)),
        Answered(query="x", answer_ids=("cy",)),
    )
    ask = actor((s.Prior(of="similar_words"), 1), answered=answered).ask
    assert ask("so who sings").answer == "Ed"
    assert ask("who sings").steps == ()


def test_the_type_that_the_query_names_first():
    kb = KnowledgeBase([Node("d", "drug"), Node("g", "gene/protein")])
    ask = acting(policy_for([s.Signal(recipe=s.OfType())]), kb).ask
    assert ask("which proteins does this drug bind").ids[0] == "g"
    assert ask("which drugs bind this protein").ids[0] == "d"


def test_ties_go_to_the_lowest_id():
    kb = KnowledgeBase([Node(i, text="same") for i in ("b", "10", "9", "a")])
    tied = acting(policy_for([s.Signal(recipe=s.Match(method="bm25"))]), kb).ask("same")
    assert tied.ids == ("9", "10", "a", "b")


@given(
    arrays("f4", (5, 5), elements=st.integers(0, 4)),
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
)
def test_alignment_is_the_best_one_that_keeps_order(table, labels):
    matcher = CueMatcher(FAMILY, Parser(FAMILY, None, None)(["Ada one two three four"]))
    table[0], table[:, -1] = 0, 0
    padded = np.array([[*labels, -1, -1][:3]])
    found = matcher.align(CueWeights(table, np.zeros((1, 4))), np.array([0]), padded)
    best = max(
        sum(table[word, labels[hop]] for word, hop in zip(words, hops, strict=True))
        for count in range(len(labels) + 1)
        for words in itertools.combinations(range(1, 5), count)
        for hops in itertools.combinations(range(len(labels)), count)
    )
    used = found.places[found.places >= 0].tolist()
    assert found.gains.sum() == best
    assert used == sorted(set(used))


@given(arrays("f4", st.tuples(st.integers(1, 3), st.integers(4, 200)), elements=st.integers(0, 30)))
def test_the_cutoff_keeps_those_above_the_fourth_best(scores):
    row, column, floor = above_cutoff(scores, 3)
    fourth = np.sort(scores, axis=1)[:, -4]
    assert set(zip(row, column, strict=True)) == set(
        map(tuple, np.argwhere(scores > fourth[:, None]))
    )
    assert (floor == fourth[row]).all()
