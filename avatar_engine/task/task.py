"""A task: examples in three splits, a metric and a knowledge base."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.knowledge.nodes import Nodes

SPLITS = ("train", "val", "test")

UserMetric = Callable[[Example, list[str]], float | tuple[float, str]]
Located = tuple[str, Example]
"""An example, with where it came from."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Task:
    """Examples are checked on construction. A missing `val` is split off `train`.

    `metric` is a name such as "recall@5", or a function of an example and the ranked ids that
    returns a score from 0 to 1, or a score and feedback.
    """

    kb: KnowledgeBase
    train: Sequence[Example]
    val: Sequence[Example] = ()
    test: Sequence[Example] = ()
    metric: str | UserMetric = "hit@1"
    name: str = "task"
    description: str = ""
    synthetic: bool = False
    embedding_model: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kb, KnowledgeBase):
            raise InputError("kb must be a KnowledgeBase, such as KnowledgeBase.from_networkx(g).")
        if not all(isinstance(e, Example) for split in SPLITS for e in self.split(split)):
            raise InputError("a task's splits are lists of Example(id, query, answer_ids).")
        rank_metric(self.rank_metric_name)
        check(
            {s: [(f"{s}[{n}]", e) for n, e in enumerate(self.split(s))] for s in SPLITS},
            self.kb.nodes,
        )
        if not self.val:
            val, train = divide(self.train, 0.25)
            object.__setattr__(self, "train", train)
            object.__setattr__(self, "val", val)
        if not (self.train and self.val):
            raise InputError(
                f"the task {self.name} needs at least one training and one validation query."
            )

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(self.split(split))} {split}" for split in SPLITS)
        return f"<Task {self.name}: {len(self.kb.nodes)} nodes; {sizes}>"

    @property
    def metric_name(self) -> str:
        return self.metric if isinstance(self.metric, str) else "metric"

    @property
    def rank_metric_name(self) -> str:
        """What stands in for a user's own metric where only ranks are at hand."""
        return self.metric if isinstance(self.metric, str) else "hit@1"

    def split(self, name: str) -> Sequence[Example]:
        if name not in SPLITS:
            raise InputError(f"there is no split {name!r}. Use train, val or test.")
        return getattr(self, name)

    def judge(self, example: Example, trajectory: Trajectory) -> Trajectory:
        feedback = None
        if isinstance(self.metric, str):
            score = rank_metric(self.metric)(trajectory.ranks)
        else:
            score, feedback = _call_metric(self.metric, example, list(trajectory.ids))
        return replace(trajectory, score=score, feedback=feedback)


def query_key(example: Example) -> str:
    """Two examples with the same key ask the same thing."""
    return " ".join(example.text.casefold().split())


def divide(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Take a share by a hash of the query, so that row order and repeats do not matter."""
    keys = sorted({query_key(example) for example in examples}, key=lambda key: digest([key]))
    taken = set(keys[: max(1, round(share * len(keys)))])
    return (
        [example for example in examples if query_key(example) in taken],
        [example for example in examples if query_key(example) not in taken],
    )


def check(splits: Mapping[str, Sequence[Located]], nodes: Nodes) -> None:
    queries: dict[str, tuple[str, str]] = {}
    for split, examples in splits.items():
        ids: dict[str, str] = {}
        for where, example in examples:
            if (first := ids.setdefault(example.id, where)) is not where:
                raise InputError(
                    f"{where}: the id {example.id!r} is already used at {first}. "
                    "Give each query its own id."
                )
            other_split, first = queries.setdefault(query_key(example), (split, where))
            if other_split != split:
                raise InputError(
                    f"{where}: this query is also at {first}. Keep each query in one split."
                )
            if not example.answer_ids:
                raise InputError(f"{where}: answer_ids must list at least one node's id.")
            for answer in example.answer_ids:
                if answer not in nodes:
                    raise InputError(
                        f"{where}: the answer id {answer!r} is not the id of any node."
                        f"{suggest(answer, nodes.ids[:50_000])} Correct it or add the node."
                    )


def _call_metric(metric: UserMetric, example: Example, ids: list[str]) -> tuple[float, str | None]:
    try:
        result: Any = metric(example, ids)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = frames[min(1, len(frames) - 1)]
        raise InputError(
            f"{frame.filename}, line {frame.lineno}: your metric raised {type(error).__name__} "
            f"on example {example.id!r}: {error}"
        ) from error
    try:
        value, feedback = result if isinstance(result, tuple) else (result, None)
        score = float(value)
    except (TypeError, ValueError):
        score = math.nan
    if not 0 <= score <= 1:
        raise InputError(
            f"your metric returned {result!r} on example {example.id!r}. "
            "Return a number from 0 to 1, or that and a feedback text."
        )
    return score, None if feedback is None else str(feedback)
