"""Writing a bundle: the part of a run that its actor needs, with nothing left elsewhere."""

import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from avatar_engine.agents.held_examples import held_by
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.models import keys
from avatar_engine.optimizer.run_folder import MANIFEST, Manifest, RunFolder, check_unused
from avatar_engine.retrieval.knowledge.saved import share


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
            if source.stat().st_mode & stat.S_IXUSR:
                (folder / name).chmod(0o755)


def finish(
    draft: RunFolder,
    record: RunRecord,
    policy: Policy,
    readable: Mapping[str, str],
    needs: Sequence[str],
) -> Manifest:
    """Write the policy, the forms that people read, and the list of all that the bundle holds."""
    draft.save(record := scrubbed(_portable(record, policy)), policy)
    for name, content in keys.scrub_data(dict(readable)).items():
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
    clean = keys.scrub_data(plain)
    return saved if clean == plain else saved.model_validate(clean)


def portable_actor(record: RunRecord) -> RunRecord:
    """With the user's actor known by its file's name alone, and without their comparators."""
    place, _, name = (record.actor_source or "").rpartition(":")
    source = f"{Path(place).name}:{name}" if place.endswith(".py") else record.actor_source
    return record.model_copy(update={"actor_source": source, "comparators": None})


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
    places = {"rl": record.settings.get("rl", {}) | {"reward": None}, "agent_folder": None}
    if Path(image_model := record.settings.get("image_model") or "").is_absolute():
        places["image_model"] = Path(image_model).name
    changes = {
        "folder": "",
        "store": "",
        "task": record.task.model_copy(update={"source": None, "sample": ""}),
        "settings": record.settings | places,
        "policy_id": policy.id,
        "comparisons": comparisons,
        "drawn_on": (),
        "failures": record.failures.model_copy(update={"first_own": None, "first_outage": None}),
        "stopped_because": record.stopped_because if record.status == "finished" else None,
    }
    return portable_actor(record).model_copy(update=changes)
