"""Where things go in the report's line charts. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 44, 466, 12, 212
_LABEL_HEIGHT = 14
_MOST_POINTS = 200


class Point(NamedTuple):
    """One of the kind "kept" or "plain" is on the line. `note` shows on hovering."""

    x: float
    y: float
    kind: str = "plain"
    note: str = ""


class Tick(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Chart:
    """In the picture's coordinates. `levels` are horizontal lines, and `labels` name them."""

    title: str
    across: str
    points: list[Point]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    levels: list[float]
    labels: list[Tick]

    @property
    def line(self) -> str:
        return " ".join(f"{p.x},{p.y}" for p in self.points if p.kind != "refused")


def chart(
    title: str, across: str, points: Sequence[Point], levels: Mapping[str, float] | None = None
) -> Chart:
    levels = dict(sorted((levels or {}).items(), key=lambda level: level[1]))
    xs = _ticks([point.x for point in points], least_step=1)
    ys = _ticks([0, *(point.y for point in points), *levels.values()])

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    return Chart(
        title,
        across,
        [point._replace(x=x(point.x), y=y(point.y)) for point in points],
        [Tick(x(value), f"{value:g}") for value in xs],
        [Tick(y(value), f"{value:g}") for value in ys],
        [y(value) for value in levels.values()],
        _spread([Tick(y(value), f"{name} {value:.1f}") for name, value in levels.items()]),
    )


def smoothed(values: Sequence[float]) -> list[Point]:
    """Means over runs of steps, so that a long training does not make a heavy page."""
    size = math.ceil(len(values) / _MOST_POINTS)
    return [Point(n + 1, fmean(values[n : n + size])) for n in range(0, len(values), size)]


def _ticks(values: Sequence[float], least_step: float = 0) -> list[float]:
    low, span = min(values), (max(values) - min(values)) or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = max(least_step, next(unit * m for m in (1, 2, 5, 10) if unit * m * 5 >= span - 1e-9))
    ends = math.floor(low / step + 1e-9), math.ceil((low + span) / step - 1e-9)
    return [round(n * step, 9) for n in range(ends[0], ends[1] + 1)]


def _spread(labels: Sequence[Tick]) -> list[Tick]:
    """From the lowest up. Labels that would overlap share a line."""
    placed: list[Tick] = []
    for at, label in labels:
        if placed and placed[-1].at - at < _LABEL_HEIGHT:
            label = f"{placed.pop().label}, {label}"
        placed.append(Tick(at, label))
    return placed
