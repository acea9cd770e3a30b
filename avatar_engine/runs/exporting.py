"""Exporting a run as a bundle."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from avatar_engine.agents.held_examples import held_by, with_current_rows
from avatar_engine.agents.own.command import files_named, portable
from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.data import own_code
from avatar_engine.data.folder import tools_file
from avatar_engine.data.own_code import OwnCode, read_tools
from avatar_engine.models import cache, checksums, keys, ollama
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.optimizer.actor import Actor, Context
from avatar_engine.optimizer.run_folder import MANIFEST, Manifest, RunFolder
from avatar_engine.report.terminal import Watcher
from avatar_engine.retrieval.knowledge import saved as saved_knowledge
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.runs.actors import COMMAND, ActorSource
from avatar_engine.runs.saved import SavedRun
from avatar_engine.runs.settings import layered
from avatar_engine.runs.tasks import as_task
from avatar_engine.runs.user_code import file_of
from avatar_engine.serving import bundle, tool_files
from avatar_engine.tools.tool import Tool

log = logging.getLogger(__name__)


def export(
    saved: SavedRun,
    folder: str | Path,
    merge: bool,
    include: Sequence[str | Path],
    progress: bool,
    changed: KnowledgeBase | None = None,
    for_ollama: bool = False,
) -> Path:
    """With `changed`, the bundle has that knowledge base, on which its test was not made."""
    source, record, target = saved.folder, saved.record, Path(folder).expanduser()
    if merge and not saved.policy[ADAPTER]:
        raise InputError(f"{source.path} has no adapter to merge. Remove --merge.")
    with Watcher(progress).bars(), bundle.drafted(target) as draft, cache.noting() as indexes:
        policy = _current(saved.policy, source, record)
        policy = Policy.from_data(keys.scrub_data(policy.to_data()))
        home, files, lacking = _code_files(saved, include)
        bundle.copy(files, draft.path / "tools")
        code = _saved_tools(draft.path / "tools", home, lacking)
        own = {Tool(t).name: t for t in code.tools}
        needs = [*map(_need, lacking), *_actor_needs(record)]
        absent = [name for name in record.task.own_tools if name not in own]
        if absent and not code.environment:
            needs.append(f"the tools that were given in Python: {', '.join(absent)}")
        tools = [own.get(name, name) for name in record.task.tools if name not in absent]
        context = saved.context(layered(None, {}, saved.settings_for_use()), tools, changed)
        with closing(context.models):
            actor = _saved_actor(saved, context, draft, home, lacking)
            actor.warm(adapted := actor.adapt(policy), record.task.sample or "query")
        parts = dict(_parts(saved, context, indexes))
        kb = context.encoders.kb(None) if context.encoders else None
        if kb and (changed or kb.nodes.has_images):
            del parts["knowledge"]
            saved_knowledge.save(kb, draft.path / "knowledge", with_images=True)
        if changed:
            task = record.task.model_copy(
                update={"nodes": len(changed.nodes), "edges": changed.edge_count}
            )
            record = record.model_copy(update={"task": task, "test": None})
        bundle.copy(parts, draft.path)
        for model in filter(Path.is_dir, (draft.embedding, draft.image_model)):
            checksums.seal(model)
        if source.is_bundle and source.merged.is_dir():
            bundle.copy({"merged": source.merged}, draft.path)
        elif merge and (adapter := policy[ADAPTER]):
            # Ollama takes float16, whose rounding loses far less of an adapter than bfloat16's.
            dtype = "float16" if for_ollama else "auto"
            _merge(adapter.base, source.adapters / adapter.id, draft.merged, dtype)
        if for_ollama:
            ollama.prepare(draft.merged, context.models.endpoints["actor"])
        needs += _models(actor, adapted, draft.merged.is_dir())
        if record.actor_source == COMMAND:
            command = portable(record.settings["agent_command"], home)
            record = record.model_copy(
                update={"settings": record.settings | {"agent_command": command}}
            )
        bundle.finish(draft, record, policy, actor.files(adapted), needs)
    if wanted := [name for name in lacking if not tool_files.unfit(name)]:
        message = (
            "The tools mention %s, which the bundle lacks. If they read it, export again with %s"
        )
        log.warning(message, ", ".join(wanted), _options(home, wanted))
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


def _code_files(
    saved: SavedRun, include: Sequence[str | Path]
) -> tuple[Path, dict[str, Path], list[str]]:
    """The user's folder, the files for tools/, and those that their code may need but not get."""
    source, record = saved.folder, saved.record
    files, given = dict[str, Path](), [include] if isinstance(include, str | Path) else [*include]
    tools, actor = tools_file(record.task.source), file_of(record.actor_source)
    actor = actor if actor and actor.is_absolute() and actor.is_file() else None
    home = (tools if saved.tools_file and tools else actor or source.tools).parent.resolve()
    scripts = [("tools.py", saved.tools_file, home)]
    if file_of(record.actor_source):
        script = source.actor if source.actor.is_file() else actor
        scripts.append((source.actor.name, script, actor.parent if actor else home))
    if record.actor_source == COMMAND:
        settings = saved.settings_for_use()
        home = Path(settings["agent_folder"])
        files = files_named(shlex.split(portable(settings["agent_command"], home)), home)
        for name, file in list(files.items()):
            beside = tool_files.imported_by(file, file.parent) if file.suffix == ".py" else {}
            files |= {(Path(name).parent / each).as_posix(): beside[each] for each in beside}
    for name, script, place in scripts:
        if script:
            more = tool_files.imported_by(script, place) | {name: script}
            for twice in files.keys() & more.keys():
                if files[twice].read_bytes() != more[twice].read_bytes():
                    raise InputError(f"the task and the actor each have a {twice}. Rename one.")
            files |= more
            for declared in tool_files.declared_by(script):
                files = tool_files.named(place / declared, place) | files
    if source.is_bundle:
        listed = Manifest.model_validate_json((source.path / MANIFEST).read_bytes()).files
        given += [source.path / name for name in listed if name.startswith("tools/")]
    for path in given:
        files = tool_files.named(path, home) | files
    code = [file for name, file in files.items() if name.endswith(".py")]
    lacking = [*filter(tool_files.unfit, files), *tool_files.mentioned_by(code, home, files)]
    files = {name: file for name, file in files.items() if not tool_files.unfit(name)}
    tool_files.check_no_keys(files.values())
    return home, files, lacking


def _need(name: str) -> str:
    if why := tool_files.unfit(name):
        return f"tools/{name}, which is {why} and left out"
    return f"tools/{name}, if the tools read it: it was not named with --include"


def _options(home: Path, names: Sequence[str]) -> str:
    return " ".join(f"--include {shlex.quote(str(home / name))}" for name in names)


def _actor_needs(record: RunRecord) -> list[str]:
    if record.actor_source in (None, COMMAND) or file_of(record.actor_source):
        return []
    module = record.actor_source.rpartition(":")[0]
    return [f"the module {module}" if module else f"the actor {record.actor}, given in Python"]


def _saved_tools(folder: Path, home: Path, lacking: Sequence[str]) -> OwnCode:
    if not (path := folder / "tools.py").is_file():
        return OwnCode()
    with _as_if_alone(path, "tools.py", home, lacking):
        return read_tools(path)


def _saved_actor(
    saved: SavedRun, context: Context, draft: RunFolder, home: Path, lacking: Sequence[str]
) -> Actor:
    if not (path := draft.path / "tools" / saved.folder.actor.name).is_file():
        return saved.source().make(context)
    with _as_if_alone(path, "the actor's file", home, lacking):
        actor = ActorSource.saved(bundle.portable_actor(saved.record), saved.policy, path).make(
            context
        )
        saved.warn_if_changed(actor)
    return actor


@contextmanager
def _as_if_alone(path: Path, what: str, home: Path, lacking: Sequence[str]) -> Iterator[None]:
    """Running the bundle's copy of a file shows whether it has all that it needs to start."""
    try:
        with own_code.without_tasks(home, path.parent.resolve()):
            yield
    except InputError as error:
        cause = str(error).removeprefix(f"{path}, ").replace(f"{path.parent.resolve()}", "tools")
        options = _options(home, [name for name in lacking if not tool_files.unfit(name)])
        raise InputError(
            f"{what} does not run in the bundle: {cause.rstrip('.')}. Name the files that it "
            f"needs with {options or '--include'}"
        ) from None


def _parts(saved: SavedRun, context: Context, indexes: set[Path]) -> Iterator[tuple[str, Path]]:
    """Each place in the bundle, and what is copied there."""
    names = ["seen.json", "knowledge"] if context.encoders else ["seen.json"]
    if adapter := saved.policy[ADAPTER]:
        names.append(f"adapters/{adapter.id}")
    yield from ((name, saved.folder.path / name) for name in names)
    for entry in indexes:
        yield f"indexes/{entry.parent.name}/{entry.name}", entry
    vectors = context.encoders.loaded().vectors if context.encoders else None
    if vectors and isinstance(vectors.embedder, OnnxEmbedder):
        yield from ((f"embedding/{name}", file) for name, file in vectors.embedder.files.items())
    if context.encoders and (encoder := context.encoders.image_encoder):
        yield from ((f"image_model/{file.name}", file) for file in encoder.files)


def _merge(base: str, adapter: Path, folder: Path, dtype: str) -> None:
    try:
        from avatar_engine.train.student import merge
    except ImportError as error:
        raise missing_extra("--merge", "train", error) from None
    merge(base, adapter, folder, dtype)


def _models(actor: Actor, policy: Policy, merged: bool) -> Iterator[str]:
    for role, endpoint in actor.context.models.endpoints.items():
        if role != "actor" or not (merged or actor.is_deterministic(policy)):
            at = f" at {endpoint.base_url}" if endpoint.base_url else ""
            yield f"the {role} model {endpoint.model}{at}"
    yield from actor.needs(policy)
