"""Scripts, which are lists of replies for an episode to take. Making one needs no model.

These come from stored trajectories, and from given chains and answers.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from avatar_engine.agents.comparators import content
from avatar_engine.core import patterns, text, tokens
from avatar_engine.core.answers import asks_for_mark, final_answer
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Pattern, ToolCall
from avatar_engine.core.trajectory import Step
from avatar_engine.data import chains
from avatar_engine.models.chat import Call, Reply
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.tools.tool import Tool
from avatar_engine.train.pool import Stored, Turn

Script = list[Reply]
Case = tuple[Example, Stored]

_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n+")
_SEPARATORS = ("\n", "; ", " | ", ", ")
_CELL_END = re.compile(r"[\n;|]|,\s")


def calling(tool: str, arguments: Mapping[str, Any], thought: str = "") -> Reply:
    return _calling_all([ToolCall(tool, arguments)], thought)


def _calling_all(calls: Iterable[ToolCall], thought: str) -> Reply:
    written = tuple(Call(c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in calls)
    length = tokens.estimate(thought + "".join(call.name + call.arguments for call in written))
    return Reply(thought, written, output_tokens=length)


def saying(text: str) -> Reply:
    return Reply(text, output_tokens=tokens.estimate(text))


def of(steps: Sequence[Step], reply: str = "") -> Script:
    """Calls that were made together become a turn each."""
    calls = [calling(step.tool, step.arguments, step.thought) for step in steps]
    return [*calls, saying(reply)] if reply else calls


def of_turn(turn: Turn) -> Reply:
    calls = [exchange.call for exchange in turn.exchanges if exchange.call]
    return _calling_all(calls, turn.text) if turn.exchanges else saying(turn.text)


def replayed(row: Stored, endpoint: Endpoint) -> Script:
    """A success as it stands, in the turns that this model would take."""
    return [*map(of_turn, row.turns(endpoint))]


def published(chain: str, tools: Mapping[str, Sequence[str]]) -> Script | None:
    """A chain in SMART's form as calls of these tools, given with their parameters' names."""
    links, final = chains.parse(chain)
    script, thoughts = Script(), list[str]()
    for link in links:
        if link.tool is None:
            thoughts.append(link.text)
            continue
        name = next((t for t in chains.TOOLS.get(link.tool, [link.tool]) if tools.get(t)), None)
        if name is None:
            return None
        script.append(calling(name, {tools[name][0]: link.text}, "\n".join(thoughts)))
        thoughts = []
    return [*script, saying("\n".join([*thoughts, f"Answer: {final}"]))] if final else None


def labelled(example: Example, search: Tool | None, has_tools: bool) -> Script | None:
    """The given answer: alone if there are no tools, or after a search that shows it."""
    answer, asked = saying(f"Answer: {example.answer}"), {"query": example.prompt}
    if not example.answer or search is None:
        return [answer] if example.answer and not has_tools else None
    found = f" {text.key(example.answer)} " in f" {text.key(search(asked, 0).text)} "
    return [calling("search", asked), answer] if found else None


def without(row: Stored, dropped: Mapping[int, int | None]) -> tuple[list[Step], str]:
    """The steps and the reply, less some steps. Later ones use the results' new labels, and what
    a dropped step repeated in its place."""
    names: dict[str, str] = {}
    kept, count = [], 0

    def renamed(text: str) -> str:
        return patterns.LABEL.sub(lambda label: names.get(label[0], label[0]), text)

    for number, step in enumerate(row.steps):
        label = patterns.result_label(step)
        if number not in dropped:
            arguments = json.loads(renamed(json.dumps(step.arguments)))
            kept.append(replace(step, arguments=arguments, thought=renamed(step.thought)))
            if label:
                names[label] = f"#{(count := count + 1)}"
        elif label and (first := dropped[number]) is not None:
            names[label] = renamed(patterns.result_label(row.steps[first]) or label)
    return kept, renamed(row.reply)


def pruned(example: Example, row: Stored, endpoint: Endpoint) -> Script | None:
    """Without its failed and redundant calls, if it has any.

    A conversation, or an episode of a user's own agent, loses only those that failed.
    """
    if not row.is_plain:
        return _without_failures(row, endpoint) if any(step.error for step in row.steps) else None
    dropped = patterns.redundant(row.steps, final_answer(row.reply))
    dropped |= {number: None for number, step in enumerate(row.steps) if step.error}
    dropped |= dict.fromkeys(_false_starts(example, row.steps))
    if not dropped:
        return None
    # What it said after a false start is about that, so the call that stays gets no thought.
    steps = [replace(s, thought="") if n - 1 in dropped else s for n, s in enumerate(row.steps)]
    return of(*without(replace(row, steps=tuple(steps)), dropped))


def _false_starts(example: Example, steps: Sequence[Step]) -> Iterator[int]:
    """Calls that the next one, of the same tool, does over: it finds what they did not, and takes
    nothing from their results."""
    for number, (step, then) in enumerate(pairwise(steps)):
        if step.tool != then.tool or patterns.result_label(step):
            continue
        new = content.tokens(step.given) - content.tokens(f"{example.prompt} {step.arguments}")
        was_empty = content.is_empty(step) and not content.is_fruitless(then)
        finds = content.answer_share(example, then) > content.answer_share(example, step)
        if was_empty or (finds and new.isdisjoint(content.tokens(str(then.arguments)))):
            yield number


def read_rightly(example: Example, row: Stored) -> list[Script]:
    """The miss up to the call that showed the answer and little else, and then that answer."""
    for number, step in enumerate(row.steps):
        share = content.answer_share(example, step)
        if share == 1 or (share and "\n" not in step.given):
            return answered(example, row, row.steps[: number + 1])
    return []


def answered(example: Example, row: Stored, steps: Sequence[Step]) -> list[Script]:
    """These steps and the given answer, in the form that the row's prompt asked for.

    A student can copy a list, but slips when it sorts one. So the result's order comes first, and
    the given order is there for a metric that refuses it.
    """
    mark = "Answer: " if asks_for_mark(row.messages[0].text) else ""
    given = example.answer or ""
    answers = dict.fromkeys([_in_order_shown(given, steps[-1]), given])
    return [of(steps, f"{mark}{answer}") for answer in answers]


def _in_order_shown(answer: str, step: Step) -> str:
    separator = next((each for each in _SEPARATORS if each in answer), None)
    if separator is None:
        return answer
    cells = [content.tokens(cell) for cell in _CELL_END.split(step.given)]

    def place(item: str) -> int:
        """Of the shortest cell that holds it, since one name can be a part of another."""
        wanted = content.tokens(item)
        holding = (number for number, cell in enumerate(cells) if wanted <= cell)
        return min(holding, key=lambda number: len(cells[number]), default=len(cells))

    return separator.join(sorted(answer.split(separator), key=place))


def _without_failures(row: Stored, endpoint: Endpoint) -> Script:
    script = Script()
    for turn in row.turns(endpoint):
        kept = [exchange for exchange in turn.exchanges if not exchange.as_step().error]
        if kept or not turn.exchanges:
            script.append(of_turn(turn._replace(exchanges=kept)))
    return script


def unrepeated(row: Stored) -> Script | None:
    """Without the sentences of its thoughts that the query or an earlier thought has said."""
    seen, steps = set(_SENTENCE.split(row.query)), []
    for step in row.steps:
        sentences = _SENTENCE.split(step.thought)
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in seen]
        steps.append(replace(step, thought=" ".join(new)) if new != sentences else step)
        seen.update(filter(None, new))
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
