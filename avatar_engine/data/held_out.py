"""Keeping a task's validation and test queries out of what is learned from logs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from avatar_engine.core.example import Example
from avatar_engine.core.queries import same_query
from avatar_engine.core.trajectory import Case
from avatar_engine.data.logged import user_turns

_LEAST_WORDS = 3
"""A shorter query could be a part of another one by chance."""


def touches_held_out(
    cases: Sequence[Case], train: Sequence[Example], held_out: Sequence[Example]
) -> list[bool]:
    """For each logged case, whether it or another of its group has a held-out query.

    That may be in any of the user's turns, and inside a longer text. A case also counts if its
    group, or else its id, is a held-out example's group or id.
    """
    queries = _Queries(_wordings(held_out) - _wordings(train))
    groups = {e.id for e in held_out} - {e.id for e in train}
    groups |= {e.group for e in held_out if e.group}
    for example, trajectory in cases:
        said = {example.query, example.text, *user_turns(trajectory.messages)}
        if any(map(queries.occur_in, said)):
            groups.add(example.group or example.id)
    return [(example.group or example.id) in groups for example, _ in cases]


def _wordings(examples: Iterable[Example]) -> set[str]:
    texts = (text for e in examples for text in (e.query, e.text, e.prompt, *e.inputs.values()))
    return set(map(same_query, texts)) - {""}


class _Queries:
    """They are found by their first words."""

    def __init__(self, queries: set[str]) -> None:
        self._queries = queries
        self._by_start = defaultdict[tuple[str, ...], list[list[str]]](list)
        for words in map(str.split, queries):
            if len(words) >= _LEAST_WORDS:
                self._by_start[tuple(words[:_LEAST_WORDS])].append(words)

    def occur_in(self, text: str) -> bool:
        words = (plain := same_query(text)).split()
        return plain in self._queries or any(
            words[start : start + len(query)] == query
            for start in range(len(words))
            for query in self._by_start.get(tuple(words[start : start + _LEAST_WORDS]), ())
        )
