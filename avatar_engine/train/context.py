"""What every stage of training works with."""

import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.loop import Episode
from avatar_engine.config import TrainingSettings
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models.model import Model
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Numbered, numbered
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.rollouts import rollout
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.train.dataset import Pool


def check_trainable(task: Task) -> None:
    """Training forks episodes and edits their steps, which no world or user could follow."""
    if task.is_interactive:
        has = "an environment" if task.environment else "a user who talks back"
        raise InputError(
            f"{task.name} has {has}, and no student can be trained on such a task. "
            "Use avatar optimize, which learns a prompt."
        )
    if task.has_image_queries or (task.kb and task.kb.nodes.has_images):
        raise InputError(
            f"{task.name} has images, and a student reads only text. Use avatar optimize, or put "
            "images = false in task.toml."
        )


@dataclass(frozen=True)
class TrainingContext:
    """The run that is being trained in. Its `agent` is the student."""

    task: Task
    agent: Agent
    models: ModelRegistry
    settings: TrainingSettings
    seed: int
    folder: RunFolder
    recorder: RunRecorder

    def pool(self) -> Pool:
        self.recorder.save()
        record = self.recorder.record
        return Pool(Path(record.store), record, self.task, self.agent.settings)

    def rng(self, *purpose: object) -> np.random.Generator:
        """The same purpose gets the same numbers, so a resumed stage needs no saved state."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(purpose).encode())])

    def play_and_score(
        self,
        episodes: Sequence[Episode],
        model: Model | None = None,
        keep: Callable[[Example, Trajectory], None] = lambda example, trajectory: None,
    ) -> list[Trajectory]:
        """Play the episodes to their ends, and score them."""

        def play(examples: Sequence[Example], k: int) -> Generator[Numbered, None, None]:
            return numbered(self.agent.play(episodes, k, model))

        examples, among = [episode.example for episode in episodes], len(self.task.train)
        return rollout(play, self.task, examples, None, self.models, keep, among, retry=False)
