"""The metric `json_schema`: an answer that is a JSON object, with a score for each field."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.matching import fields, same_value
from avatar_engine.core.tokens import shorten

_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")
"""Those that need no further package, so that a score is the same on every machine."""
_WHOLE = "the object"


class Scored(NamedTuple):
    score: float
    feedback: str | None
    parts: dict[str, float]


class FieldScorer:
    """The fields are the schema's `properties`. Its `$ref`s can only point into itself."""

    def __init__(self, schema: Any) -> None:
        """`schema` is a JSON schema, or a pydantic model."""
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise InputError("the metric json_schema needs json_schema: a schema of an object.")
        self.text = json.dumps(schema, ensure_ascii=False, default=str)
        schema = json.loads(self.text)
        try:
            kind = validators.validator_for(schema, Draft202012Validator)
            kind.check_schema(schema)
            root = Resource.from_contents(schema, DRAFT202012)
            resolver = Registry().resolver_with_root(root)  # which retrieves nothing
            _check_references(root, resolver)
            self.names = list(dict.fromkeys(_properties(schema, resolver)))
        except SchemaError as error:
            raise InputError(f"json_schema is not valid: {shorten(error.message, 300)}.") from None
        except Unresolvable as error:
            raise InputError(
                f"json_schema refers to {error.ref!r}, which is not in it. Nothing is fetched: "
                "copy that part under $defs."
            ) from None
        except (RecursionError, TypeError, AttributeError) as error:
            raise InputError(f"json_schema is not valid: {shorten(str(error), 300)}.") from None
        if not self.names:
            raise InputError("json_schema has no properties, so there is no field to score.")
        self._validator = kind(schema, registry=Registry(), format_checker=FormatChecker(_FORMATS))

    def check(self, example: Example) -> None:
        """A right answer that the schema refuses could never be given."""
        for right in example.answers:
            if (wanted := fields(right)) is None:
                raise InputError(f"the answer {right[:60]!r} is not a JSON object.")
            for name, problem in self._invalid(wanted).items():
                if wanted.get(name) is not None:
                    raise InputError(f"the answer does not fit json_schema: {name}: {problem}.")

    def __call__(self, example: Example, answer: str) -> Scored:
        """The share of the fields that are valid, and as in the right answer if there is one.

        A fault of the object as a whole, such as a field too many, counts as one more wrong field.
        """
        if (given := fields(answer)) is None:
            return Scored(0.0, "The answer is not a JSON object.", dict.fromkeys(self.names, 0.0))
        invalid = self._invalid(given)
        rights = [fields(right) or {} for right in example.answers] or [{}]
        wrong = min((self._differing(given, right) | invalid for right in rights), key=len)
        parts = {name: float(name not in wrong) for name in self.names}
        listed = "; ".join(f"{name} ({problem})" for name, problem in wrong.items())
        score = sum(parts.values()) / (len(parts) + (_WHOLE in wrong))
        return Scored(score, f"Wrong fields: {listed}." if wrong else None, parts)

    def _differing(self, given: Mapping[str, Any], right: Mapping[str, Any]) -> dict[str, str]:
        """A field that the right answer leaves out may have any valid value. Null means none."""
        return {
            name: "not the expected value" if name in given else "missing"
            for name in self.names
            if name in right and not same_value(given.get(name), right[name])
        }

    def _invalid(self, given: Mapping[str, Any]) -> dict[str, str]:
        found: dict[str, str] = {}
        try:
            errors = list(self._validator.iter_errors(given))
        except RecursionError:
            return dict.fromkeys(self.names, "nested too deeply")
        for error in errors:
            names, problem = [_WHOLE], shorten(error.message, 150)
            if error.absolute_path:
                names = [str(error.absolute_path[0])]
            elif error.validator == "required":
                names, problem = [n for n in error.validator_value if n not in given], "missing"
            for name in names:
                found.setdefault(name if name in self.names else _WHOLE, problem)
        return found


def _check_references(resource: Resource[Any], resolver: Any) -> None:
    """Now, and not when some answer first leads to one."""
    resolver = resolver.in_subresource(resource)
    for keyword in ("$ref", "$dynamicRef") if isinstance(resource.contents, Mapping) else ():
        if keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for inner in resource.subresources():
        _check_references(inner, resolver)


def _properties(schema: Any, resolver: Any) -> Iterator[str]:
    if not isinstance(schema, Mapping):
        return
    yield from schema.get("properties", ())
    for part in schema.get("allOf", ()):
        yield from _properties(part, resolver)
    if "$ref" in schema:
        target = resolver.lookup(schema["$ref"])
        yield from _properties(target.contents, target.resolver)
