"""A JSON schema in the form that servers enforce under `strict`, and the way back for the reply.

That form has no optional property and no object with free keys. So an optional property may be
null, and an object with free keys is written as a string of JSON.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]


def strict(schema: Schema) -> Schema:
    if _has_free_keys(schema):
        return {"type": "string", "description": "A JSON object, written as a string."}
    if "items" in schema:
        return {**schema, "items": strict(schema["items"])}
    if "properties" not in schema:
        return schema
    properties = {name: strict(inner) for name, inner in schema["properties"].items()}
    for name in properties.keys() - set(schema.get("required", ())):
        properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    closed = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {**schema, **closed}


def hint(schema: Schema) -> str:
    """What to add to the prompt, since most servers do not show the schema to the model."""
    properties = schema.get("properties", {}).items()
    names = [name for name, inner in properties if _has_free_keys(inner.get("items", inner))]
    if not names:
        return ""
    return f"\n\nUnder {' and '.join(names)}, write each JSON object as a string of JSON."


def restored(text: str, schema: Schema) -> str:
    """A reply to the strict form of a schema, as a reply to the schema itself."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    plain = _restored(value, schema)
    return text if plain == value else json.dumps(plain, ensure_ascii=False)


def _restored(value: Any, schema: Schema) -> Any:
    if isinstance(value, str) and _has_free_keys(schema):
        with suppress(ValueError, RecursionError):
            return json.loads(value or "{}", strict=False)
    if isinstance(value, list):
        return [_restored(item, schema["items"]) for item in value] if "items" in schema else value
    if isinstance(value, dict) and "properties" in schema:
        return {
            name: _restored(item, schema["properties"].get(name, {}))
            for name, item in value.items()
            if item is not None
        }
    return value


def _has_free_keys(schema: Schema) -> bool:
    return schema.get("type") == "object" and "properties" not in schema
