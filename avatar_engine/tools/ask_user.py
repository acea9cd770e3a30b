"""Asking the user: a model that plays one, or else the person at the terminal."""

import sys
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

from avatar_engine.core.data import digest
from avatar_engine.core.trajectory import Step
from avatar_engine.models import keys
from avatar_engine.models.chat import ModelError, Request
from avatar_engine.models.prompts import render
from avatar_engine.models.registry import ModelRegistry

_terminal = threading.Lock()


class Asker(NamedTuple):
    """`persona` is what the user knows and the agent does not."""

    query: str
    persona: str
    steps: Sequence[Step]


asker: ContextVar[Asker] = ContextVar("asker")


class User:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def ask_user(self, question: str) -> str:
        """Ask the user about something that only they know, such as what they want."""
        about = asker.get()
        if model := self._models.get("user"):
            earlier = [step for step in about.steps if step.tool == "ask_user" and not step.error]
            prompt = render(__file__, "user", about=about, earlier=earlier, question=question)
            return model(Request.of(prompt, sample=0)).text
        key = digest(["ask_user", about.query, question])
        if (known := self._models.replay.get(key)) is None:
            self._models.replay.put(key, known := _typed(about.query, question))
        return str(known)


def _typed(query: str, question: str) -> str:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ModelError(
            "the agent wants to ask the user, and there is no terminal. Give a model to play the "
            "user with --user-model, or your own tool called ask_user."
        )
    said = f"\nAbout: {query[:300]}\nThe agent asks: {question}\n> "
    with _terminal:
        sys.stderr.write("".join(c if c.isprintable() or c == "\n" else " " for c in said))
        sys.stderr.flush()
        return keys.scrub(sys.stdin.readline().strip()) or "(no answer)"
