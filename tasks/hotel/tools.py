"""Each episode gets a new `Environment`. Its public methods with docstrings are the tools.

The guest's later turns are in the column `user_turns`. To have a model play the guest instead,
describe them in a column `user_brief`, and add --user-model. The rows are model-written.

Nothing tells the agent to look a booking up before changing it. It can learn that from the
feedback.
"""

import csv
from datetime import date
from pathlib import Path

from avatar_engine import Example, Trajectory

__include__ = ["bookings.csv"]  # what `avatar export` puts into a bundle beside this file


def _bookings() -> dict[str, dict[str, str]]:
    with Path(__file__).with_name("bookings.csv").open(encoding="utf-8") as file:
        return {row["booking"]: row for row in csv.DictReader(file)}


class Environment:
    def __init__(self, example: Example) -> None:
        self.row = example.meta  # the agent never sees it
        self.bookings = _bookings()

    def get_booking(self, booking: str) -> dict[str, str]:
        """A booking's guest, arrival, fare and status."""
        if booking.upper() not in self.bookings:
            raise LookupError(f"there is no booking {booking}; ask the guest for its number")
        return self.bookings[booking.upper()]

    def move_booking(self, booking: str, arrival: date) -> str:
        """Change the day on which the guest arrives."""
        self.get_booking(booking)["arrival"] = arrival.isoformat()
        return "Moved."

    def cancel_booking(self, booking: str) -> str:
        """Cancel a booking. That cannot be undone."""
        self.get_booking(booking)["status"] = "cancelled"
        return "Cancelled."

    def score(self, trajectory: Trajectory) -> tuple[float, str]:
        """From the end state: the row's booking is as the row says, and no other has changed."""
        wanted = _bookings()
        wanted[self.row["booking"]] |= {name: self.row[name] for name in ("arrival", "status")}
        if wrong := [number for number in wanted if self.bookings[number] != wanted[number]]:
            return 0, f"booking {wrong[0]} is not as the guest and the hotel's rules require"
        tools = [step.tool for step in trajectory.steps if not step.error]
        if tools and tools[0] != "get_booking":
            return 0.5, "look a booking up before you change it"
        return 1, ""
