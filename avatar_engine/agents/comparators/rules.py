"""Comparators that edit what a model reads: by counting, by asking a model, or blindly."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from avatar_engine.agents.comparators import blame
from avatar_engine.agents.comparators.by_group import GroupComparator
from avatar_engine.agents.comparators.contrast import Contrast
from avatar_engine.agents.comparators.deletions import Ablation, Pruning
from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.comparators.findings import Findings
from avatar_engine.core import answers
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.data.task import Task
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.advisor import Advice, Advisor
from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext, on_failures
from avatar_engine.optimizer.trial import outline
from avatar_engine.retrieval.components import advice_in

_RULES_AT_ONCE = 3
_ALONE = 2
_FINDINGS_SHOWN = 8
_COMMENTS_PER_CASE = 5
_LAYOUTS = ((8, 12_000, 600), (8, 1500, 400), (5, 800, 250), (3, 400, 150), (1, 200, 80))
"""Cases on each side, and the characters of a query and of an observation, from most to least."""


def editing(
    search: SearchContext, editor: Editor, ablation: Ablation, contrast: Contrast
) -> list[Comparator]:
    """What edits texts, in turn. A sentence that does harm goes before a rule can outweigh it."""
    edits: list[Comparator] = [ablation, contrast.proven, contrast.counted]
    if search.advisor:
        advised: Comparator = AdvisedComparator(search.task, editor, search.advisor, contrast)
        if search.advisor.is_small:
            advised = GroupComparator(editor, search.advisor, contrast)
        edits = [partial(contrast.proven, meanwhile=advised), ablation, contrast.counted]
    else:
        edits.append(CountingComparator(search.task, editor))
    if not search.task.price:  # with one, a success can be bettered too
        edits = [*map(on_failures, edits)]
    return [*edits, Pruning(editor)]


class CountingComparator:
    """Needs no model: it proposes the strongest findings together, then the first ones alone."""

    def __init__(self, task: Task, editor: Editor) -> None:
        self._task, self._editor = task, editor

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        findings, taken = self._findings(epoch), self._taken(epoch)
        diagnosis = " ".join([_missed(epoch), *findings.summary()])
        if len(rules := findings.best(taken, _RULES_AT_ONCE)) > 1:
            yield self._editor(epoch, diagnosis, "evidence", rules)
        for _ in range(_ALONE):
            if rules := findings.best(taken, 1):
                taken.add(rules[0].id)
                yield self._editor(epoch, diagnosis, "evidence", rules)

    def _findings(self, epoch: Epoch) -> Findings:
        return _findings(self._task, self._editor.descriptions(epoch), epoch)

    def _taken(self, epoch: Epoch) -> set[str]:
        return epoch.memory.failed() | self._editor.said(epoch.policy)


class AdvisedComparator(CountingComparator):
    """A model reads the contrast, the findings and the memory bank. If its reply cannot be used,
    the findings are proposed as they are."""

    def __init__(self, task: Task, editor: Editor, advisor: Advisor, contrast: Contrast) -> None:
        super().__init__(task, editor)
        self._advisor, self._contrast = advisor, contrast

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        advice = self._advisor(epoch.number, self._prompts(epoch))
        yield edited(self._editor, epoch, advice, "model")
        if advice.problem:
            yield from super().__call__(epoch)

    def _prompts(self, epoch: Epoch) -> Iterator[str]:
        findings, policy, most = self._findings(epoch), epoch.policy, _LAYOUTS[0][0]
        scored = epoch.some([*epoch.positives, *epoch.negatives], len(epoch.cases))
        scored.sort(key=lambda case: case[1].score or 0)
        bad = [case for case in scored if not case[1].succeeded(epoch.bar)][:most]
        good = [case for case in scored if case[1].succeeded(epoch.bar)][::-1][:most]
        nodes = self._task.kb.nodes if self._task.kb else None
        analysis = self._contrast.analysis(epoch)
        counts = [_missed(epoch), *findings.summary(), *analysis.summary(), *blame.summary(epoch)]
        suggested = [*analysis.lessons, *findings.best(self._taken(epoch), _FINDINGS_SHOWN)]
        twins = {twin.mistake.example.id: twin.trajectory for twin in analysis.twins}
        for cases, max_query_chars, max_chars in _LAYOUTS:
            yield render(
                __file__,
                "compare",
                task=self._task,
                policy=policy,
                rules=advice_in(policy),
                size=self._editor.guard.prompt_tokens(policy),
                locks=self._editor.guard.locks,
                texts={} if self._editor.has_playbook else self._editor.texts(policy),
                read_by_steps=partial(blame.read_by_steps, policy),
                limit=self._editor.guard.limit,
                tools=self._editor.tools_shown(epoch),
                counts=[*counts, *_comments(epoch, cases, max_chars)],
                findings=suggested[:_FINDINGS_SHOWN],
                twins={id: list(outline(twin)) for id, twin in twins.items()},
                sides={"Successes": good[:cases], "Failures": bad[:cases]},
                names=lambda ids: (
                    [nodes.label(nodes.position(i)) for i in ids[:5]] if nodes else []
                ),
                as_json=lambda value: json.dumps(value, ensure_ascii=False),
                history=epoch.memory.comparisons[-cases - 2 :],
                max_query_chars=max_query_chars,
                max_chars=max_chars,
            )


class UncontrastedComparator:
    """AvaTaR-C: the actor revises its own rules from errors and time-outs, and sees no scores."""

    def __init__(self, editor: Editor, advisor: Advisor) -> None:
        self._editor, self._advisor = editor, advisor

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        every = [trajectory for _, trajectory in epoch.cases]
        errors = Counter(f"{x.tool}: {x.observation}" for t in every for x in t.steps if x.error)
        errors.update(t.error for t in every if t.error and t.score is not None)
        shown = epoch.some(epoch.cases, _LAYOUTS[0][0])
        prompts = (
            render(
                __file__,
                "revise",
                policy=epoch.policy,
                rules=advice_in(epoch.policy),
                tools=self._editor.tools_shown(epoch),
                queries=[example.prompt for example, _ in shown[:cases]],
                errors=errors.most_common(cases),
                max_chars=max_chars,
            )
            for cases, _, max_chars in _LAYOUTS
        )
        yield edited(self._editor, epoch, self._advisor(epoch.number, prompts), "blind")


def evidence(task: Task, descriptions: Mapping[str, str], epoch: Epoch) -> list[str]:
    """`descriptions` are those of the tools."""
    findings = _findings(task, descriptions, epoch)
    rules = findings.best(set(), _FINDINGS_SHOWN)
    return [_missed(epoch), *findings.summary(), *blame.summary(epoch), *map(str, rules)]


def _findings(task: Task, descriptions: Mapping[str, str], epoch: Epoch) -> Findings:
    return Findings(epoch.cases, descriptions, bool(task.on_answers and answers.labels(task.train)))


def edited(editor: Editor, epoch: Epoch, advice: Advice, origin: str) -> Proposal:
    return editor(
        epoch,
        advice.diagnosis,
        origin,
        add=[Rule.saying(written) for written in advice.add],
        remove=advice.remove,
        describe=advice.tools,
        edits=advice.edit,
        rewrite=advice.rewrite,
        notes=[f"No edit: {advice.problem}"] if advice.problem else [],
    )


def _comments(epoch: Epoch, cases: int, max_chars: int) -> Iterator[str]:
    """The latest ones, each with its query and answer."""
    for example, trajectory in epoch.comments[-_COMMENTS_PER_CASE * cases :]:
        parts = (example.prompt, trajectory.answer, trajectory.feedback or "")
        query, answer, comment = (
            json.dumps(shorten(part, max_chars), ensure_ascii=False) for part in parts
        )
        yield f"A user asked {query}, was told {answer}, and commented: {comment}"


def _missed(epoch: Epoch) -> str:
    misses = len(epoch.negatives)
    return f"{misses} of {misses + len(epoch.positives)} training queries missed."
