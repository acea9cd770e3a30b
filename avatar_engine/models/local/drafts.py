"""Guessing a reply's next tokens, so that one step of the model can confirm several.

A student copies from its query and results, and repeats its earlier replies. A wrong guess costs a
little time, and never changes the reply.
"""

from collections.abc import Sequence

Following = dict[tuple[int, ...], int]

_SIZES = (8, 4, 2, 1)
_MOST_KEPT = 200_000
_PROMPT_TOKENS = 1024


class Drafter:
    """It remembers what followed each few tokens of earlier replies, to any request."""

    def __init__(self) -> None:
        self._earlier: Following = {}

    def remember(self, prompt: Sequence[int], written: Sequence[int]) -> None:
        if len(self._earlier) > _MOST_KEPT:
            self._earlier.clear()
        opening = prompt[-_SIZES[0] :]
        _note(self._earlier, [*opening, *written], len(opening))

    def guess(self, own: "OwnText", tokens: Sequence[int], count: int) -> list[int]:
        """What came after the longest match, in this text or else in an earlier reply."""
        sources, known = (own.following(tokens), self._earlier), list(tokens[-_SIZES[0] :])
        start = len(known)
        while len(known) - start < count:
            found = (source.get(tuple(known[-size:])) for size in _SIZES for source in sources)
            if (token := next((each for each in found if each is not None), None)) is None:
                break
            known.append(token)
        return known[start:]


class OwnText:
    """The end of one prompt, and its reply so far."""

    def __init__(self) -> None:
        self._following: Following = {}
        self._read = 0

    def following(self, tokens: Sequence[int]) -> Following:
        _note(self._following, tokens, max(self._read, len(tokens) - _PROMPT_TOKENS))
        self._read = len(tokens)
        return self._following


def _note(following: Following, tokens: Sequence[int], start: int) -> None:
    for place in range(start, len(tokens)):
        for size in (size for size in _SIZES if size <= place):
            following[tuple(tokens[place - size : place])] = tokens[place]
