"""Stating a cost beside a peer's, for the terminal and for `everything.py`."""

import json
import os
import time


def record(what, ours, unit, peer, theirs):
    """Both are costs, so a ratio below 1 is in our favour."""
    print(f"{what}: {ours:.4g} {unit}; {peer}: {theirs:.4g}; ratio {ours / theirs:.3g}", flush=True)
    if path := os.environ.get("AVATAR_RATIOS"):
        row = {"what": what, "ours": ours, "unit": unit, "peer": peer, "theirs": theirs}
        with open(path, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(json.dumps(row) + "\n")


def seconds(work, *arguments, **named):
    started = time.perf_counter()
    work(*arguments, **named)
    return time.perf_counter() - started
