"""Web search through Serper."""

import os
from functools import cached_property
from typing import Any

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError
from avatar_engine.core.usage import Usage
from avatar_engine.models import keys
from avatar_engine.models.attempts import attempt
from avatar_engine.models.chat import ModelError, OutageError, RefusedError
from avatar_engine.models.endpoint import Endpoint, check_url
from avatar_engine.models.http import Connections
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.tools.tool import Result

_URL, _KEY, _ADDRESS = "https://google.serper.dev", "SERPER_API_KEY", "SERPER_BASE_URL"
_RESULTS = 10
_SECONDS = 30


class Web:
    """A search counts as a call in the budget, is retried like one, and is kept for resuming."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def web_search(self, query: str) -> Result:
        """Search the web. Gives the title, address and a snippet of up to 10 pages."""
        if not query.strip():
            raise InputError("the query is empty.")
        key = digest(["web_search", query])
        if (known := self._models.replay.get(key)) is None:
            try:
                found = self._asked(query)
            except RefusedError as error:  # it objects to this query, which the model can change
                return Result(f"Error: {error}.", "exception")
            except OutageError as error:
                return Result(f"Error: {error}.", "outage")
            self._models.replay.put(key, known := keys.scrub(_listed(found)))
        return Result(str(known))

    def _asked(self, query: str) -> dict[str, Any]:
        endpoint, connections = self._server

        def send(seconds: float) -> tuple[dict[str, Any], Usage]:
            return connections.post("/search", {"q": query, "num": _RESULTS}, seconds), Usage(1)

        return attempt(send, Usage(1), "search", endpoint, self._models.budget)

    @cached_property
    def _server(self) -> tuple[Endpoint, Connections]:
        if not keys.read(_KEY):
            raise ModelError(f"the tool web_search needs a key for serper.dev in {_KEY}.")
        try:
            url = check_url(os.environ.get(_ADDRESS) or _URL)
        except ValueError as error:
            raise ModelError(f"{_ADDRESS}: {error}.") from None
        endpoint = Endpoint(base_url=url, api_key_env=_KEY, timeout=_SECONDS)
        return endpoint, Connections(endpoint, "Serper", "X-API-KEY")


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
