"""What each command calls and prints."""

import logging
import shlex
from pathlib import Path
from typing import Any

import avatar_engine as api
from avatar_engine.cli import output
from avatar_engine.core.errors import InputError
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.report import views
from avatar_engine.report.terminal import Watcher, plain

log = logging.getLogger(__name__)

_RULES_SHOWN = 10
_NODES_SHOWN = 5


def optimize(
    source: str, out: Path | None, store: Path | None, json: bool, **settings: Any
) -> None:
    run = api.optimize(source, out=out, store=store, **settings)
    if json:
        output.show_json(run.record)
        return
    output.show(
        [""],
        views.playbook(run.policy, _RULES_SHOWN),
        views.outcome(run.record),
        views.next_steps(str(run.path), source, run.record.task.sample, store),
    )


def bench(task: str, runs: list[Path], split: str | None, model: str | None, json: bool) -> None:
    result = api.bench(task, *runs, split=split, embedding_model=model)
    output.show_json(result) if json else output.show(views.bench(result))


def ask(
    run: Path, query: str | None, file: Path | None, k: int | None, explain: bool, json: bool
) -> None:
    from avatar_engine.actors.program.actor import RANKED
    from avatar_engine.task.folder import read_queries

    if (query is None) == (file is None):
        raise InputError("give either a query or --input FILE.")
    with Watcher(True).bars():
        actor = api.load_actor(run)
        if file is not None:
            examples = read_queries(file, actor.inputs)
            for example, done in zip(
                examples, actor.ask_many(examples, k=k or RANKED), strict=True
            ):
                output.show_json({"id": example.id, **_reply(done, explain)})
            return
        done = actor.ask(query or "", k=k or (RANKED if json else _NODES_SHOWN))
    if not done.steps:
        log.warning("Nothing matched this query, so the order of these nodes means nothing.")
    if json:
        output.show_json({"query": query, **_reply(done, explain)})
        return
    nodes = [actor.kb.nodes[actor.kb.nodes.position(node)] for node in done.ids]
    rows = ((rank, n.name or n.text[:80], n.type, n.id) for rank, n in enumerate(nodes, 1))
    output.show([views.table(["", "name", "type", "id"], rows, right=[0])])
    for node, title in zip(nodes, ("Why {} won", "And {}, next") if explain else (), strict=False):
        output.show([plain("\n" + title.format(node.name or node.id), "bold")])
        output.show(views.steps(actor.explain(done.query, node.id), actor.policy))


def query(sql: str, store: Path | None, json: bool) -> None:
    rows = api.open_store(store).query(sql)
    output.show_json(rows) if json else output.show(views.rows(rows))


def show(what: str | None, path: Path | None, json: bool) -> None:
    from avatar_engine.runs.folder import RunFolder

    value: Any
    if what is None:
        value = api.open_store(path).query("FROM runs ORDER BY started_at")
        view = views.runs(value)
    elif Path(what).is_dir() or Path(what).name != what:
        folder = RunFolder(what)
        value = folder.record()
        view = views.run(value, folder.policy())
    elif value := (store := api.open_store(path)).run(what):
        view = views.run(value, store.policy(value.policy_id))
    elif value := store.policy(what):
        view = views.playbook(value)
    elif what.isdecimal() and len(what) < 19 and (value := store.trajectory(int(what))):
        view = views.trajectory(value)
    else:
        raise InputError(
            f"{what} is not a run folder, nor the id of a run, policy or trajectory in "
            f"{store.path}. `avatar show` lists the runs."
        )
    output.show_json(value) if json else output.show(view)


def init(folder: Path, json: bool) -> None:
    from avatar_engine.task.ready import copy_starter

    files = copy_starter(folder)
    said = f"Wrote {', '.join(files)} to {folder}. Put your own rows in them, or try it as it is:"
    _wrote(folder, said, {"files": files}, json)


def synth(
    source: str, out: Path | None, queries: int, seed: int, synonyms: str | None, json: bool
) -> None:
    from avatar_engine.api import tasks

    out = out or Path(f"{Path(source).resolve().name}-synth")
    counts = tasks.synth(source, out, queries, seed, synonyms)
    sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    hint = "If they read badly, give the wording under [synth] in task.toml. Otherwise:"
    _wrote(out, f"Wrote {sizes} synthetic queries to {out}.\n{hint}", counts, json)


def _wrote(folder: Path, said: str, details: dict[str, Any], json: bool) -> None:
    if json:
        output.show_json({"folder": str(folder), **details})
    else:
        output.show([plain(f"{said}\n  avatar optimize {shlex.quote(str(folder))}")])


def _reply(done: Trajectory, explain: bool) -> dict[str, Any]:
    reply = {"ids": done.ids, "answer": done.answer, "tool_calls": done.tool_calls}
    return reply | {"steps": done.steps} if explain else reply
