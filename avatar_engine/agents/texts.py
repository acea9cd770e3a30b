"""A policy as plain texts by name, which need no part of the engine."""

import json
from collections.abc import Iterator, Mapping
from difflib import unified_diff

from avatar_engine.agents import prompt
from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.core import passages
from avatar_engine.core.policy import SOURCES, TEXTS, Policy
from avatar_engine.models import keys

INSTRUCTIONS = "instructions"
"""The name of the built-in agent's text."""


def texts_of(policy: Policy) -> dict[str, str]:
    """The built-in agent's are its instructions with its rules, and any new tool descriptions."""
    if policy[SOURCES]:
        return dict(policy[TEXTS])
    system = prompt.prompter(policy).bare
    described = {note.name: note.description for note in policy[TOOL_NOTES]}
    return ({INSTRUCTIONS: system} if system else {}) | described


def originals_of(policy: Policy) -> dict[str, str]:
    return {source.name: source.original for source in policy[SOURCES]}


def files(policy: Policy) -> dict[str, str]:
    """The content of texts.json, which is empty for a policy with no text."""
    texts = keys.scrub_data(texts_of(policy))
    return {"texts.json": json.dumps(texts, indent=1, ensure_ascii=False) if texts else ""}


def diff(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    """The lines of a unified diff, with a sentence on each."""
    for name in {**before, **after}:
        old, new = (passages.sentences(side.get(name, "")) for side in (before, after))
        yield from unified_diff(old, new, f"{name} (before)", f"{name} (after)", lineterm="")
