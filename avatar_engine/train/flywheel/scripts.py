"""A script is a list of replies for an episode to take. Editing one needs no model."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.core import chains, patterns, tokens
from avatar_engine.core.answers import final_answer
from avatar_engine.core.trajectory import Pattern, Step
from avatar_engine.models.chat import Call, Reply
from avatar_engine.store.experience import Stored

Script = list[Reply]

_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n+")


def calling(tool: str, arguments: Mapping[str, Any], thought: str = "") -> Reply:
    call = Call(tool, json.dumps(arguments, ensure_ascii=False))
    return Reply(thought, (call,), output_tokens=tokens.estimate(thought + "".join(call)))


def saying(text: str) -> Reply:
    return Reply(text, output_tokens=tokens.estimate(text))


def of(steps: Sequence[Step], reply: str = "") -> Script:
    """Calls that were made together become a turn each."""
    calls = [calling(step.tool, step.arguments, step.thought) for step in steps]
    return [*calls, saying(reply)] if reply else calls


def published(chain: str, tools: Mapping[str, Sequence[str]]) -> Script | None:
    """A chain in SMART's form as calls of these tools, given with their parameters' names."""
    links, final = chains.parse(chain)
    script, said = Script(), list[str]()
    for link in links:
        if link.tool is None:
            said.append(link.text)
            continue
        name = next((t for t in chains.TOOLS.get(link.tool, [link.tool]) if tools.get(t)), None)
        if name is None:
            return None
        script.append(calling(name, {tools[name][0]: link.text}, "\n".join(said)))
        said = []
    return [*script, saying("\n".join([*said, f"Answer: {final}"]))] if final else None


def without(row: Stored, dropped: Mapping[int, int | None]) -> tuple[list[Step], str]:
    """The steps and the reply, less some steps. Later ones use the results' new labels, and what
    a dropped step repeated in its place."""
    names: dict[str, str] = {}
    kept, count = [], 0

    def renamed(text: str) -> str:
        return patterns.LABEL.sub(lambda label: names.get(label[0], label[0]), text)

    for number, step in enumerate(row.steps):
        label = patterns.label_of(step)
        if number not in dropped:
            arguments = json.loads(renamed(json.dumps(step.arguments)))
            kept.append(replace(step, arguments=arguments, thought=renamed(step.thought)))
            if label:
                names[label] = f"#{(count := count + 1)}"
        elif label and (first := dropped[number]) is not None:
            names[label] = renamed(patterns.label_of(row.steps[first]) or label)
    return kept, renamed(row.reply)


def pruned(row: Stored) -> Script | None:
    """Without its failed and redundant calls, if it has any."""
    dropped = patterns.redundant(row.steps, final_answer(row.reply))
    dropped |= {number: None for number, step in enumerate(row.steps) if step.error}
    return of(*without(row, dropped)) if dropped else None


def unrepeated(row: Stored) -> Script | None:
    """Without the sentences of its thoughts that the query or an earlier thought has said."""
    said, steps = set(_SENTENCE.split(row.query)), []
    for step in row.steps:
        sentences = _SENTENCE.split(step.thought)
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in said]
        steps.append(replace(step, thought=" ".join(new)) if new != sentences else step)
        said.update(filter(None, new))
    return of(steps, row.reply) if tuple(steps) != row.steps else None


def first_flaw(wrong: Stored, right: Stored) -> tuple[int | None, Pattern]:
    """The step, from 1, at which a miss leaves the way of a success, and the kind of error."""
    for number, step in enumerate(wrong.steps):
        if step.error:
            return number + 1, "aborted_execution"
        if number == len(right.steps):
            return number + 1, "redundant_call"
        if _call(step) != _call(right.steps[number]):
            return number + 1, "erroneous_reasoning"
    early = len(wrong.steps) < len(right.steps)
    return len(wrong.steps) or None, "insufficient_calls" if early else "erroneous_reasoning"


def uses_only(row: Stored, tools: Collection[str]) -> bool:
    return all(step.tool in tools or step.error for step in row.steps)


def _call(step: Step) -> tuple[str, Mapping[str, Any]]:
    return step.tool, step.arguments
