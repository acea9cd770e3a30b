"""Confidence: the chance that the first node is right, from how it won."""

from collections.abc import Sequence
from math import asinh, exp, log, log1p

from scipy.special import expit

from avatar_engine.core.data import Array
from avatar_engine.core.trajectory import ScorePart
from avatar_engine.retrieval.components import Calibration

RIVALS = 20
_TIED, _FAR = 1.0, 30.0


def clues(scores: Array, parts: Sequence[ScorePart]) -> dict[str, float]:
    """From the best `RIVALS` scores, in order, and the parts of the first.

    A query may have many right answers that tie, so the lead of that whole group counts too.
    """
    first, *others = scores[:RIVALS].tolist()
    gaps = [*(min(first - other, _FAR) for other in others), _FAR]
    found = {
        "lead": log1p(gaps[0]),
        "group lead": log1p(next(gap for gap in gaps if gap > _TIED)),
        "odds": asinh(-log(sum(exp(-gap) for gap in gaps))),
        "ties": log1p(sum(gap <= _TIED for gap in gaps)),
    }
    for part in parts:
        name = "routes" if part.tool == "follow_path" else part.rules[0]
        found[name] = found.get(name, 0) + part.contribution
    return found


def confidence(calibration: Calibration, found: dict[str, float]) -> float:
    logit = sum(calibration.weights.get(name, 0) * value for name, value in found.items())
    return round(float(expit(calibration.bias + logit)), 4)
