"""Opening the store."""

from pathlib import Path

from avatar_engine.store.reader import DEFAULT_STORE, Store


def open_store(path: str | Path | None = None) -> Store:
    """Open a store for reading; by default `stores/avatar.duckdb`."""
    return Store(path or DEFAULT_STORE)
