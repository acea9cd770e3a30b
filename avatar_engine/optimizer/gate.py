"""The gate: a paired comparison of a proposal with the incumbent on validation examples."""

from collections.abc import Callable, Sequence

import numpy as np

from avatar_engine.actors.rollouts import scores
from avatar_engine.core.comparison import Verdict
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Trajectory

Run = Callable[[Policy, Sequence[Example]], list[Trajectory]]

_FIRST_LOOK = 128
_CLEAR_LOSS = 2.5  # standard errors


class Gate:
    """Holds the incumbent. `examples` should be shuffled: the first few may decide alone."""

    def __init__(
        self,
        run: Run,
        examples: Sequence[Example],
        incumbent: Policy,
        trajectories: Sequence[Trajectory],
        margin: float,
    ) -> None:
        self._run, self._examples, self._margin = run, examples, margin
        self.incumbent, self._trajectories = incumbent, list(trajectories)

    def __call__(self, candidate: Policy) -> Verdict:
        after = self._run(candidate, self._examples[:_FIRST_LOOK])
        gain, error = self._gain(after)
        if len(after) < len(self._examples) and gain < -_CLEAR_LOSS * error:
            return self._verdict(after, False, "clearly worse, so dropped early")
        after += self._run(candidate, self._examples[_FIRST_LOOK:])
        gain, error = self._gain(after)
        if sum(scores(after)) < sum(scores(self._trajectories)) - 1e-9:
            return self._verdict(after, False, "a lower score")
        if gain > self._margin * error + 1e-9:
            verdict = self._verdict(after, True, "better")
        elif gain >= 0 and len(candidate.playbook) < len(self.incumbent.playbook):
            verdict = self._verdict(after, True, "no worse, with fewer rules")
        else:
            return self._verdict(after, False, "no gain beyond noise")
        self.incumbent, self._trajectories = candidate, after
        return verdict

    def _gain(self, after: Sequence[Trajectory]) -> tuple[float, float]:
        delta = _credit(after) - _credit(self._trajectories[: len(after)])
        return float(delta.mean()), float(delta.std() / np.sqrt(len(delta)))

    def _verdict(self, after: Sequence[Trajectory], accepted: bool, reason: str) -> Verdict:
        before = self._trajectories[: len(after)]
        return Verdict(
            accepted=accepted,
            reason=reason,
            before=float(np.mean(scores(before))),
            after=float(np.mean(scores(after))),
            examples=len(after),
        )


def _credit(trajectories: Sequence[Trajectory]) -> Array:
    """The score, plus credit for how near the top an answer came, which is far less noisy."""
    nearness = [1 / np.log2(1 + t.ranks[0]) if t.ranks else 0.0 for t in trajectories]
    return np.add(scores(trajectories), nearness)
