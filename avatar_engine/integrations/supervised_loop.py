"""The supervisor for an agent loop that is not the engine's."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord, TaskInfo
from avatar_engine.core.trajectory import LIVE, Status, Step, Trajectory, transcript
from avatar_engine.core.usage import Usage
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget, BudgetError
from avatar_engine.models.endpoint import url_from_environment
from avatar_engine.models.model import count
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.runs.settings import for_use, learned
from avatar_engine.store.connection import prepare
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.store.recorder import Recorder
from avatar_engine.supervisor import supervisor
from avatar_engine.supervisor.triggers import StepContext, Thresholds
from avatar_engine.tools.results import as_data

log = logging.getLogger(__name__)

Verifier = Callable[[str], str | tuple[str, int]]


class Supervisor:
    """Watches any agent loop. `watch(task)` gives a function to pass each observation through.

    It needs no model. `settings` are `model`, `base_url`, limits such as `max_calls`, and the
    thresholds, which by default are those that `run` learned. Given a model, it may ask `verifier`
    a question; that returns its finding, or the finding and the tokens that it took.
    """

    def __init__(
        self,
        run: str | PathLike[str] | None = None,
        *,
        verifier: Verifier | None = None,
        store: str | Path | Literal[False] | None = None,
        config: str | Path | None = None,
        **settings: Any,
    ) -> None:
        saved = learned(RunFolder(Path(run)).policy()) if run else {}
        limits = {name: settings.pop(name) for name in Thresholds.model_fields if name in settings}
        given = {"supervisor_model": settings.pop("model", None), "supervisor": limits, **settings}
        chosen = for_use(config, given, saved)
        endpoints = chosen.endpoints(url_from_environment())
        self._models = ModelRegistry(endpoints, Budget(chosen.limits))
        model, check = self._models.get("supervisor"), verifier and _counted(verifier)
        self._supervisor = supervisor.StepSupervisor(chosen.supervisor, model, check)
        self._policy, self._lock = Policy(supervisor=chosen.supervisor), threading.Lock()
        self._recorder, self._finished = None, 0
        path = Path(store or DEFAULT_STORE).expanduser()
        name, task = f"supervised-{secrets.token_hex(4)}", TaskInfo.unknown("supervised")
        self._record = RunRecord.watching(
            "supervise", name, task, self._policy.id, path, settings=chosen.model_dump(mode="json")
        )
        if store is not False:
            prepare(path)
            self._recorder = Recorder(path, self._record.id)
            self._recorder.policy(self._policy, 0, "unscored", True, None)

    def __repr__(self) -> str:
        return f"<Supervisor {self._record.id}: {self._supervisor.thresholds}>"

    def watch(self, task: str) -> "Watch":
        """Begin a task. Several can be watched at once, on any threads."""
        return Watch(self, StepContext(_text(task), []))

    def _look(self, context: StepContext, step: Step) -> Step:
        try:
            return self._supervisor(context, step)
        except BudgetError as error:
            log.warning("The supervisor goes on without its model: %s.", error)
            self._supervisor = replace(self._supervisor, model=None)
            return self._supervisor(context, step)

    def _keep(self, trajectory: Trajectory) -> None:
        """The agent has done its work, so a store that fails only earns a warning."""
        if self._recorder is None:
            return
        with self._lock:
            self._finished += 1
            example = Example(str(self._finished), trajectory.query)
            self._recorder.trajectory(self._policy.id, 0, LIVE, example, trajectory)
            spent = {role: used._asdict() for role, used in self._models.budget.spent.items()}
            now = {"spent": spent, "finished_at": datetime.now(UTC)}
            try:
                self._recorder.commit(self._record.model_copy(update=now))
            except (AvatarError, OSError) as error:
                log.warning("This task will be stored with the next one: %s", error)


class Watch:
    """One agent's work on one task. Get one from `Supervisor.watch`."""

    def __init__(self, owner: Supervisor, context: StepContext) -> None:
        self._owner, self._context = owner, context
        self._steps, self._usage = list[Step](), Usage()
        self._started, self._trajectories = time.perf_counter(), list[Trajectory]()
        self._called: list[Watch] = []

    def __call__(
        self,
        tool: str,
        arguments: object,
        observation: object,
        *,
        error: bool = False,
        thought: str = "",
        tokens: int = 0,
    ) -> str:
        """What to show the agent in place of the observation.

        `tokens` are those of the model's reply that made this call, prompt included, if known.
        """
        given = observation if isinstance(observation, str) else _json(observation)
        named = arguments if isinstance(arguments, Mapping) else {"input": arguments}
        step = Step(
            thought=_text(thought),
            tool=_text(tool),
            arguments=json.loads(_text(_json(dict(named))), parse_constant=str),
            observation=_text(given),
            tokens=tokens,
            error="exception" if error else None,
            agent=self._context.agent,
            inner=self._gathered(),
        )
        self._steps.append(step := self._owner._look(self._now, step))
        self._usage = self._usage.plus(Usage(1, tokens))
        return given if step.original is None else step.observation

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._steps)

    def under(self, agent: str, task: str) -> "Watch":
        """Begin a sub-agent's task. It ends with this agent's next step, which holds its steps."""
        watch = Watch(self._owner, StepContext(_text(task), [], _text(agent), self._now))
        self._called.append(watch)
        return watch

    def finish(
        self,
        answer: object = "",
        score: float | None = None,
        *,
        tokens: int = 0,
        status: Status = "ok",
    ) -> Trajectory:
        """End the task, and store it unless it is a sub-agent's."""
        if score is not None and not 0 <= score <= 1:
            raise InputError(f"a score is a number from 0 to 1, not {score!r}.")
        if self._trajectories:
            return self._trajectories[0]
        if inner := self._gathered():  # it answered with what a sub-agent said
            name, message = inner[0].agent or "", _text(answer)
            self._steps.append(Step("", name, {}, message, agent=self._context.agent, inner=inner))
        messages = transcript(self._context.task, self._steps, _text(answer))
        usage = self._usage.plus(Usage(1, tokens))
        self._usage = usage
        trajectory = Trajectory(
            query=self._context.task,
            ids=(),
            answer=_text(answer),
            messages=supervisor.with_reads(messages),
            status=status,
            seconds=time.perf_counter() - self._started,
            score=score,
            reply=_text(answer),
        )
        trajectory = replace(
            trajectory, usage=reduce(Usage.plus, (x.usage for x in trajectory.interventions), usage)
        )
        self._trajectories.append(trajectory)
        if self._context.outer is None:
            self._owner._keep(trajectory)
        return trajectory

    def _gathered(self) -> tuple[Step, ...]:
        """The steps of the sub-agents that were begun since the last step, finished or not."""
        called, self._called = self._called, []
        steps = tuple(step for watch in called for step in watch.finish().steps)
        self._usage = reduce(Usage.plus, (watch._usage for watch in called), self._usage)
        return steps

    @property
    def _now(self) -> StepContext:
        return self._context._replace(steps=self._steps)


def _counted(verifier: Verifier) -> supervisor.Verifier:
    def verified(question: str) -> str:
        try:
            found = verifier(question)
        except Exception as error:
            raise AvatarError(_text(f"the verifier raised {error!r}")) from error
        finding, tokens = found if isinstance(found, tuple) else (found, 0)
        count(Usage(int(tokens > 0), tokens))
        return _text(finding)

    return verified


def _text(value: object) -> str:
    return keys.scrub(str(value))


def _json(value: object) -> str:
    try:
        return json.dumps(as_data(value), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return json.dumps({"input": str(value)}, ensure_ascii=False)
