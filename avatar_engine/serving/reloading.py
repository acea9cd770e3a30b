"""What a reload needs of the process: its signals, and its table of imported modules."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from avatar_engine.core import workers
from avatar_engine.serving.service import Service


@contextmanager
def reloading_on_signals(service: Service) -> Iterator[None]:
    """SIGHUP reloads and SIGUSR1 rolls back. Windows has neither, and nor has a second thread."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGHUP"):
            changes = {signal.SIGHUP: service.reload, signal.SIGUSR1: service.roll_back}
            for number, change in changes.items():
                stack.callback(
                    signal.signal, number, signal.signal(number, partial(_start, change))
                )
        yield


def _start(change: Callable[[], object], *_: object) -> None:
    """The service logs how it went."""
    workers.started(change)


def forget_modules(folder: Path) -> None:
    """So that a bundle's modules are read again. An actor that has imported them keeps its own."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_relative_to(folder / "tools"):
            del sys.modules[name]
