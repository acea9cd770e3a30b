"""Exporting a student to Ollama, and checking that it answers there as it does here."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from avatar_engine.core.data import Data
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import UNSCORED, Trajectory
from avatar_engine.models import ollama
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs import exporting, loaded
from avatar_engine.runs.saved import SavedRun
from avatar_engine.runs.tasks import task_of

log = logging.getLogger(__name__)

_CHECKED = 20
_BEARABLE_DIFFERENCES = 0.1


class Difference(Data, frozen=True):
    query: str
    trained: str
    served: str


class OllamaExport(Data, frozen=True):
    """`load_actor(folder, model=model, base_url=base_url)` is the student as Ollama serves it."""

    folder: str
    model: str
    base_url: str
    checked: int
    differences: tuple[Difference, ...]


def export(
    saved: SavedRun, folder: str | Path, name: str, include: Sequence[str | Path], shown: bool
) -> OllamaExport:
    if not saved.policy[ADAPTER]:
        raise InputError(f"{saved.folder.path} has no trained student to give to Ollama.")
    ollama.check_free(name)
    examples = _examples(saved)
    with Watcher(shown).bars():
        here = _answers("Asking the trained student", saved, {}, examples)
    path = exporting.export(saved, folder, True, include, shown, for_ollama=True)
    served = {"model": f"openai:{name}", "base_url": ollama.base_url()}
    try:
        ollama.create(name, RunFolder(path).merged)
        with Watcher(shown).bars():
            there = _answers("Asking Ollama", SavedRun(path), served, examples)
    except AvatarError as error:
        raise AvatarError(f"the bundle is written to {path}, but {error}") from None
    differences = tuple(
        Difference(query=example.query, trained=trained, served=answer)
        for example, trained, answer in zip(examples, here, there, strict=True)
        if trained != answer or not trained
    )
    if len(differences) > _BEARABLE_DIFFERENCES * len(examples):
        cause = "Ollama cannot keep it to valid calls, as it was kept in training. "
        log.warning(
            "The student often answers differently in Ollama. %sMeasure it with avatar bench "
            "before you rely on it.",
            cause if saved.record.settings.get("constrained") else "",
        )
    return OllamaExport(folder=str(path), **served, checked=len(examples), differences=differences)


def _examples(saved: SavedRun) -> Sequence[Example]:
    """Validation queries, or the one query that a run keeps if its task is not at hand."""
    record = saved.record
    try:
        examples = task_of(record, None, record.settings.get("metric")).val
    except InputError:
        log.warning("The run's task is not at hand, so Ollama is checked on one query only.")
        return [Example("0", record.task.sample or "query")]
    return examples[:: max(1, len(examples) // _CHECKED)][:_CHECKED]


def _answers(
    title: str, saved: SavedRun, settings: dict[str, Any], examples: Sequence[Example]
) -> list[str]:
    actor, answers = loaded.load(saved, (), None, settings, None), []
    with closing(actor.actor.context.models), progress(title, len(examples)) as advance:
        for trajectory in actor.ask_many(examples):
            answers.append(_answer(trajectory))
            advance(1)
    return answers


def _answer(trajectory: Trajectory) -> str:
    if trajectory.status in UNSCORED:
        raise AvatarError(f"the student gave no answer: {trajectory.error}")
    return trajectory.answer or ", ".join(trajectory.ids[:1])
