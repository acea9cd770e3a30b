"""Files of JSON lines that only grow, and so survive a killed process: a log, and a cache."""

import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class JsonlLog:
    """An append-only file with a JSON value on each line. With no path, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()

    def read(self) -> Iterator[Any]:
        if self._path is None or not self._path.exists():
            return
        with self._path.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue  # blank, or half written when the process died

    def add(self, entry: object) -> None:
        if self._path is not None:
            line = b"\n" + json.dumps(entry).encode()  # starts afresh after a half-written one
            with self._lock, self._path.open("ab") as file:
                file.write(line)


class ReplyCache:
    """A run's model replies and tool results, so that going over old ground costs nothing."""

    def __init__(self) -> None:
        self._log, self.on = JsonlLog(None), False
        self._known: dict[str, Any] = {}

    def keep_in(self, path: Path) -> None:
        """Until this is called, nothing is remembered."""
        self._log, self.on = JsonlLog(path), True
        self._known = dict(self._log.read())

    def get(self, key: str) -> Any:
        return self._known.get(key)

    def put(self, key: str, value: object) -> None:
        if self.on:
            self._known[key] = value
            self._log.add([key, value])
