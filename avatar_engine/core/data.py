"""The base of everything that is saved as JSON, and content hashes."""

import base64
import dataclasses
import hashlib
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel

Array = NDArray[Any]
_SURROGATE = re.compile("[\ud800-\udfff]")


class Data(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Immutable, hashable and validated."""


def encodable(text: str) -> str:
    """Without the lone surrogates that JSON escapes can give, and that UTF-8 cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def csv_safe(text: str) -> str:
    """For CSV. A spreadsheet would run text that starts like a formula, but not after a quote."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def jsonable(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return jsonable(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    """A hash of a sequence, in which the boundaries between the parts count."""
    state = hashlib.sha256()
    for part in parts:
        raw = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        state.update(memoryview(raw).nbytes.to_bytes(8, "little"))
        state.update(raw)
    return state.hexdigest()[:32]
