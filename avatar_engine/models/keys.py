"""API keys come from the environment, and are struck from any text that could be kept."""

import os
import re

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError

_PLACEHOLDER = re.compile(r".{0,7}|[A-Za-z]{0,15}")  # such as "anything": it occurs in plain text
_known: list[str] = []  # longest first: one key may begin another


def read(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    _remember(key)
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that no key has. Set it again.")
    return key or None


def note_environment() -> None:
    """Tools and DSPy read keys of their own."""
    for name, value in os.environ.items():
        if name.upper().endswith(("API_KEY", "_TOKEN", "_SECRET", "SECRET_ACCESS_KEY")):
            _remember(value.strip())


def scrub(text: str) -> str:
    """Text from a server or a tool, without keys, and fit to be written as UTF-8."""
    for key in _known:
        text = text.replace(key, "[key]")
    return encodable(text)


def _remember(key: str) -> None:
    global _known
    if not _PLACEHOLDER.fullmatch(key) and key not in _known:
        _known = sorted([*_known, key], key=len, reverse=True)
