"""Writing a bundle: the part of a run that its actor needs, with nothing left elsewhere."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.agents.prompt import Prompter
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.models import keys
from avatar_engine.optimizer.manifest import MANIFEST, Manifest
from avatar_engine.optimizer.run_folder import RunFolder, check_unused
from avatar_engine.optimizer.task_rows import held_by
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.retrieval.knowledge.saved import share
from avatar_engine.retrieval.program.source import as_python
from avatar_engine.tools.tool import Tool


@contextmanager
def drafted(folder: Path) -> Iterator[RunFolder]:
    """The bundle appears only once it is whole."""
    check_unused(folder, "folder")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder.parent, prefix=".")
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}. Choose another.") from None
    with scratch:
        (draft := Path(scratch.name, "bundle")).mkdir()
        yield RunFolder(draft)
        if folder.is_dir():
            for part in sorted(draft.iterdir(), key=lambda part: part.name == "run.json"):
                part.rename(folder / part.name)
        else:
            draft.rename(folder)


def copy(files: Mapping[str, Path], folder: Path) -> None:
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            copier = share if name.startswith(("knowledge", "indexes")) else shutil.copyfile
            shutil.copytree(source, folder / name, copy_function=copier, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, folder / name)


def finish(
    draft: RunFolder,
    record: RunRecord,
    policy: Policy,
    tools: Iterable[Tool],
    needs: Sequence[str],
) -> Manifest:
    """Write the policy, the forms that people read, and the list of all that the bundle holds."""
    draft.save(record := scrubbed(_portable(record, policy)), policy)
    described = {note.name: note.description for note in policy[TOOL_NOTES]}
    schemas = scrubbed_data([tool.schema(described.get(tool.name)) for tool in tools])
    written = {
        "program.py": as_python(policy) if policy[PROGRAM] else "",
        "prompt.txt": Prompter(policy)("") or record.task.reading or "",
        "tools.json": json.dumps(schemas, indent=1, ensure_ascii=False) if schemas else "",
    }
    for name, content in written.items():
        if content:
            (draft.path / name).write_text(content.rstrip() + "\n", encoding="utf-8")
    paths = (path.relative_to(draft.path) for path in draft.path.rglob("*") if path.is_file())
    manifest = Manifest(
        run=record.id,
        policy=policy.id,
        files=tuple(sorted(path.as_posix() for path in paths)),
        needs=tuple(map(keys.scrub, needs)),
        examples=tuple(held_by(policy)),
    )
    (draft.path / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return manifest


def scrubbed(saved: RunRecord) -> RunRecord:
    """A run may hold secrets that were not known as such when it was made."""
    plain = saved.model_dump(mode="json")
    clean = scrubbed_data(plain)
    return saved if clean == plain else saved.model_validate(clean)


def scrubbed_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: scrubbed_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrubbed_data(item) for item in value]
    return keys.scrub(value) if isinstance(value, str) else value


def _portable(record: RunRecord, policy: Policy) -> RunRecord:
    """Without the places of its task, run and store, or any text that may quote an example."""
    kept = {rule.id for rule in policy.playbook}
    comparisons = tuple(
        comparison.model_copy(
            update={
                "diagnosis": "",
                "notes": (),
                "added": tuple(rule for rule in comparison.added if rule.id in kept),
                "removed": (),
            }
        )
        for comparison in record.comparisons
    )
    changes = {
        "folder": "",
        "store": "",
        "task": record.task.model_copy(update={"source": None, "sample": ""}),
        "settings": record.settings | {"rl": record.settings.get("rl", {}) | {"reward": None}},
        "policy_id": policy.id,
        "comparisons": comparisons,
        "drawn_on": (),
        "failures": record.failures.model_copy(update={"first_own": None, "first_outage": None}),
        "stopped_because": record.stopped_because if record.status == "finished" else None,
    }
    return record.model_copy(update=changes)
