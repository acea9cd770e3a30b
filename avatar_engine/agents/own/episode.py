"""One episode of a user's own agent: its gateway session, its world, and its user's turns."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from avatar_engine.core import workers
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data import environment, user
from avatar_engine.data.environment import World
from avatar_engine.gateway import server
from avatar_engine.gateway.chat_api import RequestError
from avatar_engine.gateway.server import LLM
from avatar_engine.gateway.session import Session, TooManyCallsError
from avatar_engine.models import keys
from avatar_engine.models.chat import RefusedError
from avatar_engine.models.model import Meter, count, metered
from avatar_engine.optimizer.actor import Context
from avatar_engine.optimizer.own_episode import ended_by

_POLL_SECONDS = 0.1


class AgentError(Exception):
    """The agent did not finish an episode. It costs that episode alone."""


@dataclass(frozen=True)
class Turn:
    """What the agent is given for one answer. `check` raises `AgentError` once it is given up."""

    example: Example
    llm: LLM | None
    environment: Any
    check: Callable[[], None]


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
    ) -> None:
        self._act, self._context, self._example = act, context, example
        self._session, self._scored = session, scored
        self._meter, self._active = Meter(), time.monotonic()
        self._is_users_turn = self._is_over = False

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
                failed = Trajectory(status="exception", error=keys.scrub(str(error))[:800])
                return self._completed(failed)

    def _end(self, raised: type[BaseException] | None, *_: object) -> None:
        """Calls that are under way have been paid for, so their replies are waited for and kept."""
        self._is_over = True
        while self._session and self._session.is_busy and raised is not KeyboardInterrupt:
            time.sleep(_POLL_SECONDS)
        count(self._meter.usage)
        if self._session:
            count(self._session.usage)

    def _check(self) -> None:
        if self._is_over or (self._session and self._session.failure):
            raise AgentError
        idle, most = time.monotonic() - self._active, self._context.settings.agent_timeout
        if self._session:
            idle = min(idle, self._session.idle_seconds)
        if idle > most and not self._is_users_turn:
            raise AgentError(
                f"for {most:g} s it gave no answer, and made no call through the gateway. If it "
                "needs longer, raise agent_timeout"
            )

    def _in_its_world(self, llm: LLM | None) -> Trajectory:
        kind = self._context.environment
        with metered() as self._meter, ExitStack() as stack:
            world = (
                stack.enter_context(environment.opened(kind, self._example, None)) if kind else None
            )
            trajectory = self._completed(self._conversation(llm, world))
            return world.score(trajectory) if world and self._scored else trajectory

    def _conversation(self, llm: LLM | None, world: World | None) -> Trajectory:
        asked, models = self._example.without_gold(), self._context.models
        spoken = list(asked.messages or [Message("user", asked.prompt)])
        while True:
            trajectory = self._act(Turn(asked, llm, world and world.instance, self._check))
            if not self._scored or self._completed(trajectory).status != "ok":
                return trajectory
            spoken.append(Message("assistant", trajectory.answer))
            with self._users_turn():
                most = self._context.settings.max_user_turns
                said = user.next_turn(self._example, spoken, world, models.get("user"), most)
            if said is None:
                is_recorded = trajectory.messages or self._session or len(spoken) == 2
                return trajectory if is_recorded else replace(trajectory, messages=spoken)
            spoken.append(Message("user", said))
            asked = Example(asked.id, said, inputs=asked.inputs, messages=tuple(spoken))

    @contextmanager
    def _users_turn(self) -> Iterator[None]:
        self._is_users_turn = True
        yield
        self._active, self._is_users_turn = time.monotonic(), False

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
