"""The built-in tools that ask the outside world: web search through Serper, and the user.

A model may play the user. Otherwise it is the person at the terminal.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.trajectory import Step
from avatar_engine.core.usage import Usage
from avatar_engine.models import keys
from avatar_engine.models.budget import attempt
from avatar_engine.models.chat import ModelError, OutageError, RefusedError, Request
from avatar_engine.models.endpoint import Endpoint, check_url
from avatar_engine.models.prompts import render
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.tools.tool import Result

if TYPE_CHECKING:
    from avatar_engine.models.client import Client

_URL, _KEY, _ADDRESS = "https://google.serper.dev", "SERPER_API_KEY", "SERPER_BASE_URL"
_RESULTS = 10
_SECONDS = 30

_terminal = threading.Lock()


class Web:
    """A search counts as a call in the budget, is retried like one, and is kept for resuming."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def web_search(self, query: str) -> Result:
        """Search the web. Gives the title, address and a snippet of up to 10 pages."""
        if not query.strip():
            raise InputError("the query is empty.")
        key = digest(["web_search", query])
        if (known := self._models.reply_cache.get(key)) is None:
            try:
                found = self._asked(query)
            except RefusedError as error:  # it objects to this query, which the model can change
                return Result(f"Error: {error}.", "exception")
            except OutageError as error:
                return Result(f"Error: {error}.", "outage")
            self._models.reply_cache.put(key, known := keys.scrub(_listed(found)))
        return Result(str(known))

    def _asked(self, query: str) -> dict[str, Any]:
        endpoint, client = self._server

        def send(seconds: float) -> tuple[dict[str, Any], Usage]:
            return client.post("/search", {"q": query, "num": _RESULTS}, seconds), Usage(1)

        return attempt(send, Usage(1), "search", endpoint, self._models.budget)

    @cached_property
    def _server(self) -> tuple[Endpoint, "Client"]:
        from avatar_engine.models.client import Client

        if not keys.read(_KEY):
            raise ModelError(f"the tool web_search needs a key for serper.dev in {_KEY}.")
        try:
            url = check_url(os.environ.get(_ADDRESS) or _URL)
        except ValueError as error:
            raise ModelError(f"{_ADDRESS}: {error}.") from None
        endpoint = Endpoint(base_url=url, api_key_env=_KEY, timeout=_SECONDS)
        return endpoint, Client(endpoint, "Serper", "X-API-KEY")


def _listed(found: dict[str, Any]) -> str:
    pages = found.get("organic")
    pages = [found.get("answerBox"), *(pages[:_RESULTS] if isinstance(pages, list) else ())]
    fields = ("title", "date", "link", "answer", "snippet")
    lines = (
        " - ".join(" ".join(str(page[name]).split()) for name in fields if page.get(name))
        for page in pages
        if isinstance(page, dict)
    )
    return "\n".join(filter(None, lines)) or "Nothing found."


class Asker(NamedTuple):
    """`persona` is what the user knows and the agent does not."""

    query: str
    persona: str
    steps: Sequence[Step]


asker: ContextVar[Asker] = ContextVar("asker")


class User:
    """The user, played by a model or asked at the terminal."""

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
        if (known := self._models.reply_cache.get(key)) is None:
            self._models.reply_cache.put(key, known := _typed(about.query, question))
        return str(known)


def _typed(query: str, question: str) -> str:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ModelError(
            "the agent wants to ask the user, and there is no terminal. Give a model to play the "
            "user with --user-model, or your own tool called ask_user."
        )
    message = f"\nAbout: {query[:300]}\nThe agent asks: {question}\n> "
    with _terminal:
        sys.stderr.write("".join(c if c.isprintable() or c == "\n" else " " for c in message))
        sys.stderr.flush()
        return keys.scrub(sys.stdin.readline().strip()) or "(no answer)"
