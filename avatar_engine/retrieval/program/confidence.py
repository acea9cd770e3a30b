"""Confidence: the chance that the first node is right, from how it won."""

from collections.abc import Sequence
from math import log1p

import numpy as np
from scipy.special import expit, logsumexp

from avatar_engine.core.data import Array
from avatar_engine.core.trajectory import ScorePart
from avatar_engine.retrieval.components import Calibration

RIVALS = 20
_TIED, _FAR = 1.0, 30.0


def clues(scores: Array, parts: Sequence[ScorePart]) -> dict[str, float]:
    """From the best `RIVALS` scores, in order, and the parts of the first.

    A query may have many right answers that tie, so the lead of that whole group counts too.
    """
    gaps = np.append(np.minimum(scores[0] - scores[1:RIVALS], _FAR), _FAR)
    found = {
        "lead": log1p(gaps[0]),
        "group lead": log1p(gaps[gaps > _TIED][0]),
        "odds": float(np.arcsinh(-logsumexp(-gaps))),
        "ties": log1p(np.sum(gaps <= _TIED)),
    }
    for part in parts:
        name = "routes" if part.tool == "follow_path" else part.rules[0]
        found[name] = found.get(name, 0) + part.contribution
    return found


def confidence(calibration: Calibration, found: dict[str, float]) -> float:
    logit = sum(calibration.weights.get(name, 0) * value for name, value in found.items())
    return round(float(expit(calibration.bias + logit)), 4)
