"""The gate: a paired comparison of a proposal with the incumbent on validation examples."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from avatar_engine.core import failures, stats
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.price import FREE, Price
from avatar_engine.core.queries import units
from avatar_engine.core.record import Selection, Verdict
from avatar_engine.core.trajectory import UNSCORED, Trajectory

Run = Callable[[Policy, Sequence[Example]], list[Trajectory]]
Values = Callable[[Sequence[Example], Sequence[Trajectory]], Array]
Probe = Callable[[Policy], Mapping[str, float]]

_BEARABLE_PROBE_LOSS = 0.1
_FREE_LOOKS = (128,)
_PAID_LOOKS = (24, 64, 160, 400)
_CLEAR_LOSS = 2.5  # standard errors
_UNFIT = ("truncated", "refused")
_BEARABLE_UNFIT = 0.1
_CLEAR_SAVING = 2.0
_PROVEN_SAVING = 3.0
_LEAST_SAVING = 0.05
_LUCK = 0.15  # at most this share of searches with nothing to learn ship a change
_POWER = 0.84  # standard errors past the bar, to pass it 4 times in 5


class Gate:
    """Holds the incumbent. `examples` should be shuffled: the first few may decide alone.

    It lets small gains through, so that the search can build on them. `selection` then says
    whether they add up to more than luck. `tries` has what each candidate gained on each unit.

    With a `price`, it decides by the score less what was spent. The scores that it reports are
    still the metric's alone. With a `probe`, it refuses a gain that loses the basics.
    """

    def __init__(
        self,
        run: Run,
        values: Values,
        examples: Sequence[Example],
        start: Policy,
        margin: float,
        price: Price = FREE,
        probe: Probe = lambda policy: {},
    ) -> None:
        self._probe = probe
        self._run, self._values, self.examples, self._margin = run, values, examples, margin
        self._units, self._price = units(examples), price
        self.start, self._at_start = start, run(start, examples)
        self.incumbent, self.trajectories = start, self._at_start
        self.tries: list[tuple[float, ...]] = []

    @property
    def score(self) -> float:
        return float(self._pairs(self._at_start, self.trajectories).after.mean())

    @property
    def net_score(self) -> float:
        """The incumbent's score, less the price of what it spends."""
        scored = [each for each in self.trajectories if each.score is not None]
        return self.score - float(self._price.of(scored).mean()) if self._price else self.score

    @property
    def start_score(self) -> float:
        return float(self._pairs(self._at_start, self.trajectories).before.mean())

    def restore(self, incumbent: Policy, tries: Sequence[tuple[float, ...]]) -> None:
        """Go on from where an earlier search stood."""
        self.tries = list(tries)
        if incumbent != self.start:
            self.incumbent, self.trajectories = incumbent, self._run(incumbent, self.examples)

    def refuse(self, reason: str) -> Verdict:
        """The verdict on a candidate that is not even tried."""
        score = self.score
        return Verdict(accepted=False, reason=reason, before=score, after=score, examples=0)

    def __call__(self, candidate: Policy, simpler: bool = False) -> Verdict:
        """A `simpler` candidate has fewer rules, and need only be no worse."""
        if candidate.same_as(self.incumbent):
            return self.refuse("nothing to try")
        paid = any(t.usage.calls for t in self.trajectories)
        looks = [n for n in (_PAID_LOOKS if paid else _FREE_LOOKS) if n < len(self.examples)]
        after: list[Trajectory] = []
        for look in (*looks, len(self.examples)):
            after += self._run(candidate, self.examples[len(after) : look])
            verdict = self._verdict(after, simpler)
            if verdict is not None:
                break
        assert verdict is not None
        if verdict.accepted and (loss := self._lost_basics(candidate)):
            verdict = verdict.model_copy(update={"accepted": False, "reason": loss})
        if verdict.examples:
            gains = self._pairs(self.trajectories, after).by_unit(self._units.max() + 1)
            self.tries.append(tuple(gains.round(6).tolist()))
        if verdict.accepted:
            self.incumbent, self.trajectories = candidate, after
        return verdict

    def selection(self) -> Selection | None:
        """Whether to ship the incumbent in place of the start. None if they are the same."""
        if self.incumbent == self.start:
            return None
        pairs = self._pairs(self._at_start, self.trajectories)
        lead = stats.z_score(pairs.by_unit(self._units.max() + 1))
        lucky = stats.null_z_scores(np.array(self.tries))
        p_value = float(np.mean(lucky >= lead - 1e-4))
        shipped = not pairs.is_worse and (
            p_value < _LUCK or pairs.saving(_PROVEN_SAVING) is not None
        )
        more = None
        if not shipped and lead > 0:
            needed = max(float(np.quantile(lucky, 1 - _LUCK)), lead) + _POWER
            more = math.ceil(len(self.examples) * ((needed / lead) ** 2 - 1))
        return Selection(
            shipped=bool(shipped),
            before=float(pairs.before.mean()),
            after=float(pairs.after.mean()),
            tries=len(self.tries),
            p_value=p_value,
            more_examples=more,
        )

    @cached_property
    def _probed_at_start(self) -> Mapping[str, float]:
        return self._probe(self.start)

    def _lost_basics(self, candidate: Policy) -> str | None:
        for kind, share in self._probe(candidate).items():
            if share < (before := self._probed_at_start[kind]) - _BEARABLE_PROBE_LOSS:
                return f"it finds {share:.0%} of nodes by their {kind}, and the start {before:.0%}"
        return None

    def _verdict(self, after: Sequence[Trajectory], simpler: bool) -> Verdict | None:
        """None if it is too early to say."""
        both = list(zip(self.trajectories, after, strict=False))
        unfit = sum(old.score is not None and new.status in _UNFIT for old, new in both)
        lost = unfit > _BEARABLE_UNFIT * len(self.examples)
        if lost or not any(None not in (old.score, new.score) for old, new in both):
            reason = "the server cut or refused its prompts" if lost else "nothing was scored"
            return Verdict(accepted=False, reason=reason, before=self.score, after=0, examples=0)
        pairs = self._pairs(self.trajectories, after)
        gain, error = stats.mean_and_error(pairs.gains, pairs.units)

        def verdict(accepted: bool, reason: str) -> Verdict:
            means = {"before": float(pairs.before.mean()), "after": float(pairs.after.mean())}
            if self._price:
                reason += f"; {self._price.change(self.trajectories[: len(after)], after)}"
            return Verdict(accepted=accepted, reason=reason, examples=len(after), **means)

        if len(after) < len(self.examples):
            clear = gain < -_CLEAR_LOSS * error
            return verdict(False, "clearly worse, so dropped early") if clear else None
        if pairs.is_worse:
            return verdict(False, "worse for its cost" if self._price else "a lower score")
        if gain > self._margin * error + 1e-9:
            return verdict(True, "better for its cost" if self._price else "better")
        if gain >= -1e-12 and (saving := "rules" if simpler else pairs.saving(_CLEAR_SAVING)):
            return verdict(True, f"no worse, with fewer {saving}")
        return verdict(False, "no gain beyond noise")

    def _pairs(self, old: Sequence[Trajectory], new: Sequence[Trajectory]) -> "_Pairs":
        paired = failures.paired(self.examples[: len(new)], old[: len(new)], new)
        return _Pairs(paired, self._values, self._units[paired.positions], self._price)


class _Pairs:
    """Two policies on the same examples. `gains` are in credit: the score plus nearness, less the
    price of what was spent."""

    def __init__(self, paired: failures.Paired, values: Values, units: Array, price: Price) -> None:
        self._old, self._new, self.units = paired.before, paired.after, units
        self.before, self.after = (values(paired.examples, side) for side in (self._old, self._new))
        self.gains = self.after + _nearness(self._new) - self.before - _nearness(self._old)
        saved = self._saved(price) if price else np.zeros(len(self.gains))
        self.gains += saved
        self.is_worse = bool(self.after.sum() + saved.sum() < self.before.sum() - 1e-9)

    def _saved(self, price: Price) -> Array:
        """An episode that was cut off saved nothing, and nor did a policy that always fails."""
        saved = price.of(self._old) - price.of(self._new)
        both = zip(self._old, self._new, strict=True)
        saved[[old.status in UNSCORED or new.status in UNSCORED for old, new in both]] = 0
        return saved if any(t.score for t in self._new) else np.minimum(saved, 0)

    def by_unit(self, count: int) -> Array:
        return np.bincount(self.units, self.gains, count)

    def saving(self, errors: float) -> str | None:
        """What the new policy uses less of, by so many standard errors."""
        if not any(t.score for t in self._new):
            return None  # failing more cheaply is no progress
        for name in ("calls", "tokens"):
            was, now = (
                np.array([getattr(t.usage, name) for t in side]) for side in (self._old, self._new)
            )
            saved, error = stats.mean_and_error(was - now, self.units)
            if saved > max(_LEAST_SAVING * was.mean(), errors * error):
                return name
        return None


def _nearness(trajectories: Sequence[Trajectory]) -> Array:
    """Credit for how near the top an answer came, which is far less noisy than the score."""
    return np.array([1 / np.log2(1 + t.ranks[0]) if t.ranks else 0.0 for t in trajectories])
