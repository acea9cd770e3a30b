"""ET-Agent's and SMART's measures of how an agent gets its answers."""

from collections.abc import Sequence

from avatar_engine.core.trajectory import GOOD, Trajectory

NAMES = ("efficiency", "conciseness", "successful_execution", "reasoning_length")


def measures(done: Trajectory) -> dict[str, float]:
    """Higher is better in each. The last is the score per 1,000 tokens written."""
    score, failed = done.score or 0, sum(step.error is not None for step in done.steps)
    values = (
        score / max(done.tool_calls, 1),
        float(all(step.pattern != "redundant_call" for step in done.steps)),
        score / max(failed, 1),
        1000 * score / max(done.output_tokens, 1),
    )
    return dict(zip(NAMES, values, strict=True))


def overuse(done: Sequence[Trajectory], unaided: Sequence[Trajectory]) -> float | None:
    """The share of queries that need no tool, times the share of those on which one is called."""
    needless = [
        alone.score >= GOOD and aided.tool_calls > 0
        for aided, alone in zip(done, unaided, strict=True)
        if aided.score is not None and alone.score is not None
    ]
    return sum(needless) / len(needless) if needless else None
