"""ET-Agent's measures of how an agent gets its answers."""

from avatar_engine.core.trajectory import Trajectory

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
