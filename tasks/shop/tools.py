"""Each public function with type hints and a docstring is a tool. `metric` scores the answers.

The docstrings leave two things for an agent to learn: amounts are in cents, and a cancelled order
counts for nothing.
"""

import csv
from pathlib import Path

from avatar_engine import Example

__include__ = ["orders.csv"]  # what `avatar export` puts into a bundle beside this file

with Path(__file__).with_name("orders.csv").open(encoding="utf-8") as _file:
    _ORDERS = {row["order"]: row for row in csv.DictReader(_file)}


def find_customer(name: str) -> str:
    """A customer's id."""
    for row in _ORDERS.values():
        if row["name"].casefold() == name.casefold():
            return row["customer"]
    raise LookupError(f"no customer is called {name}; give the full name")


def list_orders(customer: str) -> list[str]:
    """A customer's orders."""
    if found := [order for order, row in _ORDERS.items() if row["customer"] == customer]:
        return found
    raise LookupError(f"{customer} is not a customer id; ids look like C1")


async def get_order(order: str) -> dict[str, str]:
    """The details of an order."""
    return {key: _ORDERS[order][key] for key in ("name", "item", "amount", "status")}


def metric(example: Example, answer: str) -> tuple[bool, str]:
    """Return a score from 0 to 1. The feedback is optional, and the comparator reads it."""
    given, right = answer.strip(" $.").casefold(), str(example.answer).casefold()
    if given.isdecimal() and given == right.replace(".", "") != right:
        return False, "that amount is in cents; give dollars, like 12.50"
    return given == right, ""
