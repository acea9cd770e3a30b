"""Second-stage scoring: model-written code and the reranker, too costly to run on every node."""

import ast
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from sys import getsizeof
from typing import Any, NamedTuple

from avatar_engine.core import workers
from avatar_engine.core.errors import InputError
from avatar_engine.core.memo import MB, ByteCache, text_bytes
from avatar_engine.core.trajectory import Status
from avatar_engine.core.usage import Usage
from avatar_engine.models.chat import RefusedError, TruncatedError
from avatar_engine.models.model import metered
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools import image_tools, model_tools, toolbox
from avatar_engine.tools import sandbox
from avatar_engine.tools.sandbox import CodeError

log = logging.getLogger(__name__)

MODEL_CALLS = 4
_LOGITS_PER_UNIT = 10
_MAX_SCORED = 5000
_OPTIONS = {
    **dict.fromkeys((*model_tools.NAMES, *image_tools.ASKING), "--model"),
    "rerank": "--reranker",
    "get_relevant_chunk": "--embedding-model",
    "compute_query_node_similarity": "--embedding-model",
}

Shortlist = tuple[str, tuple[str, ...]]
"""A query and its shortlist."""


class ShortlistScores(NamedTuple):
    """With an `error`, the code failed; or, if `status` is not ok, its model's server did."""

    by_id: dict[str, float]
    usage: Usage
    error: str | None = None
    status: Status = "ok"

    def size(self) -> int:
        """About how many bytes it holds."""
        return 2 * getsizeof(self.by_id) + text_bytes([*self.by_id, self.error or ""])


class ShortlistScorer:
    """Scores shortlists by a costly recipe, and caches what it paid for."""

    def __init__(self, kb: KnowledgeBase, models: ModelRegistry, reranker: str | None) -> None:
        self._kb, self._models = kb, models
        self.functions = toolbox.for_code(kb, models, reranker)
        self._cache = ByteCache[tuple[s.Costly, Shortlist], ShortlistScores](
            256 * MB, ShortlistScores.size
        )
        self._warned: set[s.Costly] = set()

    def __call__(
        self, recipe: s.Costly, jobs: Sequence[Shortlist], warn: bool = True
    ) -> list[ShortlistScores]:
        """Where code fails by its own fault, it scores nothing and the other signals decide."""

        def run(new: list[tuple[s.Costly, Shortlist]]) -> Iterator[ShortlistScores]:
            self.check(recipe)
            concurrency = self._models.concurrency
            return workers.each(lambda key: self._score(recipe, *key[1]), new, concurrency)

        results = self._cache.many([(recipe, job) for job in jobs], run)
        error = next((x.error for x in results if x.error and x.status == "ok"), None)
        if warn and error and recipe not in self._warned:
            self._warned.add(recipe)
            log.warning("A signal failed on a query and was left out there: %s", error)
        return results

    def check(self, recipe: s.Costly) -> None:
        """Refuse code that calls a tool whose model is not here. It would fail on every query."""
        if not isinstance(recipe, s.Code):
            return
        for name in _free_names(recipe.source):
            if name in _OPTIONS and name not in self.functions:
                raise InputError(f"a signal's code calls {name}, which needs {_OPTIONS[name]}.")

    def _score(self, recipe: s.Costly, query: str, shortlist: tuple[str, ...]) -> ShortlistScores:
        with metered() as meter:
            if isinstance(recipe, s.Rerank):
                tools = model_tools.ModelTools(self._kb, self._models, recipe.model)
                logits = tools.rerank(query, list(shortlist))
                margins = ((x - min(logits)) / _LOGITS_PER_UNIT for x in logits)
                return ShortlistScores(dict(zip(shortlist, margins, strict=True)), meter.usage)
            try:
                return ShortlistScores(self._run_code(recipe.source, query, shortlist), meter.usage)
            except CodeError as error:
                return ShortlistScores({}, meter.usage, str(error))
            except RefusedError as error:
                return ShortlistScores({}, meter.usage, str(error), "refused")
            except TruncatedError as error:
                return ShortlistScores({}, meter.usage, str(error), "truncated")

    def _run_code(self, source: str, query: str, shortlist: tuple[str, ...]) -> dict[str, float]:
        allowance = iter(range(MODEL_CALLS))

        def limited(function: toolbox.Function) -> toolbox.Function:
            def call(*arguments: Any, **named: Any) -> Any:
                if next(allowance, None) is None:
                    raise InputError(f"at most {MODEL_CALLS} model calls are allowed per query.")
                try:
                    return function(*arguments, **named)
                except InputError as error:  # the server's failure is not the code's to handle
                    if isinstance(error.__context__, RefusedError | TruncatedError):
                        raise error.__context__ from None
                    raise

            return call

        paid = (*model_tools.NAMES, *image_tools.ASKING, "rerank")
        functions = {n: limited(f) if n in paid else f for n, f in self.functions.items()}
        value, printed = sandbox.run(
            f"{source}\n\ndef debug_print(*values): print(*values)\nscore(_query, _candidates)",
            {"_query": query, "_candidates": list(shortlist)},
            functions,
        )
        if isinstance(value, list) and len(value) == len(shortlist):
            value = dict(zip(shortlist, value, strict=True))
        if problem := self._invalid_result(value):
            raise CodeError(f"{problem}\nPrinted: {printed[-1024:]}" if printed else problem)
        largest = max([1.0, *map(abs, value.values())])
        return {node: number / largest for node, number in value.items()}

    def _invalid_result(self, value: Any) -> str | None:
        if not isinstance(value, dict) or len(value) > _MAX_SCORED:
            return f"score must return a dict from up to {_MAX_SCORED} node ids to numbers."
        for node, number in value.items():
            if not isinstance(node, str) or node not in self._kb.nodes:
                return f"score returned the key {str(node)[:80]!r}, which is not a node's id."
            if not isinstance(number, int | float) or not abs(number) < 1e30:
                return f"score gave {node!r} a {type(number).__name__} that is no finite number."
        return None


def _free_names(source: str) -> list[str]:
    """The names that code uses and does not define."""
    used, defined = set[str](), set[str]()
    with suppress(SyntaxError):  # the sandbox reports it
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Name):
                (used if isinstance(node.ctx, ast.Load) else defined).add(node.id)
            elif isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.arg):
                defined.add(node.arg)
    return sorted(used - defined)
