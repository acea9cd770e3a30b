"""The built-in tools by name, for agents and for model-written code."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

from avatar_engine.core.errors import InputError, suggest
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools import image_tools, model_tools
from avatar_engine.retrieval.tools.kb_tools import Browser, RetrievalTools
from avatar_engine.tools import sandbox
from avatar_engine.tools.builtin import User, Web
from avatar_engine.tools.tool import WITHIN, Tool

Function = Callable[..., Any]

PRIMITIVES = ("search", "lookup", "follow")
IMAGE_PRIMITIVES = ("search_images", "get_images")
_RETRIEVAL = (
    "link_entities",
    "get_node_ids_by_type",
    "get_node_type_by_id",
    "get_text_info",
    "get_relation_dict",
    "get_relation_info",
    "get_full_info",
    "get_related_nodes",
    "follow_path",
    "compute_exact_match_score",
    "compute_recall_score",
)
_WITH_VECTORS = ("get_relevant_chunk", "compute_query_node_similarity")
_NEED_KB: tuple[str, ...] = (
    *PRIMITIVES,
    *_RETRIEVAL,
    *_WITH_VECTORS,
    "rerank",
    *model_tools.NAMES[1:3],
)
_NEED_KB += tuple(name for name in image_tools.NAMES if name not in image_tools.WITHOUT_NODES)
_OTHERS = ("python", "web_search", "ask_user", *model_tools.NAMES, *image_tools.NAMES)
BUILT_IN = tuple(dict.fromkeys((*_NEED_KB, *_OTHERS)))

_index_lock = threading.RLock()  # indexes are built on first use, and only once


def check_names(names: Iterable[str], has_kb: bool) -> None:
    """Refuse a name that is no built-in tool's, or whose tool needs a missing knowledge base."""
    for name in names:
        if name not in BUILT_IN:
            raise InputError(
                f"there is no built-in tool {name!r}.{suggest(name, BUILT_IN)} The usual ones are "
                "search, lookup, follow and python; your own are the functions in tools.py."
            )
        if name in _NEED_KB and not has_kb:
            raise InputError(f"the tool {name} needs a knowledge base. Add a nodes file.")


def for_agent(
    chosen: Sequence[str | Function],
    kb: KnowledgeBase | None,
    models: ModelRegistry,
    reranker: str | None,
    brief: bool = False,
) -> list[Tool]:
    """An agent's tools. Each of `chosen` is a built-in tool's name or a user's function."""
    known: dict[str, Function] = {"python": sandbox.python}
    known |= {"web_search": Web(models).web_search, "ask_user": User(models).ask_user}
    paid_tools = model_tools.ModelTools(kb, models, reranker)
    known |= _named(paid_tools, (*model_tools.NAMES, "rerank"))
    known |= _named(image_tools.ImageTools(kb, models), image_tools.NAMES)
    if kb is not None:
        local = _kb_functions(kb, brief)
        known |= (
            {n: _on_cluster(kb, brief, n, f) for n, f in local.items()} if kb.cluster else local
        )
    check_names((name for name in chosen if isinstance(name, str)), kb is not None)
    return [Tool(known[c]) if isinstance(c, str) else _user_tool(c, models) for c in chosen]


def _kb_functions(kb: KnowledgeBase, brief: bool) -> dict[str, Function]:
    primitives = _locked(Browser(kb, brief), PRIMITIVES)
    return primitives | _locked(RetrievalTools(kb), (*_RETRIEVAL, *_WITH_VECTORS))


def _on_cluster(kb: KnowledgeBase, brief: bool, name: str, like: Function) -> Function:
    @wraps(like)
    def call(**named: Any) -> Any:
        assert kb.cluster is not None
        [result] = kb.cluster.map(_on_a_worker, None, [(brief, name, named)])
        return result

    return call


def _on_a_worker(kb: KnowledgeBase, _: None, job: tuple[bool, str, dict[str, Any]]) -> Any:
    brief, name, named = job
    return _kb_functions(kb, brief)[name](**named)


def _user_tool(function: Function, models: ModelRegistry) -> Tool:
    """An actor's `as_tool` can be had `within` this job, on its budget and in its trace."""
    within = getattr(function, WITHIN, None)
    return Tool(within(models) if within else function, own=True, delegates=bool(within))


def for_code(kb: KnowledgeBase, models: ModelRegistry, reranker: str | None) -> dict[str, Function]:
    """The functions for model-written code, less those whose model or vectors are not at hand."""
    names = ["search", *_RETRIEVAL, *(_WITH_VECTORS if kb.vectors else ())]
    paid = [*(model_tools.NAMES if "actor" in models else ()), *(["rerank"] if reranker else ())]
    paid_tools = model_tools.ModelTools(kb, models, reranker)
    functions = _locked(RetrievalTools(kb), names) | _named(paid_tools, paid)
    if kb.nodes.has_images:
        seeing = (*image_tools.LOCAL, *(image_tools.ASKING if "actor" in models else ()))
        functions |= _named(image_tools.ImageTools(kb, models), seeing)
    return functions


def _named(owner: object, names: Iterable[str]) -> dict[str, Function]:
    return {name: getattr(owner, name) for name in names}


def _locked(owner: object, names: Iterable[str]) -> dict[str, Function]:
    def lock(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            with _index_lock:
                return function(*arguments, **named)

        return call

    return {name: lock(getattr(owner, name)) for name in names}
