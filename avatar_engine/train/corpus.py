"""Stored trajectories as conversations: to train on, or to export."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from avatar_engine.agents.episode import Episode, Turn
from avatar_engine.core.example import Example
from avatar_engine.models.chat import ChatMessage, Request, Sampled
from avatar_engine.models.local.template import Template
from avatar_engine.store.experience import Stored
from avatar_engine.train.flywheel.pool import Pool


def conversation(episode: Episode, row: Stored) -> Request:
    """The last request of a new episode that had gone as the row did, with the reply to it."""
    episode.turns = [Turn(step.thought, [step]) for step in row.steps]
    last = episode.request()
    reply = {"role": "assistant", "content": row.reply}
    return Request([*last.messages, reply], last.tools, choices=last.choices)


def turns(template: Template, messages: Sequence[ChatMessage]) -> list[Sampled]:
    """Each of the actor's turns: the very prompt that serving would give it, and what it wrote.

    Where the template opens a block of thinking, the turn closes it before it replies.
    """
    found = []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = template.prompt(messages[:number])
            written = (*template.lead_in(prompt), *template.reply(message["content"]))
            found.append(Sampled(prompt, written))
    return found


def export(
    pool: Pool, written: Callable[[Example, Stored], Request], folder: Path
) -> dict[str, int]:
    """Write chat.jsonl and pairs.jsonl in TRL's conversational forms. Returns their sizes."""
    lessons = [(example, row) for example in pool.examples if (row := pool.lesson(example))]

    def with_tools(request: Request, **columns: object) -> dict[str, Any]:
        return columns | ({"tools": request.tools} if request.tools else {})

    def chats() -> Iterator[dict[str, Any]]:
        for lesson in lessons:
            yield with_tools(request := written(*lesson), messages=request.messages)

    def pairs() -> Iterator[dict[str, Any]]:
        for example, good in lessons:
            bad = pool.worst(example)
            if bad and (bad.score < good.score or len(bad.steps) > len(good.steps)):
                chosen, rejected = written(example, good), written(example, bad)
                start = [message["role"] for message in chosen.messages].index("assistant")
                yield with_tools(
                    chosen,
                    prompt=chosen.messages[:start],
                    chosen=chosen.messages[start:],
                    rejected=rejected.messages[start:],
                )

    folder.mkdir(parents=True, exist_ok=True)
    return {
        name: _write(folder / f"{name}.jsonl", r)
        for name, r in (("chat", chats()), ("pairs", pairs()))
    }


def _write(path: Path, rows: Iterable[object]) -> int:
    with path.open("x", encoding="utf-8") as file:
        return sum(file.write(json.dumps(row) + "\n") > 0 for row in rows)
