"""How large and slow users' input can be. docs/safety.md lists every limit."""

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example

ROW_CHARACTERS = 20_000_000
QUERY_CHARACTERS = 1_000_000
METRIC_SECONDS = 120.0
NESTING = 100
COLUMNS = 20_000
WORKBOOK_BYTES = 1 << 30
"""Once it is unzipped."""
SHEET_ROWS = 1 << 20
SHEET_CELLS = 50_000_000
"""Empty ones too: one stray cell far to the right makes thousands."""


def check_length(example: Example, where: str = "") -> None:
    if (size := len(example.text)) > QUERY_CHARACTERS:
        raise InputError(
            f"{where}this query has {size:,} characters, and the most is {QUERY_CHARACTERS:,}. "
            "Shorten it, or put long documents among the nodes."
        )
