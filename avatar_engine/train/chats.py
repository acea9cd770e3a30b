"""Trajectories as a student reads and writes them: for training, and for export to TRL."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.agents.loop import Episode
from avatar_engine.agents.window import NO_REPLY
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, ToolCall, call_id, to_openai
from avatar_engine.models.chat import ChatMessage, Request, Sampled, Tools
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.local.template import Template
from avatar_engine.models.model import as_text
from avatar_engine.train.pool import Pool, Stored, Turn


class Chat(NamedTuple):
    """A conversation. The last `learned` of its assistant's turns are the model's own."""

    messages: Sequence[ChatMessage]
    tools: Tools
    learned: int

    @classmethod
    def of(cls, request: Request, reply: ChatMessage, endpoint: Endpoint, learned: int) -> "Chat":
        """In the form that this model reads."""
        whole = replace(request, messages=[*request.messages, reply])
        whole = whole if endpoint.native else as_text(whole, endpoint)
        return cls(whole.messages, whole.tools, learned)

    @property
    def places(self) -> list[int]:
        """Of the turns that are learned."""
        turns = [n for n, message in enumerate(self.messages) if message["role"] == "assistant"]
        return turns[-self.learned :]

    def turns(self, template: Template) -> list[Sampled]:
        """For each: the very prompt that serving would give the model, and what it wrote.

        Where the template opens a block of thinking, the turn closes it before it replies.
        """
        found = []
        for place in self.places:
            prompt = template.prompt(self.messages[:place], self.tools)
            written = (*template.lead_in(prompt), *template.turn(self.messages[place]))
            found.append(Sampled(prompt, written))
        return found


def of_episode(episode: Episode, row: Stored, endpoint: Endpoint) -> Chat:
    """A new episode that goes as the row's transcript did. It gives today's prompt and tools.

    Only the model's turns, the tools' results and the user's words are taken from the row, so no
    hint that it was given comes along.
    """
    *earlier, last = turns = row.turns(endpoint)
    for turn in earlier:
        episode.messages += _messages(turn, episode.turns)
        episode.earlier_turns = episode.turns if turn.said else episode.earlier_turns
    episode.warn_if_last_chance()
    [reply] = to_openai(_messages(last, episode.turns)[:1])
    return Chat.of(episode.request(), reply, endpoint, len(turns))


def _messages(turn: Turn, number: int) -> list[Message]:
    calls, results = list[ToolCall](), list[Message]()
    for place, exchange in enumerate(turn.exchanges):
        id = call_id(number, place)
        if exchange.call:
            calls.append(replace(exchange.call, id=id))
        if exchange.result:
            result = replace(exchange.result, call_id=id)
            results.append(Message("tool" if exchange.call else "user", result))
    written = NO_REPLY if turn.exchanges and not calls else turn.text
    return [Message("assistant", [written, *calls]), *results, *filter(None, [turn.said])]


def export(pool: Pool, written: Callable[[Example, Stored], Chat], folder: Path) -> dict[str, int]:
    """Write chat.jsonl and pairs.jsonl in TRL's conversational forms. Returns their sizes."""
    lessons = pool.lessons()

    def with_tools(chat: Chat, **columns: object) -> dict[str, Any]:
        return columns | ({"tools": chat.tools} if chat.tools else {})

    def chats() -> Iterator[dict[str, Any]]:
        for lesson in lessons:
            yield with_tools(chat := written(*lesson), messages=chat.messages)

    def pairs() -> Iterator[dict[str, Any]]:
        for example, good in lessons:
            bad = pool.worst(example)
            if bad and (bad.score < good.score or len(bad.steps) > len(good.steps)):
                chosen, rejected = written(example, good), written(example, bad)
                start = chosen.places[0]
                yield with_tools(
                    chosen,
                    prompt=chosen.messages[:start],
                    chosen=chosen.messages[start:],
                    rejected=rejected.messages[start:],
                )

    folder.mkdir(parents=True, exist_ok=True)
    rows = {"chat": chats(), "pairs": pairs()}
    return {name: _write(folder / f"{name}.jsonl", own) for name, own in rows.items()}


def _write(path: Path, rows: Iterable[object]) -> int:
    with path.open("x", encoding="utf-8") as file:
        return sum(file.write(json.dumps(row) + "\n") > 0 for row in rows)
