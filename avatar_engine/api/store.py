"""Opening the store."""

from pathlib import Path

from avatar_engine.store import spool
from avatar_engine.store.reader import DEFAULT_STORE, Store


def open_store(path: str | Path | None = None) -> Store:
    """Open a store; by default `stores/avatar.duckdb`."""
    store = Store(path or DEFAULT_STORE)
    spool.recover(store.path)
    return store
