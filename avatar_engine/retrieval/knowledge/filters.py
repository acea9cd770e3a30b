"""Hard filters: the nodes that a caller's `where` allows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from avatar_engine.core.data import Array, encodable
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.measures import read_numbers
from avatar_engine.retrieval.knowledge.nodes import TEXT
from avatar_engine.retrieval.knowledge.units import unit_of

_COMPARISONS = {"$lt": np.less, "$lte": np.less_equal, "$gt": np.greater, "$gte": np.greater_equal}
_OPERATORS = (*_COMPARISONS, "$eq", "$ne", "$in", "$nin")
_SIGNS = {"<=": "$lte", ">=": "$gte", "!=": "$nin", "<": "$lt", ">": "$gt", "=": "$in"}
_WRITTEN = re.compile(rf"([^<>=!]+)({'|'.join(_SIGNS)})=?(.+)", re.DOTALL)
_MAX_VALUES = 10_000


def parse_filters(written: Sequence[str]) -> dict[str, dict[str, Any]]:
    """From texts such as "price<20". Values that one field should equal are alternatives."""
    where: dict[str, dict[str, Any]] = {}
    for each in written:
        if not (match := _WRITTEN.fullmatch(each)):
            raise InputError(
                f"--where takes a filter such as type=book or 'price<20', not {each!r}."
            )
        tests, operator, value = (
            where.setdefault(match[1].strip(), {}),
            _SIGNS[match[2]],
            match[3].strip(),
        )
        tests[operator] = value if operator in _COMPARISONS else [*tests.get(operator, ()), value]
    return where


def allowed(kb: KnowledgeBase, where: Mapping[str, Any]) -> Array:
    """A mask. Each key is `id`, `type`, `name`, a field or a relation, and all must hold."""
    mask = np.ones(len(kb.nodes), bool)
    for key, tests in where.items():
        if not isinstance(tests, Mapping):
            tests = {"$in" if isinstance(tests, list | tuple) else "$eq": tests}
        for operator, given in tests.items():
            if operator in _COMPARISONS:
                mask &= _COMPARISONS[operator](_numbers(kb, key), _number(kb, key, given))
            elif operator in _OPERATORS:
                values = list(given) if isinstance(given, list | tuple) else [given]
                mask &= _equal(kb, key, values) == (operator in ("$eq", "$in"))
            else:
                raise InputError(f"where: {operator!r} is none of {', '.join(_OPERATORS)}.")
    return mask


def _numbers(kb: KnowledgeBase, field: str) -> Array:
    if field not in (fields := kb.measures.fields):
        known = f"These are: {', '.join(fields)}." if fields else "The nodes have none."
        raise InputError(f"where: {field!r} is no field of numbers or dates. {known}")
    return fields[field].values


def _number(kb: KnowledgeBase, field: str, given: object) -> float:
    """In the field's own unit."""
    (values, label), own = read_numbers([str(given)]), kb.measures.unit(field)
    if not len(values):
        raise InputError(
            f"where: {field} is compared with {str(given)[:40]!r}, which is no number."
        )
    if not (own and (unit := unit_of(label))):
        return float(values[0])
    if unit.dimension != own.dimension:
        raise InputError(f"where: {str(given)[:40]!r} is not in a unit of {field}.")
    return float(values[0] * (unit.size / own.size))


def _equal(kb: KnowledgeBase, key: str, values: Sequence[object]) -> Array:
    """Text is compared without regard to case. A relation's value is a node's id or name."""
    nodes = kb.nodes
    if len(values) > _MAX_VALUES or not all(isinstance(v, str | int | float) for v in values):
        raise InputError(
            f"where: give {key} a text or a number, or a list of up to {_MAX_VALUES:,}."
        )
    if key in kb.measures.fields:
        return np.isin(_numbers(kb, key), [_number(kb, key, value) for value in values])
    texts = [encodable(str(value)) for value in values]
    if key == "type":
        if unknown := [name for name in texts if name not in nodes.type_names]:
            hint = suggest(unknown[0], nodes.type_names)
            raise InputError(f"where: no node has the type {unknown[0]!r}.{hint}")
        return np.isin(nodes.types, [*map(nodes.type_names.index, texts)])
    if key == "id":
        return np.isin(np.arange(len(nodes)), [nodes.position(i) for i in texts if i in nodes])
    if column := {"name": nodes.names, **nodes.fields}.get(key):
        wanted = pc.utf8_lower(pa.array(texts, TEXT))
        return pc.is_in(pc.utf8_lower(column.array), wanted).to_numpy(zero_copy_only=False)
    if key not in kb.relations:
        hint = suggest(key, ["id", "type", "name", *nodes.fields, *kb.relations])
        raise InputError(f"where: the nodes have no field or relation {key!r}.{hint}")
    hops, mask = kb.graph.hops, np.zeros(len(nodes), bool)
    is_one_way = any(hop.inverse for hop in hops if hop.relation == key)
    back = [n for n, hop in enumerate(hops) if (hop.relation, hop.inverse) == (key, is_one_way)]
    for name in texts:
        for target in [nodes.position(name)] if name in nodes else kb.linker.called(name):
            labels, sources = kb.graph.around(target)
            mask[sources[np.isin(labels, back)]] = True
    return mask
