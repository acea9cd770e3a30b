"""Where RL spends its rollouts and gradients, and where SMART puts its threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from avatar_engine.core.trajectory import Step, Trajectory, transcript
from avatar_engine.models.chat import Sampled
from avatar_engine.train import adaptive, rewards
from avatar_engine.train.smart import lowest_free_threshold


@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, 0.9, 1])), min_size=2, max_size=16)
)
def test_thinning_keeps_few_rollouts_and_each_sides_whole_advantage(group):
    gains = rewards.advantages(np.array([reward for _, reward in group], dtype=float))
    kept = adaptive.thinned([[Sampled([], [token])] for token, _ in group], gains)
    assert len(kept) <= 6
    assert sum(gain for _, gain in kept if gain > 0) == pytest.approx(gains[gains > 0].sum())
    assert sum(gain for _, gain in kept) == pytest.approx(0, abs=1e-6)


def test_a_miss_is_blamed_up_to_its_first_failed_call():
    steps = [Step("", "f", {}, "x"), *[Step("", "f", {}, "Error", error="exception")] * 2]
    turns = [Sampled([], [n]) for n in range(4)]
    for made, blamed in ((steps, 2), (steps[:1] * 3, 4)):
        miss = Trajectory(messages=transcript("q", made, "no"))
        assert adaptive.to_blame(turns, miss) == turns[:blamed]


def test_a_question_that_taught_nothing_is_seldom_drawn_again():
    chances = [adaptive.next_chance(0.3, differed) for differed in (True, False)]
    rng = np.random.default_rng(0)
    assert 0 < sum(adaptive.drawn(chances, 1, rng) == [1] for _ in range(300)) < 20


@pytest.mark.parametrize(
    ("losses", "threshold"),
    [
        ([(0.9, 0), (0.7, 0), (0.5, 1), (0.3, 0)], 0.6),
        ([(0.9, 1), (0.7, -1), (0.5, 1)], 0.6),
        ([(0.9, 0), (0.9, 1), (0.1, 0)], None),
        ([(0.8, 0)], 0.4),
        ([], None),
    ],
)
def test_smarts_threshold_is_the_lowest_that_loses_nothing(losses, threshold):
    assert lowest_free_threshold(losses) == pytest.approx(threshold)
