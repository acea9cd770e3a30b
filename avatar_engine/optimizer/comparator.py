"""The comparator: from an epoch's successes and failures to proposals."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from avatar_engine.core.errors import AvatarError, InputError, described, suggest, users_frame
from avatar_engine.core.example import Example
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Comparison
from avatar_engine.core.trajectory import Case, Trajectory, success_bar
from avatar_engine.data.task import Task
from avatar_engine.models.chat import Request
from avatar_engine.models.model import Model
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.guards import Guard
from avatar_engine.optimizer.recorder import RunRecorder

_CHANCES = 2


@dataclass(frozen=True)
class Memory:
    """AvaTaR's memory bank. `best` has the policies that passed the gate, the incumbent first."""

    best: Sequence[Policy]
    comparisons: Sequence[Comparison] = ()

    def failed(self) -> set[str]:
        """The rules not to propose. A refused one gets one more chance, under a new incumbent."""
        refused_under = defaultdict(set)
        for comparison in self.comparisons:
            for rule in () if comparison.verdict.accepted else comparison.added:
                refused_under[rule.id].add(comparison.incumbent)
        current = self.best[0].id
        return {
            rule
            for rule, incumbents in refused_under.items()
            if current in incumbents or len(incumbents) >= _CHANCES
        }


class Trials(NamedTuple):
    """The training examples, and a way to run any policy on some of them."""

    examples: Sequence[Example] = ()
    run: Callable[[Policy, Sequence[Example]], list[Trajectory]] = lambda policy, examples: []


@dataclass(frozen=True)
class Epoch:
    """What a comparator is given. A case is an example and its trajectory.

    Every case comes from the training split. One with no score is on neither side. `comments` are
    served queries, none of them held out, on whose answers users commented. An epoch before the
    `first_live` one is made of logged cases instead, none of them held out.
    """

    number: int
    cases: Sequence[Case]
    memory: Memory
    rng: np.random.Generator
    comments: Sequence[Case] = ()
    model: Model | None = field(default=None, repr=False)
    count_evidence: Callable[["Epoch"], Sequence[str]] = field(default=lambda _: (), repr=False)
    trials: Trials = field(default=Trials(), repr=False)
    first_live: int = 1

    @property
    def policy(self) -> Policy:
        """The incumbent, which made these trajectories."""
        return self.memory.best[0]

    @cached_property
    def bar(self) -> float:
        """The least score of a success in this epoch."""
        return success_bar(trajectory.score for _, trajectory in self.cases)

    @property
    def positives(self) -> list[Case]:
        return [case for case in self.cases if case[1].succeeded(self.bar)]

    @property
    def negatives(self) -> list[Case]:
        scored = (case for case in self.cases if case[1].score is not None)
        return [case for case in scored if not case[1].succeeded(self.bar)]

    @cached_property
    def evidence(self) -> Sequence[str]:
        """What counting shows about the failures, in sentences."""
        return self.count_evidence(self)

    def some(self, cases: Sequence[Case], count: int) -> list[Case]:
        return [cases[n] for n in self.rng.permutation(len(cases))[:count]]

    def can_try(self, example: Example) -> bool:
        """Whether it is one of the task's training examples, and not a served or logged query."""
        return self._training.get(example.id) == example

    def trial(self, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        """A policy's scored trajectories on training examples, to try an idea before the gate."""
        if not all(map(self.can_try, examples)):
            raise InputError("a comparator can try a policy on training examples alone.")
        return self.trials.run(policy, examples) if examples else []

    @cached_property
    def _training(self) -> dict[str, Example]:
        return {example.id: example for example in self.trials.examples}

    def ask(self, prompt: str) -> str:
        """The comparator model's reply, within the run's budget and reply cache."""
        if self.model is None:
            raise InputError("this comparator needs a model. Give one with comparator_model.")
        return self.model(Request.of(prompt, sample=self.number)).text


class Comparator(Protocol):
    def __call__(self, epoch: Epoch, /) -> Iterable[Proposal | Policy]:
        """Proposals, most promising first. The loop stops asking once one is accepted."""


@dataclass(frozen=True)
class SearchContext:
    """What an actor's own comparators are made from. The `advisor` is the comparator's model."""

    task: Task
    guard: Guard
    advisor: Advisor | None
    recorder: RunRecorder


def on_failures(comparator: Comparator) -> Comparator:
    """For a comparator that has nothing to say about an epoch with no failure."""
    return lambda epoch: comparator(epoch) if epoch.negatives else ()


def proposals_of(comparators: Sequence[Comparator], epoch: Epoch) -> Iterator[Proposal]:
    """Each comparator's in turn, as children of the incumbent."""
    for comparator in comparators:
        name = getattr(comparator, "__name__", type(comparator).__name__)
        try:
            given: Any = comparator(epoch) or ()
            for each in given if _is_several(given) else [given]:
                yield _completed(each, epoch.policy, name)
        except Exception as error:
            if isinstance(error, AvatarError | OSError | MemoryError) or not users_frame(error):
                raise
            raise InputError(f"the comparator {name} failed: {described(error)}") from error


def _is_several(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, Policy | str | dict)


def _completed(given: object, incumbent: Policy, comparator: str) -> Proposal:
    """Fill in what a comparator left unsaid about its change."""
    proposal = Proposal(given) if isinstance(given, Policy) else given
    if not (isinstance(proposal, Proposal) and isinstance(proposal.policy, Policy)):
        raise InputError(
            f"the comparator {comparator} gave a {type(given).__name__}. It must yield a Proposal "
            "or a Policy, such as epoch.policy.but(instructions=...)."
        )
    policy, proposal = proposal.policy, replace(proposal, origin=proposal.origin or comparator)
    if policy.same_as(incumbent):
        return replace(proposal, policy=incumbent)
    if not (proposal.added or proposal.removed):
        near = {name: suggest(name, incumbent) for name in policy if name not in incumbent}
        slips = (f"The component {name!r} is new.{hint}" for name, hint in near.items() if hint)
        proposal = replace(proposal, notes=(*proposal.notes, *slips))
        old, new = incumbent.playbook, policy.playbook
        was, now = ({(rule.id, rule.text) for rule in rules} for rules in (old, new))
        added: tuple[Rule, ...] = tuple(rule for rule in new if (rule.id, rule.text) not in was)
        removed = tuple(rule for rule in old if (rule.id, rule.text) not in now)
        proposal = replace(proposal, added=added, removed=removed)
    return replace(proposal, policy=policy.child_of(incumbent))
