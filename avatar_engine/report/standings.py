"""What each step from a teacher to a student added, and what a query costs after it."""

from collections.abc import Iterator, Sequence

from avatar_engine.core.record import RunRecord, Standing
from avatar_engine.report.terminal import percent

HEADINGS = ("step", "validation", "added", "test", "tokens a query", "$ per 1,000", "seconds")
_STEPS = {"distill": "fine-tuning", "rl": "RL", "prompt": "with the learned prompt"}
_STEPS |= {"threshold": "SMART's threshold"}


def of_teacher(record: RunRecord) -> list[Standing]:
    """From the run that optimized its prompt."""
    if record.baseline is None:
        return []
    start = _start(record, "teacher")
    if record.policy_id == _first_policy(record) or record.val is None:
        return [start]
    optimized = Standing(
        name="teacher, optimized",
        val=record.val,
        queries=record.val_queries,
        added=record.val - start.val,
        test=_test(record, record.policy_id),
        cost=record.query_costs.get(record.policy_id),
    )
    return [start, optimized]


def of_student(record: RunRecord) -> list[Standing]:
    """Every verdict on weights, and each change of prompt that was kept."""
    if not (record.stages and record.baseline):
        return []
    steps = (
        Standing(
            name=f"epoch {c.epoch}: {_STEPS.get(c.origin, 'a new prompt')}",
            val=c.verdict.after,
            queries=c.verdict.examples,
            added=c.verdict.after - c.verdict.before,
            test=_test(record, c.candidate),
            cost=record.query_costs.get(c.candidate),
            kept=c.verdict.accepted,
        )
        for c in record.comparisons
        if c.verdict.accepted or (c.verdict.examples and c.origin in _STEPS)
    )
    return [*record.teacher, _start(record, record.baseline), *steps]


def rows(record: RunRecord) -> list[Sequence[str]]:
    """The cells under `HEADINGS`."""
    return [[*_cells(each, record.val_queries)] for each in of_student(record)]


def _cells(standing: Standing, usual_queries: int) -> Iterator[str]:
    cost, val = standing.cost, percent(standing.val)
    yield standing.name if standing.kept else f"{standing.name} (refused)"
    yield val if standing.queries == usual_queries else f"{val} on {standing.queries:,}"
    yield "" if standing.added is None else f"{100 * standing.added:+.1f}"
    yield "" if standing.test is None else percent(standing.test)
    yield f"{cost.tokens:,.0f}" if cost else ""
    yield f"{1000 * cost.dollars:,.2f}" if cost and cost.dollars else ""
    yield f"{cost.seconds:,.2f}" if cost and cost.seconds else ""


def _start(record: RunRecord, name: str) -> Standing:
    return Standing(
        name=name,
        val=record.baselines[record.baseline or ""],
        queries=record.val_queries,
        test=record.test.before[record.task.metric] if record.test else None,
        cost=record.query_costs.get(_first_policy(record)),
    )


def _first_policy(record: RunRecord) -> str:
    return record.comparisons[0].incumbent if record.comparisons else record.policy_id


def _test(record: RunRecord, policy_id: str) -> float | None:
    """Only the policy that is shipped is tested."""
    is_tested = record.test and policy_id == record.policy_id
    return record.test.after[record.task.metric] if record.test and is_tested else None
