"""Using an optimized actor."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path

from avatar_engine.actors.program.actor import RANKED, ProgramActor
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.signals import needs_vectors
from avatar_engine.core.trajectory import Step, Trajectory
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.runs.folder import RunFolder


class Actor:
    """A policy with its knowledge base. Get one from `load_actor`."""

    def __init__(self, policy: Policy, kb: KnowledgeBase, inputs: tuple[str, ...] = ()) -> None:
        self.policy, self.kb, self.inputs = policy, kb, inputs
        self._program = ProgramActor(kb)

    def __repr__(self) -> str:
        return f"<Actor {self.policy.id}: {len(self.policy.playbook)} rules>"

    def ask(
        self, query: str, *, k: int = RANKED, inputs: Mapping[str, str] | None = None
    ) -> Trajectory:
        """Rank the whole knowledge base: `.ids` are the best `k`, `.steps` why the first won.

        If `.steps` is empty, nothing matched and the order means nothing.
        """
        return next(self.ask_many([Example("", query, inputs=inputs or {})], k=k))

    def ask_many(
        self, queries: Iterable[str | Example], *, k: int = RANKED
    ) -> Iterator[Trajectory]:
        """The same for many queries, in order, and much faster than one by one."""
        examples = [
            Example(q.id, q.query, inputs=q.inputs) if isinstance(q, Example) else Example("", q)
            for q in ([queries] if isinstance(queries, str) else queries)
        ]
        if k < 1:
            raise InputError("k must be at least 1.")
        if not all(isinstance(e.query, str) for e in examples):
            raise InputError("a query must be a string. For several, use ask_many.")
        if not all(e.query.strip() for e in examples):
            raise InputError("the query is empty. Give some text to search for.")
        return self._program(self.policy, examples, k)

    def explain(self, query: str, node: str) -> tuple[Step, ...]:
        """The parts of any node's score for a query, largest first."""
        return self._program.score(self.policy, [query]).why(0, self.kb.nodes.position(node))


def load_actor(run: str | PathLike[str]) -> Actor:
    """Load a run's best policy. The run's folder is all that it needs, and can be moved."""
    folder = RunFolder(Path(run))
    record, policy = folder.record(), folder.policy()
    return Actor(
        policy, for_policy(folder.knowledge(), policy, record.embedding_model), record.task.inputs
    )


def for_policy(kb: KnowledgeBase, policy: Policy, model: str | None) -> KnowledgeBase:
    """Load the run's embedding model only if the policy uses it."""
    wanted = any(needs_vectors(signal.recipe) for signal in policy.program)
    return kb.embedded_by(OnnxEmbedder(model) if model and wanted else None)
