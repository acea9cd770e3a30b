"""Results on standard output."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from rich.console import RenderableType
from rich.text import Text

from avatar_engine.core.data import jsonable
from avatar_engine.report.terminal import console


def show(*views: Iterable[RenderableType]) -> None:
    out = console()
    for view in views:
        for part in view:
            with out.capture() as captured:
                out.print(part, soft_wrap=isinstance(part, Text))
            print(*(line.rstrip() for line in captured.get().split("\n")[:-1]), sep="\n")


def show_json(value: Any, file: TextIO | None = None) -> None:
    print(json.dumps(jsonable(value)), file=file, flush=True)


@contextmanager
def kept_clean() -> Iterator[TextIO]:
    """What users' tools and libraries print goes to standard error. Yields the real output."""
    results = sys.stdout
    with redirect_stdout(sys.stderr):
        yield results
