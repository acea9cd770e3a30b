"""AvaTaR's tools that ask a language model, and a cross-encoder. Each takes a shortlist."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from avatar_engine.core.errors import InputError
from avatar_engine.models.chat import ContextError, RefusedError, Request
from avatar_engine.models.parsing import first_object
from avatar_engine.models.prompts import render
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools

T = TypeVar("T")

MAX_ITEMS = 50
NONE = "NA"
NAMES = (
    "parse_query",
    "check_req_by_llm",
    "get_scores_by_llm",
    "classify_by_llm",
    "extract_relevant_info_by_llm",
    "summarize_texts_by_llm",
)
_CHARACTERS = 12_000


class ModelTools:
    """One call of the actor's model serves a whole list. An item that it skips gets a neutral
    value: "NA", False or 0. The docstrings are what the model reads."""

    def __init__(
        self, kb: KnowledgeBase | None, models: ModelRegistry, reranker: str | None
    ) -> None:
        self._kb, self._models, self._reranker = kb, models, reranker

    def parse_query(self, query: str, attributes: list[str]) -> dict[str, str]:
        """The value that a query gives for each attribute, or "NA"."""
        values = self._ask("parse", attributes, _text, query=query)
        return dict(zip(attributes, values, strict=True))

    def check_req_by_llm(self, nodes: list[str], requirement: str) -> list[bool]:
        """Whether each node meets a requirement."""
        return self._ask("check", self._texts(nodes), _truth, requirement=requirement)

    def get_scores_by_llm(self, nodes: list[str], query: str) -> list[float]:
        """How well each node answers a query, from 0 to 1."""
        return self._ask("score", self._texts(nodes), _share, query=query)

    def classify_by_llm(self, text: str, classes: list[str]) -> str:
        """The class that fits a text, or "NA"."""
        [picked] = self._ask("classify", [text], _text, classes=classes)
        return next((name for name in classes if str(name).casefold() == picked.casefold()), NONE)

    def extract_relevant_info_by_llm(self, texts: list[str], term: str) -> list[str]:
        """The part of each text that bears on a term, or "NA"."""
        return self._ask("extract", texts, _text, term=term)

    def summarize_texts_by_llm(self, texts: list[str], words: int = 50) -> list[str]:
        """A summary of each text."""
        return self._ask("summarize", texts, _text, words=words)

    def rerank(self, query: str, nodes: list[str]) -> list[float]:
        """A cross-encoder's score for each node; higher is more relevant to the query."""
        if self._reranker is None:
            raise InputError("rerank needs a cross-encoder. Give one with --reranker.")
        return self._models.reranker(self._reranker)(query, self._texts(nodes))

    def _texts(self, nodes: Sequence[str]) -> list[str]:
        if self._kb is None:
            raise InputError("this needs a knowledge base, and the task has none.")
        tools = RetrievalTools(self._kb)
        return [tools.get_text_info(node) for node in _shortlist(nodes)]

    def _ask(
        self, job: str, items: Sequence[str], parse: Callable[[Any], T], **about: Any
    ) -> list[T]:
        if not (items := _shortlist(items)):
            return []
        model = self._models["actor"]
        max_chars = min(_CHARACTERS, 2 * (model.window or _CHARACTERS)) // len(items)
        prompt = render(__file__, "model_tools", job=job, items=items, max_chars=max_chars, **about)
        try:
            values = first_object(model(Request.of(prompt, sample=0)).text) or {}
        except ContextError as error:
            raise InputError(f"{error} Pass fewer or shorter items.") from None
        except RefusedError as error:  # waiting would not help, so the caller must do without
            raise InputError(f"{error}.") from None
        return [parse(values.get(str(number))) for number in range(1, len(items) + 1)]


def _shortlist(items: Sequence[str]) -> list[str]:
    if isinstance(items, str) or len(items) > MAX_ITEMS:
        raise InputError(f"give a list of at most {MAX_ITEMS} items.")
    return [str(item) for item in items]


def _text(value: Any) -> str:
    return NONE if value in (None, "") else str(value)


def _truth(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def _share(value: Any) -> float:
    try:
        return min(max(float(value), 0.0), 1.0) if math.isfinite(float(value)) else 0.0
    except (TypeError, ValueError, OverflowError):
        return 0.0
