"""Exporting a run as a bundle."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.agents.components import DEMOS
from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.data import own_code
from avatar_engine.data.folder import tools_file
from avatar_engine.data.own_code import read_tools
from avatar_engine.models import cache, checksums
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.optimizer.manifest import MANIFEST, Manifest
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.optimizer.task_rows import held_by, with_current_rows
from avatar_engine.report.terminal import Watcher
from avatar_engine.retrieval.components import ANSWERED, PROGRAM, SHORTLIST
from avatar_engine.retrieval.signals import Rerank
from avatar_engine.runs.actor import Loaded
from avatar_engine.runs.tasks import as_task
from avatar_engine.serving import bundle, tool_files
from avatar_engine.tools.tool import Tool

log = logging.getLogger(__name__)


def export(
    run: str | PathLike[str],
    folder: str | Path,
    *,
    merge: bool = False,
    include: Sequence[str | Path] = (),
    progress: bool = True,
) -> Path:
    """Write a run's actor to a new folder that works by itself, wherever it is moved.

    `merge` adds the whole model, with the adapter folded in. `include` names the files and
    folders that the tools read. The bundle's bundle.json lists its `files`, the training
    `examples` that it holds, and what it still `needs`.
    """
    source, target = RunFolder(Path(run)), Path(folder).expanduser()
    record, policy = source.record(), source.policy()
    if merge and not policy[ADAPTER]:
        raise InputError(f"{source.path} has no adapter to merge. Remove --merge.")
    with Watcher(progress).bars(), bundle.drafted(target) as draft, cache.noting() as indexes:
        policy = Policy.from_data(bundle.scrubbed_data(_current(policy, source, record).to_data()))
        loaded = Loaded(source, None, {})
        loaded.policy = loaded.policy.but(demos=policy[DEMOS], answered=policy[ANSWERED])
        original = tools_file(record.task.source)
        home = (original or source.tools).parent.resolve()
        files, lacking = _tool_files(source, home, include)
        bundle.copy(files, draft.path / "tools")
        own = {Tool(t).name: t for t in _saved_tools(draft.path / "tools", home, lacking)}
        needs = [_need(name) for name in lacking]
        if absent := [name for name in record.task.own_tools if name not in own]:
            needs.append(f"the tools that were given in Python: {', '.join(absent)}")
        names = (name for name in record.task.tools if name not in absent)
        with closing(loaded.models):
            loaded.warm(acts := loaded.acts([own.get(n, n) for n in names], loaded.models))
        bundle.copy(dict(_parts(loaded, indexes)), draft.path)
        if draft.embedding.is_dir():
            checksums.seal(draft.embedding)
        if source.is_bundle and source.merged.is_dir():
            bundle.copy({"merged": source.merged}, draft.path)
        elif merge and (adapter := policy[ADAPTER]):
            _merge(adapter.base, source.adapters / adapter.id, draft.merged)
        needs += _models(loaded, draft.merged.is_dir())
        bundle.finish(draft, record, policy, getattr(acts, "tools", {}).values(), needs)
    if wanted := [name for name in lacking if not tool_files.unfit(name)]:
        said = "The tools mention %s, which the bundle lacks. If they read it, export again with %s"
        log.warning(said, ", ".join(wanted), _options(home, wanted))
    return target


def _current(policy: Policy, source: RunFolder, record: RunRecord) -> Policy:
    """With only the examples that the task still has. A ready task or STaRK does not change."""
    held, place = len(held_by(policy)), record.task.source
    if not (held and place and Path(place).is_absolute()):
        return policy
    if not Path(place).exists():
        log.warning("%s is gone, so the bundle holds its examples as they were in the run.", place)
        return policy
    try:
        task = as_task(place, record.settings.get("metric"))
        if task.on_answers is None:
            task = replace(task, on_answers=record.task.on_answers)
    except InputError as error:
        raise InputError(
            f"{error} Export reads the task, to leave out any example that it no longer has."
        ) from None
    feedback = [example for example, _ in source.feedback()]
    policy = with_current_rows(policy, task, feedback)
    if gone := held - len(held_by(policy)):
        log.warning(
            "%d of the policy's %d training examples are no longer in the task, and are left out. "
            "The run's scores were measured with them.",
            *(gone, held),
        )
    return policy


def _tool_files(
    source: RunFolder, home: Path, include: Sequence[str | Path]
) -> tuple[dict[str, Path], list[str]]:
    """The files to go beside tools.py, and the names of those that it may need and does not get."""
    files, given = dict[str, Path](), [include] if isinstance(include, str | Path) else [*include]
    if source.tools.is_file():
        files = tool_files.imported_by(source.tools, home) | {"tools.py": source.tools}
        given += [home / name for name in tool_files.declared_by(source.tools)]
    if source.is_bundle:
        listed = Manifest.model_validate_json((source.path / MANIFEST).read_bytes()).files
        given += [source.path / name for name in listed if name.startswith("tools/")]
    for path in given:
        files = tool_files.named(path, home) | files
    scripts = [file for name, file in files.items() if name.endswith(".py")]
    lacking = [*filter(tool_files.unfit, files), *tool_files.mentioned_by(scripts, home, files)]
    files = {name: file for name, file in files.items() if not tool_files.unfit(name)}
    tool_files.check_no_keys(files.values())
    return files, lacking


def _need(name: str) -> str:
    if why := tool_files.unfit(name):
        return f"tools/{name}, which is {why} and left out"
    return f"tools/{name}, if the tools read it: it was not named with --include"


def _options(home: Path, names: Sequence[str]) -> str:
    return " ".join(f"--include {shlex.quote(str(home / name))}" for name in names)


def _saved_tools(folder: Path, home: Path, lacking: Sequence[str]) -> list[Callable[..., Any]]:
    """Running the copy shows whether it has all that it needs to start."""
    if not (path := folder / "tools.py").is_file():
        return []
    try:
        with own_code.without_tasks(home, folder.resolve()):
            return read_tools(path)[0]
    except InputError as error:
        said = str(error).removeprefix(f"{path}, ").replace(f"{folder.resolve()}", "tools")
        options = _options(home, [name for name in lacking if not tool_files.unfit(name)])
        raise InputError(
            f"tools.py does not run in the bundle: {said.rstrip('.')}. Name the files that it "
            f"needs with {options or '--include'}"
        ) from None


def _parts(loaded: Loaded, indexes: set[Path]) -> Iterator[tuple[str, Path]]:
    """Each place in the bundle, and what is copied there."""
    adapter, kb = loaded.policy[ADAPTER], loaded.kb
    names = ["seen.json", *["knowledge"] * bool(kb)]
    for name in names + ([f"adapters/{adapter.id}"] if adapter else []):
        yield name, loaded.folder.path / name
    for entry in indexes:
        yield f"indexes/{entry.parent.name}/{entry.name}", entry
    if kb and kb.vectors and isinstance(embedder := kb.vectors.embedder, OnnxEmbedder):
        yield from ((f"embedding/{name}", file) for name, file in embedder.files.items())


def _merge(base: str, adapter: Path, folder: Path) -> None:
    try:
        from avatar_engine.train.student import merge
    except ImportError as error:
        raise missing_extra("--merge", "train", error) from None
    merge(base, adapter, folder)


def _models(loaded: Loaded, merged: bool) -> Iterator[str]:
    for role, endpoint in loaded.models.endpoints.items():
        used = role != "actor" or loaded.kind != "program" or loaded.policy[SHORTLIST]
        if used and not (role == "actor" and merged):
            at = f" at {endpoint.base_url}" if endpoint.base_url else ""
            yield f"the {role} model {endpoint.model}{at}"
    for signal in loaded.policy[PROGRAM]:
        if isinstance(signal.recipe, Rerank):
            yield f"the reranker {signal.recipe.model}"
