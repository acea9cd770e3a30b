"""Episodes for training, by the built-in agent or by a user's own: begun from a script, and taken
on by whichever model is to write."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import LAST_CHANCE, Episode
from avatar_engine.agents.own.actor import OwnAgent
from avatar_engine.core import text
from avatar_engine.core.data import digest
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.gateway.chat_api import Answered, RequestError
from avatar_engine.models.chat import Reply, Request, text_of
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.model import Model
from avatar_engine.train import chats, scripts
from avatar_engine.train.chats import Chat
from avatar_engine.train.pool import Stored

Listener = Callable[[Reply], None]

_SAME_CUE = 0.5  # of their words


class Draft(NamedTuple):
    """An episode to be played. Where its script ends, a model goes on, and is told the `hint`."""

    example: Example
    script: Sequence[Reply] = ()
    parent: Stored | None = None
    hint: str = ""
    seed: int = 0
    policy: Policy | None = None
    """If it is not the one that the others are played with."""
    hooks: Sequence[Hook] = ()
    coach: Callable[[Episode, Model], None] | None = None
    """It takes the episode on in the model's place, and may ask the model."""

    @property
    def needs_model(self) -> bool:
        return not self.script or bool(self.script[-1].calls)


class Player(Protocol):
    def at_once(self, model: Model, drafts: Sequence[Draft]) -> int:
        """How many of these to play at a time."""

    def play(self, policy: Policy, draft: Draft, model: Model, heard: Listener) -> Trajectory:
        """`heard` gets each reply."""

    def chats(self, policy: Policy, example: Example, row: Stored) -> list[Chat]:
        """What the student would be asked under this policy, if it did as the row did."""


@dataclass(frozen=True)
class BuiltInPlayer:
    agent: Agent
    student: Endpoint

    def at_once(self, model: Model, drafts: Sequence[Draft]) -> int:
        return self.agent.at_once(model) if any(draft.needs_model for draft in drafts) else 1

    def play(self, policy: Policy, draft: Draft, model: Model, heard: Listener) -> Trajectory:
        def guide(episode: Episode) -> None:
            episode.enact(draft.script)
            episode.sample = (episode.sample or 0) ^ draft.seed
            episode.hooks += [_Hint(draft.hint), _Listening(heard), *draft.hooks]
            if draft.coach:
                draft.coach(episode, model)

        return self.agent.guided(policy, draft.example, guide, model)

    def chats(self, policy: Policy, example: Example, row: Stored) -> list[Chat]:
        [episode] = self.agent.episodes(policy, [example])
        with self.agent.in_its_world(policy, episode):
            return [chats.of_episode(episode, row, self.student)]


@dataclass
class _Listening(Hook):
    heard: Listener

    def after_model(self, episode: Episode, reply: Reply) -> Reply:
        self.heard(reply)
        return reply


@dataclass
class _Hint(Hook):
    """Words that are put to the model once, and that the transcript does not keep.

    A model that picks among choices cannot heed them, so it is only barred from answering.
    """

    words: str

    def before_model(self, episode: Episode, request: Request) -> Request:
        if not self.words:
            return request
        if request.choices:
            calls = tuple(each for each in request.choices if not each.startswith("Answer:"))
            return replace(request, choices=calls or request.choices)
        *earlier, last = request.messages
        notice = f"\n\n{LAST_CHANCE}" if episode.last_chance else ""
        content = f"{text_of(last).removesuffix(notice)}\n\n{self.words}{notice}"
        return replace(request, messages=[*earlier, {**last, "content": content}])

    def after_model(self, episode: Episode, reply: Reply) -> Reply:
        """What it says beside its call is a reply to the hint, and would make no sense alone."""
        words, self.words = self.words, ""
        return replace(reply, text="", reasoning="") if words and reply.calls else reply


@dataclass(frozen=True)
class OwnPlayer:
    """The user's agent runs as it always does. Only the replies through the gateway change."""

    agent: OwnAgent
    student: Endpoint

    def at_once(self, model: Model, drafts: Sequence[Draft]) -> int:
        return self.agent.context.models.concurrency

    def play(self, policy: Policy, draft: Draft, model: Model, heard: Listener) -> Trajectory:
        replay = _Replay(draft.script, draft.parent, self.student)

        def write(request: Request) -> Reply:
            seeded = replace(request, sample=(request.sample or 0) ^ draft.seed)
            heard(reply := replay.reply_to(request) or model(seeded))
            return reply

        return self.agent.written_by(policy, draft.example, write)

    def chats(self, policy: Policy, example: Example, row: Stored) -> list[Chat]:
        """The agent is run again on the row's replies. If it goes another way, there are none."""
        replay = _Replay(script := scripts.replayed(row, self.student), row, self.student)
        found: list[Chat] = []

        def write(request: Request) -> Reply:
            if (reply := replay.reply_to(request)) is None:
                raise RequestError("the trajectory that is being replayed has no more replies.")
            ids = (digest([str(len(found)), str(n)])[:9] for n in range(len(reply.calls)))
            found.append(Chat.of(request, Answered("", reply, (*ids,)).message, self.student, 1))
            return reply

        again = self.agent.written_by(policy, example, write)
        is_same = again.status == "ok" and again.answer == row.answer and len(found) == len(script)
        return found if is_same else []


class _Replay:
    """A script's replies, in order; but an agent that asks several things at once may ask them in
    another order, so a reply goes first to the message that it followed in the `row`."""

    def __init__(self, script: Sequence[Reply], row: Stored | None, student: Endpoint) -> None:
        self._left, self._lock = list(script), threading.Lock()
        turns = row.turns(student) if row else []
        self._cues = [(scripts.of_turn(turn), set(text.words(turn.cue))) for turn in turns]

    def reply_to(self, request: Request) -> Reply | None:
        asked = set(text.words(text_of(request.messages[-1])))

        def fit(reply: Reply) -> float:
            cues = (cue for own, cue in self._cues if own == reply)
            best = max((len(cue & asked) / max(len(cue | asked), 1) for cue in cues), default=0)
            return best if best >= _SAME_CUE else 0

        with self._lock:
            if not self._left:
                return None
            is_result = request.messages[-1]["role"] == "tool"
            self._left.remove(reply := self._left[0] if is_result else max(self._left, key=fit))
            return reply
