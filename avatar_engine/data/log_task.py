"""A task made of logs: their queries, and what the successful attempts answered and called."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from avatar_engine.core.answers import JUDGE, RUBRIC, TOOL_CALLS, final_answer
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import GROUP, Example
from avatar_engine.core.queries import QUERY_CHARACTERS, query_key, units
from avatar_engine.core.tool_calls import EXPECTED
from avatar_engine.core.trajectory import steps_of, success_bar
from avatar_engine.data.config import write_config
from avatar_engine.data.folder import new_folder
from avatar_engine.data.logged import Logged, user_turns, words_of
from avatar_engine.data.logged_messages import ToolSchema
from avatar_engine.data.task import split_off
from avatar_engine.data.user import TURNS

UNSOLVED, TOOLS = Path("from-logs", "unsolved.jsonl"), Path("from-logs", "tools.json")

_LEAST_UNITS = 3  # one for each split
_SHORT_ANSWER = 5  # words
_MOSTLY = 0.9
_FIRST_RUBRIC = (
    "It does all that the user asked for.",
    "It claims nothing that the query or the results of its tools contradict.",
)


@dataclass(frozen=True)
class LogTask:
    """`unsolved` are the queries that the metric cannot score, for want of a success.

    `instructions` is the commonest of the logs' distinct system `prompts`. `tools` are those that
    were offered, and `called` names those that were used.
    """

    splits: Mapping[str, Sequence[Example]]
    unsolved: Sequence[Example]
    metric: str
    instructions: str
    prompts: int
    tools: Sequence[ToolSchema]
    called: Sequence[str]

    def write(self, folder: Path) -> None:
        with new_folder(folder):
            for split, examples in self.splits.items():
                _write_rows(folder / f"{split}.jsonl", examples)
            rubric = _FIRST_RUBRIC if self.metric == RUBRIC else ()
            write_config(
                folder,
                metric=self.metric,
                rubric=rubric,
                format="plain",
                instructions=self.instructions,
            )
            if self.unsolved or self.tools:
                (folder / UNSOLVED).parent.mkdir()
            if self.unsolved:
                _write_rows(folder / UNSOLVED, self.unsolved)
            if self.tools:
                written = json.dumps(self.tools, indent=1, ensure_ascii=False)
                (folder / TOOLS).write_text(written + "\n", encoding="utf-8")


def task_from(logs: Sequence[Logged], metric: str | None) -> LogTask:
    """A row for each distinct query. Without a `metric`, the answers decide which."""
    bar = success_bar(each.trajectory.score for each in logs)
    attempts = defaultdict[str, list[Example]](list)
    for each in sorted(logs, key=_merit, reverse=True):
        if 0 < len((example := _example(each, bar)).query) <= QUERY_CHARACTERS:
            attempts[query_key(example) + str(example.meta.get(TURNS, ""))].append(example)
    examples = [
        replace(own[0], id=f"log-{number}", answer=next((e.answer for e in own if e.answer), None))
        for number, own in enumerate((attempts[key] for key in sorted(attempts)), 1)
    ]
    metric = metric or _metric([example.answer for example in examples if example.answer])
    rows = [example for example in examples if _can_score(metric, example)]
    if (count := len(set(units(rows).tolist())) if rows else 0) < _LEAST_UNITS:
        hint = f" For queries with no success, give --metric {RUBRIC}." if rows != examples else ""
        raise InputError(
            f"a task needs at least {_LEAST_UNITS} different queries that the metric {metric} can "
            f"score, and these logs have {count}. Those of one session count as one.{hint}"
        )
    test, rest = split_off(rows, 0.2)
    val, train = split_off(rest, 0.25)
    prompts = Counter(each.instructions for each in logs if each.instructions)
    tools = {tool["function"]["name"]: tool for each in logs for tool in each.tools}
    return LogTask(
        splits={"train": train, "val": val, "test": test},
        unsolved=[example for example in examples if not _can_score(metric, example)],
        metric=metric,
        instructions=prompts.most_common(1)[0][0] if prompts else "",
        prompts=len(prompts),
        tools=[*tools.values()],
        called=sorted({step.tool for each in logs for step in each.trajectory.steps} - {""}),
    )


def _merit(logged: Logged) -> tuple[float, int]:
    score = logged.trajectory.score
    return -1 if score is None else score, -logged.trajectory.tool_calls


def _example(logged: Logged, bar: float) -> Example:
    """A call that failed is not expected, nor is the repeat of one."""
    trajectory, later = logged.trajectory, logged.trajectory.messages[logged.history :]
    answer, meta = logged.example.answer, dict[str, Any]()
    if trajectory.succeeded(bar) and trajectory.status == "ok":
        answer = answer or final_answer(trajectory.answer).strip() or None
        steps = (s for s in steps_of(later) if s.tool and not s.error)
        calls = {
            repr((s.tool, s.arguments)): {"name": s.tool, "arguments": s.arguments} for s in steps
        }
        meta[EXPECTED] = [*calls.values()]
    if not logged.is_trace and (turns := user_turns(trajectory.messages)[1:]):
        meta[TURNS] = turns
    return Example(
        "", _query(logged), (), answer, {}, logged.example.aliases, meta, group=logged.task
    )


def _query(logged: Logged) -> str:
    """A trace may begin in the middle of a conversation, which is then a part of its query."""
    history = logged.trajectory.messages[: logged.history]
    spoken = [m for m in history if m.role in ("user", "assistant") and words_of(m)]
    while spoken and spoken[-1].role != "user":
        spoken.pop()
    if not any(message.role == "assistant" for message in spoken):
        return logged.trajectory.query.strip()
    return "\n\n".join(f"{message.role.capitalize()}: {words_of(message)}" for message in spoken)


def _metric(answers: Sequence[str]) -> str:
    if not answers:
        return RUBRIC
    short = sum(len(answer.split()) <= _SHORT_ANSWER and len(answer) < 60 for answer in answers)
    return "exact_match" if short >= _MOSTLY * len(answers) else JUDGE


def _can_score(metric: str, example: Example) -> bool:
    return metric == RUBRIC or (
        EXPECTED in example.meta if metric == TOOL_CALLS else bool(example.answer)
    )


def _write_rows(path: Path, examples: Iterable[Example]) -> None:
    with path.open("x", encoding="utf-8") as file:
        for example in examples:
            row: dict[str, Any] = {"id": example.id, "query": example.query}
            if example.answer:
                row["answer"] = example.answers if example.aliases else example.answer
            row |= {**example.meta, GROUP: example.group}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
