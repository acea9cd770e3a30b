"""The results of a benchmark, a diagnosis and an estimate of cost, laid out for a terminal."""

from collections.abc import Callable

from avatar_engine.agents.comparators.diagnosis import Checked, Diagnosis
from avatar_engine.core.data import Data
from avatar_engine.core.patterns import MEASURES
from avatar_engine.core.playbook import Contrast
from avatar_engine.core.usage import Usage
from avatar_engine.optimizer.bench import Bench, System
from avatar_engine.report.terminal import percent, plain
from avatar_engine.report.views import View, failure_notes, interval, table

_COSTS: dict[str, Callable[[System], str]] = {
    "tokens": lambda x: f"{x.tokens:,.0f}",
    "the supervisor's": lambda x: f"{x.supervisor_tokens:,.0f}" if x.supervisor_tokens else "",
    "per correct": lambda x: f"{x.tokens_per_correct:,.0f}" if x.tokens_per_correct else "",
    "tool calls": lambda x: f"{x.tool_calls:.1f}",
    "seconds": lambda x: "" if x.seconds is None else f"{x.seconds:.3g}",
    "overuse": lambda x: "" if x.overuse is None else percent(x.overuse),
}


def bench(result: Bench) -> View:
    kind = "synthetic queries" if result.synthetic else "queries"
    yield plain(f"{result.task}: {result.queries:,} {kind} of the {result.split} split", "bold")
    metrics = list(dict.fromkeys(metric for x in result.systems for metric in x.metrics))
    paid = any(x.tokens for x in result.systems)
    costs = [name for name, cell in _COSTS.items() if paid and any(map(cell, result.systems))]
    cells = (
        [
            x.name,
            *(percent(x.metrics[metric]) if metric in x.metrics else "" for metric in metrics),
            *(_COSTS[name](x) for name in costs),
        ]
        for x in result.systems
    )
    quoted = (
        [
            f"{name} (published)",
            *(percent(value) if m == "hit@1" else "" for m in (*metrics, *costs)),
        ]
        for name, value in result.published.items()
    )
    if result.systems:
        yield table(
            ["", *metrics, *costs], [*cells, *quoted], range(1, len(metrics) + len(costs) + 1)
        )
    if result.systems and result.published:
        note = f"Published figures are from {result.published_in}, on the official files."
        yield plain(f"{note} They were not measured here.", "dim")
    if costs:
        spent = Usage(int(result.spent["calls"]), int(result.spent["tokens"]), result.spent["cost"])
        yield plain(f"Tokens and tool calls are means per query. In all: {spent}.", "dim")
    if "overuse" in costs:
        yield plain("Overuse: it called a tool, and no-tools got the query right.", "dim")
    yield from _behaviour(result)
    for system in result.systems:
        yield from (plain(f"{system.name}: {note}") for note in failure_notes(system.failures))
    if result.skipped:
        why = "" if result.error else " within the budget"
        yield plain(f"Not reached{why}: {', '.join(result.skipped)}.")
    compared = [system for system in result.systems if system.gains]
    runs = [system for system in compared if not system.baseline]
    if compared := compared if costs else runs or compared:
        yield plain(f"\nChange from {result.reference}", "bold")
        for pair in (compared[n : n + 2] for n in range(0, len(compared), 2)):
            shared = [metric for metric in metrics if all(metric in x.gains for x in pair)]
            yield table(
                ["", *(system.name for system in pair)],
                ([m, *(interval(x.gains[m], star=True) for x in pair)] for m in shared),
            )
        yield plain("95% paired intervals; * marks a significant change.", "dim")
    if result.files:
        yield plain(f"\nRankings as CSV and TREC files, such as {result.files[0]}")


def _behaviour(result: Bench) -> View:
    *shares, length = MEASURES
    rows = [
        [x.name, *(percent(x.behaviour[name]) for name in shares), f"{x.behaviour[length]:.2f}"]
        for x in result.systems
        if x.behaviour
    ]
    if rows:
        yield plain("\nBehaviour", "bold")
        yield table(["", *(name.replace("_", " ") for name in MEASURES)], rows, range(1, 5))
        yield plain(
            "Score per call; answers with no redundant call; score per failed call; score per "
            "1,000 tokens written.",
            "dim",
        )


def diagnosis(result: Diagnosis) -> View:
    runs = ", ".join(result.runs) if len(result.runs) < 4 else f"{len(result.runs)} runs"
    yield plain(
        f"{result.trajectories:,} distinct trajectories of {result.tasks:,} tasks, from {runs}. "
        f"{result.successes:,} succeeded.\n"
        "Findings are made on half of the tasks, and checked on the other half."
    )
    held = "These held in the logs, and are untested suggestions:"
    yield plain(f"\n{held if result.findings else 'No finding held.'}", "bold")
    yield from (line for finding in result.findings for line in _lines(finding))
    if result.unconfirmed:
        yield plain("\nThese did not, and may be chance:", "bold")
        yield from (line for finding in result.unconfirmed for line in _lines(finding))
    if result.faults:
        yield plain("\nUntested suggestions, from faults that recur among the failures:", "bold")
    for fault in result.faults:
        yield plain(f"- {fault.text} ({fault.misses} failures, such as {fault.example})")
    if result.opinion is not None:
        yield plain("\nThe model's reading, and its untested suggestions:", "bold")
        yield plain("\n".join([result.opinion, *(f"- {rule}" for rule in result.suggestions)]))
    if result.findings or result.unconfirmed:
        yield plain(
            "\nScores are out of 100, with 95% intervals. A finding is an association: if it does "
            "not show\nwithin tasks, it may only mark the easy ones. `avatar show ID` prints a "
            "trajectory.",
            "dim",
        )
    if result.findings or result.unconfirmed or result.faults or result.suggestions:
        yield plain(
            "\nThe agent was not run with any of these. To put what the logs suggest to the "
            "test:\n  avatar optimize TASK --logs NAME"
        )


def _lines(finding: Checked) -> View:
    yield plain(f"- {finding.text}")
    lines = [f"found:    {_sides(finding.found)}", "checked:  too few tasks to say"]
    if finding.checked and finding.gap:
        p = finding.gap.p_value
        gap = f"{interval(finding.gap)}, p {f'{p:.3f}' if p >= 0.001 else '< 0.001'}"
        lines[1] = f"checked:  {_sides(finding.checked)}: {gap}"
    if finding.same_task:
        lines.append(
            f"within {finding.same_tasks} tasks tried both ways: {interval(finding.same_task)}"
        )
    lines.append(f"compare trajectories {finding.positive} and {finding.negative}")
    yield from (plain(f"    {line}", "dim") for line in lines)


def _sides(seen: Contrast) -> str:
    return (
        f"{100 * seen.kept_score:.0f} ({seen.kept} trajectories) against "
        f"{100 * seen.broken_score:.0f} ({seen.broken})"
    )


class Spending(Data, frozen=True):
    """`cost` is in US dollars, or None if the model's price is not known."""

    model: str
    calls: int
    tokens: int
    cost: float | None


class Estimate(Data, frozen=True):
    """`likely` and `high` are by role."""

    task: str
    actor: str
    likely: dict[str, Spending]
    high: dict[str, Spending]
    limits: dict[str, int | float]


def estimate(result: Estimate) -> View:
    yield plain(f"Dry run of {result.task} ({result.actor}). No model was called.", "bold")
    if not result.likely:
        yield plain("This run would pay no model.")
        return
    rows = [
        (role, used.model, case, f"{used.calls:,}", f"{used.tokens:,}", _dollars(used.cost))
        for role in result.likely
        for case, used in (("likely", result.likely[role]), ("high", result.high[role]))
    ]
    yield table(["role", "model", "", "calls", "tokens", "cost"], rows, right=[3, 4, 5])
    yield plain(
        "Likely: up to 4 epochs, short replies. High: every epoch and step, at full length."
    )
    if any(used.cost is None for used in result.likely.values()):
        yield plain("For costs, set input_price and output_price under [roles.NAME] in --config.")
    limits = ", ".join(f"--{name.replace('_', '-')} {x:g}" for name, x in result.limits.items())
    for unit in ("calls", "tokens", "cost"):
        likely = sum(getattr(used, unit) or 0 for used in result.likely.values())
        if result.limits.get(f"max_{unit}", likely) < likely:
            yield plain(f"--max-{unit} is below the likely total, so the run may be cut short.")
    yield plain(
        f"It stops at {limits}." if limits else "No limit is set: see --max-cost and --max-calls."
    )


def _dollars(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:,.2f}"
