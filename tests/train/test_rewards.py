"""The arithmetic of RL, and the compact protocol."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from avatar_engine.core import patterns
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Step, Trajectory, messages_of
from avatar_engine.models import parsing, prompts
from avatar_engine.models.chat import Reply, Sampled
from avatar_engine.tools.tool import Tool
from avatar_engine.train import rewards
from avatar_engine.train.groups import fork_chance
from avatar_engine.train.pareto import pareto_select


def done(score, calls=1, length=10, status="ok", error=None):
    steps = tuple(Step("", "t", {"n": n}, "", error=error) for n in range(calls))
    return Trajectory("q", (), "a", messages_of(steps), status, score=score, output_tokens=length)


def test_the_reward_is_et_agents():
    group = [done(1, 1, 10), done(1, 3, 30), done(0.5, 2, 20), done(0, 2, 20, "format_error")]
    z = 10 / math.sqrt(50)

    def f(sigma, delta):
        return 2 / (1 + math.exp(sigma * delta))

    wanted = [f(0.1, -1) * f(0.2, -z), f(0.1, 1) * f(0.2, z), 0.5, -1]
    assert rewards.shaped(group, 0.1, 0.2) == pytest.approx(wanted)
    assert rewards.shaped(group, 0, 0).tolist() == [1, 1, 0.5, -1]
    assert rewards.shaped(
        [done(1, error="malformed"), done(1, error="exception")], 1, 1
    ).tolist() == [0, 1]


def test_a_missing_reward_is_left_out():
    found = rewards.shaped([done(1), done(1), done(None, 5, 99, "outage")], 0.1, 0.1)
    assert found[:2].tolist() == [1, 1]
    assert rewards.advantages(found).tolist() == [0, 0, 0]
    half = math.sqrt(0.5)
    assert rewards.advantages(np.array([1, np.nan, 0])) == pytest.approx([half, 0, -half], 1e-4)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.5, 1, None]), st.integers(0, 9), st.integers(0, 5000)),
        min_size=1,
    )
)
def test_advantages_are_finite_and_sum_to_nothing(rollouts):
    found = rewards.shaped([done(*each) for each in rollouts], 10, 10)
    gains = rewards.advantages(found)
    assert abs(gains.sum()) < 1e-6
    assert all(gain == 0 for gain, each in zip(gains, rollouts, strict=True) if each[0] is None)
    assert not (found < 0).any() and not (found > 4).any()


def test_pareto_takes_whole_fronts_then_the_least_crowded():
    second = [(0, 3), (1, 2.9), (1.1, 2.8), (2.5, 1), (3, 0)]
    spreads = np.array([*second, (4, 4), (0, 0), (0.5, 0.5)])
    assert pareto_select(spreads, 1) == [5]
    assert sorted(pareto_select(spreads, 4)) == [0, 3, 4, 5]
    assert sorted(pareto_select(spreads, 99)) == [0, 1, 2, 3, 4, 5, 7]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1), st.integers(1, 9))
def test_no_question_left_out_dominates_a_chosen_one(points, most):
    spreads = np.array(points, dtype=float)
    chosen = pareto_select(spreads, most)
    assert len(set(chosen)) == min(most, sum(map(any, points)))
    for other in np.delete(spreads, chosen, axis=0):
        assert not any((other >= own).all() and (other > own).any() for own in spreads[chosen])


def test_a_fork_follows_the_entropy_after_the_latest_result():
    def chance(*entropies):
        return fork_chance([Sampled([], [], entropy=each) for each in entropies])

    assert chance(1, 9, 2) == pytest.approx(0.7)
    assert (chance(0, 9), chance(9, 0), chance(None, None)) == (1, 0, 0.5)


@given(st.lists(st.floats(0.1, 3), min_size=1, max_size=8), st.floats(0, 5000), st.floats(0, 200))
def test_a_stage_leaves_time_for_its_verdict(weights, left, verdict):
    from avatar_engine.train.schedule import allowance

    assert allowance(weights, left, verdict) <= left - verdict + 1e-6
    assert allowance(weights, math.inf, verdict) == math.inf
    assert (allowance([3, 1], 420, 10), allowance([3, 1], 50, 10)) == (300, 40)


def find(name: str, limit: int = 3, tags: list[str] | None = None) -> str:
    """Find."""


TOOLS = [Tool(find).schema()]
VALUES = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5
)


@given(st.dictionaries(st.sampled_from(["name", "limit", "tags"]), VALUES))
def test_a_compact_call_reads_back_as_it_was_written(arguments):
    from avatar_engine.models.chat import Request

    call = {"function": {"name": "find", "arguments": json.dumps(arguments)}}
    history = [{"role": "assistant", "content": "Let me see.", "tool_calls": [call]}]
    written = prompts.flatten_compact(Request(history, TOOLS)).messages[-1]["content"]
    reply = parsing.parse_compact(Reply(written + "\nmade-up result"), TOOLS)
    assert (reply.text, json.loads(reply.calls[0].arguments)) == ("Let me see.", arguments)


@given(st.text('find("a=1,) \n[]{}'))
def test_any_text_is_an_answer_or_one_call(text):
    reply = parsing.parse_compact(Reply(f"find({text}"), TOOLS)
    assert [call.name for call in reply.calls] == ["find"]
    assert not parsing.parse_compact(Reply(f"other({text}".replace("find", "")), TOOLS).calls


def test_error_patterns_and_behaviour():
    def step(label, source, error=None):
        return Step("", "follow", {"nodes": source}, f"{label}\nx{source}", error=error)

    steps = (
        step("#1", "a"),
        step("#2", "b"),
        step("", "c", "exception"),
        step("#3", "#1"),
        step("#4", "#1"),
    )
    right = Trajectory("q", (), "", messages_of(steps), score=1, output_tokens=50)
    found = patterns.labelled(Example("1", "q", ("n",)), right, "#3", True)
    assert [s.pattern for s in found.steps] == [
        None,
        "redundant_call",
        "aborted_execution",
        None,
        "redundant_call",
    ]
    assert list(patterns.measures(found).values()) == [0.2, 0, 1, 20]
    for answer, pattern in (("xa", "erroneous_reasoning"), ("elsewhere", "insufficient_calls")):
        wrong = Trajectory("q", (), "no", messages_of(steps[:1]), score=0)
        found = patterns.labelled(Example("1", "q", answer=answer), wrong, "no", True)
        assert found.pattern == found.steps[0].pattern == pattern
