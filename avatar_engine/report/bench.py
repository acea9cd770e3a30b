"""A benchmark, laid out for a terminal."""

from collections.abc import Callable

from avatar_engine.core.behaviour import NAMES
from avatar_engine.core.usage import Usage
from avatar_engine.optimizer.bench import Bench, System
from avatar_engine.report import summary
from avatar_engine.report.terminal import percent, plain
from avatar_engine.report.views import View, interval, table

_COSTS: dict[str, Callable[[System], str]] = {
    "tokens": lambda x: f"{x.tokens:,.0f}",
    "the supervisor's": lambda x: f"{x.supervisor_tokens:,.0f}" if x.supervisor_tokens else "",
    "per correct": lambda x: f"{x.tokens_per_correct:,.0f}" if x.tokens_per_correct else "",
    "tool calls": lambda x: f"{x.tool_calls:.1f}",
    "overuse": lambda x: "" if x.overuse is None else percent(x.overuse),
}


def view(result: Bench) -> View:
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
        [f"{name} (published)", *(percent(value) * (m == "hit@1") for m in (*metrics, *costs))]
        for name, value in result.published.items()
    )
    if result.systems:
        yield table(
            ["", *metrics, *costs], [*cells, *quoted], range(1, len(metrics) + len(costs) + 1)
        )
    if result.systems and result.published:
        said = f"Published figures are from {result.published_in}, on the official files."
        yield plain(f"{said} They were not measured here.", "dim")
    if costs:
        spent = Usage(int(result.spent["calls"]), int(result.spent["tokens"]), result.spent["cost"])
        yield plain(f"Tokens and tool calls are means per query. In all: {spent}.", "dim")
    if "overuse" in costs:
        yield plain("Overuse: it called a tool, and no-tools got the query right.", "dim")
    yield from _behaviour(result)
    for system in result.systems:
        yield from (plain(f"{system.name}: {said}") for said in summary.failures(system.failures))
    if result.skipped:
        yield plain(
            f"Not reached{' within the budget' * (not result.error)}: {', '.join(result.skipped)}."
        )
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
    *shares, length = NAMES
    rows = [
        [x.name, *(percent(x.behaviour[name]) for name in shares), f"{x.behaviour[length]:.2f}"]
        for x in result.systems
        if x.behaviour
    ]
    if rows:
        yield plain("\nBehaviour", "bold")
        yield table(["", *(name.replace("_", " ") for name in NAMES)], rows, range(1, 5))
        yield plain(
            "Score per call; answers with no redundant call; score per failed call; score per "
            "1,000 tokens written.",
            "dim",
        )
