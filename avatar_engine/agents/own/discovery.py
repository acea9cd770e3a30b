"""An agent's texts in its requests: finding them, and swapping in others."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from difflib import SequenceMatcher
from itertools import count
from typing import Any

from avatar_engine.core import passages
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Source
from avatar_engine.gateway.chat_api import Asked
from avatar_engine.models import keys

VARIES = "{varies}"
"""Stands for a part of a prompt that differs between episodes."""

_WORD = re.compile(r"\s*(?:\{varies\}|[!-~]*[A-Za-z0-9]|\S)")
_LEAST_RUN = 3
"""Fewer words in a row, amid what differs, are the same by chance."""
_LEAST_SHARED, _NEARLY_ALL = 5, 0.7


@dataclass
class _Prompt:
    """What some prompts have in common, and the episodes that sent them."""

    words: list[str]
    episodes: set[int]
    is_fixed: bool


def discover(episodes: Sequence[tuple[Example, Sequence[Asked]]]) -> tuple[Source, ...]:
    """The system prompts, named system, system_2 and so on, and each tool's description."""
    prompts, descriptions = dict[str, set[int]](), dict[str, list[str]]()
    for number, (example, requests) in enumerate(episodes):
        for asked in requests:
            for prompt in _prompts(asked, example):
                prompts.setdefault(prompt, set()).add(number)
            for function in (tool["function"] for tool in asked.tools):
                descriptions.setdefault(function["name"], []).append(function["description"])
    names = (f"system_{n}" if n > 1 else "system" for n in count(1))
    free = (name for name in names if name not in descriptions)
    sources = [Source(name=next(free), original=text) for text in _templates(prompts)]
    for name, written in descriptions.items():
        words, *others = (_WORD.findall(_masked(each)) for each in dict.fromkeys(written))
        for other in others:
            words = _common(words, other)
        sources.append(Source(name=name, original="".join(words), tool=name))
    if not sources:
        raise InputError(
            "the agent's requests have no system prompt or tool, so there is no text to optimize. "
            "Give it a system prompt, even a short one."
        )
    return tuple(sources)


def traced(
    sources: Sequence[Source], requests: Sequence[Asked]
) -> tuple[tuple[Source, ...], list[str]]:
    """Each source with the tool that it describes, if any; and the names of those never sent."""
    functions = [tool["function"] for asked in requests for tool in asked.tools]
    described = {(function["name"], function["description"]) for function in functions}
    sent = {text for asked in requests for text in _strings([asked.messages, asked.tools])}

    def with_tool(source: Source) -> Source:
        tools = [name for name, text in described if passages.find(source.original, text)]
        is_named = any(name == source.name and not source.original for name, _ in described)
        tool = source.name if is_named or source.name in tools else min(tools, default=source.tool)
        return source.model_copy(update={"tool": tool})

    def is_sent(source: Source) -> bool:
        has_words = passages.PLACEHOLDER.sub("", source.original).strip()
        return not has_words or any(passages.find(source.original, text) for text in sent)

    return tuple(map(with_tool, sources)), [each.name for each in sources if not is_sent(each)]


def swapped(sources: Sequence[Source], texts: Mapping[str, str], asked: Asked) -> Asked:
    """The request as it would be if the agent had these texts in place of their originals."""
    if all(texts.get(source.name, source.original) == source.original for source in sources):
        return asked
    prompts = [source for source in sources if source.tool is None]

    def message(given: Mapping[str, Any]) -> Mapping[str, Any]:
        if given["role"] == "assistant":
            return given
        return {**given, "content": _edited(given["content"], prompts, texts)}

    def tool(given: Mapping[str, Any]) -> Mapping[str, Any]:
        function = given["function"]
        own = [source for source in sources if source.tool == function["name"]]
        blank = (texts.get(source.name, "") for source in own if not source.original)
        description = _edited(function["description"], own, texts) or next(blank, "")
        return {**given, "function": {**function, "description": description}}

    return replace(asked, messages=[*map(message, asked.messages)], tools=[*map(tool, asked.tools)])


def _edited(prompt: str, sources: Sequence[Source], texts: Mapping[str, str]) -> str:
    """Where two texts are found in one place, the one that fits better is taken to be there."""
    found = [(source, at) for source in sources if (at := passages.find(source.original, prompt))]
    taken, changes = list[passages.Span](), list[passages.Change]()
    for source, at in sorted(found, key=lambda each: (-each[1].share, -len(each[0].original))):
        spans = [span for span in at.spans if span]
        if any(a.start < b.end and b.start < a.end for a in spans for b in taken):
            continue
        taken += spans
        if (text := texts.get(source.name, source.original)) != source.original:
            changes += passages.changes(source.original, text, at, prompt)
    return passages.with_changes(prompt, changes)


def _prompts(asked: Asked, example: Example) -> list[str]:
    """An agent with no system prompt may have its instructions around the query."""
    prompts = [message["content"] for message in asked.messages if message["role"] == "system"]
    if not prompts and example.prompt in asked.messages[0]["content"]:
        prompts = [asked.messages[0]["content"]]
    query = re.compile(rf"(?<!\w){re.escape(example.prompt)}(?!\w)")
    is_telling = len(example.prompt.split()) >= _LEAST_RUN or asked.messages[0]["role"] != "system"
    return [_masked(query.sub(VARIES, each) if is_telling else each) for each in prompts]


def _masked(prompt: str) -> str:
    """Today's date is the same in every trial, and not tomorrow. A secret is never kept."""
    for today in {date.today(), datetime.now(UTC).date()}:
        prompt = re.sub(rf"{today.isoformat()}([T ]\d\d:[\d:.+Z-]*[\dZ])?", VARIES, prompt)
    return keys.scrub(prompt).replace(keys.STRUCK, VARIES)


def _templates(prompts: Mapping[str, set[int]]) -> Iterator[str]:
    groups: list[_Prompt] = []
    for text, episodes in prompts.items():
        prompt = _Prompt(_WORD.findall(text), set(episodes), len(episodes) > 1)
        fits = {n: size for n, group in enumerate(groups) if (size := _fit(group, prompt))}
        if not fits:
            groups.append(prompt)
            continue
        group = groups[max(fits, key=lambda n: fits[n])]
        group.words, group.is_fixed = _common(group.words, prompt.words), False
        group.episodes |= episodes
    yield from ("".join(group.words) for group in groups if _size(group.words))


def _fit(group: _Prompt, prompt: _Prompt) -> int:
    """How many words they share, if they are one prompt with parts that vary; otherwise 0."""
    shared = _size(_common(group.words, prompt.words))
    if shared >= _NEARLY_ALL * max(_size(group.words), _size(prompt.words)):
        return shared
    is_another = group.is_fixed or prompt.is_fixed or group.episodes & prompt.episodes
    return shared if shared >= min(_LEAST_SHARED, _size(group.words)) and not is_another else 0


def _common(first: list[str], second: list[str]) -> list[str]:
    """The words of both, with a placeholder wherever they differ."""
    words, first_end, second_end = list[str](), 0, 0
    for start, other, size in SequenceMatcher(None, first, second, False).get_matching_blocks():
        at_edge = start == other == 0 or (start + size, other + size) == (len(first), len(second))
        if size < _LEAST_RUN and not at_edge:
            continue
        if differing := first[first_end:start] or second[second_end:other]:
            words.append(differing[0].removesuffix(differing[0].lstrip()) + VARIES)
        words += first[start : start + size]
        first_end, second_end = start + size, other + size
    repeats = [
        n for n in range(1, len(words)) if words[n].strip() == VARIES == words[n - 1].strip()
    ]
    return [word for n, word in enumerate(words) if n not in repeats]


def _size(words: Sequence[str]) -> int:
    return sum(word.strip() != VARIES and word[-1].isalnum() for word in words)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | Sequence):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
