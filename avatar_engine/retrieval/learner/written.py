"""Signals that a model wrote: reading them, checking them, and having code written or mended."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from avatar_engine.core.errors import InputError, invalid, suggest
from avatar_engine.core.policy import Policy
from avatar_engine.core.tokens import shorten
from avatar_engine.models.chat import ChatMessage, ContextError, Request
from avatar_engine.models.model import Model
from avatar_engine.optimizer.leaks import LeakGuard
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.program.ranker import Ranker

_ATTEMPTS = 3
_LOOKS = (1, 12, 60, 300)  # one query first, so that an endless loop costs one wait
_LONGEST_CODE = 8000
_BLOCK = re.compile(r"```(?:python|py)?[ \t]*\n(.*?)(?:```|\Z)", re.S)


def read_signal(edit: Mapping[str, Any], kb: KnowledgeBase) -> s.Signal:
    """A signal from a comparator's reply. Hops are given in words, as its prompt shows them."""
    recipe = code(edit["code"]).model_dump() if "code" in edit else edit.get("recipe")
    if not isinstance(recipe, dict):
        raise InputError('it needs a "recipe" object or "code".')
    recipe = dict(recipe)
    if isinstance(recipe.get("hops"), list):
        recipe["hops"] = [_hop(hop, kb) for hop in recipe["hops"]]
    if "hop" in recipe:
        recipe["hop"] = _hop(recipe["hop"], kb)
    given = {"recipe": recipe, "when": edit.get("when"), "weight": edit.get("weight") or 1}
    try:
        signal = s.Signal.model_validate(given)
    except ValidationError as error:
        raise invalid("it is not valid", error) from None
    _check(signal.recipe, kb)
    return signal


def code(source: object) -> s.Code:
    """It is only parsed here, for its docstring. It runs in the sandbox alone."""
    if not isinstance(source, str) or len(source) > _LONGEST_CODE:
        raise InputError(f"the code must be one string of at most {_LONGEST_CODE} characters.")
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{type(error).__name__}: {error}") from None
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "score":
            summary = " ".join((ast.get_docstring(node) or "no description was given").split())
            summary = shorten(summary.encode(errors="replace").decode(), 200)
            return s.Code(summary=summary, source=source.strip())
    raise InputError("the code must define score(query, candidates).")


class CodeCheck:
    """AvaTaR's validity check, on a few training queries.

    Code for a rare kind of query may tell nothing apart there, so it is tried on more, if free.
    """

    def __init__(
        self, actor: Ranker, guard: LeakGuard, policy: Policy, queries: Sequence[str]
    ) -> None:
        self._actor, self._guard, self._policy, self._queries = actor, guard, policy, queries

    def __call__(self, recipe: s.Code) -> None:
        if leak := self._guard(recipe.source):
            raise InputError(f"{leak}, and code must be general.")
        varied, paid, tried = False, False, 0
        for look in _LOOKS:
            if not (queries := self._queries[tried:look]) or (tried > 1 and (varied or paid)):
                break
            jobs, tried = self._actor.shortlists(self._policy, queries), tried + len(queries)
            results = self._actor.shortlisted(recipe, jobs, warn=False)
            for (query, listed), scores in zip(jobs, results, strict=True):
                if scores.error:
                    raise InputError(f"on the query {shorten(query, 200)!r}:\n{scores.error}")
                varied |= len({scores.by_id.get(node, 0) for node in (*listed, *scores.by_id)}) > 1
                paid |= scores.usage.calls > 0
        if not varied:
            raise InputError(f"it gave all candidates one score, on all {tried} queries.")


def write(model: Model, prompts: Sequence[str], sample: int, check: CodeCheck) -> s.Code:
    """Have the actor's model write a signal, showing it each error. Raises the last one."""
    errors: list[ChatMessage] = []
    problem, fitting = InputError("the prompt does not fit the model's window."), list(prompts)
    attempts = 0
    while fitting and attempts < _ATTEMPTS:
        try:
            reply = model(
                Request([{"role": "user", "content": fitting[0]}, *errors], sample=sample)
            )
        except ContextError:
            del fitting[0]
            continue
        attempts += 1
        try:
            recipe = code([reply.text, *_BLOCK.findall(reply.text)][-1])
            check(recipe)
        except InputError as error:
            problem = error
            errors = [
                {"role": "assistant", "content": shorten(reply.text, _LONGEST_CODE) or "(nothing)"},
                {"role": "user", "content": f"Try {attempts} failed: {error}\nWrite it all again."},
            ]
        else:
            return recipe
    raise problem


def _hop(given: object, kb: KnowledgeBase) -> s.Hop:
    if isinstance(given, dict):
        to = f" ({given['to']})" if given.get("to") else ""
        given = f"{'inverse ' * bool(given.get('inverse'))}{given.get('relation')}{to}"
    said = str(given).replace("`", "").strip()
    names = {wording.route([hop]).replace("`", ""): hop for hop in kb.graph.hops}
    found = [
        hop for name, hop in names.items() if said in (name, name.removesuffix(f" ({hop.to})"))
    ]
    if len(found) != 1:
        raise InputError(f"{said!r} is not exactly one of the hops.{suggest(said, names)}")
    return found[0]


def _check(recipe: s.Recipe, kb: KnowledgeBase) -> None:
    if s.needs_vectors(recipe) and kb.vectors is None and not isinstance(recipe, s.Code):
        raise InputError("this run has no vectors.")
    match recipe:
        case s.Prior() | s.Rerank():
            raise InputError("only the counting proposes this kind.")
        case s.Match(field=field) | s.Spread(source=s.Match(field=field)) | s.Amount(field=field):
            kb.nodes.column(field)
        case s.OfType(type=str(name)) | s.Path(start=str(name)) if name not in kb.nodes.type_names:
            raise InputError(f"no node has the type {name!r}.{suggest(name, kb.nodes.type_names)}")
