"""Finding what a cell names, where a spreadsheet may have taken ids for numbers."""

import logging
import re
from collections.abc import Mapping
from functools import cached_property

from avatar_engine.core.errors import InputError
from avatar_engine.retrieval.knowledge.nodes import Nodes

log = logging.getLogger(__name__)

_WHOLE = re.compile(r"([0-9]+)(?:\.0+)?")
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")


class References:
    """An id as it is written comes first. Failing that, 17, 17.0 and 017 are one number."""

    def __init__(self, known: Nodes | Mapping[str, object]) -> None:
        self._known, self._warned = known, False

    def __contains__(self, written: object) -> bool:
        return written in self._known or bool(self._equal(str(written)))

    def __call__(self, where: str, written: str) -> str:
        """The id, or else the text as it is."""
        if written in self._known:
            return written
        if not (equal := self._equal(written)):
            return unrounded(where, written)
        if (whole := written.partition(".")[0]) in equal:
            return whole
        if len(equal) > 1:
            raise InputError(
                f"{where}: {written!r} could be the id {' or '.join(map(repr, equal))}. Write it "
                "in full, in a column that is formatted as text."
            )
        if not self._warned:
            self._warned = True
            log.warning("%s: %r is read as the id %r, and so on.", where, written, equal[0])
        return equal[0]

    def _equal(self, written: str) -> list[str]:
        whole = _WHOLE.fullmatch(written)
        return self._by_value.get(whole[1].lstrip("0"), []) if whole else []

    @cached_property
    def _by_value(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        ids = self._known.ids if isinstance(self._known, Nodes) else self._known
        for whole in filter(None, map(_WHOLE.fullmatch, ids)):
            found.setdefault(whole[1].lstrip("0"), []).append(whole[0])
        return found


def unrounded(where: str, written: str) -> str:
    if _ROUNDED.fullmatch(written):
        raise InputError(
            f"{where}: a spreadsheet has rounded the id {written} and lost its digits. Format the "
            "column as text, and fill it in again."
        )
    return written
