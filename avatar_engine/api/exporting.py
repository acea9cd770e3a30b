"""Exporting a run as a bundle."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.api.actor import Loaded
from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.record import RunRecord
from avatar_engine.core.signals import Rerank
from avatar_engine.deploy import bundle, companions
from avatar_engine.models import cache
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs.folder import RunFolder
from avatar_engine.task.own_code import read_tools
from avatar_engine.task.ready import tools_file
from avatar_engine.tools.tool import Tool


def export(
    run: str | PathLike[str],
    folder: str | Path,
    *,
    merge: bool = False,
    include: Sequence[str | Path] = (),
    progress: bool = True,
) -> Path:
    """Write a run's actor to a new folder that works by itself, wherever it is moved.

    `merge` adds the whole model, with the adapter folded in. `include` names further files or
    folders for the tools. The bundle's bundle.json lists what it still `needs`.
    """
    source, target = RunFolder(Path(run)), Path(folder).expanduser()
    record, policy = source.record(), source.policy()
    if merge and not policy.adapter:
        raise InputError(f"{source.path} has no adapter to merge. Remove --merge.")
    with Watcher(progress).bars(), bundle.drafted(target) as draft, cache.noting() as indexes:
        loaded = Loaded(source, None, {})
        files, needs = _tool_files(source, record, include)
        bundle.copy(files, draft.path / "tools")
        own = {Tool(t).name: t for t in _saved_tools(draft.path / "tools" / "tools.py")}
        if absent := [name for name in record.task.own_tools if name not in own]:
            needs.append(f"the tools that were given in Python: {', '.join(absent)}")
        names = (name for name in record.task.tools if name not in absent)
        with closing(loaded.roster):
            loaded.warm(acts := loaded.acts([own.get(n, n) for n in names], loaded.roster))
        bundle.copy(dict(_parts(loaded, indexes)), draft.path)
        if source.is_bundle and source.merged.is_dir():
            bundle.copy({"merged": source.merged}, draft.path)
        elif merge and policy.adapter:
            _merge(policy.adapter.base, source.adapters / policy.adapter.id, draft.merged)
        needs += _models(loaded, draft.merged.is_dir())
        bundle.finish(draft, record, policy, getattr(acts, "tools", {}).values(), needs)
    return target


def _tool_files(
    source: RunFolder, record: RunRecord, include: Sequence[str | Path]
) -> tuple[dict[str, Path], list[str]]:
    """The files to go beside tools.py, and a word on any that may not."""
    files, original = dict[str, Path](), tools_file(record.task.source)
    home = original.parent if original else source.tools.parent
    if source.tools.is_file():
        files = companions.named_by(source.tools, home) | {"tools.py": source.tools}
    for given in [include] if isinstance(include, str | Path) else include:
        path = Path(given).expanduser().absolute()
        root = home if path.is_relative_to(home) else path.parent
        if not (found := companions.within(root, str(path.relative_to(root)))):
            raise InputError(f"--include: there is no file in {given}.")
        files |= {file.relative_to(root).as_posix(): file for file in found}
    unfit = {name: why for name in files if (why := companions.unfit(name))}
    files = {name: file for name, file in files.items() if name not in unfit}
    companions.check_no_keys(files.values())
    return files, [f"tools/{name}, which is {why} and left out" for name, why in unfit.items()]


def _saved_tools(path: Path) -> list[Callable[..., Any]]:
    """Running the copy shows whether it has all that it needs."""
    writes, sys.dont_write_bytecode, before = sys.dont_write_bytecode, True, list(sys.path)
    home = path.parent.resolve()
    try:
        return read_tools(path)[0] if path.is_file() else []
    except InputError as error:
        raise InputError(
            f"tools.py does not run in the bundle: {str(error).removeprefix(f'{path}, ')}. Name "
            "the files that it needs with --include."
        ) from None
    finally:
        sys.dont_write_bytecode, sys.path[:] = writes, before
        for name, module in list(sys.modules.items()):  # the draft is about to be moved
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(home)):
                del sys.modules[name]


def _parts(loaded: Loaded, indexes: set[Path]) -> Iterator[tuple[str, Path]]:
    """Each place in the bundle, and what is copied there."""
    adapter, kb = loaded.policy.adapter, loaded.kb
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
    for role, endpoint in loaded.roster.endpoints.items():
        used = role != "actor" or loaded.kind != "program" or loaded.policy.shortlist
        if used and not (role == "actor" and merged):
            at = f" at {endpoint.base_url}" if endpoint.base_url else ""
            yield f"the {role} model {endpoint.model}{at}"
    for signal in loaded.policy.program:
        if isinstance(signal.recipe, Rerank):
            yield f"the reranker {signal.recipe.model}"
