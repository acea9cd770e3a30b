"""Asking the comparator model, or whoever answers by hand, and reading the reply."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError, field_validator

from avatar_engine.core import tokens
from avatar_engine.core.errors import AvatarError, InputError, invalid
from avatar_engine.models import keys
from avatar_engine.models.chat import ContextError, OutageError, Request
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.model import Model
from avatar_engine.models.parsing import first_object

_LONGEST_PROMPT = 12_000
_SMALL_BILLIONS = 14
_STRINGS = {"type": "array", "items": {"type": "string"}}
_EDIT = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("old", "new", "text")},
    "required": ["old", "new"],
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "diagnosis": {"type": "string"},
        "add": _STRINGS,
        "remove": _STRINGS,
        "edit": {"type": "array", "items": _EDIT},
        "tools": {"type": "object", "additionalProperties": {"type": "string"}},
        "rewrite": {"type": "object", "additionalProperties": {"type": "string"}},
        "signals": {"type": "array", "items": {"type": "object"}},
    },
    "required": ["diagnosis", "add", "remove"],
}


class Edit(BaseModel, coerce_numbers_to_str=True):
    """Puts `new` in place of `old` in the named `text`, or else in the only one that has it."""

    old: str
    new: str
    text: str | None = None

    @field_validator("old", "new", mode="before")
    @classmethod
    def _nothing(cls, value: Any) -> Any:
        return "" if value is None else value

    @field_validator("text")
    @classmethod
    def _unnamed(cls, name: str | None) -> str | None:
        return name or None


class Advice(BaseModel, coerce_numbers_to_str=True):
    """A comparator's reply. `problem` says why there is nothing in it."""

    diagnosis: str = ""
    add: list[str] = Field(default_factory=list)
    remove: list[str] = Field(default_factory=list)
    edit: list[Edit] = Field(default_factory=list)
    tools: dict[str, str] = Field(default_factory=dict)
    rewrite: dict[str, str] = Field(default_factory=dict)
    signals: list[dict[str, Any]] = Field(default_factory=list)
    problem: str | None = None

    @field_validator("add", "remove", "edit", "signals", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("tools", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            return {item.get("name"): item.get("description") for item in value}
        return value

    @classmethod
    def read(cls, reply: str, source: object) -> "Advice":
        found = first_object(reply) or {}
        known = {key: found[key] for key in _SCHEMA["properties"] if key in found}
        if not known:
            raise InputError(f'{source} has no JSON object with "add" or "signals"{_fault(reply)}.')
        odd = [key for key in found if key not in known]
        if odd and known.keys().isdisjoint(["add", "edit", "rewrite", "signals"]):
            raise InputError(f'{source} has the unknown key {odd[0]!r}. New rules go under "add".')
        try:
            advice = cls.model_validate({key: value for key, value in known.items() if value})
            advice.model_dump_json()
        except ValidationError as error:
            raise invalid(source, error) from None
        except ValueError:
            raise InputError(f"{source}: it holds an escape that is no character.") from None
        return advice


class AwaitingReplyError(AvatarError):
    """The run stops here until the reply is saved."""


class Manual:
    """A folder in which a person stands in for the comparator's model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def exchange(self, number: int, prompt: str) -> tuple[Path, str]:
        """The reply to this round's prompt, and the file that holds it."""
        asked = self._folder / f"prompt-{number}.md"
        for path in sorted(self._folder.glob(f"reply-{number}.*")):
            try:
                return path, keys.scrub(path.read_text(encoding="utf-8-sig"))
            except UnicodeDecodeError:
                raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        self._folder.mkdir(exist_ok=True)
        asked.write_text(prompt + "\n", encoding="utf-8")
        raise AwaitingReplyError(
            f"the comparator's prompt is in {asked}. Save the reply as "
            f"{self._folder / f'reply-{number}.json'}"
        )


class Advisor:
    """A model that `is_small` is best asked about one thing at a time."""

    def __init__(self, source: Model | Manual, is_small: bool = False) -> None:
        self._source, self.is_small = source, is_small

    def __call__(self, number: int, prompts: Iterable[str]) -> Advice:
        """`prompts` say the same ever more briefly; the first that fits is used."""
        written = list(dict.fromkeys(prompts))
        fitting = [p for p in written if tokens.estimate(p) <= _LONGEST_PROMPT] or written[-1:]
        if isinstance(self._source, Manual):
            path, reply = self._source.exchange(number, fitting[0])
            return Advice.read(reply, path)
        for prompt in fitting:
            try:
                return _ask(self._source, prompt, number)
            except ContextError as error:
                problem = f"even its shortest prompt does not fit: {error}"
            except OutageError as error:
                problem = f"{error}."
                break
        raise AvatarError(f"the comparator failed: {problem}")


def seems_small(comparator: Endpoint, actor: Endpoint | None) -> bool:
    """By the size in its name, as in qwen3:8b; or else if it is the actor's, on this machine."""
    if sizes := re.findall(r"(?<![\w.])(\d+(?:\.\d+)?)([bm])(?![a-z])", comparator.name.lower()):
        return all(unit == "m" or float(size) <= _SMALL_BILLIONS for size, unit in sizes)
    host = urlsplit(comparator.base_url or "").hostname
    is_here = not comparator.remote or host in ("localhost", "127.0.0.1", "::1")
    return is_here and actor is not None and actor.model == comparator.model


def _fault(reply: str) -> str:
    try:
        json.JSONDecoder(strict=False).raw_decode(reply, reply.index("{"))
    except json.JSONDecodeError as error:
        return f" (line {error.lineno}, column {error.colno}: {error.msg})"
    except (ValueError, RecursionError):
        pass
    return ""


def _ask(model: Model, prompt: str, sample: int) -> Advice:
    """A reply that cannot be read gets one more try."""
    reminder = ""
    for _ in range(2):
        reply = model(Request.of(prompt + reminder, sample=sample, schema=_SCHEMA))
        try:
            return Advice.read(reply.text, "the reply")
        except InputError as error:
            problem = str(error)
            if reply.cut:
                problem += " The output cap (max_output_tokens) cut it short."
            reminder = f"\n\nAn earlier try failed: {error} Write the JSON object alone, briefly."
    return Advice(problem=problem)
