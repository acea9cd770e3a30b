"""WorkBench (Styles et al., 2024) as an environment: an office's calendar, tasks and customers.

python benchmarks/workbench.py check FOLDER
python benchmarks/workbench.py run FOLDER --model SPEC [--base-url URL] [--episodes 10]

FOLDER has database.sqlite and the three splits. `check` replays each row's gold actions, and then
does nothing. `run` prints a model's episodes for a person to read. `load(FOLDER)` gives the task,
for `avatar.optimize`.
"""

import argparse
import json
import random
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import avatar_engine as avatar
from avatar_engine.data.environment import opened
from avatar_engine.models.budget import Budget
from avatar_engine.report.terminal import plain
from avatar_engine.runs.actors import ActorSource
from avatar_engine.runs.settings import for_use, models_for

Row = dict[str, Any]

IDS = {"events": "event_id", "tasks": "task_id", "customers": "customer_id"}
TOOLS = {
    "events": ["search_events", "create_event", "update_event", "delete_event"],
    "tasks": ["search_tasks", "create_task", "update_task", "delete_task"],
    "customers": ["search_customers", "add_customer", "update_customer", "delete_customer"],
}
CASE_COUNTS = ("status", "list_name", "board")
MOST_ROWS = 5


@cache
def table(database: Path, name: str) -> list[Row]:
    if name not in (*IDS, "directory"):
        raise ValueError(f"there is no table {name!r}")
    with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute(f"SELECT * FROM {name}")]


class Office:
    """An episode's own copy of its row's table. `load` makes a subclass with a `database`."""

    database: Path

    def __init__(self, example: avatar.Example) -> None:
        self._domain, self._expected = example.meta["domain"], example.meta["changes"]
        self._id = IDS[self._domain]
        self._start = {row[self._id]: row for row in table(self.database, self._domain)}
        self._rows = {key: dict(row) for key, row in self._start.items()}
        self._columns = [name for name in next(iter(self._start.values())) if name != self._id]
        self._new_ids = count(1 + max(map(int, self._start)))

    def tools(self) -> list[str]:
        return [*TOOLS[self._domain], "find_email_address"]

    def score(self, trajectory: avatar.Trajectory) -> tuple[bool, str]:
        missing, extra = list(self._expected), []
        for change in self.changes():
            same = [each for each in missing if _comparable(each) == _comparable(change)]
            if same:
                missing.remove(same[0])
            else:
                extra.append(change)
        problems = [f"Not done: {json.dumps(change)}" for change in missing]
        problems += [f"Not asked for: {json.dumps(change)}" for change in extra]
        return not problems, "\n".join(problems)

    def changes(self) -> Iterator[Row]:
        about = {"table": self._domain}
        for key, row in self._rows.items():
            if key not in self._start:
                values = {name: row[name] for name in self._columns if row[name] is not None}
                yield {"op": "insert", **about, "values": values}
            elif values := {n: v for n, v in row.items() if _differs(n, v, self._start[key][n])}:
                yield {"op": "update", **about, "id": key, "values": values}
        yield from ({"op": "delete", **about, "id": k} for k in self._start if k not in self._rows)

    def find_email_address(self, name: str) -> list[str]:
        """The email addresses of the colleagues with this first or last name."""
        addresses = (row["email_address"] for row in table(self.database, "directory"))
        return [each for each in addresses if all(part in each for part in name.lower().split())]

    def search_events(self, query: str = "", time_min: str = "", time_max: str = "") -> list[Row]:
        """Up to 5 events, earliest first, whose name or participant's email holds the query, and
        that start between the two times. Write times as YYYY-MM-DD HH:MM:SS."""
        found = [
            row
            for row in self._rows.values()
            if _holds(row["event_name"], query) or _holds(row["participant_email"], query)
            if _between(row["event_start"], time_min, time_max)
        ]
        return sorted(found, key=lambda row: row["event_start"])[:MOST_ROWS]

    def create_event(
        self, event_name: str, participant_email: str, event_start: str, duration: str
    ) -> str:
        """Add an event. It starts at YYYY-MM-DD HH:MM:SS, and its duration is in minutes."""
        return self._insert(
            event_name=event_name,
            participant_email=participant_email,
            event_start=event_start,
            duration=duration,
        )

    def update_event(self, event_id: str, field: str, new_value: str) -> str:
        """Set an event's event_name, participant_email, event_start or duration."""
        return self._update(event_id, field, new_value)

    def delete_event(self, event_id: str) -> str:
        """Delete an event."""
        return self._delete(event_id)

    def search_tasks(
        self,
        task_name: str = "",
        assigned_to_email: str = "",
        list_name: str = "",
        due_date: str = "",
        board: str = "",
    ) -> list[Row]:
        """The tasks whose fields hold all the given texts. Write the date as YYYY-MM-DD."""
        return self._matching(
            task_name=task_name,
            assigned_to_email=assigned_to_email,
            list_name=list_name,
            due_date=due_date,
            board=board,
        )

    def create_task(
        self, task_name: str, assigned_to_email: str, list_name: str, due_date: str, board: str
    ) -> str:
        """Add a task. The lists are Backlog, In Progress, In Review and Completed, and the boards
        are Front end, Back end and Design. Write the date as YYYY-MM-DD."""
        return self._insert(
            task_name=task_name,
            assigned_to_email=assigned_to_email,
            list_name=list_name,
            due_date=due_date,
            board=board,
        )

    def update_task(self, task_id: str, field: str, new_value: str) -> str:
        """Set a task's task_name, assigned_to_email, list_name, due_date or board."""
        return self._update(task_id, field, new_value)

    def delete_task(self, task_id: str) -> str:
        """Delete a task."""
        return self._delete(task_id)

    def search_customers(
        self,
        customer_name: str = "",
        customer_email: str = "",
        product_interest: str = "",
        status: str = "",
        assigned_to_email: str = "",
        last_contact_date_min: str = "",
        last_contact_date_max: str = "",
        follow_up_by_min: str = "",
        follow_up_by_max: str = "",
    ) -> list[Row]:
        """Up to 5 customers whose fields hold all the given texts, and whose dates are in the given
        ranges. Write dates as YYYY-MM-DD."""
        found = self._matching(
            customer_name=customer_name,
            customer_email=customer_email,
            product_interest=product_interest,
            status=status,
            assigned_to_email=assigned_to_email,
        )
        return [
            row
            for row in found
            if _between(row["last_contact_date"], last_contact_date_min, last_contact_date_max)
            if _between(row["follow_up_by"], follow_up_by_min, follow_up_by_max)
        ][:MOST_ROWS]

    def add_customer(self, customer_name: str, assigned_to_email: str, status: str) -> str:
        """Add a customer. The status is Lead, Qualified, Proposal, Won or Lost."""
        return self._insert(
            customer_name=customer_name, assigned_to_email=assigned_to_email, status=status
        )

    def update_customer(self, customer_id: str, field: str, new_value: str) -> str:
        """Set one field of a customer, such as status or assigned_to_email."""
        return self._update(customer_id, field, new_value)

    def delete_customer(self, customer_id: str) -> str:
        """Delete a customer."""
        return self._delete(customer_id)

    def _matching(self, **wanted: str) -> list[Row]:
        rows = self._rows.values()
        return [row for row in rows if all(_holds(row[n], text) for n, text in wanted.items())]

    def _insert(self, **values: str) -> str:
        key = f"{next(self._new_ids):08}"
        self._rows[key] = {self._id: key, **dict.fromkeys(self._columns), **values}
        return f"Added with the id {key}."

    def _update(self, key: str, field: str, value: str) -> str:
        if field not in self._columns:
            raise LookupError(f"there is no field {field!r}; use {', '.join(self._columns)}")
        self._rows[self._known(key)][field] = value
        return "Updated."

    def _delete(self, key: str) -> str:
        del self._rows[self._known(key)]
        return "Deleted."

    def _known(self, key: str) -> str:
        if key not in self._rows:
            raise LookupError(f"there is no {self._id} {key!r}; ids have eight digits")
        return key


def _holds(value: str | None, text: str) -> bool:
    return text.casefold() in (value or "").casefold()


def _between(moment: str | None, first: str, last: str) -> bool:
    """A bound that is only a date takes in the whole of that day."""
    moment, first, last = moment or "", first.replace("T", " "), last.replace("T", " ")
    return first <= moment and moment[: len(last)] <= last


def _folded(field: str, value: str | None) -> str | None:
    return value if field in CASE_COUNTS or value is None else value.casefold()


def _differs(field: str, first: str | None, second: str | None) -> bool:
    return _folded(field, first) != _folded(field, second)


def _comparable(change: Mapping[str, Any]) -> Row:
    values = {field: _folded(field, value) for field, value in change.get("values", {}).items()}
    return {**change, "values": values}


def load(folder: Path) -> avatar.Task:
    class Environment(Office):
        database = folder / "database.sqlite"

    # A row's `answer` spells out its gold actions, which no comparator may see.
    task = replace(avatar.load_task(folder), environment=Environment, metric=None)
    names = ("train", "val", "test")
    return replace(task, **{n: [replace(e, answer=None) for e in task.split(n)] for n in names})


def replayed(task: avatar.Task, example: avatar.Example, actions: Sequence[Row]) -> float | None:
    """The score after these calls, made through the tools that an agent would get."""
    with opened(task.environment, example, timeout=10) as world:
        for action in actions:
            world.tools[action["tool"]](action["arguments"], 10)
        return task.judge(example, world.score(avatar.Trajectory())).score


def check(task: avatar.Task) -> dict[str, set[str]]:
    """The ids of the rows on which each way of acting scores, and of those that need no change."""
    return {
        "gold": {e.id for e in task.examples if replayed(task, e, e.meta["actions"])},
        "nothing": {e.id for e in task.examples if replayed(task, e, [])},
        "unchanged": {e.id for e in task.examples if not e.meta["changes"]},
    }


def show_check(task: avatar.Task) -> None:
    found, rows = check(task), len(task.examples)
    for name, way in (("gold", "Replaying the gold actions"), ("nothing", "Doing nothing")):
        right = len(found[name])
        print(f"{way} scores {100 * right / rows:.1f}: {right} of {rows} rows.")
    same = found["nothing"] == found["unchanged"]
    print(f"Those are {'' if same else 'NOT '}the {len(found['unchanged'])} that need no change.")
    if not same or len(found["gold"]) < rows:
        raise SystemExit(1)


def show_episodes(task: avatar.Task, options: argparse.Namespace) -> None:
    made: list[Row] = []

    class Watched(task.environment):
        def close(self) -> None:
            made[:] = self.changes()

    task = replace(task, environment=Watched)
    given = {name: getattr(options, name) for name in ("model", "base_url", "max_steps")}
    settings, scores = for_use(options.config, given), []
    rows = task.split(options.split)
    examples = random.Random(options.seed).sample(rows, min(options.episodes, len(rows)))
    with closing(models_for(settings, Budget())) as models:
        actor = ActorSource.of("agent").for_task(task, settings, models)
        policy = actor.initial_policy(task)
        for example in examples:
            [(_, trajectory)] = actor.run_many(policy, [example], scored=True)
            scores.append((trajectory := task.judge(example, trajectory)).score)
            lines = [f"=== {example.id}", *_transcript(trajectory.messages)]
            lines += [f"expected: {json.dumps(example.meta['changes'])}"]
            lines += [f"actual:   {json.dumps(made)}"]
            lines += [f"score: {trajectory.score} ({trajectory.error or trajectory.status})\n"]
            print(plain("\n".join(lines)).plain, flush=True)
    known = [score for score in scores if score is not None]
    print(f"{sum(known):g} of {len(known)} right; {len(scores) - len(known)} not scored.")


def _transcript(messages: Sequence[avatar.Message]) -> Iterator[str]:
    for message in messages:
        if message.text:
            yield f"{message.role}: {message.text}"
        for call in message.calls:
            yield f"call: {call.name} {call.raw or json.dumps(call.arguments)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check").add_argument("folder", type=Path)
    run = commands.add_parser("run")
    run.add_argument("folder", type=Path)
    run.add_argument("--model", required=True)
    run.add_argument("--base-url")
    run.add_argument("--config", help="a TOML file of settings")
    run.add_argument("--episodes", type=int, default=10)
    run.add_argument("--split", default="val")
    run.add_argument("--seed", type=int, default=0)
    run.add_argument("--max-steps", type=int, default=20)
    options = parser.parse_args()
    try:
        if options.command == "check":
            show_check(load(options.folder))
        else:
            show_episodes(load(options.folder), options)
    except avatar.AvatarError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
