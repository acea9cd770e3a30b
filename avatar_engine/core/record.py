"""What is known about a run, its comparisons and its stages. Its folder and the store hold it."""

from datetime import UTC, datetime
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from avatar_engine.core.data import Data
from avatar_engine.core.playbook import Rule, Tally
from avatar_engine.core.policy import Adapter
from avatar_engine.core.stats import Difference
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.core.usage import Usage

RUN_FORMAT = 3
Job = Literal["optimize", "evolve", "distill", "rl", "compile", "supervise", "serve", "import"]
WATCHING = ("supervise", "serve", "import")
"""These jobs only store trajectories. They have no folder, splits or search."""


class Verdict(Data, frozen=True):
    """`before` and `after` are means over the `examples` validation queries that were run."""

    accepted: bool
    reason: str
    before: float
    after: float
    examples: int


class Selection(Data, frozen=True):
    """The best policy that the search found, against its start, on validation.

    `p_value` is how often so many `tries` give such a lead by luck alone. If that policy is not
    `shipped`, the start is, and about `more_examples` further validation queries would settle it.
    """

    shipped: bool
    before: float
    after: float
    tries: int
    p_value: float
    more_examples: int | None = None


class Trial(Data, frozen=True):
    """A proposal on a few training queries, by id, before any validation. A `problem` drops it.

    `before` and `after` outline the trajectories on one `query` that it fixed, or else broke.
    """

    failures: tuple[str, ...]
    fixed: tuple[str, ...]
    successes: tuple[str, ...] = ()
    broken: tuple[str, ...] = ()
    problem: str | None = None
    query: str = ""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    def __str__(self) -> str:
        fixed = f"fixed {len(self.fixed)} of {len(self.failures)} failures"
        broke = f" and broke {len(self.broken)} of {len(self.successes)} successes"
        return fixed + broke if self.successes else fixed


class Comparison(Data, frozen=True):
    """One proposal's passage through the gate. `changed` names the components that it changes.

    `prompt_tokens` is the size of the candidate's system prompt, if it has one.
    """

    id: str
    epoch: int
    incumbent: str
    candidate: str
    positives: int
    negatives: int
    diagnosis: str
    added: tuple[Rule, ...]
    removed: tuple[Rule, ...]
    evidence: Tally | None
    verdict: Verdict
    origin: str = "evidence"
    notes: tuple[str, ...] = ()
    prompt_tokens: int | None = None
    changed: tuple[str, ...] = ()
    trial: Trial | None = None


StageName = Literal["distill", "rl"]
TrainingStep = StageName | Literal["prompt", "threshold"]
"""A stage; or a verdict on its weights with the learned prompt, or with SMART's threshold."""


class QueryCost(Data, frozen=True):
    """Means over validation queries. `seconds` is their whole time, divided by their number."""

    tokens: float
    dollars: float
    seconds: float | None = None


class Standing(Data, frozen=True):
    """How a teacher or a student did after one step of the way, on so many validation `queries`."""

    name: str
    val: float
    queries: int
    added: float | None = None
    test: float | None = None
    cost: QueryCost | None = None
    kept: bool = True


class Stage(Data, frozen=True):
    """It ran after `epoch`, from the policy `start`. It has no `adapter` if it learned nothing.

    `rows` are the trajectories that it trained on, counting repeats, and `dropped` those that were
    too long. `loss` and `reward` are means over its first and its last steps.
    """

    name: StageName
    epoch: int
    start: str
    adapter: Adapter | None
    steps: int
    rows: int
    tokens: int
    seconds: float
    dropped: int = 0
    loss: tuple[float, float] | None = None
    reward: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        message = f"{self.steps:,} steps on {self.rows:,} trajectories in {self.seconds:,.0f} s"
        name, ends = ("reward", self.reward) if self.reward else ("loss", self.loss)
        return f"{message}, {name} {ends[0]:.3f} → {ends[1]:.3f}" if ends else message


class TaskInfo(Data, frozen=True):
    """`inputs` names the further input columns, and `sample` is one training query.

    `source` is where to find the task again, and `fingerprint` tells whether its examples changed.
    `tools` names all of an agent's tools, and `own_tools` those that are the user's.
    `reading` is what to tell a model that answers from a program's passages, if it has answers.
    `test_split` is a hash of the test queries. `lookalike_labels` must be spelled exactly.
    `instructions` is a hash of those that the actor began with. `descriptions` are the tools' own.
    """

    name: str
    description: str
    metric: str
    synthetic: bool
    inputs: tuple[str, ...]
    sample: str
    nodes: int
    edges: int
    examples: dict[str, int]
    on_answers: bool = False
    source: str | None = None
    fingerprint: str = ""
    tools: tuple[str, ...] = ()
    own_tools: tuple[str, ...] = ()
    reading: str | None = None
    test_split: str = ""
    lookalike_labels: tuple[str, ...] = ()
    instructions: str | None = None
    descriptions: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def unknown(cls, name: str) -> "TaskInfo":
        """Of another agent's trajectories."""
        blank = {"description": "", "inputs": (), "sample": "", "nodes": 0, "edges": 0}
        about = {"name": name, "metric": "score", "synthetic": False, "on_answers": True}
        return cls.model_validate(blank | about | {"examples": {}})


class Outcome(Data, frozen=True):
    """The starting baseline and the final policy on the test split, measured once at the end.

    If the policy uses priors, `without_priors` is the score of the last one that did not.
    `unscored` queries got no proper reply from the server, and are left out. So are the `seen`
    ones, on which the run that this one started from was optimized. If `compared` is set, `before`
    and `gain` are from a sample of that many queries.
    """

    before: dict[str, float]
    after: dict[str, float]
    gain: Difference
    without_priors: float | None = None
    unscored: int = 0
    compared: int | None = None
    seen: int = 0


class Failures(Data, frozen=True):
    """Counts of the episodes that went wrong, with the first error of each kind.

    The actor's `own` were scored. `outages`, which include a server's refusals, were not.
    """

    own: int = 0
    first_own: str | None = None
    outages: int = 0
    first_outage: str | None = None

    def plus(self, trajectory: Trajectory) -> "Failures":
        if not trajectory.error:
            return self
        if trajectory.score is None:
            counted = {
                "outages": self.outages + 1,
                "first_outage": self.first_outage or trajectory.error,
            }
        else:
            counted = {"own": self.own + 1, "first_own": self.first_own or trajectory.error}
        return self.model_copy(update=counted)


class RunRecord(Data, frozen=True):
    """`baselines` and `val` are validation scores; the search makes `val` optimistic.

    `spent` is by role. `drawn_on` holds the ids of the stored trajectories that were tried as
    demos or replayed. `base_url` is what OPENAI_BASE_URL held, for use where that is not set.
    `job` is the command that began it, and `parent` the id of the run that it began from.
    `feedback` counts the served queries that it learned from, by what became of them.

    `selection` says whether the best policy found is the one shipped. `test_uses` counts the tests
    on this test split so far, by any run in its store or its line. A run that began under other
    rules of scoring goes on under a new id, and `continues` the old one.
    `actor_source` says where a user's own actor is defined, and `comparators` where theirs are.
    `actor_version` is a hash of the code that the actor was measured with.

    `query_costs` are by policy. A student's run has its `teacher`'s standings, before and after the
    `teacher_run` optimized its prompt.
    """

    format: Literal[1, 2, 3] = 3
    id: str
    status: Literal["running", "waiting", "finished", "interrupted", "failed"] = "running"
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
    actor: str = "program"
    actor_source: str | None = None
    actor_version: str | None = None
    comparators: tuple[str, ...] | None = None
    base_url: str | None = None
    spent: dict[str, dict[str, int | float]] = Field(default_factory=dict)
    drawn_on: tuple[int, ...] = ()
    job: Job = "optimize"
    parent: str | None = None
    stages: tuple[Stage, ...] = ()
    feedback: dict[str, int] = Field(default_factory=dict)
    selection: Selection | None = None
    failures: Failures = Failures()
    test_uses: int = 0
    continues: str | None = None
    query_costs: dict[str, QueryCost] = Field(default_factory=dict)
    teacher: tuple[Standing, ...] = ()
    teacher_run: str | None = None

    @classmethod
    def watching(
        cls, job: Job, run_id: str, task: TaskInfo, policy_id: str, store: Path, **more: Any
    ) -> "RunRecord":
        usual: dict[str, Any] = {"settings": {}, "actor": "agent", "status": "finished"}
        return cls(
            id=run_id,
            job=job,
            task=task,
            policy_id=policy_id,
            started_at=datetime.now(UTC),
            folder="",
            store=str(store.resolve()),
            versions={"avatar-engine": version("avatar-engine")},
            embedding_model=None,
            **usual | more,
        )

    @property
    def tested(self) -> int:
        """How many queries the test figure is on."""
        return self.task.examples["test"] - self.test.unscored - self.test.seen if self.test else 0

    @property
    def val_queries(self) -> int:
        """How many queries a whole verdict is on."""
        size = self.task.examples["val"]
        return min(size, self.settings.get("val_sample") or size)

    @property
    def total(self) -> Usage:
        spent = (Usage(int(u["calls"]), int(u["tokens"]), u["cost"]) for u in self.spent.values())
        return reduce(Usage.plus, spent, Usage())
