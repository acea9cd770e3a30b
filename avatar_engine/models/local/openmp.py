"""Keeping torch fast on a CPU when threads take turns at it."""

import ctypes
import sys

_SOFT = 1


def release_threads() -> None:
    """Call this when the present thread is done with torch for a while.

    GNU's OpenMP keeps a team for every thread that has used it. Once the teams outnumber the cores
    it puts workers to sleep between operations, and decoding takes over twice as long.
    """
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "omp_pause_resource_all", lambda kind: None)(_SOFT)
