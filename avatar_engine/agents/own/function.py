"""A user's agent as a Python function: `agent(example, texts, llm)`."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from avatar_engine.agents.own.actor import OwnAgent
from avatar_engine.agents.own.episode import AgentError, Turn
from avatar_engine.core.errors import InputError, described
from avatar_engine.core.policy import TEXTS, Policy, Source
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.gateway.transcript import with_faults
from avatar_engine.models import keys
from avatar_engine.optimizer.actor import Context
from avatar_engine.optimizer.own_episode import ended_by
from avatar_engine.tools.tool import resolve_async

AgentFunction = Callable[..., Any]
Texts = Mapping[str, str | Path] | str | Path
"""Each text or its file, by name; or a JSON file of names and texts."""

_FORM = "Write it as agent(example, texts, llm), where llm is optional."
_OPTIONAL = ("llm", "environment")
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Rollout:
    """An agent's answer, with its transcript as OpenAI's messages or as `Message`s."""

    answer: Any
    messages: Sequence[Any] = ()


class FunctionAgent(OwnAgent):
    name = "agent-function"

    def __init__(
        self, function: AgentFunction, sources: Sequence[Source], context: Context
    ) -> None:
        super().__init__(context, sources)
        self._function, self.is_async = function, inspect.iscoroutinefunction(function)
        try:
            self._parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):
            raise InputError(f"{function!r} is not an agent. {_FORM}") from None
        others = [p for p in [*self._parameters.values()][2:] if p.kind != p.VAR_KEYWORD]
        unknown = [p.name for p in others if p.default is p.empty and p.name not in _OPTIONAL]
        if len(self._parameters) < 2 or unknown:
            raise InputError(f"the agent takes ({', '.join(self._parameters)}). {_FORM}")

    @property
    def uses_gateway(self) -> bool:
        llm = self._parameters.get("llm")
        return bool(llm and (llm.default is llm.empty or "actor" in self.context.models))

    def code(self) -> Sequence[Callable[..., Any] | Path]:
        return [self._function]

    def check(self, task: Task) -> None:
        super().check(task)
        if task.environment_tools and "environment" not in self._parameters:
            raise InputError(
                "this task's tools are its environment's methods. To be given each episode's "
                "instance, write agent(example, texts, llm, environment)."
            )

    def act(self, policy: Policy, turn: Turn) -> Trajectory:
        more: dict[str, Any] = {"llm": turn.llm} if turn.llm else {}
        if "environment" in self._parameters:
            more["environment"] = turn.environment
        try:
            result = self._function(turn.example, dict(policy[TEXTS]), **more)
            if inspect.isawaitable(result):
                # One loop lets episodes share clients. An environment's state needs its own thread.
                run = resolve_async if turn.environment is None else asyncio.run
                result = run(_until_over(result, turn))
        except SystemExit as error:
            raise AgentError(described(error)) from None
        except Exception as error:  # noqa: BLE001 - it is the user's code
            return ended_by(error, Trajectory())
        return self._trajectory(result)

    def _trajectory(self, result: object) -> Trajectory:
        rollout = result if isinstance(result, Rollout) else Rollout(result)
        answer, messages = rollout.answer, with_faults(rollout.messages)
        if answer is None:
            return Trajectory(messages=messages, status="exception", error="it returned None")
        if self.ranks:
            if not isinstance(answer, list | tuple):
                raise InputError("this task ranks nodes, so the agent must return a list of ids.")
            return Trajectory(ids=tuple(answer), messages=messages)
        return Trajectory(answer=(text := _as_text(answer)), reply=text, messages=messages)


async def _until_over(answer: Awaitable[Any], turn: Turn) -> Any:
    async def awaited() -> Any:
        try:
            return await answer
        except SystemExit as error:  # from a task, it would end the loop
            raise AgentError(described(error)) from None

    task = asyncio.ensure_future(awaited())
    while not (task.done() or turn.is_over()):
        await asyncio.wait([task], timeout=_POLL_SECONDS)
    return None if task.cancel() or task.cancelled() else task.result()


def _as_text(answer: object) -> str:
    if isinstance(answer, str | int | float):
        return str(answer)
    try:
        return to_json(answer).decode()
    except ValueError:
        raise InputError(
            f"the agent returned a {type(answer).__name__}. Return its answer as a string or as "
            "JSON data, or a Rollout(answer, messages)."
        ) from None


def read_texts(given: Texts) -> tuple[Source, ...]:
    try:
        if isinstance(given, str | Path):
            given = json.loads(Path(given).expanduser().read_bytes())
        if isinstance(given, Mapping):
            given = {
                name: text.read_text(encoding="utf-8-sig") if isinstance(text, Path) else text
                for name, text in given.items()
            }
    except (OSError, ValueError) as error:
        raise InputError(f"the texts cannot be read: {error}.") from None
    pairs = list(given.items()) if isinstance(given, Mapping) else []
    if not (pairs and all(isinstance(part, str) for pair in pairs for part in pair)):
        raise InputError('the texts must be strings by name, such as {"system": "Be brief."}.')
    if secret := [name for name, text in pairs if keys.scrub(str(text)) != text]:
        raise InputError(
            f"the text {secret[0]!r} holds a key or a password, and texts are saved. Put a "
            "placeholder there, and have the agent fill it in."
        )
    return tuple(Source(name=name, original=str(text)) for name, text in pairs)
