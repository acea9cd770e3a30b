"""What each command calls and prints."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from rich import filesize
from rich.table import Table

import avatar_engine as api
from avatar_engine.cli import output
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.images import is_image
from avatar_engine.core.record import WATCHING
from avatar_engine.core.trajectory import NO_MATCH, RANKED, UNSCORED, Trajectory
from avatar_engine.report import views
from avatar_engine.report.terminal import Watcher, plain

log = logging.getLogger(__name__)

_RULES_SHOWN = 10
_NODES_SHOWN = 5


def optimize(
    task: str, out: Path | None, store: Path | None, dry_run: bool, json: bool, **settings: Any
) -> None:
    if dry_run:
        return _estimate(task, settings, False, json)
    with output.kept_clean():
        run = api.optimize(task, out=out, store=store, **settings)
    _show_run(run, task, store, json)


def evolve(
    task: str, out: Path | None, store: Path | None, dry_run: bool, json: bool, **options: Any
) -> None:
    reward, settings = options.pop("reward"), _for_training(options)
    if dry_run:
        return _estimate(task, settings, True, json)
    with output.kept_clean():
        run = api.evolve(task, out=out, store=store, reward=reward, **settings)
    _show_run(run, task, store, json)


def distill(run: Path, export: Path | None, json: bool, **options: Any) -> None:
    if export is None:
        return _go_on(api.distill, run, _for_training(options), json)
    from avatar_engine.runs import students

    task, store = options.pop("task"), options.pop("store")
    if unused := [
        name for name, value in options.items() if value is not None and value is not False
    ]:
        raise InputError(f"--export trains nothing. Remove --{unused[0].replace('_', '-')}.")
    with output.kept_clean():
        sizes = students.export_dataset(run, export, task, store)
    message = ", ".join(f"{size:,} rows to {export / name}.jsonl" for name, size in sizes.items())
    output.show_json(sizes) if json else output.show([plain(f"Wrote {message}.")])


def rl(run: Path, json: bool, **options: Any) -> None:
    _go_on(api.rl, run, _for_training(options), json)


def resume(run: Path, json: bool, **settings: Any) -> None:
    _go_on(api.resume, run, settings, json)


def bench(
    task: str, runs: list[Path] | None, baselines: str | None, json: bool, **settings: Any
) -> None:
    from avatar_engine.report import results

    names = [name.strip() for name in baselines.split(",")] if baselines else None
    with output.kept_clean():
        result = api.bench(task, *runs or (), baselines=names, **settings)
    output.show_json(result) if json else output.show(results.bench(result))
    if result.error:
        raise AvatarError(result.error)


def ask(
    run: Path,
    query: str | None,
    field: list[str] | None,
    image: Path | None,
    input: Path | None,
    k: int | None,
    where: list[str] | None,
    explain: bool,
    json: bool,
    **settings: Any,
) -> None:
    from avatar_engine.data.choices import OPTIONS, as_options
    from avatar_engine.retrieval.knowledge.filters import parse_filters

    filters = parse_filters(where or ())
    if (query is None and not field and image is None) == (input is None):
        raise InputError("give either a query, which may be an --image, or --input FILE.")
    if query and is_image(query) and os.path.isfile(query):  # noqa: PTH113 - it may be any text
        raise InputError(f"{query} is an image. To ask with it, put --image before it.")
    if wrong := [item for item in field or () if "=" not in item]:
        raise InputError(f"--field takes NAME=TEXT, not {wrong[0]!r}.")
    with Watcher(True).bars(), output.kept_clean() as results:
        actor = api.load_actor(run, **settings)
        if input is not None:
            _ask_file(actor, input, k or RANKED, filters, explain, results)
            return
        inputs = dict(item.split("=", 1) for item in field or ())
        if OPTIONS in inputs:
            inputs[OPTIONS] = as_options(inputs[OPTIONS])
        trajectory = actor.ask(
            query or "",
            k=k or (RANKED if json else _NODES_SHOWN),
            inputs=inputs,
            where=filters,
            image=image,
        )
    _show_answer(actor, query, image, trajectory, explain, json)


def doctor(config: Path | None, json: bool, **settings: Any) -> None:
    from avatar_engine.runs.doctor import doctor

    found: list[dict[str, Any]] = []
    for subject, check in doctor(config, **settings):
        if not json:
            new = not found or found[-1]["subject"] != subject
            output.show([plain(subject, "bold")] if new else [], views.check(check))
        found.append({"subject": subject, **check.model_dump()})
    failed = [check["name"] for check in found if check["status"] == "failed"]
    if json:
        output.show_json({"ok": not failed, "checks": found})
    if failed:
        raise AvatarError(f"these checks failed: {', '.join(failed)}.")


def export(
    run: Path, folder: Path, merge: bool, ollama: str | None, include: list[Path] | None, json: bool
) -> None:
    from avatar_engine.optimizer.run_folder import MANIFEST, Manifest

    with output.kept_clean():
        if ollama is None:
            served, path = None, api.export(run, folder, merge=merge, include=include or ())
        else:
            served = api.export_to_ollama(run, folder, ollama, include=include or ())
            path = Path(served.folder)
    manifest = Manifest.model_validate_json((path / MANIFEST).read_bytes())
    needs, examples = manifest.needs, len(manifest.examples)
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    if json:
        about = {"folder": str(path), "bytes": size, "examples": examples, "needs": needs}
        return output.show_json(about | ({"ollama": served.model_dump()} if served else {}))
    parts = ", ".join(
        f"{part.name}/" if part.is_dir() else part.name for part in sorted(path.iterdir())
    )
    lines = [f"Wrote {filesize.decimal(size)} to {path}: {parts}"]
    if tools := sorted(file.name for file in path.glob("tools/*")):
        lines.append(f"In tools/: {', '.join(tools)}")
    lines.append(f"It holds {examples:,} training {'example' if examples == 1 else 'examples'}.")
    lines += [f"It also needs {need}." for need in needs]
    command = ["avatar", "serve", str(path)]
    if served:
        same = served.checked - len(served.differences)
        lines.append(f"Ollama gives the trained student's answer to {same} of {served.checked}.")
        lines += [
            f"  {each.query!r}: {each.served!r}, not {each.trained!r}"
            for each in served.differences[:3]
        ]
        command += ["--model", served.model, "--base-url", served.base_url]
    output.show(map(plain, [*lines, f"  {shlex.join(command)}"]))


def update(run: Path, json: bool, **options: Any) -> None:
    with output.kept_clean():
        done = api.update(run, **options)
    counts = {name: getattr(done, name) for name in ("added", "changed", "removed", "unchanged")}
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    if done.removed and options["replace"] is None:
        listed += ". To keep those that the file lacks, update with --add"
    message = f"Wrote {done.path}. Nodes: {listed}.\n  avatar serve {shlex.quote(str(done.path))}"
    _say(message, {"folder": str(done.path), **counts}, json)


def serve(run: Path, **options: Any) -> None:
    api.serve(run, **options)


def init(folder: Path, example: str, json: bool) -> None:
    from avatar_engine.data.folder import copy_ready

    files = copy_ready(folder, example)
    message = (
        f"Wrote {', '.join(files)} to {folder}. Put your own rows in them, or try it as it is:"
    )
    options = "" if example in ("starter", "crockery", "hpo") else " --model openai:NAME"
    _wrote(folder, message, {"files": files}, json, options)


def synth(
    source: str, out: Path | None, queries: int, seed: int, synonyms: str | None, json: bool
) -> None:
    from avatar_engine.runs import tasks

    out = out or Path(f"{Path(source).resolve().name}-synth")
    counts = tasks.synth(source, out, queries, seed, synonyms)
    sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    hint = "If they read badly, give the wording under [synth] in task.toml. Otherwise:"
    _wrote(out, f"Wrote {sizes} synthetic queries to {out}.\n{hint}", counts, json)


def _estimate(task: str, settings: dict[str, Any], evolving: bool, json: bool) -> None:
    from avatar_engine.report import results
    from avatar_engine.runs.actors import either
    from avatar_engine.runs.estimate import estimate as estimated

    with output.kept_clean():
        actor, from_run, config = (settings.pop(n, None) for n in ("actor", "from_run", "config"))
        settings.pop("comparators", None)
        settings.pop("logs", None)
        actor = either(actor, settings.pop("agent", None), settings.pop("texts", None))
        guess = estimated(task, actor, from_run, config, settings, evolving)
    output.show_json(guess) if json else output.show(results.estimate(guess))


def _for_training(options: dict[str, Any]) -> dict[str, Any]:
    own = {"log_with": options.pop("log_with")}
    smart = {"chains": options.pop("smart", None), "indicators": options.pop("indicators", None)}
    return options | {"train": own, "smart": {name: on or None for name, on in smart.items()}}


def _go_on(verb: Callable[..., api.Run], run: Path, settings: dict[str, Any], json: bool) -> None:
    from avatar_engine.store.reader import DEFAULT_STORE

    with output.kept_clean():
        result = verb(run, **settings)
    store = Path(result.record.store)
    usual = store == DEFAULT_STORE.resolve()
    _show_run(result, result.record.task.source or "TASK", None if usual else store, json)


def _show_run(run: api.Run, task: str, store: Path | None, json: bool) -> None:
    if json:
        output.show_json(run.record)
        return
    if run.record.status != "waiting":
        output.show([""], views.playbook(run.policy, _RULES_SHOWN))
    output.show(views.outcome(run.record), views.next_steps(run.record, str(run.path), task, store))
    output.show(plain(f"For the leaderboard: {f}") for f in sorted(run.path.glob("rankings/*.csv")))


def _ask_file(
    actor: api.LoadedActor,
    file: Path,
    k: int,
    where: dict[str, Any],
    explain: bool,
    results: TextIO,
) -> None:
    """Every row is printed, and then any outages fail the command."""
    from avatar_engine.data.example_files import read_queries
    from avatar_engine.models.budget import BudgetError

    examples, lost, answered = read_queries(file, actor.inputs), [], 0
    try:
        for example, trajectory in zip(
            examples, actor.ask_many(examples, k=k, where=where), strict=True
        ):
            output.show_json({"id": example.id, **_reply(actor, trajectory, explain)}, results)
            if trajectory.status in UNSCORED:
                lost.append(trajectory.error)
            answered += 1
    except BudgetError as error:
        log.warning("Stopped after %d of %d queries: %s.", answered, len(examples), error)
    if lost:
        raise AvatarError(f"{len(lost)} of {len(examples)} queries got no answer: {lost[-1]}")


def _show_answer(
    loaded: api.LoadedActor,
    query: str | None,
    image: Path | None,
    trajectory: Trajectory,
    explain: bool,
    json: bool,
) -> None:
    if trajectory.error:
        opening = "" if trajectory.status == "ok" else "No answer: "
        log.warning("%s%s.", opening, trajectory.error.rstrip("."))
    by_scores = loaded.actor.ranks and loaded.actor.scores_nodes
    if json:
        output.show_json({"query": query, **_reply(loaded, trajectory, explain)})
    elif by_scores:
        _show_ranking(loaded, image, trajectory, explain)
    else:
        output.show(views.conversation(trajectory) if explain else [plain(trajectory.answer)])
        if explain and trajectory.confidence is not None:
            confidence = f"Confidence in its own knowledge: {trajectory.confidence:.0%}"
            output.show([plain(confidence, "dim")])
        # A reply may give only ids or a label, which the table puts names to.
        if loaded.actor.ranks and len(trajectory.ids) > (0 if explain else 1):
            output.show([_nodes(loaded, trajectory.ids)])


def _show_ranking(
    actor: api.LoadedActor, image: Path | None, trajectory: Trajectory, explain: bool
) -> None:
    output.show(
        plain(f'Read "{typed}" as "{read}".', "dim") for typed, read in trajectory.corrections
    )
    if not trajectory.ids:
        return output.show([plain(NO_MATCH)])
    output.show([_nodes(actor, trajectory.ids, trajectory.scores)])
    if trajectory.confidence is not None:
        output.show([plain(f"Confidence in the first: {trajectory.confidence:.0%}", "dim")])
    titles = ("Why {} won", "And {}, next") if explain else ()
    for node, title in zip(trajectory.ids, titles, strict=False):
        name = _node(actor, node).name or node
        output.show([plain("\n" + title.format(name), "bold")])
        output.show(views.steps(actor.explain(trajectory.query, node, image=image), actor.policy))


def _nodes(actor: api.LoadedActor, ids: Sequence[str], scores: Sequence[float] = ()) -> Table:
    nodes = (_node(actor, node) for node in ids)
    rows: list[tuple[object, ...]]
    rows = [(rank, n.name or n.text[:80], n.type, n.id) for rank, n in enumerate(nodes, 1)]
    header = ["", "name", "type", "id"]
    if scores:
        header.append("score")
        rows = [(*row, f"{score:.2f}") for row, score in zip(rows, scores, strict=True)]
    if any(paths := _image_paths(actor, ids)):
        header.append("image")
        rows = [(*row, _nearby(path or "")) for row, path in zip(rows, paths, strict=True)]
    return views.table(header, rows, right=[0, 4] if scores else [0])


def _image_paths(actor: api.LoadedActor, ids: Sequence[str]) -> list[str | None]:
    if not (actor.kb and actor.kb.nodes.has_images):
        return []
    return [actor.kb.nodes.image_path(actor.kb.nodes.position(node)) for node in ids]


def _nearby(path: str) -> str:
    """From the current folder, if it lies in that."""
    return str(Path(path).relative_to(Path.cwd())) if Path.cwd() in Path(path).parents else path


def _node(actor: api.LoadedActor, node: str) -> api.Node:
    assert actor.kb is not None
    return actor.kb.nodes[actor.kb.nodes.position(node)]


def _wrote(
    folder: Path, message: str, details: dict[str, Any], json: bool, options: str = ""
) -> None:
    if json:
        output.show_json({"folder": str(folder), **details})
    else:
        output.show([plain(f"{message}\n  avatar optimize {shlex.quote(str(folder))}{options}")])


def _reply(loaded: api.LoadedActor, trajectory: Trajectory, explain: bool) -> dict[str, Any]:
    reply: dict[str, Any] = {
        "ids": trajectory.ids,
        "answer": trajectory.answer,
        "tool_calls": trajectory.tool_calls,
    }
    if loaded.actor.ranks and loaded.actor.scores_nodes:
        reply["scores"] = trajectory.scores
    if paths := _image_paths(loaded, trajectory.ids):
        reply["images"] = paths
    if trajectory.confidence is not None:
        reply["confidence"] = trajectory.confidence
    if trajectory.corrections:
        reply["corrections"] = dict(trajectory.corrections)
    if trajectory.status != "ok":
        reply |= {"status": trajectory.status, "error": trajectory.error}
    return reply | {"steps": trajectory.steps} if explain else reply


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


def show(what: str | None, diff: bool, store: Path | None, json: bool) -> None:
    from avatar_engine.optimizer.run_folder import RunFolder
    from avatar_engine.store import trajectories

    value: Any
    if diff:
        from avatar_engine.runs.store import first_and_last

        before, after = first_and_last(what, store)
        value, view = {"before": before, "after": after}, views.diff(before, after)
    elif what is None:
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
    from avatar_engine.report import imports
    from avatar_engine.runs import logs

    result = logs.imported(paths, store=store, **options)
    if json:
        return output.show_json(result if result.task or result.export else result.runs)
    output.show(imports.imported(result, store))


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
    message = "These are deleted." if yes else "Nothing is deleted yet. To delete these, add --yes."
    _say(message if found else "No run is that old.", {"deleted": yes, "runs": found}, json)


def _say(text: str, value: object, json: bool) -> None:
    output.show_json(value) if json else output.show([plain(text)])
