"""A run's folder, or a bundle, which is a part of one: docs/reference.md lists its files."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

import filelock
from pydantic import Field, TypeAdapter, ValidationError, model_validator

from avatar_engine.core.data import Data, digest
from avatar_engine.core.errors import InputError, invalid
from avatar_engine.core.example import Example
from avatar_engine.core.policy import POLICY_FORMAT, Policy
from avatar_engine.core.queries import as_typed, query_key
from avatar_engine.core.record import RUN_FORMAT, RunRecord, Selection, TrainingStep
from avatar_engine.core.trajectory import Case, SavedTrajectory
from avatar_engine.models import cache
from avatar_engine.retrieval.knowledge import saved
from avatar_engine.retrieval.knowledge.base import KnowledgeBase

Saved = TypeVar("Saved")
Guide = Literal["guide", "teacher"]
RUNS = Path("runs")
_LOCK = ".lock"
_FIRST = [
    "knowledge",
    "images",
    "adapters",
    "training",
    "policy.json",
    "seen.json",
    "feedback.json",
]
_FIRST += ["logs.json", "tools.py", "_actor.py", "run.json"]
"""What a run writes before it begins. Until then, its run.json is empty."""


CHECKPOINT_FORMAT = 3


class Checkpoint(Data, frozen=True):
    """Where a search stood at the end of its last whole epoch or stage.

    `best` runs from the incumbent, which scored `val`, down to the baseline.

    `idle` counts epochs in a row with no acceptance. `ended` is why the search is over, unless
    that was a limit, which can be raised. `pending` stages of training come before the next epoch.
    `pace` has the seconds that a query takes, by policy.

    `tries` and `selection` are the gate's. The search must beat the last of `best`, or the one that
    is `released` places above it: format 1 kept no tries, so what it had saved stands.
    """

    format: Literal[1, 2, 3] = 3
    epoch: int
    best: tuple[Policy, ...]
    val: float
    rng: dict[str, Any]
    idle: int = 0
    ended: str | None = None
    pending: tuple[TrainingStep, ...] = ()
    pace: dict[str, float] = Field(default_factory=dict)
    tries: tuple[tuple[float, ...], ...] = ()
    selection: Selection | None = None
    released: int = 0

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return (
            {"released": len(saved.get("best", ())) - 1} | saved
            if saved.get("format") == 1
            else saved
        )

    @property
    def start(self) -> Policy:
        return self.best[-1 - self.released]

    @property
    def shipped(self) -> tuple[Policy, ...]:
        """From the policy to ship down to the baseline."""
        proven = self.selection and self.selection.shipped
        return self.best if proven else self.best[-1 - self.released :]


BUNDLE_FORMAT = 3
MANIFEST = "bundle.json"
_DISPENSABLE = ("indexes/", "images/", "program.py", "prompt.txt", "texts.json", "tools.json")


class Manifest(Data, frozen=True):
    """It makes a folder a bundle. `files` are all the others there; `needs` is what it lacks.

    `examples` are the queries of the training examples that the policy holds. Format 1 lists
    neither those nor the files in tools/.
    """

    format: Literal[1, 2, 3] = 3
    run: str
    policy: str
    files: tuple[str, ...]
    needs: tuple[str, ...]
    examples: tuple[str, ...] = ()

    def check(self, folder: Path) -> None:
        needed = (name for name in self.files if not name.startswith(_DISPENSABLE))
        if lost := [name for name in needed if not (folder / name).is_file()]:
            raise InputError(f"the bundle {folder} has lost {lost[0]}. Copy or export it again.")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.replies, self.ledger = self.path / "replies.jsonl", self.path / "spending.jsonl"
        self.tools, self.manual = self.path / "tools.py", self.path / "manual"
        self.adapters, self.training = self.path / "adapters", self.path / "training"
        self.merged, self.stage = self.path / "merged", self.training / "stage.safetensors"
        self.log, self.report = self.training / "log.jsonl", self.path / "report.html"
        self.indexes, self.embedding = self.path / "indexes", self.path / "embedding"
        self.encoders, self.image_model = self.path / "encoders", self.path / "image_model"
        self.rankings, self.teacher = self.path / "rankings", self.path / "teacher"
        self.unfinished = self.path / ".unfinished"  # until the store and every file are written
        self.is_bundle = (self.path / MANIFEST).is_file()
        if self.is_bundle:
            self.tools = self.path / "tools" / "tools.py"
        self.actor = self.tools.with_name("_actor.py")

    @classmethod
    @contextmanager
    def create(cls, out: str | Path | None, task: str) -> Iterator["RunFolder"]:
        """A folder that no other run has or can take: `out`, or the next free `runs/TASK-N`.

        If filling it fails, it is left empty. If that is killed, the next run can take it.
        """
        numbered = (RUNS / f"{slug(task)}-{number}" for number in count(1))
        for path in filter(is_free, numbered if out is None else [Path(out).expanduser()]):
            if lock := _claimed(path):
                break
        else:
            raise _taken(Path(out or ""))
        try:
            yield cls(path)
        except BaseException:
            _clear(path)
            (path / _LOCK).unlink(missing_ok=True)
            raise
        finally:
            lock.release()

    def save(self, record: RunRecord, policy: Policy) -> None:
        self._replace("policy.json", policy.to_json(indent=1))
        self._replace("run.json", record.model_dump_json(indent=1))

    def save_files(self, files: Mapping[str, str]) -> None:
        """One with no content is removed."""
        for name, content in files.items():
            self._replace(name, content) if content else (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Two processes going on with one run would each pay for it. A killed one lets go."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"{self.path} is being run by another process. Wait for it.") from None
        try:
            yield
        finally:
            lock.release()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._replace("checkpoint.json", checkpoint.model_dump_json(exclude_none=True))

    def checkpoint(self) -> Checkpoint | None:
        if not (self.path / "checkpoint.json").exists():
            return None
        return self._read("checkpoint.json", Checkpoint, CHECKPOINT_FORMAT)

    def save_guide(self, policy: Policy, name: Guide = "guide") -> None:
        self.training.mkdir(exist_ok=True)
        self._replace(f"training/{name}.json", policy.to_json())

    def guide(self, name: Guide = "guide") -> Policy | None:
        """The program whose routes the student learns from, or its teacher's policy."""
        if not (self.training / f"{name}.json").exists():
            return None
        return self._read(f"training/{name}.json", Policy, POLICY_FORMAT)

    def save_task(
        self, kb: KnowledgeBase | None, examples: Iterable[Example], parent: "RunFolder | None"
    ) -> None:
        """Keep the knowledge base, and hashes of the queries that this run or its parent sees."""
        if kb is not None:
            saved.save(kb, self.path / "knowledge")
        marks = {_mark(query_key(example)) for example in examples}
        self._replace(
            "seen.json", json.dumps(sorted(marks.union(parent._seen() if parent else ())))
        )

    def save_feedback(self, cases: list[Case]) -> None:
        if cases:
            self._replace("feedback.json", TypeAdapter(list[Case]).dump_json(cases).decode())

    def feedback(self) -> list[Case]:
        """What was said of served trajectories when the run began."""
        return self._cases("feedback.json")

    def save_logs(self, cases: list[Case]) -> None:
        if cases:
            self._replace("logs.json", TypeAdapter(list[Case]).dump_json(cases).decode())

    def logs(self) -> list[Case]:
        """The logged cases that make the run's first epoch."""
        return self._cases("logs.json")

    def _cases(self, name: str) -> list[Case]:
        if not (path := self.path / name).exists():
            return []
        try:
            return TypeAdapter(list[tuple[Example, SavedTrajectory]]).validate_json(
                path.read_bytes()
            )
        except (OSError, ValueError) as error:
            raise self._damaged(path.name, error) from None

    def record(self) -> RunRecord:
        if self.is_bundle:
            self._read(MANIFEST, Manifest, BUNDLE_FORMAT).check(self.path)
        return self._read("run.json", RunRecord, RUN_FORMAT)

    def policy(self) -> Policy:
        return self._read("policy.json", Policy, POLICY_FORMAT)

    def knowledge(self) -> KnowledgeBase:
        if self.is_bundle:
            cache.also_in(self.indexes)
        try:
            return saved.load(self.path / "knowledge")
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise self._damaged("knowledge", error) from None

    def unseen(self, examples: Iterable[Example]) -> list[Example]:
        """Those that neither this run nor its parent learned from, or chose by."""
        seen = self._seen()
        return [e for e in examples if seen.isdisjoint(map(_mark, (query_key(e), as_typed(e))))]

    def _seen(self) -> set[str]:
        try:
            return set(json.loads((self.path / "seen.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged("seen.json", error) from None

    def _replace(self, name: str, content: str) -> None:
        draft = (self.path / name).with_name(f".{Path(name).name}")
        with draft.open("w", encoding="utf-8") as file:
            file.write(content + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    def _read(self, name: str, form: type[Saved], version: int) -> Saved:
        path = self.path / name
        if _never_began(self.path) and is_free(self.path):
            raise InputError(f"the run in {self.path} never began. Give its command again.")
        if not path.is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no {name}. "
                "Name a folder that `avatar optimize` or `avatar export` wrote."
            )
        try:
            content = json.loads(path.read_bytes())
            newer = content.get("format", 0) > version
        except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
            raise self._damaged(name, error) from None
        if newer:
            raise InputError(f"{path} was written by a newer avatar-engine. Upgrade to open it.")
        try:
            return TypeAdapter(form).validate_python(content)
        except ValidationError as error:
            raise invalid(path, error) from None

    def _damaged(self, name: str, error: Exception) -> InputError:
        return InputError(
            f"{self.path / name} is missing or damaged ({error}). Restore it, or optimize again."
        )


def check_unused(folder: Path, option: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _taken(folder, option)


def slug(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-")[:40] or "task"


def check_free(folder: Path) -> None:
    if not is_free(folder):
        raise _taken(folder)


def is_free(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name.lstrip(".") for path in folder.iterdir() if path.name != _LOCK}
    return not names or (names <= set(_FIRST) and _never_began(folder))


def _never_began(folder: Path) -> bool:
    try:
        return not (folder / "run.json").stat().st_size
    except OSError:
        return False


def _claimed(folder: Path) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        if not is_free(folder):
            lock.release()
            return None
        _clear(folder)
        (folder / "run.json").touch()
    except filelock.Timeout:
        return None
    except OSError as error:
        raise InputError(
            f"cannot create {folder}: {error.strerror}. Choose another --out."
        ) from None
    return lock


def _clear(folder: Path) -> None:
    for path in (folder / (dot + name) for name in _FIRST for dot in (".", "")):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _taken(folder: Path, option: str = "--out") -> InputError:
    return InputError(f"{folder} already exists, and is never overwritten. Choose a new {option}.")


def _mark(query: str) -> str:
    return digest([query])[:16]
