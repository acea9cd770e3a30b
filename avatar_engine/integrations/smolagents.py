"""Supervising a smolagents agent, and those that it manages, through their step callbacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from avatar_engine.core.errors import InputError
from avatar_engine.core.trajectory import Status
from avatar_engine.integrations.supervised_loop import Supervisor, Watch


def supervise(agent: Any, **settings: Any) -> Supervisor:
    """Put one `Supervisor(**settings)` on a smolagents agent and on every agent under it.

    Each run is stored as one trace. `verifier` can be a smolagents agent too.
    """
    if not _is_agent(agent):
        raise InputError("supervise takes a smolagents agent. For another loop, use Supervisor.")
    if _is_agent(checker := settings.get("verifier")):
        settings["verifier"] = _asking(checker)
    supervisor = Supervisor(**settings)
    _attach(agent, supervisor, None)
    return supervisor


@dataclass
class _Callback:
    """`begun` is the memory's entry for the task being watched, by which a new run is known."""

    agent: Any
    supervisor: Supervisor
    manager: "_Callback | None"
    watch: Watch | None = None
    begun: Any = None
    tokens: int = 0
    status: Status = "ok"

    def step(self, step: Any) -> None:
        from smolagents import AgentMaxStepsError

        if (watch := self._current()) is None:
            return
        tokens = step.token_usage.total_tokens if step.token_usage else 0
        if step.is_final_answer or isinstance(step.error, AgentMaxStepsError):
            self.tokens += tokens
            self.status = "ok" if step.is_final_answer else "step_limit"
            return
        said = step.model_output_message and step.model_output_message.tool_calls
        calls = step.tool_calls or [call.function for call in said or ()]
        if not (calls or step.model_output or step.error):  # its model raised
            return
        arguments = {f"{n}": call.arguments for n, call in enumerate(calls, 1)}
        seen = step.observations or ""
        whole = f"{seen}\nError: {step.error}".strip() if step.error else seen
        shown = watch(
            ", ".join(call.name for call in calls),
            arguments["1"] if len(calls) == 1 else arguments,
            whole,
            error=bool(step.error),
            thought=step.model_output if isinstance(step.model_output, str) else "",
            tokens=tokens,
        )
        if (last := watch.steps[-1]).original is None:
            return
        if last.interventions[-1].action == "correct_observation":
            step.observations, step.error = shown, None
        else:
            step.observations = (seen + shown[len(last.original) :]).strip()

    def plan(self, step: Any) -> None:
        if self._current() and step.token_usage:
            self.tokens += step.token_usage.total_tokens

    def end(self, step: Any) -> None:
        if watch := self._current():
            self.watch = None
            watch.finish(step.output, tokens=self.tokens, status=self.status)

    def _current(self) -> Watch | None:
        """None if the agent is not running."""
        from smolagents import TaskStep

        steps = reversed(self.agent.memory.steps)
        begun = next((step for step in steps if isinstance(step, TaskStep)), None)
        if begun is not None and begun is not self.begun:
            if self.watch:  # its last run raised
                self.watch.finish(tokens=self.tokens, status="outage")
            outer = self.manager._current() if self.manager else None
            task = begun.task
            self.watch = (
                outer.under(self.agent.name, task) if outer else self.supervisor.watch(task)
            )
            self.begun, self.tokens, self.status = begun, 0, "ok"
        return self.watch


def _attach(agent: Any, supervisor: Supervisor, manager: _Callback | None) -> None:
    """An agent that is supervised already only changes hands."""
    from smolagents.memory import ActionStep, FinalAnswerStep, PlanningStep

    if callback := getattr(agent, "_avatar_callback", None):
        callback.supervisor, callback.manager = supervisor, manager
    else:
        callback = agent._avatar_callback = _Callback(agent, supervisor, manager)
        agent.step_callbacks.register(ActionStep, callback.step)
        agent.step_callbacks.register(PlanningStep, callback.plan)
        agent.step_callbacks.register(FinalAnswerStep, callback.end)
    for managed in agent.managed_agents.values():
        _attach(managed, supervisor, callback)


def _is_agent(value: object) -> bool:
    return hasattr(value, "step_callbacks") and hasattr(value, "managed_agents")


def _asking(agent: Any) -> Callable[[str], tuple[str, int]]:
    def ask(question: str) -> tuple[str, int]:
        found = agent.run(question, max_steps=8, return_full_result=False)
        return str(found), agent.monitor.get_total_token_counts().total_tokens

    return ask
