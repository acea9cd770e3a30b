"""One episode of a user's own agent: its gateway session, its world, and its user's turns."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from avatar_engine.core import workers
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.core.usage import Usage
from avatar_engine.data import environment, user
from avatar_engine.data.environment import World
from avatar_engine.gateway import server
from avatar_engine.gateway.chat_api import RequestError
from avatar_engine.gateway.server import LLM
from avatar_engine.gateway.session import Session, TooManyCallsError
from avatar_engine.models import keys
from avatar_engine.models.chat import RefusedError
from avatar_engine.models.model import count, metered
from avatar_engine.optimizer.actor import Context
from avatar_engine.optimizer.own_episode import ended_by
from avatar_engine.tools.tool import resolve_async

_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 1


class AgentError(Exception):
    """The agent did not finish an episode. It costs that episode alone."""


@dataclass(frozen=True)
class Turn:
    """What the agent is given for one answer. `is_over` says whether it has been given up."""

    example: Example
    llm: LLM | None
    environment: Any
    is_over: Callable[[], bool]


class Episode:
    """`act` runs the agent for one turn. Only in an episode that is `scored` does the example's
    user talk back.

    The agent and its environment share one thread. That cannot be killed: if it is given up, it
    runs on, but its key no longer works.
    """

    def __init__(
        self,
        act: Callable[[Turn], Trajectory],
        context: Context,
        example: Example,
        session: Session | None,
        scored: bool,
        is_async: bool,
    ) -> None:
        self._act, self._context, self._example = act, context, example
        self._session, self._scored = session, scored
        self._user_usage, self._active = Usage(), time.monotonic()
        self._waits_for_user_model = self._is_over = False
        self._is_on_shared_loop = is_async and context.environment is None

    def run(self) -> Trajectory:
        with ExitStack() as stack:
            stack.push(self._end)
            llm = stack.enter_context(server.opened(self._session)) if self._session else None
            running = workers.started(lambda: self._in_its_world(llm))
            try:
                while not wait([running], _POLL_SECONDS).done:
                    self._check()
                return running.result()
            except AgentError as error:
                self._is_over = True
                wait([running], _SECONDS_TO_STOP)
                failed = Trajectory(status="exception", error=keys.scrub(str(error))[:800])
                return self._completed(failed)

    def _end(self, raised: type[BaseException] | None, *_: object) -> None:
        """Calls that are under way have been paid for, so their replies are waited for and kept."""
        self._is_over = True
        while self._session and self._session.is_busy and raised is not KeyboardInterrupt:
            time.sleep(_POLL_SECONDS)
        count(self._user_usage)
        if self._session:
            count(self._session.usage)

    def _check(self) -> None:
        if self._session and self._session.failure:
            raise AgentError
        idle, most = time.monotonic() - self._active, self._context.settings.agent_timeout
        if self._session:
            idle = min(idle, self._session.idle_seconds)
        if idle > most and not self._waits_for_user_model:
            if self._is_on_shared_loop and not _shared_loop_answers():
                raise InputError(
                    f"the agent has blocked the event loop that all episodes share for {most:g} s. "
                    "Await whatever it waits for, or write it with a plain def."
                )
            raise AgentError(
                f"for {most:g} s it gave no answer, and made no call through the gateway. If it "
                "needs longer, raise agent_timeout"
            )

    def _in_its_world(self, llm: LLM | None) -> Trajectory:
        kind = self._context.environment
        with ExitStack() as stack:
            world = (
                stack.enter_context(environment.opened(kind, self._example, None)) if kind else None
            )
            trajectory = self._completed(self._conversation(llm, world))
            return world.score(trajectory) if world and self._scored else trajectory

    def _conversation(self, llm: LLM | None, world: World | None) -> Trajectory:
        asked, instance = self._example.without_gold(), world.instance if world else None
        spoken, told = list(asked.messages or [asked.asked]), list[Message]()
        while True:
            trajectory = self._act(Turn(asked, llm, instance, lambda: self._is_over))
            if told:
                told += _last_turn(trajectory, spoken[-1])
                is_its_own = trajectory.messages or not self._session
                trajectory = replace(trajectory, messages=told if is_its_own else ())
            if not self._scored or self._completed(trajectory).status != "ok":
                return trajectory
            spoken.append(Message("assistant", trajectory.answer))
            if (said := self._next_turn(spoken, world)) is None:
                return trajectory
            told = list(trajectory.messages or told or spoken)
            spoken.append(Message("user", said))
            asked = Example(
                asked.id, said, inputs=asked.inputs, messages=tuple(spoken), image=asked.image
            )

    def _next_turn(self, spoken: Sequence[Message], world: World | None) -> str | None:
        """The user's model has a time limit of its own, and an environment's `reply` has none."""
        context, self._active = self._context, time.monotonic()
        self._waits_for_user_model = not (world and world.speaks)
        with metered() as meter:
            most = context.settings.max_user_turns
            said = user.next_turn(self._example, spoken, world, context.models.get("user"), most)
        self._user_usage = self._user_usage.plus(meter.usage)
        self._active, self._waits_for_user_model = time.monotonic(), False
        if self._session:
            self._session.transcript.end_turn()
        return said

    def _completed(self, ended: Trajectory) -> Trajectory:
        """With what the gateway saw. It knows best what failed: an apology is no answer."""
        ended = replace(ended, query=self._example.prompt)
        if (session := self._session) is None:
            return ended
        messages = ended.messages or tuple(session.transcript.messages)
        ended = replace(ended, messages=messages, output_tokens=session.output_tokens)
        error = session.failure
        if error is None and (ended.status != "ok" or isinstance(session.refusal, RefusedError)):
            error = session.refusal
        if isinstance(error, RequestError | TooManyCallsError):
            return replace(ended, status="exception", error=str(error))
        return ended_by(error, ended) if error else ended


def _last_turn(trajectory: Trajectory, said: Message) -> list[Message]:
    """What follows the user's words in the agent's own transcript, which may repeat the history."""
    messages = [message for message in trajectory.messages if message.role != "system"]
    places = [n for n, m in enumerate(messages) if m.role == "user" and said.text in m.text]
    later = messages[places[-1] + 1 :] if places else messages
    return [said, *(later or [Message("assistant", trajectory.answer)])]


def _shared_loop_answers() -> bool:
    return bool(wait([workers.started(lambda: resolve_async(asyncio.sleep(0)))], 1).done)
