"""What an actor has learned, as named components, and proposals to change it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar, overload

from pydantic import Field, GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, core_schema, to_json

from avatar_engine.core import passages
from avatar_engine.core.data import Data, digest
from avatar_engine.core.errors import InputError, invalid, suggest
from avatar_engine.core.playbook import Rule, Tally

POLICY_FORMAT = 2
_RESERVED = ("format", "id", "parent")

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Component(Generic[T]):
    """A component's name with its type. `policy[component]` is a value of that type."""

    name: str
    type: TypeAdapter[T]
    default: T


class Adapter(Data, frozen=True):
    """LoRA weights for the model `base`. `id` is their hash, and names their folder in the run.

    With `indicators`, they were trained to open each turn with one of SMART's, and `sure` is the
    confidence from which the student goes without a tool.
    """

    id: str = Field(pattern="^[0-9a-f]+$")
    base: str
    indicators: bool = False
    sure: float | None = None


class Source(Data, frozen=True):
    """A text of a user's own agent as the user wrote it.

    It describes a `tool`, or else is sent in a message of this `role`.
    """

    name: str
    original: str
    tool: str | None = None
    role: str = "system"


TEXTS = Component[dict[str, str]]("texts", TypeAdapter(dict[str, str]), {})
SOURCES = Component[tuple[Source, ...]]("text_sources", TypeAdapter(tuple[Source, ...]), ())
PLAYBOOK = Component[tuple[Rule, ...]]("playbook", TypeAdapter(tuple[Rule, ...]), ())
INSTRUCTIONS = Component("instructions", TypeAdapter(str), "")
ADAPTER = Component[Adapter | None]("adapter", TypeAdapter(Adapter | None), None)


class Policy:
    """Immutable data that an actor runs: named components, and the id of its parent.

    A component is any JSON value, as in `Policy(instructions="Be brief.", threshold=0.5)`. Read
    one with `policy["threshold"]`, and make a changed copy with `policy.but(threshold=0.7)`.
    """

    def __init__(self, **components: Any) -> None:
        self._json = _encoded(components)
        self.parent: str | None = None

    @overload
    def __getitem__(self, component: Component[T]) -> T: ...
    @overload
    def __getitem__(self, component: str) -> Any: ...
    def __getitem__(self, component: Component[T] | str) -> Any:
        if isinstance(component, Component):
            written = self._json.get(component.name)
            return component.default if written is None else _decoded(component, written)
        if component not in self._json:
            raise KeyError(f"the policy has no component {component!r}.{suggest(component, self)}")
        return json.loads(self._json[component])

    def __iter__(self) -> Iterator[str]:
        return iter(self._json)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self.parent == other.parent and self.same_as(other)

    def __hash__(self) -> int:
        return hash((self.parent, *self._json.values()))

    def __repr__(self) -> str:
        return f"<Policy {self.id}: {', '.join(self) or 'no components'}>"

    @cached_property
    def id(self) -> str:
        """A hash of its components and its parent."""
        parts = (part for pair in self._json.items() for part in pair)
        return digest([self.parent or "", *parts])[:12]

    @property
    def playbook(self) -> tuple[Rule, ...]:
        return self[PLAYBOOK]

    @property
    def instructions(self) -> str:
        return self[INSTRUCTIONS]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._json else default

    def but(self, **changes: Any) -> "Policy":
        """A copy with these components added or replaced. None removes one."""
        kept = {name: written for name, written in self._json.items() if name not in changes}
        return self._with(dict(sorted((kept | _encoded(changes)).items())), self.parent)

    def with_rule(self, text: str) -> "Policy":
        """A copy with one more rule in its playbook, which a `PromptActor` shows to its model.

        A user's own agent has no playbook, so there it is a line at the end of the first prompt.
        """
        rule = Rule.saying(text)
        if sources := self[SOURCES]:
            name = min(sources, key=lambda source: source.tool is not None).name
            if passages.occurs(rule.text, written := self[TEXTS][name]):
                return self
            return self.but(texts=self[TEXTS] | {name: passages.appended(written, rule.text)})
        known = any(rule.id == other.id for other in self.playbook)
        return self if known else self.but(playbook=(*self.playbook, rule))

    def child_of(self, parent: "Policy") -> "Policy":
        return self._with(self._json, parent.id)

    def same_as(self, other: "Policy") -> bool:
        """Whether they have the same components, whatever their parents."""
        return self._json == other._json

    def changed_from(self, other: "Policy") -> list[str]:
        """The names of the components in which they differ."""
        return sorted({name for name, _ in self._json.items() ^ other._json.items()})

    def to_data(self) -> dict[str, Any]:
        """As it is saved: the components by name, beside its format, id and parent."""
        head = {"format": POLICY_FORMAT, "id": self.id, "parent": self.parent}
        return head | {name: self[name] for name in self}

    def to_json(self, indent: int | None = None) -> str:
        return to_json(self.to_data(), indent=indent).decode()

    @classmethod
    def from_data(cls, saved: Mapping[str, Any]) -> "Policy":
        components = {name: value for name, value in saved.items() if name not in _RESERVED}
        is_old, parent = saved.get("format", 1) == 1, saved.get("parent")
        if is_old:  # it listed every component, also the empty ones
            components = {name: value for name, value in components.items() if value}
        policy = cls(**components)
        policy.parent = None if parent is None else str(parent)
        if is_old or saved.get("id") != policy.id:
            old_id = _format_1_id(components, policy.parent)
            policy.id = old_id if is_old or saved.get("id") == old_id else policy.id
        return policy

    @classmethod
    def from_json(cls, saved: str) -> "Policy":
        return cls.from_data(json.loads(saved))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        def validate(value: Any) -> Policy:
            if not isinstance(value, Policy | Mapping):
                raise ValueError("expected a policy")
            return value if isinstance(value, Policy) else cls.from_data(value)

        saving = core_schema.plain_serializer_function_ser_schema(cls.to_data)
        return core_schema.no_info_plain_validator_function(validate, serialization=saving)

    def _with(self, written: dict[str, bytes], parent: str | None) -> "Policy":
        if written == self._json and parent == self.parent:
            return self
        policy = Policy()
        policy._json, policy.parent = written, parent
        return policy


@dataclass(frozen=True)
class Proposal:
    """A policy that a comparator wants to put in the incumbent's place, and why.

    `added` and `removed` say in words what changes. `origin` names the kind of comparator.
    `notes` tell of edits that were left out, for the user and for the comparator's next round.
    One that `drops_originals` deletes what the user wrote, which being no worse does not justify.
    `targets` are the ids of the failed examples that it is for, in groups that failed alike.
    """

    policy: Policy
    diagnosis: str = ""
    added: tuple[Rule, ...] = ()
    removed: tuple[Rule, ...] = ()
    evidence: Tally | None = None
    origin: str = ""
    notes: tuple[str, ...] = ()
    drops_originals: bool = False
    targets: tuple[tuple[str, ...], ...] = ()

    @property
    def is_simpler(self) -> bool:
        return len(self.removed) > len(self.added) and not self.drops_originals

    def from_comparison(self, comparison: str) -> "Proposal":
        """The same proposal, with its new rules noting where they came from."""
        new = {rule: rule.model_copy(update={"comparison": comparison}) for rule in self.added}
        playbook = tuple(new.get(rule, rule) for rule in self.policy.playbook)
        policy = (
            self.policy.but(playbook=playbook) if playbook != self.policy.playbook else self.policy
        )
        return replace(self, policy=policy, added=tuple(new.values()))


def _encoded(components: Mapping[str, Any]) -> dict[str, bytes]:
    written = {}
    for name, value in sorted(components.items()):
        if name in _RESERVED:
            raise InputError(f"a component cannot be named {name!r}. Choose another name.")
        try:
            if value is not None:
                written[name] = to_json(value, exclude_none=True)
        except PydanticSerializationError as error:
            raise InputError(f"the component {name!r} must be JSON data: {error}") from None
    return written


@lru_cache(maxsize=64)
def _decoded(component: Component[T], written: bytes) -> T:
    try:
        return component.type.validate_json(written)
    except ValidationError as error:
        raise invalid("the policy", error, under=(component.name,)) from None


# Format 1 had these fields for components. Its id hashed them in this order, without any part
# that had its default. A policy from then keeps that id for as long as it is not changed.
_FIELDS_1 = ["playbook", "program", "answered", "shortlist", "shortlist_size", "instructions"]
_FIELDS_1 += ["tools", "demos", "shots", "adapter", "supervisor"]
_DEFAULTS_1 = {"inverse": False, "field": "*", "part": "query", "backwards": False, "weight": 1}
_DEFAULTS_1 |= {"steps": [], "indicators": False, "long": 200, "keep": 3000, "window": 3}
_DEFAULTS_1 |= {"interval": 8, "hints": 2}


def _format_1_id(components: Mapping[str, Any], parent: str | None) -> str:
    def without_defaults(value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            return [without_defaults(item) for item in value]
        if not isinstance(value, dict):
            return value
        defaults = dict(_DEFAULTS_1)
        if key in ("recipe", "source"):
            defaults["tool"] = value.get("tool")
            if value.get("tool") == "amount":  # its field had no default
                del defaults["field"]
        return {k: without_defaults(v, k) for k, v in value.items() if v != defaults.get(k)}

    fields = dict.fromkeys(_FIELDS_1) | dict(components) | {"parent": parent}
    return digest([to_json(without_defaults(fields))])[:12]
