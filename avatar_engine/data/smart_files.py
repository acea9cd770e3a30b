"""Rows in the form of SMART's published files: an instruction, an input and an output."""

import re
from collections.abc import Iterator
from typing import Any

from avatar_engine.core import chains
from avatar_engine.data.rows import Row, as_text

_INPUT = re.compile(r"\s*### Task\s*\n(.*?)\n\s*### Reasoning Steps(.*)", re.S)


def is_smart(row: Row) -> bool:
    return "instruction" in row.extra and _INPUT.fullmatch(row.text("query")) is not None


def unpacked(row: Row) -> tuple[str, str | None, dict[str, Any]]:
    """The query, the final response and the `meta`. Training files cut a chain at each call, and
    only the last piece has a response."""
    if not (found := _INPUT.fullmatch(row.text("query"))):
        form = '"### Task", the query, then "### Reasoning Steps"'
        raise row.error(f"unlike the others, its input is not {form}.")
    links, final = chains.parse(chain := f"{found[2]}\n{row.text('answer')}".strip())
    meta = {name: value for name, value in row.extra.items() if name == chains.MISSING}
    return found[1].strip(), final, meta | ({chains.CHAIN: chain} if links else {})


def tools(row: Row, has_nodes: bool) -> Iterator[str]:
    """Those that its instruction offers. Search is of the knowledge base, if there is one."""
    instruction = as_text(row.extra.get("instruction"))
    for name, own in chains.TOOLS.items():
        if f"{name}(" in instruction:
            yield own[-1 if has_nodes else 0]
