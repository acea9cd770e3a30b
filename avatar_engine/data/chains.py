"""SMART's chains: steps that are each marked as reasoning or as a tool's, and their indicators."""

import re
from typing import NamedTuple

CHAIN, MISSING, PERSONA = "chain", "missing_details", "persona"
"""The keys of an example's `meta` that the engine reads itself. No actor is shown them."""
REASONING = "[[Reasoning]]"
TOOLS = {"Code": ("python",), "Search": ("web_search", "search"), "AskUser": ("ask_user",)}
"""The built-in tools that stand for SMART's."""

_STEP = re.compile(r"^- Step \d+: ?(.*?)(?: ?\((?:general reasoning|tool: ?(\w+))\))?[ \t]*$", re.M)
_FINAL = re.compile(r"^### Final Response[ \t]*$", re.M)
_OUTPUT = re.compile(r"^- Output:", re.M)
_FENCED = re.compile(r"```\w*\n(.*?)```", re.S)
_INDICATOR = re.compile(r"^\[\[[\w-]+\]\] ?", re.M)


class Link(NamedTuple):
    """With a `tool`, the `text` is its argument."""

    title: str
    text: str
    tool: str | None


def parse(chain: str) -> tuple[list[Link], str | None]:
    """The steps, without what the tools gave, and the final response if it gets that far."""
    steps, *final = _FINAL.split(unmarked(chain), maxsplit=1)
    _, *parts = _STEP.split(steps)
    links = []
    for title, tool, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        text = _OUTPUT.split(text)[0] if tool else text
        code = _FENCED.search(text) if tool == "Code" else None
        links.append(Link(title, (code[1] if code else text).strip(), tool))
    return links, final[0].strip() if final else None


def indicator(tool: str) -> str:
    return f"[[{next((name for name, own in TOOLS.items() if tool in own), tool)}]]"


def unmarked(text: str) -> str:
    return _INDICATOR.sub("", text)
