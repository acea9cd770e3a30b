"""Values that a model made up, such as an id or an address, and the tools that could give them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from avatar_engine.agents.comparators import content
from avatar_engine.agents.comparators.content import Arguments
from avatar_engine.agents.loop import Episode
from avatar_engine.agents.supervision import is_read_only
from avatar_engine.core import text
from avatar_engine.tools.tool import Tool

_WORD = re.compile(r"[^\W\d_]{2}")
_MOST_TRIES = 30  # calls for one argument


class Lookup(NamedTuple):
    """The `source` is the tool that is likeliest to give the argument its value. The `subject`
    is what the made-up value had from the query."""

    argument: str
    source: str
    subject: str

    def __str__(self) -> str:
        about = f' for "{self.subject}"' if self.subject else ""
        return f"`{self.argument}` cannot be guessed. Call `{self.source}` to find it{about}."


def is_harmless(tool: Tool) -> bool:
    """Whether mending may have it called in ways that the agent did not choose."""
    return tool.has_state or is_read_only(tool)


def needed(episode: Episode, tool: str, arguments: Arguments, error: str = "") -> Lookup | None:
    """For a call's made-up value, if another tool's name suggests that it gives such values.

    Dates and amounts are worked out, so a figure is made up only as an id, or if `error` names it.
    """
    seen, found = _seen(episode), list[tuple[float, Lookup]]()
    described = (each.description for each in episode.tools.values())
    known = {*text.words(" ".join([seen, episode.instructions, *described]))}
    everything = " ".join(map(str, arguments.values()))
    for name, value in content.texts_in(arguments).items():
        words = {word for each in content.values(value) for word in text.words(each)}
        is_refused = bool(value) and value in error
        is_key = text.spoken(name).endswith(" id") and value not in seen
        if is_refused or is_key or any(map(str.isalpha, words - known)):
            sources = partial(_sources, episode.tools, tool, name)
            fits = sources(name) or sources(everything)
            subject = "" if is_key else " ".join(_said(value, episode.example.prompt))
            found += [(fit, Lookup(name, source, subject)) for source, fit in fits.items()]
    return max(found, key=lambda each: each[0])[1] if found else None


def _sources(tools: Mapping[str, Tool], caller: str, argument: str, about: str) -> dict[str, float]:
    """Each by the rarity of the words that its name shares with `about`. Among equals, the one
    that needs the fewest arguments comes first. None itself needs the `argument`."""
    words = {name: set(text.terms(text.spoken(name))) for name in tools}
    counts = Counter(word for own in words.values() for word in own)
    wanted = set(text.terms(text.spoken(about)))
    return {
        name: sum(1 / counts[word] for word in sorted(shared))
        for name in sorted(tools, key=lambda name: len(_required(tools[name])))
        if name != caller and is_harmless(tools[name]) and argument not in _required(tools[name])
        if (shared := wanted & words[name])
    }


def loosened(
    episode: Episode, tool: Tool, arguments: Arguments, finds: Callable[[Arguments], bool]
) -> Arguments | None:
    """For a search that found nothing: as much of it as `finds` something.

    Of its optional values, only figures and what the query or a result gave are kept. Such words
    may move to another argument.
    """
    seen, required = _seen(episode), _required(tool)
    optional = [name for name in tool.parameters["properties"] if name not in required]
    least = {name: value for name, value in arguments.items() if name not in optional}
    kept, figures = dict(least), {}
    for name in (name for name in arguments if name in optional):
        value = arguments[name]
        if not (isinstance(value, str) and _WORD.search(value)):
            figures[name] = value
            continue
        said = _said(value, seen)
        pieces = dict.fromkeys([value, " ".join(said), *said] if said else [])
        places = [place for place in dict.fromkeys([name, *optional]) if place not in kept]
        tries = (kept | {place: piece} for piece in pieces for place in places)
        kept = next(filter(finds, islice(tries, _MOST_TRIES)), kept)
    for name, value in figures.items():
        if name not in kept and finds(larger := kept | {name: value}):
            kept = larger
    return kept if kept != least else None


def _said(value: str, seen: str) -> list[str]:
    """Its telling words that were seen."""
    terms = set(text.terms(seen))
    words = text.WORD.findall(value)
    return [word for word in words if len(word) > 1 and terms.intersection(text.terms(word))]


def _seen(episode: Episode) -> str:
    """The query and the results. A hint is no part of either."""
    results = (step.given for step in episode.steps if not step.error)
    return " ".join([episode.example.prompt, *results])


def _required(tool: Tool) -> list[str]:
    return list(tool.parameters.get("required", ()))
