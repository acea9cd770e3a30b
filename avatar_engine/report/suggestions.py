"""The part of an imported run's report that says what its logs suggest."""

from avatar_engine.agents.comparators import diagnosis
from avatar_engine.core.record import RunRecord
from avatar_engine.store.reader import Store


def untested_suggestions(record: RunRecord, store: Store | None) -> list[tuple[str, str]]:
    """Each rule with its evidence: the findings that held, and then the recurring faults."""
    rows = diagnosis.stored_rows(store, [record.id]) if store and record.job == "import" else []
    if diagnosis.why_impossible(rows, record.id):
        return []
    result = diagnosis.diagnose(rows)
    return [
        *((finding.text, str(finding.checked)) for finding in result.findings),
        *((fault.text, f"seen in {fault.misses:,} failures") for fault in result.faults),
    ]
