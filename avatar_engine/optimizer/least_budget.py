"""The smallest budget with which a run can try one change and test it."""

import logging

from avatar_engine.agents.prompt import size
from avatar_engine.config import Settings
from avatar_engine.core import tokens
from avatar_engine.core.policy import Policy
from avatar_engine.data.task import Task
from avatar_engine.models.registry import ModelRegistry

log = logging.getLogger(__name__)

_SHORT_REPLY = 5  # tokens


def warn_if_too_small(
    task: Task, settings: Settings, models: ModelRegistry, first: Policy, has_tools: bool
) -> None:
    """Before anything is spent. The run still starts, since it can be resumed with more."""
    if not settings.epochs or "actor" not in models:
        return
    val, train = len(task.val[: settings.val_sample]), len(task.train[: settings.sample])
    episodes = 2 * val + train + 2 * len(task.test)
    calls = episodes * (2 if has_tools else 1)
    read = calls * (size(first) + min(tokens.estimate(e.prompt) for e in task.val))
    wrote = calls * _SHORT_REPLY
    calls += "comparator" in models
    cost = models.endpoints["actor"].cost(read, wrote)
    for option, limit, least, shown in (
        ("--max-calls", settings.max_calls, calls, str(calls)),
        ("--max-tokens", settings.max_tokens, read + wrote, str(read + wrote)),
        ("--max-cost", settings.max_cost, cost, f"{cost:.2g}"),
    ):
        if limit is not None and limit < least:
            log.warning(
                "The smallest useful budget is %s %s: one epoch with one proposal, and any test, "
                "take at least that much. With %g, the run will stop short, and can be resumed.",
                *(option, shown, limit),
            )
