"""Dividing examples into splits, and checking them."""

from collections.abc import Mapping, Sequence

from avatar_engine.core import choices
from avatar_engine.core.data import digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.limits import check_length
from avatar_engine.core.numbers import only_number
from avatar_engine.core.queries import as_typed, units
from avatar_engine.data.own_code import UserMetric
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.nodes import Nodes

Located = tuple[str, Example]
"""An example, with where it came from."""


def divide(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Take a share of the units by a hash of their queries, so that row order does not matter."""
    pairs = list(zip(units(examples).tolist(), examples, strict=True))
    ordered = sorted(pairs, key=lambda pair: digest([as_typed(pair[1])]))
    order = list(dict.fromkeys(unit for unit, _ in ordered))
    taken = set(order[: max(1, round(share * len(order)))])
    return (
        [example for unit, example in pairs if unit in taken],
        [example for unit, example in pairs if unit not in taken],
    )


def apart(examples: Sequence[Example], *others: Sequence[Example]) -> list[Example]:
    """Without those that share a query or a group with the `others`."""
    numbers = units([*examples, *(example for split in others for example in split)]).tolist()
    taken = set(numbers[len(examples) :])
    return [e for e, unit in zip(examples, numbers, strict=False) if unit not in taken]


def check(
    splits: Mapping[str, Sequence[Located]],
    nodes: Nodes | None,
    metric: str | UserMetric | None,
    on_answers: bool | None,
) -> None:
    if on_answers is False and nodes is None:
        raise InputError(
            "this task ranks nodes, but has no knowledge base. Give it one, or give each "
            "example an answer and use a metric such as exact_match."
        )
    for split, examples in splits.items():
        ids: dict[str, str] = {}
        for where, example in examples:
            if (first := ids.setdefault(example.id, where)) is not where:
                raise InputError(
                    f"{where}: the id {example.id!r} is already used at {first}. "
                    "Give each query its own id."
                )
            check_length(example, f"{where}: ")
            if not all(example.grades.get(node, 1) > 0 for node in example.answer_ids):
                raise InputError(f"{where}: a grade must be above 0. Leave out the other nodes.")
            if on_answers and not callable(metric):
                _check_answer(where, example, metric)
            found_by_answer = split == "train" and splits.get("val") and example.answer
            if on_answers is False and not example.answer_ids and not found_by_answer:
                raise InputError(f"{where}: answer_ids must list at least one node's id.")
            for answer in example.answer_ids if nodes else ():
                if nodes and answer not in nodes:
                    raise InputError(
                        f"{where}: the answer id {answer!r} is not the id of any node."
                        f"{suggest(answer, nodes.ids[:50_000])} Correct it or add the node."
                    )
                if nodes and not nodes.is_candidate(nodes.position(answer)):
                    raise InputError(
                        f"{where}: the answer {answer!r} is of a type that is not among the "
                        "candidates. Add its type to them, or remove the answer."
                    )


def _check_answer(where: str, example: Example, metric: str | None) -> None:
    if not example.answer:
        raise InputError(f"{where}: the answer is empty. Fill it in or remove the row.")
    if metric == "numeric" and only_number(example.answer) is None:
        raise InputError(
            f"{where}: the metric is numeric, but {example.answer[:60]!r} is not a plain number. "
            "Write it like 1234.5, with no unit, or use the metric exact_match."
        )
    if metric == "choice" and not choices.letter(example.answer, choices.options(example.prompt)):
        raise InputError(
            f"{where}: the answer {example.answer[:60]!r} is neither the letter nor the text of "
            "one of the options."
        )


def asks_for_answers(
    kb: KnowledgeBase | None, examples: Sequence[Example], held_out: Sequence[Example]
) -> bool | None:
    """None if the examples would do for either kind of metric."""
    if kb is None:
        return any(e.answer for e in examples) or not any(e.answer_ids for e in examples)
    if all(e.answer for e in examples):
        return None if all(e.answer_ids for e in held_out or examples) else True
    return not any(e.answer_ids for e in examples)
