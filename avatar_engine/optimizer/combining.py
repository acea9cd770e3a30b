"""Making one proposal of several that each fix too little to pass the gate alone."""

from collections.abc import Iterator, Sequence
from typing import Any

from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Comparison

COMBINED = "combined"


class _ConflictError(Exception):
    """Two changes are to the same thing."""


def combined(
    incumbent: Policy, refused: Sequence[tuple[Proposal, Comparison]]
) -> Iterator[Proposal]:
    """Of those that did no worse on validation, and each fixed a query that no other did."""
    policy, parts, fixed = incumbent, dict[str, Proposal](), list[tuple[str, ...]]()
    for proposal, comparison in refused:
        verdict, trial = comparison.verdict, comparison.trial
        if not (trial and verdict.examples and verdict.after >= verdict.before):
            continue
        try:
            both = _merged(*map(_components, (incumbent, policy, proposal.policy)))
        except _ConflictError:
            continue
        merged = incumbent.but(**dict.fromkeys(incumbent) | both)
        is_new = not (merged.same_as(policy) or (parts and merged.same_as(proposal.policy)))
        if is_new and set(trial.fixed).difference(*fixed):
            policy, parts[comparison.id] = merged, proposal
            fixed.append(trial.fixed)
    if len(parts) > 1:
        yield Proposal(
            policy,
            f"The proposals {', '.join(parts)} fixed different queries.",
            added=tuple(dict.fromkeys(rule for part in parts.values() for rule in part.added)),
            removed=tuple(dict.fromkeys(rule for part in parts.values() for rule in part.removed)),
            origin=COMBINED,
            drops_originals=any(part.drops_originals for part in parts.values()),
            targets=tuple(fixed),
        )


def _components(policy: Policy) -> dict[str, Any]:
    return {name: policy[name] for name in policy}


def _merged(old: Any, first: Any, second: Any) -> Any:
    """JSON data with two sets of changes. A list or a text takes what both add at its end."""
    if second in (old, first):
        return first
    if first == old:
        return second
    if isinstance(first, dict) and isinstance(second, dict) and isinstance(old, dict | None):
        keys = {**first, **second}
        sides = (old or {}, first, second)
        values = {key: _merged(*(side.get(key) for side in sides)) for key in keys}
        return {key: value for key, value in values.items() if value is not None}
    if isinstance(first, list) and isinstance(second, list) and isinstance(old, list | None):
        old = old or []
        added = [item for item in second if item not in old and item not in first]
        if {*map(_name, added)} & {*map(_name, first)} - {None}:
            raise _ConflictError
        return [item for item in first if item in second or item not in old] + added
    if all(isinstance(each, str) and each.startswith(str(old)) for each in (old, first, second)):
        return first + second.removeprefix(old)
    raise _ConflictError


def _name(item: Any) -> str | None:
    return str(item["name"]) if isinstance(item, dict) and "name" in item else None
