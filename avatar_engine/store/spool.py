"""Getting a server's trajectories into the store, without making a request wait for it.

Each is appended to a file beside the store before its reply is sent. A thread moves whole files
into the store. What a killed server leaves is moved by whoever opens the store next.
"""

import logging
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import filelock
from pydantic import TypeAdapter, ValidationError

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import LIVE, SavedTrajectory
from avatar_engine.models.budget import Budget
from avatar_engine.store.connection import reading
from avatar_engine.store.recorder import Feedback, Recorder

log = logging.getLogger(__name__)

_EVERY_SECONDS = 1.0
_FILE_BYTES = 1 << 22  # a file is held in memory while it is moved
_LONG_ENTRY, _MOST_MERGED = 1 << 14, 1 << 22
_MERGE_EVERY = 600
"""Once long entries have more than `_MOST_MERGED` bytes, only one move in so many merges rows."""


@dataclass(frozen=True)
class Served:
    """The example's id is the request's."""

    example: Example
    done: SavedTrajectory
    at: datetime


Entry = Served | Feedback
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)


class Spool:
    """`waiting` counts the entries that are not in the store yet."""

    def __init__(self, store: Path, record: RunRecord, policy: Policy, budget: Budget) -> None:
        self.store, self.record, self.budget, self.waiting = store, record, budget, 0
        recorder = Recorder(store, record.id)
        recorder.policy(policy, 0, "deployed", True, None)
        recorder.commit(record)
        recover(store)
        self._folder = _home(store) / record.id
        self._folder.mkdir(parents=True)
        self._claim = _claim(self._folder)
        self._claim.acquire()
        (self._folder / "run.json").write_text(record.model_dump_json(), encoding="utf-8")
        self._file: BinaryIO | None = None
        self._failing, self._long_bytes, self._moves = False, 0, 0
        self._files, self._lock, self._closed = 0, threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_moving, daemon=True)
        self._thread.start()

    def add(self, entry: Entry) -> None:
        line = b"\n" + _ENTRY.dump_json(entry, warnings=False, fallback=str)
        with self._lock:
            if self._file is None:
                self._files += 1
                self._file = (self._folder / f"{self._files:012}.jsonl").open("ab")
            self._file.write(line)
            self._file.flush()
            self.waiting += 1
            if len(line) > _LONG_ENTRY:
                self._long_bytes += len(line)
            if self._file.tell() > _FILE_BYTES:
                self._file.close()
                self._file = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        try:
            self._move(status="finished", finished_at=datetime.now(UTC))
        except (AvatarError, OSError) as error:
            log.warning("The last rows wait in %s for the store: %s", self._folder, error)
        else:
            _remove(self._folder)
        self._claim.release()

    def _keep_moving(self) -> None:
        while not self._closed.wait(_EVERY_SECONDS):
            try:
                if self.waiting:
                    self._move()
                self._failing = False
            except (AvatarError, OSError) as error:
                if not self._failing:
                    log.warning("Rows wait in %s for the store: %s", self._folder, error)
                self._failing = True

    def _move(self, **changes: object) -> None:
        with self._lock:
            file, self._file = self._file, None
            paths, count = sorted(self._folder.glob("*.jsonl")), self.waiting
        if file:
            file.close()
        spent = {role: used._asdict() for role, used in self.budget.spent.items()}
        record = self.record.model_copy(update={"spent": spent, **changes})
        self._moves += 1
        merge = self._long_bytes <= _MOST_MERGED or self._moves % _MERGE_EVERY == 0
        _store(self.store, record, paths, again=self._failing, merge=merge)
        with self._lock:
            self.waiting -= count


def recover(store: Path) -> None:
    """Store what servers that are no longer running have left."""
    for saved in _home(store).glob("*/run.json"):
        try:
            with _claim(folder := saved.parent):
                record = RunRecord.model_validate_json(saved.read_bytes())
                paths = sorted(folder.glob("*.jsonl"))
                _store(store, _interrupted(store, record), paths, again=True)
                _remove(folder)
        except (filelock.Timeout, FileNotFoundError):
            continue
        except (AvatarError, OSError, ValidationError) as error:
            log.warning("The rows in %s could not be stored: %s", saved.parent, error)


def _store(
    store: Path, record: RunRecord, paths: Sequence[Path], again: bool = False, merge: bool = True
) -> None:
    """A file goes in whole or not at all. `again`: it may have gone in just before a fault."""
    if not paths:
        Recorder(store, record.id).commit(record, wait=False, merge=merge)
    for path in paths:
        recorder, entries = Recorder(store, record.id), list(_entries(path))
        ids = [entry.example.id for entry in entries if isinstance(entry, Served)]
        stored = again and bool(ids) and _has(store, record.id, ids[0])
        for entry in entries:
            if isinstance(entry, Feedback):
                recorder.feedback(entry)
            elif not stored:
                case = entry.example, entry.done
                recorder.trajectory(record.policy_id, 0, LIVE, *case, asked_at=entry.at)
        recorder.commit(record, wait=False, merge=merge and path == paths[-1])
        path.unlink()


def _entries(path: Path) -> Iterator[Entry]:
    for line in path.read_bytes().split(b"\n"):
        with suppress(ValidationError):  # blank, or half written and so never answered
            yield _ENTRY.validate_json(line)


def _has(store: Path, run_id: str, request: str) -> bool:
    with reading(store) as db:
        sql = "SELECT 1 FROM _trajectories WHERE run_id = ? AND example_id = ?"
        return bool(db.execute(sql, [run_id, request]).fetchall())


def _interrupted(store: Path, record: RunRecord) -> RunRecord:
    """With what it had spent by its last commit."""
    with reading(store) as db:
        row = db.execute("SELECT record FROM _runs WHERE run_id = ?", [record.id]).fetchone()
    record = RunRecord.model_validate_json(row[0]) if row else record
    return record.model_copy(update={"status": "interrupted", "finished_at": datetime.now(UTC)})


def _home(store: Path) -> Path:
    return store.with_name(f"{store.name}.spool")


def _claim(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / "lock", blocking=False, thread_local=False)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()
