"""One query with what counts as its answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from avatar_engine.core import images
from avatar_engine.core.errors import InputError
from avatar_engine.core.messages import Image, Message, from_openai, to_openai

GROUP = "group"
UNRANKED = 10**9
"""The rank of a right node that was not ranked at all."""


@dataclass(frozen=True, slots=True)
class Example:
    """`answer_ids` are the nodes to retrieve: the answers, or a QA example's supporting ids.

    `aliases` are other answers that count as right. `meta` is for your own metric alone: no
    actor or comparator sees it. An answer that is a dict becomes JSON.

    `grades` says how relevant each of the `answer_ids` is, for nDCG; the default is 1. Nodes in
    `excluded_ids` are never ranked for this query. Examples that share a `group` are not
    independent: they stay in one split, and count once in every interval. It defaults to
    `meta["group"]`.

    `messages` is the whole conversation so far, which can be given as OpenAI's dicts too. It may
    end in tool results, and `query` is its last user turn. `caller_tools` are OpenAI's schemas of
    tools that the caller runs: an episode that calls one ends, with the call unanswered.

    `where` has hard filters on the nodes to rank, such as `{"price": {"$lt": 20}}`.

    `image` is a picture that is part of the query: a path, a `data:` URL, a file's bytes or a
    Pillow image. It is kept as a whole path or a `data:` URL. With one, `query` can be empty.

    A task sets `scenario` where the same query can pose different problems, as it can in an
    environment. Examples that differ in it are not repeats of each other.
    """

    id: str
    query: str
    answer_ids: tuple[str, ...] = ()
    answer: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    meta: Mapping[str, Any] = field(default_factory=dict)
    grades: Mapping[str, float] = field(default_factory=dict)
    excluded_ids: tuple[str, ...] = ()
    group: str | None = None
    messages: tuple[Message, ...] = ()
    caller_tools: tuple[Mapping[str, Any], ...] = ()
    scenario: str = field(default="", repr=False)
    where: Mapping[str, Any] = field(default_factory=dict)
    image: str | None = None

    def __post_init__(self) -> None:
        ids = [self.answer_ids] if isinstance(self.answer_ids, str | int) else self.answer_ids
        aliases = [self.aliases] if isinstance(self.aliases, str) else self.aliases
        object.__setattr__(self, "id", str(self.id))
        object.__setattr__(self, "answer_ids", tuple(dict.fromkeys(map(str, ids))))
        object.__setattr__(self, "answer", _written(self.answer))
        object.__setattr__(self, "inputs", {k: str(v) for k, v in self.inputs.items()})
        object.__setattr__(self, "aliases", tuple(map(str, aliases)))
        object.__setattr__(self, "grades", {str(k): float(v) for k, v in self.grades.items()})
        object.__setattr__(self, "excluded_ids", tuple(map(str, self.excluded_ids)))
        group = self.meta.get(GROUP) if self.group is None else self.group
        object.__setattr__(self, "group", None if group is None else str(group).strip() or None)
        object.__setattr__(self, "messages", from_openai(self.messages))
        object.__setattr__(self, "caller_tools", tuple(map(_tool_schema, self.caller_tools)))
        object.__setattr__(self, "image", images.source_of(self.image))

    def without_gold(self) -> "Example":
        """What an actor may be given: no answer, and no `meta`."""
        return Example(
            self.id,
            self.query,
            inputs=self.inputs,
            messages=self.messages,
            caller_tools=self.caller_tools,
            where=self.where,
            image=self.image,
        )

    @property
    def image_key(self) -> str:
        """A hash of its image's bytes, or nothing."""
        return images.key_of(self.image) if self.image else ""

    @property
    def asked(self) -> Message:
        """The user's turn that puts it to a model."""
        shown = [Image(images.for_model(self.image))] if self.image else []
        return Message("user", [*shown, self.prompt])

    @property
    def caller_tool_names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.caller_tools]

    @property
    def conversation_key(self) -> list[str]:
        """`messages` and `caller_tools` as parts of a hash. With neither, there are no parts."""
        if not (self.messages or self.caller_tools):
            return []
        return [json.dumps([to_openai(self.messages), self.caller_tools], default=str)]

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer, *self.aliases) if self.answer else ()

    @property
    def absent_ids(self) -> list[str]:
        """Relevant nodes that have a grade but are not among `answer_ids`: none can be found."""
        return [n for n, grade in self.grades.items() if grade > 0 and n not in self.answer_ids]

    def graded(self, ranks: Sequence[int]) -> tuple[tuple[int, ...], tuple[float, ...]]:
        """From the rank of each of `answer_ids`: those ranks ascending, and the grade at each."""
        pairs = sorted(zip(ranks, self.answer_ids, strict=True))
        pairs += enumerate(self.absent_ids, 2 * UNRANKED)
        grades = tuple(self.grades.get(node, 1.0) for _, node in pairs) if self.grades else ()
        return tuple(rank for rank, _ in pairs), grades

    @property
    def text(self) -> str:
        """All that an actor may see: the query, then any further inputs."""
        return "\n".join(filter(None, [self.query, *self.inputs.values()]))

    @property
    def prompt(self) -> str:
        """The same for a language model, with each input under its name."""
        named = (f"{name}:\n{value}" for name, value in self.inputs.items() if value)
        return "\n\n".join(filter(None, [self.query, *named]))


def _tool_schema(given: object) -> dict[str, Any]:
    """With the description and the parameters filled in, which OpenAI lets a caller leave out."""
    function = given.get("function") if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError('a caller\'s tool is {"type": "function", "function": {"name": ...}}.')
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, Mapping):
        raise InputError(f"the parameters of the tool {function['name']} must be a JSON schema.")
    filled = {
        "description": function.get("description") or "",
        "parameters": {"type": "object", "properties": {}, **parameters},
    }
    return {"type": "function", "function": {**function, **filled}}


def _written(answer: object) -> str | None:
    if isinstance(answer, dict):
        return json.dumps(answer, ensure_ascii=False, default=str)
    return None if answer is None else str(answer)
