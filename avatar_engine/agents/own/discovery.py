"""An agent's texts in its requests: finding them, and swapping in others."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from difflib import SequenceMatcher
from itertools import count
from typing import Any

from avatar_engine.core import passages
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.passages import VARIES
from avatar_engine.core.policy import Source
from avatar_engine.gateway.chat_api import Asked
from avatar_engine.models import keys
from avatar_engine.models.chat import text_of

_UNSPACED = r"\u3000-\u9fff\uff00-\uffef"  # in Chinese and Japanese, each character is a word
_WORD = re.compile(rf"\s*(?:\{{varies\}}|[^\s{_UNSPACED}]*[^\W{_UNSPACED}]|\S)")
_LEAST_RUN = 3
"""Fewer words in a row, amid what differs, are the same by chance."""
_LEAST_SHARED, _NEARLY_ALL = 5, 0.7
_ROLES = ("system", "user", "tool")


@dataclass
class _Template:
    """What some prompts have in common, and the episodes that sent them.

    `opens` says that an episode began with one of them, and `recurs` that several sent just this.
    """

    words: list[str]
    episodes: set[int]
    opens: bool
    recurs: bool = False


def discover(episodes: Sequence[tuple[Example, Sequence[Asked]]]) -> tuple[Source, ...]:
    """The system prompts, named system, system_2 and so on, and each tool's description."""
    prompts, descriptions = dict[str, _Template](), dict[str, list[str]]()
    for number, (example, requests) in enumerate(episodes):
        for place, asked in enumerate(requests):
            for order, text in enumerate(_prompts(asked, example)):
                prompt = prompts.setdefault(text, _Template(_WORD.findall(text), set(), False))
                prompt.episodes.add(number)
                prompt.opens |= place == order == 0
                prompt.recurs = len(prompt.episodes) > 1
            for function in (tool["function"] for tool in asked.tools):
                descriptions.setdefault(function["name"], []).append(function["description"])
    names = (f"system_{n}" if n > 1 else "system" for n in count(1))
    free = (name for name in names if name not in descriptions)
    templates = _merged(_merged(prompts.values()))  # some are seen to be one only as templates
    sources = [Source(name=next(free), original="".join(each.words)) for each in templates]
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


def located(source: Source, requests: Sequence[Asked]) -> Source | None:
    """The source with its place in the requests: a role, or a tool. None if it is in neither."""
    functions = [tool["function"] for asked in requests for tool in asked.tools]
    described = {(function["name"], function["description"]) for function in functions}
    tools = sorted(
        name
        for name, text in described
        if passages.find(source.original, text) or (name == source.name and not source.original)
    )
    if source.tool or source.name in tools:
        return source.model_copy(update={"tool": source.tool or source.name})
    sent = {(message["role"], text_of(message)) for asked in requests for message in asked.messages}
    for role in _ROLES:
        if any(passages.find(source.original, text) for own, text in sent if own == role):
            return source.model_copy(update={"role": role})
    return source.model_copy(update={"tool": tools[0]}) if tools else None


def is_sent(source: Source, requests: Sequence[Asked]) -> bool:
    """Whether it is anywhere in the requests, if only in the schema of a parameter."""
    sent = {text for asked in requests for text in _strings([asked.messages, asked.tools])}
    has_words = passages.PLACEHOLDER.sub("", source.original).strip()
    return not has_words or any(passages.find(source.original, text) for text in sent)


def unknown_prompt(sources: Sequence[Source], asked: Asked) -> str | None:
    """A system prompt in the request, if no source is in any."""
    prompts = [message["content"] for message in asked.messages if message["role"] == "system"]
    known = (passages.find(source.original, prompt) for source in sources for prompt in prompts)
    return prompts[0] if prompts and not any(known) else None


def swapped(sources: Sequence[Source], texts: Mapping[str, str], asked: Asked) -> Asked:
    """The request as it would be if the agent had these texts in place of their originals."""
    if all(texts.get(source.name, source.original) == source.original for source in sources):
        return asked

    def message(given: Mapping[str, Any]) -> Mapping[str, Any]:
        own = [source for source in sources if not source.tool and source.role == given["role"]]
        if isinstance(content := given["content"], str):
            return {**given, "content": _edited(content, own, texts)}
        parts = [
            {**p, "text": _edited(p["text"], own, texts)} if "text" in p else p for p in content
        ]
        return {**given, "content": parts}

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
    if not prompts and example.prompt in text_of(asked.messages[0]):
        prompts = [text_of(asked.messages[0])]
    if not example.prompt:  # the query is an image alone
        return [*map(_masked, prompts)]
    query = re.compile(rf"(?<!\w){re.escape(example.prompt)}(?!\w)")
    is_telling = len(example.prompt.split()) >= _LEAST_RUN or asked.messages[0]["role"] != "system"
    return [_masked(query.sub(VARIES, each) if is_telling else each) for each in prompts]


def _masked(prompt: str) -> str:
    """Today's date is the same in every trial, and not tomorrow. A secret is never kept."""
    for today in {date.today(), datetime.now(UTC).date()}:
        day, month = rf"0?{today.day}(?:st|nd|rd|th)?", rf"(?:{today:%B|%b}|0?{today.month})"
        orders = ((today.year, month, day), (day, month, today.year), (month, day, today.year))
        written = "|".join(r"[-/., ]+".join(map(str, order)) for order in orders)
        weekday, clock = rf"(?:(?:{today:%A|%a}),? )?", r"(?:[T, ]+\d\d?:[\d:.+Z-]*[\dZ])?"
        prompt = re.sub(rf"\b{weekday}(?:{written}){clock}\b", VARIES, prompt)
    return keys.scrub(prompt).replace(keys.STRUCK, VARIES)


def _merged(prompts: Iterable[_Template]) -> list[_Template]:
    templates: list[_Template] = []
    for prompt in prompts:
        fits = {n: size for n, each in enumerate(templates) if (size := _fit(each, prompt))}
        if not fits:
            templates.append(prompt)
            continue
        other = templates[best := max(fits, key=lambda n: fits[n])]
        words, episodes = _common(other.words, prompt.words), other.episodes | prompt.episodes
        templates[best] = _Template(words, episodes, other.opens or prompt.opens)
    return [each for each in templates if _size(each.words)]


def _fit(first: _Template, second: _Template) -> int:
    """How many words they share, if they are one prompt with parts that vary; otherwise 0."""
    common = _common(first.words, second.words)
    shared = _size(common)
    if shared >= _NEARLY_ALL * max(_size(first.words), _size(second.words)):
        return shared
    if first.episodes & second.episodes or shared < min(_LEAST_SHARED, _size(first.words)):
        return 0
    edges = (*common[:_LEAST_RUN], *common[-_LEAST_RUN:])
    same_frame = all(word.strip() != VARIES for word in edges)
    is_one = (first.opens and second.opens) or same_frame or not (first.recurs or second.recurs)
    return shared if is_one else 0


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
