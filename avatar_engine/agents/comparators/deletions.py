"""Comparators that delete: a sentence that does harm, and what no longer earns its tokens.

Both need no model of their own. They try the agent without a passage on a few training queries.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from avatar_engine.agents.comparators.editor import Editor, Passage
from avatar_engine.core import passages, text, tokens
from avatar_engine.core.playbook import Rule, Tally
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.trajectory import Case, Trajectory
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.optimizer.trial import moved, rerun, shuffled

ABLATION, PRUNING = "ablation", "pruning"

_SENTENCES_PER_EPOCH = 24
_ROUNDS = 2
_FIRST_LOOK, _SECOND_LOOK = 4, 8
_PROPOSALS = 2
_WORTH_PRUNING = 100  # tokens; fewer do not repay a validation
_NEARLY_FULL = 0.75
_PRUNING_LOOK = 12


class Ablation:
    """Leaves out each of the user's sentences in turn, and proposes that where it mends failures.

    `originals` gives the texts that the user wrote. `read_by` names those that an episode read.
    """

    def __init__(
        self,
        editor: Editor,
        originals: Callable[[Policy], dict[str, str]],
        read_by: Callable[[Policy, Trajectory], Collection[str]] | None = None,
    ) -> None:
        self._editor, self._originals, self._read_by = editor, originals, read_by

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        found = []
        for passage in self._due(epoch):
            shorter = self._editor.without(epoch.policy, passage)
            if self._editor.guard.check(shorter, epoch.policy) is None:
                tally = self._tally(epoch, shorter, passage)
                if tally and tally.net >= min(2, tally.misses):
                    found.append((tally, passage, shorter))
        found.sort(key=lambda each: -each[0].net)
        for tally, passage, shorter in found[:_PROPOSALS]:
            yield Proposal(
                shorter,
                f"Without this sentence of {passage.source}, training queries did better.",
                removed=(Rule.saying(passage.words),),
                evidence=tally,
                origin=ABLATION,
                drops_originals=True,
            )

    def _due(self, epoch: Epoch) -> Sequence[Passage]:
        """Each sentence has its turn in two epochs, and again after another was deleted."""
        current = self._editor.texts(epoch.policy)
        sentences = [
            Passage(name, sentence)
            for name, original in self._originals(epoch.policy).items()
            for sentence in dict.fromkeys(passages.sentences(original))
            if text.terms(sentence) and passages.occurs(sentence, current.get(name, ""))
        ]
        comparisons = epoch.memory.comparisons
        deleted = [c.epoch for c in comparisons if c.origin == ABLATION and c.verdict.accepted]
        turn = max(0, epoch.number - max([epoch.first_live, *(number + 1 for number in deleted)]))
        batches = math.ceil(len(sentences) / _SENTENCES_PER_EPOCH)
        if turn >= _ROUNDS * batches:
            return ()
        if batches > 1:
            sentences.sort(key=lambda each: -_suspicion(each, epoch))
        return sentences[turn % batches * _SENTENCES_PER_EPOCH :][:_SENTENCES_PER_EPOCH]

    def _tally(self, epoch: Epoch, shorter: Policy, passage: Passage) -> Tally | None:
        """None if it mends none of the first few failures."""
        misses, hits = (
            self._reading(epoch, c, passage) for c in (epoch.negatives, epoch.positives)
        )
        if not (fixes := _moved(epoch, shorter, misses[:_FIRST_LOOK], 1)):
            return None
        fixes += _moved(epoch, shorter, misses[_FIRST_LOOK:_SECOND_LOOK], 1)
        breaks = _moved(epoch, shorter, hits[:_SECOND_LOOK], -1)
        return Tally(misses=len(misses[:_SECOND_LOOK]), fixes=fixes, breaks=breaks)

    def _reading(self, epoch: Epoch, cases: Sequence[Case], passage: Passage) -> list[Case]:
        read_by = self._read_by
        kept = [
            c for c in cases if read_by is None or passage.source in read_by(epoch.policy, c[1])
        ]
        return shuffled(epoch, kept)


class Pruning:
    """Proposes to drop what was learned, as far as the training queries do as well without it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        guard, learned, policy = self._editor.guard, self._editor.learned(epoch), epoch.policy
        is_long = sum(tokens.estimate(each.words) for each in learned) >= _WORTH_PRUNING
        is_full = (guard.prompt_tokens(policy) or 0) > _NEARLY_FULL * guard.limit
        was_tried = any(
            (each.origin, each.incumbent) == (PRUNING, policy.id)
            for each in epoch.memory.comparisons
        )
        hits = shuffled(epoch, epoch.positives)[:_PRUNING_LOOK]
        if len(learned) < 2 or was_tried or not hits or not (is_long or is_full):
            return
        removed = []
        for passage in sorted(learned, key=lambda each: -len(each.words)):
            shorter = self._editor.without(policy, passage)
            if guard.check(shorter, policy) is None and not _moved(epoch, shorter, hits, -1):
                policy = shorter
                removed.append(Rule.saying(passage.words))
        if removed:
            diagnosis = "Training queries did as well without these."
            yield Proposal(policy, diagnosis, removed=tuple(removed), origin=PRUNING)


def _moved(epoch: Epoch, policy: Policy, cases: Sequence[Case], direction: int) -> int:
    """How many of the cases score higher under another policy, or with a direction of -1, lower."""
    return len(moved(rerun(epoch, policy, cases), direction))


def _suspicion(passage: Passage, epoch: Epoch) -> float:
    """How much more its words show in the failures than in the successes."""
    terms = set(text.terms(passage.words))

    def share(cases: Sequence[Case]) -> float:
        said = (
            f"{t.query} {t.answer} {[(s.tool, s.arguments) for s in t.steps]}" for _, t in cases
        )
        shared = [len(terms.intersection(text.terms(each))) / len(terms) for each in said]
        return sum(shared) / max(1, len(shared))

    return share(epoch.negatives) - share(epoch.positives)
