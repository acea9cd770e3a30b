"""Opening the store briefly. DuckDB lets one process write, and then no other may even read."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.store import schema

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0
_LOCKED = ("lock", "another process", "already open", "different configuration")
_in_process = threading.RLock()

# No files, no network and no Python variables, and a query cannot turn them back on.
_CONFINED = {
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "lock_configuration": True,
}


@contextmanager
def reading(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    if not path.is_file():
        raise InputError(f"there is no store at {path}. Run `avatar optimize`, or give --store.")
    with _in_process:
        with closing(_connect(path, read_only=True)) as db:
            if schema.is_current(db, path):
                yield db
                return
        prepare(path)
        with closing(_connect(path, read_only=True)) as db:
            yield db


def prepare(path: Path) -> None:
    """Create the store or bring it up to date, or say why it cannot be used."""
    with writing(path) as db:
        db.commit()


@contextmanager
def writing(path: Path, wait: bool = True) -> Iterator[duckdb.DuckDBPyConnection]:
    """A transaction for the caller to commit, after creating or migrating the store if need be.

    Without `wait`, a lock is given only a moment.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create {path}: {error.strerror}. Choose another --store."
        ) from None
    with _in_process:
        db = _connect(path, read_only=False, wait=wait)
        try:
            with _uninterrupted(), closing(db):
                db.begin()
                schema.migrate(db, path)
                yield db
        except duckdb.OperationalError as error:
            raise AvatarError(f"cannot write to the store {path}: {error}") from error


def _connect(path: Path, read_only: bool, wait: bool = True) -> duckdb.DuckDBPyConnection:
    if path.is_dir() or (path.is_file() and not _is_duckdb(path)):
        raise InputError(f"{path} is not a DuckDB store. Choose another --store.")
    started, warned = time.monotonic(), False
    while True:
        try:
            return duckdb.connect(path.absolute(), read_only, config={**_CONFINED})
        except duckdb.Error as error:
            cause = str(error).replace(str(path.absolute()), "").lower().replace("block", "")
            if not any(sign in cause for sign in _LOCKED):
                raise InputError(f"cannot open the store {path}: {error}") from None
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
    for _ in range(10):  # another process may be creating it just now
        if path.stat().st_size:
            break
        time.sleep(0.02)
    with path.open("rb") as file:
        return file.read(12)[8:] == b"DUCK"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block is done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            signal.raise_signal(signal.SIGINT)
