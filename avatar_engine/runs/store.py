"""Opening the store, finding a run's own, and writing a run's report from it."""

import logging
import os
from contextlib import nullcontext, suppress
from os import PathLike
from pathlib import Path

from avatar_engine.agents import texts
from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.models.jsonl import JsonlLog
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.report import page
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.store import spool
from avatar_engine.store.connection import reading
from avatar_engine.store.reader import DEFAULT_STORE, Store

log = logging.getLogger(__name__)


def open_store(path: str | Path | None = None) -> Store:
    """Open a store; by default `stores/avatar.duckdb`."""
    store = Store(path or DEFAULT_STORE)
    spool.recover(store.path)
    return store


def moved_store(folder: RunFolder, record: RunRecord) -> Path | None:
    """If a run has been moved or copied: the nearest store that holds it."""
    if not record.folder or (here := folder.path.resolve()) == Path(record.folder):
        return None
    along = (here / os.path.relpath(record.store, record.folder)).resolve()
    places = (along, Path(record.store), DEFAULT_STORE)
    return next((path for path in places if path.is_file() and Store(path).run(record.id)), None)


def store_of(folder: RunFolder, record: RunRecord) -> Path:
    """The store in which a run goes on. A store that is gone is never made again unasked."""
    if not (path := moved_store(folder, record) or Path(record.store)).is_file():
        raise InputError(
            f"the store of this run is no longer at {path}. Where is it now? Name it, or a new "
            "one, with --store."
        )
    return path


def first_and_last(run: str | None, store: Path | None) -> tuple[dict[str, str], dict[str, str]]:
    """A run's texts as the user wrote them, and as it ships them."""
    if run is None:
        raise InputError("name the run: avatar show RUN --diff.")
    folder = RunFolder(run)
    if not folder.path.is_dir() and folder.path.name == run:
        opened = open_store(store)
        record = opened.run(opened.run_id(run))
        folder = RunFolder(record.folder if record and record.folder else run)
    policy, state = folder.policy(), folder.checkpoint()
    if originals := texts.originals_of(policy):
        return originals, texts.texts_of(policy)
    if folder.is_bundle:
        raise InputError(f"{run} does not keep its first prompt. Name the run that it came from.")
    before, after = texts.texts_of(state.best[-1] if state else policy), texts.texts_of(policy)
    own = folder.record().task.descriptions
    changed = {name: own[name] for name in {**before, **after} if name in own}
    return changed | before, changed | after


def write_report(
    run: str | PathLike[str], out: str | Path | None = None, *, store: str | Path | None = None
) -> Path:
    """Write one self-contained HTML page about a run: a folder, or the id of a stored one.

    It goes to `out`, or else to report.html in the folder, or to ID.html.
    """
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: give --out a name that ends in .html.")
    folder = RunFolder(Path(run))
    if folder.path.is_dir() or folder.path.name != str(run):
        record, policy, usual = folder.record(), folder.policy(), folder.report
        place = store or moved_store(folder, record) or record.store or DEFAULT_STORE
        opened = _holding(record.id, place, store is not None)
    else:
        opened = open_store(store)
        stored = opened.run(opened.run_id(run))
        assert stored is not None
        record, policy = stored, opened.policy(stored.policy_id) or Policy()
        folder, usual = RunFolder(record.folder), Path(f"{record.id}.html")
    steps = JsonlLog(folder.log if record.stages else None).read()
    with reading(opened.path) if opened else nullcontext():  # opening it once is much quicker
        content = page.render(record, policy, opened, steps, _nodes_with_images(folder, record))
    path = Path(out or usual).expanduser()
    try:
        path.write_text(content, encoding="utf-8")
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path


def _nodes_with_images(folder: RunFolder, record: RunRecord) -> Nodes | None:
    """A stored run's folder may be gone."""
    with suppress(InputError):
        return folder.knowledge().nodes if record.settings.get("image_model") else None
    return None


def _holding(run_id: str, path: str | Path, named: bool) -> Store | None:
    if (named or Path(path).is_file()) and (store := open_store(path)).run(run_id):
        return store
    log.warning("%s does not hold this run, so the report has no trajectories. See --store.", path)
    return None
