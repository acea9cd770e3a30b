"""A diagnosis, laid out for a terminal."""

from avatar_engine.agents.comparators.diagnosis import Checked, Diagnosis
from avatar_engine.core.playbook import Contrast
from avatar_engine.report.terminal import plain
from avatar_engine.report.views import View, interval


def view(result: Diagnosis) -> View:
    runs = ", ".join(result.runs) if len(result.runs) < 4 else f"{len(result.runs)} runs"
    yield plain(
        f"{result.trajectories:,} distinct trajectories of {result.tasks:,} tasks, from {runs}. "
        f"{result.successes:,} succeeded.\n"
        "Findings are made on half of the tasks, and checked on the other half."
    )
    yield plain("\nThese held:" if result.findings else "\nNo finding held.", "bold")
    yield from (line for finding in result.findings for line in _lines(finding))
    if result.unconfirmed:
        yield plain("\nThese did not, and may be chance:", "bold")
        yield from (line for finding in result.unconfirmed for line in _lines(finding))
    if result.faults:
        yield plain("\nFaults that recur among the failures:", "bold")
    for fault in result.faults:
        yield plain(f"- {fault.text} ({fault.misses} failures, such as {fault.example})")
    if result.opinion is not None:
        yield plain("\nThe model's reading, which is not checked:", "bold")
        yield plain("\n".join([result.opinion, *(f"- {rule}" for rule in result.suggestions)]))
    if result.findings or result.unconfirmed:
        yield plain(
            "\nScores are out of 100, with 95% intervals. A finding is an association: if it does "
            "not show\nwithin tasks, it may only mark the easy ones. `avatar show ID` prints a "
            "trajectory.",
            "dim",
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
