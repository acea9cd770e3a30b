"""A run's finished episodes, each kept whole with its score."""

import json

from pydantic import TypeAdapter

from avatar_engine.core.data import digest
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import SavedTrajectory, Trajectory
from avatar_engine.models.jsonl import ReplyCache

_TRAJECTORY = TypeAdapter[Trajectory](SavedTrajectory)


class SavedEpisodes:
    """The episode is the unit of resuming: a tool's result is no use without its effects.

    `conditions` names all that can change an episode or its score, but for the policy and the
    example. Episodes from other conditions are not used, so no comparison mixes the two.
    """

    def __init__(self, reply_cache: ReplyCache, conditions: str) -> None:
        self._reply_cache, self._conditions = reply_cache, conditions

    def get(self, policy_id: str, example: Example) -> Trajectory | None:
        saved = self._reply_cache.get(self._key(policy_id, example))
        return None if saved is None else _TRAJECTORY.validate_python(saved)

    def put(self, policy_id: str, example: Example, done: Trajectory) -> None:
        if self._reply_cache.on and done.score is not None:
            self._reply_cache.put(self._key(policy_id, example), _TRAJECTORY.dump_python(done))

    def _key(self, policy_id: str, example: Example) -> str:
        scored_by = [example.answers, example.answer_ids, dict(example.grades), dict(example.meta)]
        row = json.dumps(scored_by, skipkeys=True, default=lambda value: type(value).__name__)
        return f"episode {digest([self._conditions, policy_id, example.id, example.prompt, row])}"
