"""Writing a run's report."""

import logging
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Policy
from avatar_engine.models.jsonl import JsonlLog
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.report import page
from avatar_engine.runs.store import moved_store, open_store
from avatar_engine.store.connection import reading
from avatar_engine.store.reader import DEFAULT_STORE, Store

log = logging.getLogger(__name__)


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
        content, path = page.render(record, policy, opened, steps), Path(out or usual).expanduser()
    try:
        path.write_text(content, encoding="utf-8")
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path


def _holding(run_id: str, path: str | Path, named: bool) -> Store | None:
    if (named or Path(path).is_file()) and (store := open_store(path)).run(run_id):
        return store
    log.warning("%s does not hold this run, so the report has no trajectories. See --store.", path)
    return None
