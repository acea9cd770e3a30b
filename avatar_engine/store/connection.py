"""Opening the store briefly. DuckDB lets one process write, and then no other may even read."""

import atexit
import logging
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import duckdb
import filelock

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.store import schema

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0
FAULTS = (duckdb.OperationalError, duckdb.FatalException, duckdb.InternalError)
"""Those of the file or the machine, not of the SQL."""
_LOCKED = ("lock", "another process", "already open", "handle conflict")
_in_process = threading.RLock()
_being_read: dict[Path, duckdb.DuckDBPyConnection] = {}

# No files, no network and no Python variables, and a query cannot turn them back on. DuckDB keeps
# access to the files of a database that is attached when `_CONFINE` is run.
_CONFIG = {"python_enable_replacements": False, "autoinstall_known_extensions": False}
_CONFINE = "SET enable_external_access = false; SET lock_configuration = true"


@contextmanager
def reading(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    if not path.is_file():
        raise InputError(f"there is no store at {path}. Run `avatar optimize`, or give --store.")
    with _in_process:
        try:
            with _read_only(path) as db:
                if schema.is_current(db, path):
                    yield db
                    return
            if _is_writable(path):
                prepare(current := path)
            else:
                found = path.stat()
                current = _migrated_copy(path.resolve(), (found.st_mtime_ns, found.st_size))
            with _read_only(current) as db:
                yield db
        except FAULTS as error:
            raise _trouble("read", path, error) from None


def _is_writable(path: Path) -> bool:
    """DuckDB also writes a log beside the file."""
    return os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)


@cache
def _migrated_copy(path: Path, version: tuple[int, int]) -> Path:
    """For reading an older store that cannot be written. The copy goes when the program ends."""
    try:
        folder = tempfile.mkdtemp(prefix="avatar-store-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for file in filter(Path.exists, (path, _log_of(path))):
            shutil.copyfile(file, Path(folder, file.name))
    except OSError as error:
        raise AvatarError(
            f"the store {path} is read-only and of an older format, and a copy could not be made "
            f"to read it from: {error.strerror}. Copy it to where it can be written."
        ) from None
    prepare(copy := Path(folder, path.name))
    return copy


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.wal")


def prepare(path: Path) -> None:
    """Create the store or bring it up to date, or say why it cannot be used."""
    with writing(path) as db:
        db.commit()


@contextmanager
def writing(
    path: Path, wait: bool = True, merge: bool = True
) -> Iterator[duckdb.DuckDBPyConnection]:
    """A transaction for the caller to commit, after creating or migrating the store if need be.

    Without `wait`, a lock is given only a moment. Without `merge`, new rows are not merged into
    the last row group, which takes time and memory in proportion to all the text in that group.
    """
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise InputError(
            f"cannot create {path}: {error.strerror}. Choose another --store."
        ) from None
    with _in_process:
        try:
            with (
                _attached(path, False, wait, merge) as engine,
                _uninterrupted(),
                _cursor(engine) as db,
            ):
                db.begin()
                schema.migrate(db, path)
                yield db
        except FAULTS as error:
            raise _trouble("write to", path, error) from error


@contextmanager
def _read_only(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A read within another one shares its hold on the file."""
    with ExitStack() as stack:
        if (file := path.absolute()) not in _being_read:
            stack.callback(_being_read.pop, file, None)
            _being_read[file] = stack.enter_context(_attached(path, read_only=True))
        yield stack.enter_context(_cursor(_being_read[file]))


@contextmanager
def _cursor(engine: duckdb.DuckDBPyConnection) -> Iterator[duckdb.DuckDBPyConnection]:
    with closing(engine.cursor()) as db:
        yield db.execute("USE store")


@contextmanager
def _attached(
    path: Path, read_only: bool, wait: bool = True, merge: bool = True
) -> Iterator[duckdb.DuckDBPyConnection]:
    """A confined DuckDB that holds the file as `store`."""
    engine = _engine(path.absolute(), merge)
    try:
        _attach(engine, path, read_only, wait)
        if engine.execute("SELECT current_setting('lock_configuration')").fetchall() == [(False,)]:
            engine.execute(_CONFINE)
        yield engine
    finally:
        with _uninterrupted():
            _detach(engine)


@lru_cache(maxsize=2)
def _engine(path: Path, merge: bool) -> duckdb.DuckDBPyConnection:
    """Starting DuckDB takes eight times as long as attaching a file, so it is kept running."""
    config: dict[str, Any] = {**_CONFIG, "temp_directory": f"{path}.tmp"}
    if not merge:
        config["max_vacuum_tasks"] = 0
    return duckdb.connect(config=config)


def _detach(engine: duckdb.DuckDBPyConnection) -> None:
    try:
        engine.execute("DETACH DATABASE IF EXISTS store")
    except duckdb.Error:  # such as a full disk; what was committed is in the write-ahead log
        _engine.cache_clear()
        engine.close()


def _trouble(verb: str, path: Path, error: Exception) -> AvatarError:
    said = f"cannot {verb} the store {path}: {str(error).splitlines()[0].rstrip('.')}."
    if re.search("no space left|too large|quota", str(error), re.I):
        return AvatarError(f"{said} Free some disk space and try again.")
    if isinstance(error, duckdb.OutOfMemoryException):
        return AvatarError(f"{said} Free some memory, or ask for less.")
    if re.search("permission denied|read-only file", str(error), re.I):
        return InputError(f"{said} Choose another --store.")
    return InputError(
        f"{said} If it is damaged, restore a copy or choose another --store. Runs can be asked, "
        "exported and resumed without it."
    )


def _create(path: Path) -> None:
    """It appears whole, so that a kill or a full disk cannot leave a file that never opens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, lock = (path.with_name(f".{path.name}.{end}") for end in ("new", "lock"))
    with filelock.FileLock(lock):
        if not path.exists():
            for stale in (draft, _log_of(path)):
                stale.unlink(missing_ok=True)
            try:
                duckdb.connect(draft.absolute(), config={**_CONFIG}).close()
            except duckdb.Error as error:
                raise _trouble("create", path, error) from None
            draft.replace(path.resolve())
    lock.unlink(missing_ok=True)


def _attach(engine: duckdb.DuckDBPyConnection, path: Path, read_only: bool, wait: bool) -> None:
    """Try until no other program holds the file."""
    if path.is_dir() or (path.is_file() and not _is_duckdb(path)):
        raise InputError(f"{path} is not a DuckDB store. Choose another --store.")
    quoted = str(path.absolute()).replace("'", "''")
    mode = "READ_ONLY" if read_only else "READ_WRITE"
    started, warned = time.monotonic(), False
    while True:
        try:
            engine.execute(f"ATTACH '{quoted}' AS store ({mode})")
            return
        except duckdb.Error as error:
            cause = str(error).replace(str(path.absolute()), "").lower().replace("block", "")
            if not any(sign in cause for sign in _LOCKED):
                raise _trouble("open", path, error) from None
            waited = time.monotonic() - started
            if waited > (PATIENCE_SECONDS if wait else 2):
                raise AvatarError(
                    f"another program is holding the store {path}. Close it and try again."
                ) from error
            if waited > 5 and not warned:
                log.warning("Waiting for another program to close %s.", path)
                warned = True
            time.sleep(0.02)


def _is_duckdb(path: Path) -> bool:
    """DuckDB would open a CSV file as a database in memory, and writes to that would be lost."""
    with path.open("rb") as file:
        return file.read(12)[8:] == b"DUCK"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block is done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    previous = {
        kind: signal.signal(kind, lambda number, frame: held.append(number))
        for kind in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
        if held:
            signal.raise_signal(held[0])
