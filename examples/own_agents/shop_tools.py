"""What the example agents share: the tools and the prompt for the ready task `shop`."""

import csv
import os
from pathlib import Path

MODEL = os.environ.get("MODEL", "gpt-4.1-mini")
SYSTEM = (
    "You answer questions about a shop's orders. Look everything up with the tools. "
    "Reply with the answer alone."
)

with (Path(__file__).parents[2] / "tasks/shop/orders.csv").open(encoding="utf-8") as file:
    ORDERS = {row["order"]: row for row in csv.DictReader(file)}


def list_orders(name: str) -> str:
    """The ids of a customer's orders.

    Args:
        name: The customer's full name.
    """
    found = [id for id, row in ORDERS.items() if row["name"].casefold() == name.casefold()]
    return ", ".join(found) or f"Error: no customer is called {name}."


def get_order(order: str) -> str:
    """The details of an order.

    Args:
        order: An id such as A101.
    """
    if order not in ORDERS:
        return f"Error: there is no order {order}."
    return ", ".join(f"{key} {ORDERS[order][key]}" for key in ("name", "item", "amount", "status"))
