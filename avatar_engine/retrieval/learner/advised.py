"""A program's comparator with language models.

The comparator's model reads the misses, and replies with signals or with advice. The actor's model
writes advice as code. Each signal is then checked, and kept only if it lowers the loss.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from avatar_engine.config import RetrievalSettings
from avatar_engine.core.errors import InputError, invalid, suggest
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.data.task import Task
from avatar_engine.models.chat import ChatMessage, ContextError, Request
from avatar_engine.models.model import Model
from avatar_engine.optimizer.advisor import Advice, Advisor
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.optimizer.guards import LeakGuard
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval import wording
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.learner.basics import Basics
from avatar_engine.retrieval.learner.comparators import (
    EvidenceComparator,
    diagnosis,
    ranked_rollout,
)
from avatar_engine.retrieval.learner.features import FeatureSet
from avatar_engine.retrieval.learner.fitting import ScoredProgram, fit
from avatar_engine.retrieval.learner.prompts import PromptBuilder
from avatar_engine.retrieval.program.ranker import Ranker

_MAX_SIGNALS = 12
_MIN_GAIN = 1.0

_ATTEMPTS = 3
_CHECK_SIZES = (1, 12, 60, 300)  # one query first, so that an endless loop costs one wait
_MAX_CODE_CHARS = 8000
_BLOCK = re.compile(r"```(?:python|py)?[ \t]*\n(.*?)(?:```|\Z)", re.S)


class CodeCheck:
    """AvaTaR's validity check, on a few training queries.

    Code for a rare kind of query may tell nothing apart there, so it is tried on more, if free.
    """

    def __init__(
        self, ranker: Ranker, guard: LeakGuard, policy: Policy, queries: Sequence[str]
    ) -> None:
        self._ranker, self._guard, self._policy, self._queries = ranker, guard, policy, queries

    def __call__(self, recipe: s.Code) -> None:
        if leak := self._guard(recipe.source):
            raise InputError(f"{leak}, and code must be general.")
        varied, paid, tried = False, False, 0
        for size in _CHECK_SIZES:
            if not (queries := self._queries[tried:size]) or (tried > 1 and (varied or paid)):
                break
            jobs, tried = self._ranker.shortlists(self._policy, queries), tried + len(queries)
            results = self._ranker.shortlisted(recipe, jobs, warn=False)
            for (query, shortlist), scores in zip(jobs, results, strict=True):
                if scores.error:
                    raise InputError(f"on the query {shorten(query, 200)!r}:\n{scores.error}")
                varied |= (
                    len({scores.by_id.get(node, 0) for node in (*shortlist, *scores.by_id)}) > 1
                )
                paid |= scores.usage.calls > 0
        if not varied:
            raise InputError(f"it gave all candidates one score, on all {tried} queries.")


class AdvisedComparator(EvidenceComparator):
    """The models see the counted edits already applied, and the misses that those leave.

    Their edits go to the gate on top of the counted ones; if refused, the counted ones go alone.
    """

    def __init__(
        self,
        basics: Basics,
        task: Task,
        settings: RetrievalSettings,
        advisor: Advisor | None,
        writer: Model | None,
    ) -> None:
        super().__init__(basics, task, settings)
        self._advisor, self._writer, self._guard = advisor, writer, LeakGuard(task)

    def _advised_proposals(
        self, epoch: Epoch, before: ScoredProgram, program: s.Program
    ) -> Iterator[Proposal]:
        counted = epoch.policy
        if program != before.program:
            counted = self._proposal(epoch, before, program).policy
        shortlisting = self._with_shortlist(counted, counted[PROGRAM])
        examples = [example for example, _ in epoch.cases]
        trajectories = ranked_rollout(
            self._ranker, shortlisting, self._task, examples, "Trying the counted edits"
        )
        cases = list(zip(examples, trajectories, strict=True))
        builder = PromptBuilder(self._ranker, self._task, epoch, shortlisting, cases)
        if self._advisor:
            prompts = builder.prompts("compare", has_writer=self._writer is not None)
            advice = self._advisor(epoch.number, prompts)
        elif builder.misses:
            advice = Advice(diagnosis=diagnosis(epoch), add=["Tell the answers from the winners."])
        else:
            return

        notes = [f"No edit: {advice.problem}"] if advice.problem else []
        removed = {name.strip("[] ") for name in advice.remove}
        kept = tuple(x for x in counted[PROGRAM] if x.id not in removed) or counted[PROGRAM]
        new = self._signals(epoch, advice, builder, shortlisting, notes)
        proposal = Proposal(epoch.policy, "", ())
        if new or kept != counted[PROGRAM]:
            feature_set = _features_for(before.evidence.feature_set, (*before.program, *new))
            before = self._score_incumbent(epoch, feature_set, shortlisting)
            extended = _add_helpful(fit(before.evidence, kept), new)
            fitted = self._proposal(epoch, before, extended, shortlisting)
            notes += _outcome_notes(new, fitted.policy)
            helped = any(rule.id == signal.id for rule in fitted.added for signal in new)
            if helped or kept != counted[PROGRAM]:
                proposal = fitted
        yield replace(proposal, diagnosis=advice.diagnosis, origin="model", notes=tuple(notes))

    def _signals(
        self,
        epoch: Epoch,
        advice: Advice,
        builder: PromptBuilder,
        shortlisting: Policy,
        notes: list[str],
    ) -> list[s.Signal]:
        """The valid new signals. What was wrong with the others is added to `notes`."""
        queries = [example.text for example, _ in (*builder.misses, *epoch.positives)]
        check, found = CodeCheck(self._ranker, self._guard, shortlisting, queries), []
        for number, edit in enumerate(advice.signals[:_MAX_SIGNALS], 1):
            name = shorten(json.dumps(edit), 80)
            try:
                signal = parse_signal(edit, self._ranker.kb)
                if isinstance(signal.recipe, s.Code):
                    name = signal.recipe.summary
                    check(signal.recipe)
                found.append(signal)
            except InputError as error:
                notes.append(f"Signal {number} ({name}) failed: {error}")
        if advice.add and self._writer:
            prompts = builder.prompts("write", advice=advice)
            try:
                found.append(
                    s.Signal(recipe=write_code(self._writer, prompts, epoch.number, check))
                )
            except InputError as error:
                notes.append(f"The actor's code failed: {error}")
        elif advice.add:
            notes.append(
                'The advice in "add" was not used: without --model, no one writes it as code.'
            )
        taken = {signal.id for signal in shortlisting[PROGRAM]} - {
            x.strip("[] ") for x in advice.remove
        }
        return list({signal.id: signal for signal in found if signal.id not in taken}.values())


def _features_for(feature_set: FeatureSet, signals: Sequence[s.Signal]) -> FeatureSet:
    recipes = [signal.recipe for signal in signals]
    nodes = (recipe for recipe in recipes if isinstance(recipe, s.NodeRecipe))
    openers = (recipe for recipe in recipes if isinstance(recipe, s.Path | s.Walk))
    return FeatureSet(
        tuple(dict.fromkeys(nodes)),
        tuple(dict.fromkeys((*feature_set.openers, *openers))),
        feature_set.traits,
    )


def _add_helpful(scored: ScoredProgram, signals: Sequence[s.Signal]) -> s.Program:
    """Each signal keeps the sign that it was given, and is taken if it lowers the loss."""
    for signal in signals:
        if (trial := scored.trial(signal)).gain > _MIN_GAIN:
            scored = scored.adding(trial)
    return scored.program


def _outcome_notes(signals: Sequence[s.Signal], policy: Policy) -> Iterator[str]:
    rules = {rule.id: rule for rule in policy.playbook}
    for signal in signals:
        if rule := rules.get(signal.id):
            yield f"Kept: {rule}"
        else:
            yield f"Dropped, as it did not help on the training queries: {wording.rule(signal)}"


def parse_signal(edit: Mapping[str, Any], kb: KnowledgeBase) -> s.Signal:
    """A signal from a comparator's reply. Hops are given in words, as its prompt shows them."""
    recipe = _parse_code(edit["code"]).model_dump() if "code" in edit else edit.get("recipe")
    if not isinstance(recipe, dict):
        raise InputError('it needs a "recipe" object or "code".')
    recipe = dict(recipe)
    if isinstance(recipe.get("hops"), list):
        recipe["hops"] = [_parse_hop(hop, kb) for hop in recipe["hops"]]
    if "hop" in recipe:
        recipe["hop"] = _parse_hop(recipe["hop"], kb)
    given = {"recipe": recipe, "when": edit.get("when"), "weight": edit.get("weight") or 1}
    try:
        signal = s.Signal.model_validate(given)
    except ValidationError as error:
        raise invalid("it is not valid", error) from None
    _check_recipe(signal.recipe, kb)
    return signal


def _parse_code(source: object) -> s.Code:
    """It is only parsed here, for its docstring. It runs in the sandbox alone."""
    if not isinstance(source, str) or len(source) > _MAX_CODE_CHARS:
        raise InputError(f"the code must be one string of at most {_MAX_CODE_CHARS} characters.")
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


def write_code(model: Model, prompts: Sequence[str], sample: int, check: CodeCheck) -> s.Code:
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
            recipe = _parse_code([reply.text, *_BLOCK.findall(reply.text)][-1])
            check(recipe)
        except InputError as error:
            problem = error
            errors = [
                {
                    "role": "assistant",
                    "content": shorten(reply.text, _MAX_CODE_CHARS) or "(nothing)",
                },
                {"role": "user", "content": f"Try {attempts} failed: {error}\nWrite it all again."},
            ]
        else:
            return recipe
    raise problem


def _parse_hop(given: object, kb: KnowledgeBase) -> s.Hop:
    if isinstance(given, dict):
        to = f" ({given['to']})" if given.get("to") else ""
        inverse = "inverse " if given.get("inverse") else ""
        given = f"{inverse}{given.get('relation')}{to}"
    wanted = str(given).replace("`", "").strip()
    names = {wording.route([hop]).replace("`", ""): hop for hop in kb.graph.hops}
    found = [
        hop for name, hop in names.items() if wanted in (name, name.removesuffix(f" ({hop.to})"))
    ]
    if len(found) != 1:
        raise InputError(f"{wanted!r} is not exactly one of the hops.{suggest(wanted, names)}")
    return found[0]


def _check_recipe(recipe: s.Recipe, kb: KnowledgeBase) -> None:
    if s.needs_vectors(recipe) and kb.vectors is None and not isinstance(recipe, s.Code):
        raise InputError("this run has no vectors.")
    match recipe:
        case s.Prior() | s.Rerank() | s.Match(method="learned"):
            raise InputError("only the counting proposes this kind.")
        case s.Match(field=s.NEIGHBOURS, method="vector"):
            pass
        case s.Match(field=field) | s.Spread(source=s.Match(field=field)) | s.Amount(field=field):
            kb.nodes.column(field)
        case s.OfType(type=str(name)) | s.Path(start=str(name)) if name not in kb.nodes.type_names:
            raise InputError(f"no node has the type {name!r}.{suggest(name, kb.nodes.type_names)}")
