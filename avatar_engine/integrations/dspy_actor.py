"""A DSPy program as an actor of the engine's loop."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import Any

from avatar_engine.agents.actor import PromptActor
from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.agents.prompt import Prompter
from avatar_engine.core import tokens, workers
from avatar_engine.core.data import jsonable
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
        done = Trajectory(example.prompt, (), "")
        with (
            self._models.budget.call("actor", Usage(1)) as ticket,
            dspy.context(**self._dspy_settings | own),
            dspy.track_usage() as tracked,
        ):
            try:
                self._predictions[example.id] = prediction = program(**given.inputs())
                done = replace(done, answer=_answer(prediction, given))
            except Exception as error:  # noqa: BLE001 - a program that raises has failed its query
                done = replace(done, status=_status(error), error=_named(error))
            finally:
                paid = [entry for each in tracked.usage_data.values() for entry in each]
                ticket.used = Usage(len(paid), sum(e.get("total_tokens") or 0 for e in paid))
        if tracer.outage:  # ReAct shows a tool's exception to the model, and goes on
            done = replace(done, answer="", status="outage", error=_named(tracer.outage))
        reply = done.answer if done.status == "ok" else None
        return replace(
            done,
            messages=transcript(done.query, tracer.steps, reply),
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
                said = f"Error: {type(exception).__name__}: {exception}" if exception else outputs
                if isinstance(said, Iterator) or hasattr(said, "fetchall"):
                    said = str(said)  # reading it would leave nothing for the program
                seen = tokens.shorten(written({"": said}), _KEPT_CHARACTERS)
                error: Fault | None = None
                if exception:
                    error = "outage" if is_outage(exception) else "exception"
                self.steps.append(replace(step, observation=seen, error=error))

    return Tracer
