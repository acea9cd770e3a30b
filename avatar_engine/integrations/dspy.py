"""DSPy: its programs as actors, the engine as one of its optimizers, and actors as its modules."""

import inspect
import json
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, Unpack

from avatar_engine.agents.actor import PromptActor
from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.agents.prompt import Prompter
from avatar_engine.api import LoadOptions, SearchOptions, load_actor
from avatar_engine.core import tokens, workers
from avatar_engine.core.data import jsonable
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Fault
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Status, Step, Trajectory, transcript
from avatar_engine.core.usage import Usage
from avatar_engine.data.task import Task
from avatar_engine.models import keys
from avatar_engine.models.chat import ModelError
from avatar_engine.models.dspy_lm import import_dspy
from avatar_engine.optimizer.actor import Context, Numbered, numbered
from avatar_engine.runs import jobs
from avatar_engine.runs.loaded import LoadedActor
from avatar_engine.runs.saved import Run
from avatar_engine.runs.settings import layered
from avatar_engine.runs.start import RunOptions
from avatar_engine.tools.frameworks import described
from avatar_engine.tools.results import as_data
from avatar_engine.tools.tool import Tool, is_outage

_SUBMIT = "submit"  # how a ReAct program gives its answer
_KEPT_CHARACTERS = 4000


def with_policy(program: Any, policy: Policy) -> Any:
    """A copy whose predictors' instructions end with what was learned, as DSPy saves only those."""
    notes = (f"About the tool `{note.name}`: {note.description}" for note in policy[TOOL_NOTES])
    learned, made = "\n\n".join([Prompter(policy)(""), *notes]).strip(), program.deepcopy()
    for predictor in made.predictors() if learned else ():
        signature = predictor.signature
        predictor.signature = signature.with_instructions(f"{signature.instructions}\n\n{learned}")
    return made


def written(values: Mapping[str, Any]) -> str:
    """One value as it is, and several as JSON."""
    value = next(iter(values.values())) if len(values) == 1 else dict(values)
    text = (
        value
        if isinstance(value, str)
        else json.dumps(jsonable(as_data(value)), ensure_ascii=False)
    )
    return keys.scrub(text)


class DspyActor(PromptActor):
    """`given` has DSPy's examples by id. Each one's last prediction is left in `predictions`."""

    name = "dspy"

    def __init__(
        self,
        program: Any,
        given: Mapping[str, Any],
        predictions: dict[str, Any],
        context: Context,
    ) -> None:
        self._dspy = dspy = import_dspy("DspyOptimizer")
        self._program, self._given, self._predictions = program, given, predictions
        super().__init__(context)
        self._models = context.models
        self._dspy_settings = dict(dspy.settings.config)  # threads do not inherit it
        found = (
            tool
            for _, module in program.named_sub_modules()
            if isinstance(own := getattr(module, "tools", None), dict)
            for tool in own.values()
            if isinstance(tool, dspy.Tool) and tool.name != _SUBMIT
        )
        tools = (
            Tool(described(lambda: 0, t.name, t.desc, {"properties": jsonable(t.args)}))
            for t in found
        )
        self.tools = {tool.name: tool for tool in tools}

    def initial_policy(self, task: Task) -> Policy:
        """The program keeps its own instructions."""
        return Policy()

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        return {"given program": Policy()}

    def run(self, policy: Policy, example: Example) -> Trajectory:
        return self._one(with_policy(self._program, policy), example)

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        one = partial(self._one, with_policy(self._program, policy))
        return numbered(workers.each(one, examples, self._models.concurrency))

    def _one(self, program: Any, example: Example) -> Trajectory:
        dspy, given, started = self._dspy, self._given[example.id], perf_counter()
        names = {id(each): name for name, each in program.named_predictors()}
        tracer = _tracer_class()(names if len(names) > 1 else {})
        own = {
            "callbacks": [*self._dspy_settings["callbacks"], tracer],
            "trace": [],
            "usage_tracker": None,
        }
        trajectory = Trajectory(example.prompt, (), "")
        with (
            self._models.budget.call("actor", Usage(1)) as ticket,
            dspy.context(**self._dspy_settings | own),
            dspy.track_usage() as tracked,
        ):
            try:
                self._predictions[example.id] = prediction = program(**given.inputs())
                trajectory = replace(trajectory, answer=_answer(prediction, given))
            except Exception as error:  # noqa: BLE001 - a program that raises has failed its query
                trajectory = replace(trajectory, status=_status(error), error=_named(error))
            finally:
                paid = [entry for each in tracked.usage_data.values() for entry in each]
                ticket.used = Usage(len(paid), sum(e.get("total_tokens") or 0 for e in paid))
        if tracer.outage:  # ReAct shows a tool's exception to the model, and goes on
            trajectory = replace(
                trajectory, answer="", status="outage", error=_named(tracer.outage)
            )
        reply = trajectory.answer if trajectory.status == "ok" else None
        return replace(
            trajectory,
            messages=transcript(trajectory.query, tracer.steps, reply),
            reply=reply,
            seconds=perf_counter() - started,
            usage=tracer.usage,
        )


def _answer(prediction: Any, given: Any) -> str:
    """The outputs that the example has labels for, or else all of them."""
    if not hasattr(prediction, "items"):
        return written({"": prediction})
    own = {k: v for k, v in prediction.items() if k not in ("history", "termination_reason")}
    return written({name: own[name] for name in given.labels() if name in own} or own)


def _named(error: BaseException) -> str:
    return keys.scrub(f"{type(error).__name__}: {error}")[:500]


def _status(error: Exception) -> Status:
    from dspy.utils import exceptions as e

    hopeless = (e.LMAuthError, e.LMBillingError, e.LMConfigurationError, e.LMUnsupportedModelError)
    if isinstance(error, (*hopeless, ImportError)):
        raise ModelError(f"the program's model failed: {keys.scrub(str(error))}") from None
    if isinstance(error, e.ContextWindowExceededError):
        return "context_error"
    if isinstance(error, e.LMError):
        return "refused" if isinstance(error, e.LMInvalidRequestError) else "outage"
    return "outage" if is_outage(error) else "format_error"


@cache
def _tracer_class() -> Any:
    from dspy.utils.callback import BaseCallback

    class Tracer(BaseCallback):  # type: ignore[misc]
        """Tool calls are steps, and so are the calls of the predictors that have `names`.

        Tokens are estimated, since DSPy's cache reports none, and would seem to be a saving.
        """

        def __init__(self, names: Mapping[int, str]) -> None:
            self.steps, self.usage = list[Step](), Usage()
            self.outage: BaseException | None = None
            self._names, self._thought, self._open = names, "", dict[str, Step]()

        def on_lm_start(self, call_id: str, instance: Any, inputs: Mapping[str, Any]) -> None:
            self.usage = self.usage.plus(Usage(1, tokens.estimate(str(inputs))))

        def on_module_start(self, call_id: str, instance: Any, inputs: Mapping[str, Any]) -> None:
            if name := self._names.get(id(instance)):
                self._open[call_id] = Step("", name, {}, "")

        def on_module_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
            self._thought = keys.scrub(str(getattr(outputs, "next_thought", "")))
            self._close(call_id, dict(outputs) if hasattr(outputs, "keys") else outputs, exception)

        def on_tool_start(self, call_id: str, instance: Any, inputs: Mapping[str, Any]) -> None:
            if instance.name != _SUBMIT:
                arguments = json.loads(written({"": inputs.get("kwargs", {})}))
                self._open[call_id] = Step(self._thought, instance.name, arguments, "")

        def on_tool_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
            if exception and is_outage(exception):
                self.outage = self.outage or exception
            self._close(call_id, outputs, exception)

        def _close(self, call_id: str, outputs: Any, exception: Any) -> None:
            if step := self._open.pop(call_id, None):
                output = f"Error: {type(exception).__name__}: {exception}" if exception else outputs
                if isinstance(output, Iterator) or hasattr(output, "fetchall"):
                    output = str(output)  # reading it would leave nothing for the program
                seen = tokens.shorten(written({"": output}), _KEPT_CHARACTERS)
                error: Fault | None = None
                if exception:
                    error = "outage" if is_outage(exception) else "exception"
                self.steps.append(replace(step, observation=seen, error=error))

    return Tracer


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


def dspy_module(
    actor: LoadedActor | str | PathLike[str], *, k: int = 5, **settings: Unpack[LoadOptions]
) -> Any:
    """A `dspy.Module` that answers with an actor, or with that of a run or a bundle.

    Its prediction has `answer`, the best `k` nodes as `ids` and `passages`, and the `trajectory`.
    It has no parameters, so DSPy's optimizers leave it as it is. `settings` go to `load_actor`.
    """
    if settings and isinstance(actor, LoadedActor):
        raise InputError(f"this actor is loaded already. Give {', '.join(settings)} to load_actor.")
    loaded = actor if isinstance(actor, LoadedActor) else load_actor(actor, **settings)

    def answer(*given: str, **named: str) -> dict[str, Any]:
        inputs = {name: named.pop(name) for name in loaded.inputs if name in named}
        if len(queries := [*given, *named.values()]) > 1:
            further = f", and {', '.join(loaded.inputs)}" * bool(loaded.inputs)
            raise InputError(f"this module takes one query, under any name{further}.")
        trajectory = loaded.ask(*queries, k=k, inputs=inputs)
        nodes = (
            [kb.nodes[kb.nodes.position(n)] for n in trajectory.ids] if (kb := loaded.kb) else []
        )
        passages = [": ".join(filter(None, [node.name, node.text])) for node in nodes]
        return {
            "answer": trajectory.answer,
            "ids": [*trajectory.ids],
            "passages": passages,
            "trajectory": trajectory,
        }

    return _module_class()(answer)


@cache
def _module_class() -> Any:
    dspy = import_dspy("dspy_module")

    class AvatarActor(dspy.Module):  # type: ignore[misc, name-defined]
        """It holds a function, which DSPy's copies of a program share."""

        def __init__(self, answer: Any) -> None:
            super().__init__()
            self._answer = answer

        def forward(self, *given: str, **named: str) -> Any:
            return dspy.Prediction(**self._answer(*given, **named))

    return AvatarActor
