"""The transcript of some model calls and tool calls.

Each model call repeats the conversation so far, and only what it adds is kept. A call that
continues none, such as a guardrail's or another agent's, begins a thread of its own.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from heapq import nlargest
from itertools import dropwhile

from avatar_engine.core.messages import Message, ToolCall, ToolResult
from avatar_engine.core.trajectory import Exchange, exchanges

Key = tuple[str, str]

_OPEN_THREADS = 50  # the latest, of a batch job's many


@dataclass(frozen=True)
class ModelCall:
    name: str
    start: float
    asked: Sequence[Message]
    replied: Sequence[Message]

    @cached_property
    def asked_keys(self) -> list[Key]:
        return [*map(_key, _spoken(self.asked))]

    @cached_property
    def replied_keys(self) -> list[Key]:
        return [*map(_key, self.replied)]


@dataclass(frozen=True)
class ToolRun:
    start: float
    call: ToolCall
    result: ToolResult


@dataclass(eq=False)
class Thread:
    """Its first `history` messages were given to its first call. `times` go with `messages`."""

    last: ModelCall
    history: int = 0
    messages: list[Message] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def add(self, messages: Sequence[Message], time: float, place: int | None = None) -> None:
        place = len(self.messages) if place is None else place
        self.messages[place:place] = messages
        self.times[place:place] = [time] * len(messages)


def threads_of(calls: Sequence[ModelCall]) -> list[Thread]:
    threads: list[Thread] = []
    for call in calls:
        recent = nlargest(_OPEN_THREADS, reversed(threads), key=lambda thread: thread.last.start)
        for thread in sorted(recent, key=lambda t: not _echoes(call, t.last)):
            if (new := _added(thread.last, call)) is not None:
                known = {message.text for message in thread.messages if message.role == "system"}
                system = [m for m in call.asked if m.role == "system" and m.text not in known]
                thread.add([*new, *system, *call.replied], call.start)
                thread.last = call
                break
        else:
            threads.append(Thread(call, len(call.asked)))
            threads[-1].add([*call.asked, *call.replied], call.start)
    return threads


def _echoes(call: ModelCall, earlier: ModelCall) -> bool:
    """Several threads may have begun with one query. The reply in the history tells them apart."""
    return bool(earlier.replied) and earlier.replied_keys[-1] in call.asked_keys


def _added(earlier: ModelCall, call: ModelCall) -> Sequence[Message] | None:
    """The messages that a call adds to an earlier one and its reply; None if it is no sequel."""
    before, asked = _spoken(earlier.asked), _spoken(call.asked)
    old, new, replied = earlier.asked_keys, call.asked_keys, earlier.replied_keys
    if old == new:  # another try, unless another prompt is put to the same question
        return [] if _system(earlier) == _system(call) else None
    is_related = _system(earlier) == _system(call) or _echoes(call, earlier) or not replied
    if old and old == new[: len(old)] and is_related:
        rest = asked[len(old) :]
        if not replied:
            return rest
        return [*dropwhile(lambda m: m.role == "assistant" or _key(m) in replied, rest)]
    if _echoes(call, earlier):  # the history was shortened, or rewritten
        return asked[len(new) - new[::-1].index(replied[-1]) :]
    awaited = {each.id for message in earlier.replied for each in message.calls} - {""}
    if asked and any(result.call_id in awaited for result in asked[0].results):
        return asked  # the server keeps the history
    if old and old[:-1] == new[:-1] and earlier.replied:  # a scratchpad that grows in one message
        so_far, reply = before[-1].text, earlier.replied[-1].text.strip()
        _, found, added = asked[-1].text.removeprefix(so_far).partition(reply or "\0")
        if found and asked[-1].text.startswith(so_far):
            return [Message(asked[-1].role, added.strip())]
    return None


def _spoken(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.role != "system"]


def _system(call: ModelCall) -> list[str]:
    return [message.text for message in call.asked if message.role == "system"]


def _key(message: Message) -> Key:
    """Equal for a reply and for its copy in a later request, which may lack its thinking."""
    calls = [(call.id, call.name, call.arguments) for call in message.calls]
    return message.role, json.dumps(calls, sort_keys=True) if calls else message.text.strip()


def add_tool_runs(threads: Sequence[Thread], runs: Sequence[ToolRun], main: Thread) -> None:
    """Give each run to the call that asked for it. One that none asked for is a step of `main`."""
    waiting = [
        (thread, exchange)
        for thread in threads
        for exchange in exchanges(thread.messages)
        if exchange.call and exchange.places[0][0] >= thread.history
    ]
    unanswered, unasked = [], []
    for run in runs:
        fits = [_fit(exchange, run.call) for _, exchange in waiting]
        if not any(fits):
            unasked.append(run)
            continue
        thread, exchange = waiting.pop(fits.index(max(fits)))
        if exchange.result:
            _annotate(thread, exchange, run.result)
        elif exchange.call:
            result = replace(run.result, call_id=exchange.call.id)
            unanswered.append((exchange.places[0], thread, result))
    for (number, _), thread, result in sorted(unanswered, key=lambda x: x[0], reverse=True):
        thread.add([Message("tool", result)], thread.times[number], number + 1)
    for run in unasked:
        place = max(main.history, sum(time <= run.start for time in main.times))
        steps = [Message("assistant", run.call), Message("tool", run.result)]
        main.add(steps, max(run.start, main.times[0]), place)


def _fit(exchange: Exchange, made: ToolCall) -> int:
    assert exchange.call is not None
    if made.id and made.id == exchange.call.id:
        return 3
    if made.name != exchange.call.name:
        return 0
    return 2 if made.arguments == exchange.call.arguments else 1


def _annotate(thread: Thread, exchange: Exchange, run: ToolResult) -> None:
    """The result stays as the model was shown it."""
    assert exchange.result is not None
    number, place = exchange.places[1]
    error = exchange.result.error or run.error
    content = list(thread.messages[number].content)
    content[place] = replace(exchange.result, error=error, seconds=run.seconds, inner=run.inner)
    thread.messages[number] = replace(thread.messages[number], content=tuple(content))


def interleaved(threads: Sequence[Thread], main: Thread) -> list[Message]:
    """All in the order of time, after `main`'s history. The other threads' name their `agent`."""
    later = [
        (time, message if thread is main else replace(message, agent=thread.last.name or "model"))
        for thread in threads
        for number, (time, message) in enumerate(zip(thread.times, thread.messages, strict=True))
        if thread is not main or number >= main.history
    ]
    later.sort(key=lambda entry: entry[0])
    return [*main.messages[: main.history], *(message for _, message in later)]
