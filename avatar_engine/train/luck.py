"""Telling a success that its calls earned from one that was a guess, or came from memory.

A student that learns from those learns to guess.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from avatar_engine.agents.comparators import content
from avatar_engine.core import matching
from avatar_engine.core.example import Example
from avatar_engine.core.patterns import unlabelled
from avatar_engine.core.trajectory import Step

Sign = Literal["unshown", "buried", "foreknown", "unasked"]
Success = tuple[Example, Sequence[Step]]

_FEWEST = 10  # solved queries, to tell what is usual
_RARE = 0.25
_CONSTANT, _LEAST_CONSTANT = 0.05, 5  # the share and number of queries that use a value


class Luck:
    """A sign of luck counts only if it is rare among the task's `successes`.

    So where answers are worked out from results, or searches are freely worded, that is no sign.
    """

    def __init__(self, successes: Sequence[Success]) -> None:
        queries = len({example.id for example, _ in successes})
        uses = Counter(
            x for _, x in {(e.id, x) for e, steps in successes for x in _unasked(e, steps)}
        )
        least = max(_LEAST_CONSTANT, _CONSTANT * queries)
        self._constants = {value for value, count in uses.items() if count >= least}
        seen = Counter(sign for success in successes for sign in self._signs(*success))
        self._is_known = queries >= _FEWEST
        self._usual = {sign for sign, count in seen.items() if count > _RARE * len(successes)}

    def __call__(self, example: Example, steps: Sequence[Step]) -> bool:
        """Whether a success with these steps was lucky."""
        return self._is_known and not self._usual.issuperset(self._signs(example, steps))

    @property
    def expects_answers_shown(self) -> bool:
        return self._is_known and "unshown" not in self._usual

    def _signs(self, example: Example, steps: Sequence[Step]) -> Iterator[Sign]:
        if is_unshown(example, steps):
            yield "unshown"
        elif is_buried(example, steps):
            yield "buried"
        if is_foreknown(example, steps):
            yield "foreknown"
        if not self._constants.issuperset(_unasked(example, steps)):
            yield "unasked"


def is_unshown(example: Example, steps: Sequence[Step]) -> bool:
    """Whether the results lack some part of the answer."""
    shown = content.tokens(" ".join(step.given for step in steps if not step.error))
    wanted = [*map(content.tokens, example.answers)]
    return bool(wanted) and not any(each <= content.rounded(shown, each) for each in wanted)


def is_buried(example: Example, steps: Sequence[Step]) -> bool:
    """Whether the last result has rows that hold nothing of the answer."""
    wanted = content.tokens(" ".join(example.answers))
    rows = [
        content.tokens(row) for step in steps[-1:] for row in unlabelled(step.given).split("\n")
    ]
    return bool(wanted) and any(
        row and wanted.isdisjoint(content.rounded(row, wanted)) for row in rows
    )


def is_foreknown(example: Example, steps: Sequence[Step]) -> bool:
    """Whether a thought or a call has the answer before the query or any result has shown it."""
    for known, step in _with_what_was_known(example, steps):
        written = content.tokens(f"{step.thought} {json.dumps([*step.arguments.values()])}")
        for wanted in map(content.tokens, filter(_is_telling, example.answers)):
            if wanted <= written and not wanted <= content.tokens(known):
                return True
    return False


def _is_telling(answer: str) -> bool:
    """A digit or a letter would be there by chance."""
    return len(answer) > 1


def _unasked(example: Example, steps: Sequence[Step]) -> Iterator[str]:
    """The values in its calls that neither the query nor an earlier result gave."""
    for known, step in _with_what_was_known(example, steps):
        values = (value for each in step.arguments.values() for value in content.values(each))
        words = content.tokens(known)
        yield from (matching.normal(x) for x in values if not content.tokens(x) <= words)


def _with_what_was_known(example: Example, steps: Sequence[Step]) -> Iterator[tuple[str, Step]]:
    known = " ".join([example.prompt, *(message.text for message in example.messages)])
    for step in (step for step in steps if not step.error):
        yield known, step
        known += f" {step.given}"
