"""What the commands that read and fill the store call and print."""

import shlex
from itertools import chain
from pathlib import Path
from typing import Any

import avatar_engine as api
from avatar_engine.cli import output
from avatar_engine.core.errors import InputError
from avatar_engine.core.record import WATCHING
from avatar_engine.report import views
from avatar_engine.report.terminal import plain

_TRAFFIC = """
SELECT status, count(*) AS trajectories, count(score) AS scored, avg(score) AS score
FROM trajectories WHERE run_id = ? GROUP BY status ORDER BY trajectories DESC
"""


def query(
    sql: str | None, arguments: list[str] | None, out: Path | None, store: Path | None, json: bool
) -> None:
    from avatar_engine.store.reader import named_queries

    if sql is None:
        rows = [{"query": each.usage, "gives": each.job} for each in named_queries().values()]
    elif out is None:
        rows = api.open_store(store).query(sql, arguments or ())
    else:
        count = api.open_store(store).save(out, sql, arguments or ())
        return _say(f"Wrote {count:,} rows to {out}.", {"file": str(out), "rows": count}, json)
    output.show_json(rows) if json else output.show(views.rows(rows))


def show(what: str | None, store: Path | None, json: bool) -> None:
    from avatar_engine.optimizer.run_folder import RunFolder
    from avatar_engine.store import trajectories

    value: Any
    if what is None:
        value = api.open_store(store).query("FROM runs ORDER BY started_at")
        view = views.runs(value)
    elif Path(what).is_dir() or Path(what).name != what:
        folder = RunFolder(what)
        value = folder.record()
        view = views.run(value, folder.policy())
    elif value := (opened := api.open_store(store)).run(what):
        view = views.run(value, opened.policy(value.policy_id))
        if value.job in WATCHING:
            view = chain(view, views.rows(opened.query(_TRAFFIC, [value.id])))
    elif value := opened.policy(what):
        view = views.playbook(value)
    elif what.isdecimal() and len(what) < 19 and (value := opened.trajectory(int(what))):
        view = views.stored_trajectory(*trajectories.read(opened.path, [int(what)]))
    else:
        raise InputError(
            f"{what} is not a run folder, nor the id of a run, policy or trajectory in "
            f"{opened.path}. `avatar show` lists the runs."
        )
    output.show_json(value) if json else output.show(view)


def report(run: str, out: Path | None, store: Path | None, json: bool) -> None:
    path = api.write_report(run, out, store=store)
    _say(f"Wrote {path}.", {"file": str(path)}, json)


def import_logs(paths: list[Path], store: Path | None, json: bool, **options: Any) -> None:
    found = api.import_logs(*paths, store=store, **options)
    lines = [
        f"{row['file']}: {row['trajectories']:,} trajectories, {row['successes']:,} successes, "
        f"{'stored' if row['new'] else 'already stored'} as {row['run_id']}"
        for row in found
    ]
    where = f" --store {shlex.quote(str(store))}" if store else ""
    task, run = shlex.quote(str(found[-1]["task"])), found[-1]["run_id"]
    then = (f"diagnose {task}", f"query failures {run}", f"report {run}")
    _say("\n".join([*lines, "\nNext:", *(f"  avatar {each}{where}" for each in then)]), found, json)


def diagnose(runs: list[str] | None, json: bool, **options: Any) -> None:
    from avatar_engine.report import results

    with output.kept_clean():
        result = api.diagnose(*runs or (), **options)
    output.show_json(result) if json else output.show(results.diagnosis(result))


def prune(
    runs: list[str] | None, older_than: float | None, yes: bool, store: Path | None, json: bool
) -> None:
    found = api.open_store(store).prune(*runs or (), older_than=older_than, dry_run=not yes)
    if found and not json:
        output.show(views.rows(found))
    said = "These are deleted." if yes else "Nothing is deleted yet. To delete these, add --yes."
    _say(said if found else "No run is that old.", {"deleted": yes, "runs": found}, json)


def _say(text: str, value: object, json: bool) -> None:
    output.show_json(value) if json else output.show([plain(text)])
