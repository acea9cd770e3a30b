"""Counted evidence for agents: what separates success from failure, and on which queries.

The trajectories are split by each habit (habits.py), over all queries and over those with each
common word. A split is a finding if the difference in mean score stands out more than the best of
so many splits would by chance. Recurring faults, overlooked labels and untried tools are findings
too.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS

from avatar_engine.agents.comparators.habits import BE_BRIEF, Habit, habits, recurring_faults, using
from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.playbook import Contrast, Rule, Tally
from avatar_engine.core.trajectory import Case, Trajectory, success_bar
from avatar_engine.models.embedding import unit

_MIN_CASES = 2
_MIN_QUERIES = 3
_MAX_WORDS = 200
_MAX_HABITS = 200
_MAX_OVERLAP = 0.8
_MIN_VARIATION = 0.1
_ROUNDING_ERROR = 1e-9  # equal scores such as 0.2 need not have a spread of exactly 0
_FUNCTION_WORDS = frozenset(STOPWORDS_EN_PLUS) - {"who", "when", "where", "why", "how", "not"}


class Claim(NamedTuple):
    """Among the queries that say `word`, if any, those with the habit do `better`, or worse.

    With no habit, it is about the word itself.
    """

    word: str
    habit: Habit | None
    better: bool


@dataclass(frozen=True)
class Finding:
    """A rule that the counts suggest. `misses` marks the failed trajectories that it bears on."""

    rule: Rule
    strength: float
    misses: Array
    claim: Claim | None = None


class Findings:
    """The findings in some cases.

    `tools` has each one's description, and `labelled` says that the answers are class labels.
    `habits_of` can see more than a rule could ask for. `bar` is the least score of a success, by
    default that of these cases.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        tools: Mapping[str, str],
        labelled: bool = False,
        habits_of: Callable[[Trajectory, Sequence[str]], set[Habit]] = habits,
        bar: float | None = None,
    ) -> None:
        self._cases = [case for case in cases if case[1].score is not None]
        self._tools, self._labelled = tools, labelled
        self._scores = np.array([trajectory.score for _, trajectory in self._cases], dtype=float)
        self._bar = success_bar(self._scores.tolist()) if bar is None else bar
        self._missed = np.array([not each.succeeded(self._bar) for _, each in self._cases], bool)
        self._all = np.ones(len(self._cases), bool)
        self._habits = [habits_of(trajectory, list(tools)) for _, trajectory in self._cases]
        self._masks: dict[Habit, Array] = {}
        self._words = self._common_words()

    def claims(self) -> list[Finding]:
        """The findings that other trajectories could bear out or not."""
        return [*self._habit_findings(), *self._word_findings()]

    def sides(self, claim: Claim) -> tuple[Array, Array]:
        """The trajectories that should do better by a claim, and those that should do worse."""
        word, habit = text.stem(claim.word), claim.habit
        says = np.array([not word or word in own for own in self._stems])
        scope, has = (says, self._having(habit)) if habit else (self._all, says)
        scope = scope & self._having(habit.within) if habit and habit.within else scope
        return scope & (has == claim.better), scope & (has != claim.better)

    def contrast(self, kept: Array, broken: Array) -> Contrast:
        """The size and mean score of the trajectories that keep a rule, and that break it."""
        return Contrast(
            kept=int(kept.sum()),
            kept_score=round(float(self._scores[kept].mean()), 3) if kept.any() else 0.0,
            broken=int(broken.sum()),
            broken_score=round(float(self._scores[broken].mean()), 3),
        )

    @cached_property
    def _stems(self) -> list[set[str]]:
        return [set(map(text.stem, text.words(example.text))) for example, _ in self._cases]

    def best(self, taken: set[str], count: int) -> list[Rule]:
        """The strongest findings whose ids are not taken, each about misses of its own."""
        found = [
            *self._habit_findings(),
            *self._faults(),
            *self._label_findings(),
            *self._untried_tools(),
        ]
        chosen, covered = [], ~self._all
        for finding in sorted(found, key=lambda f: (-round(f.strength, 6), f.rule.text)):
            misses = finding.misses.sum()
            if (
                finding.rule.id not in taken
                and (finding.misses & covered).sum() < _MAX_OVERLAP * misses
            ):
                chosen.append(finding.rule)
                covered = covered | finding.misses
        return chosen[:count]

    def summary(self) -> list[str]:
        """Plain counts, for a model to read."""
        ends = Counter(
            trajectory.status for _, trajectory in self._cases if trajectory.status != "ok"
        )
        lines = [f"{count} ended with {status}." for status, count in ends.most_common()]
        for name in self._tools:
            used, failed = self._having(using(name)), self._having(Habit(None, None, using(name)))
            line = f"`{name}` was called for {used.sum()} queries"
            if used.any():
                misses = np.sum(used & self._missed)
                line += f", {misses} of them misses and {failed.sum()} with errors"
            lines.append(f"{line}.")
        fired = [
            {each.trigger for each in trajectory.interventions} for _, trajectory in self._cases
        ]
        for trigger in sorted(set().union(*fired)):
            on = np.array([trigger in own for own in fired])
            misses = np.sum(on & self._missed)
            lines.append(
                f"The supervisor's `{trigger}` fired for {on.sum()}, {misses} of them misses."
            )
        return lines

    def _habit_findings(self) -> Iterator[Finding]:
        """Each habit under each word. The more that were looked at, the more one must stand out."""
        counts = Counter(habit for own in self._habits for habit in own)
        common = sorted(
            (h for h, n in counts.items() if n >= _MIN_CASES), key=lambda h: (-counts[h], str(h))
        )
        common = common[:_MAX_HABITS]
        for word, holds in (("", self._all), *self._words.items()):
            penalty = 0.5 * (1 + np.log(max(1, len(common) * (len(self._words) if word else 1))))
            for habit in common:
                scope = holds & self._having(habit.within) if habit.within else holds
                has, lacks = scope & self._having(habit), scope & ~self._having(habit)
                z = self._z_score(has, lacks)
                advice = habit.do if z > 0 else habit.avoid
                if (
                    advice
                    and (strength := z**2 / 2 - penalty) > 0
                    and self._varies_among_similar(habit, scope)
                ):
                    kept, broken = (has, lacks) if z > 0 else (lacks, has)
                    # Of two rules that fit alike, the one that says what to do is clearer.
                    strength += 0.01 * (z > 0) + 0.01 * (habit.within is None)
                    found = self._finding(_rule_text(word, advice), kept, broken, strength)
                    yield replace(found, claim=Claim(word, habit, z > 0))

    def _word_findings(self) -> Iterator[Finding]:
        """Words whose queries fail more often than the others."""
        for word, holds in self._words.items():
            z = self._z_score(~holds, holds)
            if z > 0 and (strength := z**2 / 2 - 0.5 * (1 + np.log(len(self._words)))) > 0:
                advice = f'Queries that say "{word}" fail more often.'
                found = self._finding(advice, ~holds, holds, strength)
                yield replace(found, claim=Claim(word, None, False))

    def _faults(self) -> Iterator[Finding]:
        """What is wrong on its face, unless the trajectories without it did no better.

        A wordy answer is its own evidence: the right one is in it.
        """
        for advice, seen in recurring_faults(self._cases, list(self._tools), self._bar):
            broken = np.isin(np.arange(len(self._cases)), seen)
            strength = float(np.log(np.sum(broken & self._missed)))
            if broken.all() or self._scores[~broken].mean() > self._scores[broken].mean():
                yield self._finding(_rule_text("", advice), ~broken, broken, strength)
            elif advice == BE_BRIEF:
                tally = Tally(misses=int(self._missed.sum()), fixes=len(seen), breaks=0)
                yield Finding(Rule.saying(_rule_text("", advice), tally), strength, broken)

    def _label_findings(self) -> Iterator[Finding]:
        """With class labels: words that all but decide the label, and that the model overlooks."""
        labels = np.array([example.answer or "" for example, _ in self._cases])
        for word, holds in self._words.items() if self._labelled else ():
            [(label, count)] = Counter(labels[holds].tolist()).most_common(1)
            missed = holds & self._missed & (labels == label)
            surprise = -count * np.log(np.mean(labels == label)) - 0.5 * np.log(len(self._words))
            if count >= 0.9 * holds.sum() and missed.sum() >= _MIN_CASES and surprise > 0:
                advice = _rule_text(word, f"the answer is usually {label}")
                yield self._finding(
                    advice, holds & ~self._missed, missed, surprise * missed.sum() / count
                )

    def _untried_tools(self) -> Iterator[Finding]:
        """Tools that were never tried on a kind of query that mostly fails. These rank last."""
        for name, description in self._tools.items():
            about = set(text.terms(f"{text.spoken(name)} {description}"))
            used = self._having(using(name))
            for word, holds in (("", self._all), *self._words.items()):
                missed, fits = holds & self._missed, text.stem(word) in about
                stands_out = (
                    self._z_score(~holds, holds) > 2.3 and missed.sum() >= 0.8 * holds.sum()
                )
                if (
                    missed.sum() >= _MIN_CASES
                    and not (used & holds).any()
                    and (not word or stands_out)
                ):
                    strength = (missed.sum() ** 2 / holds.sum()) / len(holds) + fits - 3
                    yield self._finding(
                        _rule_text(word, f"call `{name}`"), ~self._all, holds, strength
                    )

    def _finding(self, advice: str, kept: Array, broken: Array, strength: float) -> Finding:
        rule = Rule.saying(advice, self.contrast(kept, broken))
        return Finding(rule, float(strength), broken & self._missed)

    def _z_score(self, first: Array, second: Array) -> float:
        """The difference between two groups' mean scores, in standard errors."""
        a, b = self._scores[first], self._scores[second]
        if min(len(a), len(b)) < _MIN_CASES:
            return 0.0
        if (spread := self._scores[first | second].std()) < _ROUNDING_ERROR:
            return 0.0
        return float((a.mean() - b.mean()) / (spread * np.sqrt(1 / len(a) + 1 / len(b))))

    def _varies_among_similar(self, habit: Habit, scope: Array) -> bool:
        """Whether like queries differ in the habit. If they never do, its contrast is only that
        of easy kinds of query with hard ones."""
        has = self._having(habit)[scope].astype(float)
        similarity = self._similarity[np.ix_(scope, scope)]
        nearest = similarity >= similarity.max(axis=1, keepdims=True) - 1e-9
        expected = nearest @ has / nearest.sum(axis=1)
        return bool(np.mean((has - expected) ** 2) > _MIN_VARIATION * has.var())

    @cached_property
    def _similarity(self) -> Array:
        """The cosine of each two queries' common words; -1 for a query with itself."""
        words = unit(np.array([self._all, *self._words.values()], np.float32).T)
        return (words @ words.T).round(4) - 2 * np.eye(len(words))

    def _having(self, habit: Habit) -> Array:
        if habit not in self._masks:
            self._masks[habit] = np.array([habit in own for own in self._habits])
        return self._masks[habit]

    def _common_words(self) -> dict[str, Array]:
        spelled: dict[str, str] = {}
        stems = []
        for example, _ in self._cases:
            words = [w for w in text.words(example.text) if w not in _FUNCTION_WORDS]
            stems.append({spelled.setdefault(text.stem(word), word) for word in words})
        counts = Counter(word for own in stems for word in sorted(own))
        usable = [
            w for w, n in counts.most_common() if _MIN_QUERIES <= n <= len(stems) - _MIN_CASES
        ]
        return {word: np.array([word in own for own in stems]) for word in usable[:_MAX_WORDS]}


def _rule_text(word: str, advice: str) -> str:
    return (
        f'When the query says "{word}", {advice}.' if word else f"{advice[0].upper()}{advice[1:]}."
    )
