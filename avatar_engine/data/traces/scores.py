"""From a trajectory's named scores to its reward."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.data.conversations import REWARDS
from avatar_engine.data.logged import Logged, RewardRange, ScaleError, reward_of
from avatar_engine.data.logged_parts import as_written
from avatar_engine.data.traces.span import Score

log = logging.getLogger(__name__)


def reward_name(scores: Iterable[Score], rewards: RewardRange, given: str | None) -> str | None:
    """The score that is the reward: the one `given`, or else the commonest that fits the range."""
    counts, unfit = Counter[str](), set[str]()
    for score in scores:
        try:
            counts[score.name] += _value("", score, rewards) is not None
        except ScaleError:
            counts[score.name] += 1
            unfit.add(score.name)
    names = sorted(+counts, key=lambda n: (n in unfit, n.lower() not in REWARDS, -counts[n], n))
    if given is not None and given not in names:
        raise InputError(
            f"no trace has a score {given!r} that is a number or a verdict.{suggest(given, names)} "
            f"Those found: {', '.join(names[:20]) or 'none'}."
        )
    if given is None and len(names) > 1:
        message = "The reward is the score %r. To take another, give --score: %s."
        log.warning(message, names[0], encodable(", ".join(names[1:20])))
    return given or next(iter(names), None)


def with_reward(
    where: str, logged: Logged, scores: Sequence[Score], name: str | None, rewards: RewardRange
) -> Logged:
    """The reward is the mean of the scores of that name. Comments and categories are feedback."""
    values = (_value(f"{where}, score {name!r}", x, rewards) for x in scores if x.name == name)
    known = [value for value in values if value is not None]
    remarks = [f"{x.name}: {x.value}" for x in scores if _is_category(x)]
    remarks += [str(score.comment) for score in scores if score.comment]
    feedback = as_written("\n".join(dict.fromkeys(remarks))) or None
    trajectory = replace(
        logged.trajectory, score=fmean(known) if known else None, feedback=feedback
    )
    return logged._replace(trajectory=trajectory)


def _value(where: str, score: Score, rewards: RewardRange) -> float | None:
    return None if _is_category(score) else reward_of(where, score.value, rewards)


def _is_category(score: Score) -> bool:
    try:
        reward_of("", score.value, (0, 1))
    except InputError as error:
        return not isinstance(error, ScaleError)
    return False
