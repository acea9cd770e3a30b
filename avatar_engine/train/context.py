"""What every stage of training works with."""

import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from avatar_engine.agents.actor import AgentActor
from avatar_engine.agents.agent import Agent
from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.agents.own.actor import OwnAgent
from avatar_engine.config import Settings
from avatar_engine.core import workers
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import INSTRUCTIONS, PLAYBOOK, TEXTS, Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.chat import Reply
from avatar_engine.models.model import Model
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Actor, Numbered, numbered
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.rollouts import Keep, rollout
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.train.players import BuiltInPlayer, Draft, OwnPlayer, Player
from avatar_engine.train.pool import Pool

_PROSE = [component.name for component in (INSTRUCTIONS, PLAYBOOK, TOOL_NOTES, TEXTS)]


def check_trainable(task: Task) -> None:
    if task.has_image_queries or (task.kb and task.kb.nodes.has_images):
        raise InputError(
            f"{task.name} has images, and a student reads only text. Use avatar optimize, or put "
            "images = false in task.toml."
        )


@dataclass(frozen=True)
class TrainingContext:
    """The run that is being trained in. The model of its `actor` is the student."""

    task: Task
    actor: Actor
    settings: Settings
    folder: RunFolder
    recorder: RunRecorder

    @property
    def models(self) -> ModelRegistry:
        return self.actor.context.models

    @cached_property
    def player(self) -> Player:
        student = self.models.endpoints["actor"]
        if isinstance(self.actor, OwnAgent):
            return OwnPlayer(self.actor, student)
        assert isinstance(self.actor, AgentActor)
        return BuiltInPlayer(self.actor.agent, student)

    @property
    def agent(self) -> Agent | None:
        """The built-in one, whose episodes can be edited and forked. None for a user's own."""
        return self.player.agent if isinstance(self.player, BuiltInPlayer) else None

    def pool(self) -> Pool:
        self.recorder.save()
        record = self.recorder.record
        return Pool(Path(record.store), record, self.task, self.settings)

    def rng(self, *purpose: object) -> np.random.Generator:
        """The same purpose gets the same numbers, so a resumed stage needs no saved state."""
        return np.random.default_rng([self.settings.seed, zlib.crc32(repr(purpose).encode())])

    def for_weights(self, policy: Policy) -> Policy:
        """The policy that new weights are meant for. As a rule it has no learned prompt."""
        if self.settings.distill.prompt == "learned":
            return policy
        initial = self.actor.initial_policy(self.task)
        return policy.but(**{name: initial.get(name) for name in _PROSE})

    def play(
        self,
        policy: Policy,
        drafts: Sequence[Draft],
        model: Model,
        keep: Keep = lambda example, trajectory: None,
        heard: Callable[[int, Reply], None] = lambda number, reply: None,
    ) -> list[Trajectory]:
        """Scored episodes. `heard` gets each reply, with the number of its draft."""

        def one(number: int) -> Trajectory:
            draft = drafts[number]
            own = draft.policy or policy
            return self.player.play(own, draft, model, lambda reply: heard(number, reply))

        played = workers.each(one, range(len(drafts)), self.player.at_once(model, drafts))
        return self.scored([draft.example for draft in drafts], played, keep)

    def scored(
        self,
        examples: Sequence[Example],
        played: Generator[Trajectory, None, None],
        keep: Keep = lambda example, trajectory: None,
    ) -> list[Trajectory]:
        def run(examples: Sequence[Example], k: int) -> Generator[Numbered, None, None]:
            return numbered(played)

        among = len(self.task.train)
        return rollout(run, self.task, examples, None, self.models, keep, among, retry=False)
