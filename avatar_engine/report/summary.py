"""Plain sentences on how far a run's figures can be trusted, for the terminal and the page."""

from collections.abc import Iterator

from avatar_engine.core.record import Failures, RunRecord
from avatar_engine.core.tokens import shorten
from avatar_engine.report.terminal import percent


def selection(record: RunRecord) -> str | None:
    """Why the start is shipped, if the search had found something that scored higher."""
    chosen = record.selection
    if chosen is None or chosen.shipped:
        return None
    tries = "1 try" if chosen.tries == 1 else f"{chosen.tries} tries"
    said = (
        f"The starting policy is kept. The best change took validation from "
        f"{percent(chosen.before)} to {percent(chosen.after)}, which luck can explain in {tries}."
    )
    if chosen.more_examples:
        said += (
            f" If that gain is real, about {chosen.more_examples:,} more validation examples "
            "would settle it."
        )
    return said


def failures(counted: Failures) -> Iterator[str]:
    if counted.own:
        yield (
            f"{_episodes(counted.own)} ended in an error of the actor's own, and counted in the "
            f"score. The first: {_quoted(counted.first_own)}"
        )
    if counted.outages:
        yield (
            f"{_episodes(counted.outages)} met an outage or a refusal, which is not scored. "
            f"The first: {_quoted(counted.first_outage)}"
        )


def test_notes(record: RunRecord) -> Iterator[str]:
    if (test := record.test) is None:
        return
    if test.compared:
        yield f"To save time, the first score and the change are on {test.compared} of the queries."
    if test.unscored:
        yield f"{test.unscored} more got no proper reply from the server, and are left out."
    if test.seen:
        yield f"{test.seen} more are left out, as the earlier run was optimized on them."
    if test.without_priors is not None:
        yield f"The best policy that used no priors: {percent(test.without_priors)}."
    if record.test_uses > 1:
        yield (
            f"This test split has been used {record.test_uses} times. If you chose among those "
            "runs by it, measure again on new examples."
        )


def _episodes(count: int) -> str:
    return "1 episode" if count == 1 else f"{count:,} episodes"


def _quoted(error: str | None) -> str:
    return shorten(" ".join((error or "").split()), 300).rstrip(".") + "."
