"""The engine as one of DSPy's optimizers."""

import inspect
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from avatar_engine.api import SearchOptions
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.data.task import Task
from avatar_engine.integrations.dspy_actor import DspyActor, with_policy, written
from avatar_engine.models.dspy_lm import import_dspy
from avatar_engine.runs import jobs
from avatar_engine.runs.saved import Run
from avatar_engine.runs.settings import layered
from avatar_engine.runs.start import RunOptions

_NOT_FOR_PROGRAMS = ("model", "student", "actor", "supervise", "supervisor_model", "max_cost")


class DspyOptimizer:
    """Improves any DSPy module with the engine's loop and gate. The module keeps its own models.

    `metric(example, prediction)` is as in DSPy, and gives a score from 0 to 1, or a prediction
    with `score` and `feedback`. The other arguments are those of `optimize`. After `compile`,
    `run` is the run, with its report.
    """

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        out: str | Path | None = None,
        store: str | Path | None = None,
        config: str | Path | None = None,
        progress: bool = True,
        **settings: Unpack[SearchOptions],
    ) -> None:
        import_dspy("DspyOptimizer")
        if not callable(metric):
            raise InputError("metric must be a function of an example and a prediction.")
        self._metric, self._settings = metric, layered(config, settings)
        self._out, self._store, self._progress = out, store, progress
        self._layers = config, settings
        if odd := [name for name in _NOT_FOR_PROGRAMS if getattr(self._settings, name)]:
            raise InputError(f"{odd[0]} does not apply to a DSPy program, which has its own model.")
        if self._settings.comparator == "blind" or self._settings.comparator_model == "manual":
            raise InputError("a DSPy program's comparator counts, or is a model.")
        self.run: Run | None = None

    def compile(
        self,
        student: Any,
        *,
        trainset: Sequence[Any],
        valset: Sequence[Any] | None = None,
        testset: Sequence[Any] | None = None,
    ) -> Any:
        """A copy of the module with better instructions. Only a `testset` can show a gain."""
        started, dspy = time.monotonic(), import_dspy("DspyOptimizer")
        if not (isinstance(student, dspy.Module) and student.predictors()):
            raise InputError("compile takes a dspy.Module with a predictor that is not compiled.")
        if dspy.settings.lm is None and not all(each.lm for each in student.predictors()):
            raise InputError("the program has no model. Call dspy.configure(lm=...) first.")
        sets = {"train": trainset, "val": valset or (), "test": testset or ()}
        given = {f"{split}-{n}": each for split, own in sets.items() for n, each in enumerate(own)}
        examples, predictions = [_example(*pair) for pair in given.items()], dict[str, Any]()
        splits: dict[str, Any] = {s: [e for e in examples if e.id.startswith(s)] for s in sets}

        def metric(example: Example, answer: str) -> Any:
            return _scored(self._metric, given[example.id], predictions[example.id])

        about = "\n\n".join(each.signature.instructions for each in student.predictors())
        name = type(student).__name__.lower()
        task = Task(**splits, metric=metric, on_answers=True, name=name, description=about)
        actor = partial(DspyActor, student, given, predictions)
        options = RunOptions(self._out, self._store, self._progress, started=started)
        self.run = jobs.optimize(task, actor, None, *self._layers, options, job="compile")
        compiled = with_policy(student, self.run.policy)
        compiled._compiled = True
        return compiled


def _example(name: str, given: Any) -> Example:
    try:
        inputs, labels = dict(given.inputs()), dict(given.labels())
    except (AttributeError, ValueError):
        raise InputError(f"{name} is not a dspy.Example(...).with_inputs(...).") from None
    answer = written(labels) if labels else None
    if len(inputs) == 1:
        return Example(name, written(inputs), answer=answer)
    return Example(name, "", answer=answer, inputs={k: written({k: v}) for k, v in inputs.items()})


def _scored(metric: Callable[..., Any], example: Any, prediction: Any) -> Any:
    """A metric for GEPA has further parameters, which get None as they do in an evaluation."""
    parameters = list(inspect.signature(metric).parameters.values())[2:]
    needed = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    result = metric(example, prediction, *[None] * len(needed))
    return (result.score, getattr(result, "feedback", None)) if hasattr(result, "score") else result
