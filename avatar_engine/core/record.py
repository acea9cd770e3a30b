"""What is known about a run. It is saved in the run's folder and in the store."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from avatar_engine.core.comparison import Comparison
from avatar_engine.core.data import Data
from avatar_engine.core.stats import Difference

RUN_FORMAT = 1


class TaskInfo(Data, frozen=True):
    """`inputs` names the further input columns, and `sample` is one training query."""

    name: str
    description: str
    metric: str
    synthetic: bool
    inputs: tuple[str, ...]
    sample: str
    nodes: int
    edges: int
    examples: dict[str, int]


class Outcome(Data, frozen=True):
    """The starting baseline and the final policy on the test split, measured once at the end.

    If the policy uses priors, `without_priors` is the score of the last one that did not.
    """

    before: dict[str, float]
    after: dict[str, float]
    gain: Difference
    without_priors: float | None = None


class RunRecord(Data, frozen=True):
    """`baselines` and `val` are validation scores; the search makes `val` optimistic."""

    format: Literal[1] = 1
    id: str
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    stopped_because: str | None = None
    started_at: datetime
    finished_at: datetime | None = None
    folder: str
    store: str
    task: TaskInfo
    settings: dict[str, Any]
    versions: dict[str, str]
    embedding_model: str | None
    policy_id: str
    baselines: dict[str, float] = Field(default_factory=dict)
    baseline: str | None = None
    val: float | None = None
    epochs: int = 0
    comparisons: tuple[Comparison, ...] = ()
    test: Outcome | None = None
