"""Opening the store."""

import os
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.record import RunRecord
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.store import spool
from avatar_engine.store.reader import DEFAULT_STORE, Store


def open_store(path: str | Path | None = None) -> Store:
    """Open a store; by default `stores/avatar.duckdb`."""
    store = Store(path or DEFAULT_STORE)
    spool.recover(store.path)
    return store


def moved_store(folder: RunFolder, record: RunRecord) -> Path | None:
    """If a run has been moved or copied: the nearest store that holds it."""
    if not record.folder or (here := folder.path.resolve()) == Path(record.folder):
        return None
    along = (here / os.path.relpath(record.store, record.folder)).resolve()
    places = (along, Path(record.store), DEFAULT_STORE)
    return next((path for path in places if path.is_file() and Store(path).run(record.id)), None)


def store_of(folder: RunFolder, record: RunRecord) -> Path:
    """The store in which a run goes on. A store that is gone is never made again unasked."""
    if not (path := moved_store(folder, record) or Path(record.store)).is_file():
        raise InputError(
            f"the store of this run is no longer at {path}. Where is it now? Name it, or a new "
            "one, with --store."
        )
    return path
