"""A run's policy over a changed knowledge base, as a new bundle."""

import logging
from dataclasses import dataclass
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.data.config import TaskConfig, read_config
from avatar_engine.data.knowledge_changes import Changes, changed_knowledge
from avatar_engine.optimizer.run_folder import check_unused
from avatar_engine.report.terminal import Watcher
from avatar_engine.retrieval.components import ANSWERED, PROGRAM
from avatar_engine.retrieval.program.priors import is_closed_set
from avatar_engine.retrieval.signals import Prior, uses_answers
from avatar_engine.runs.exporting import export
from avatar_engine.runs.saved import SavedRun
from avatar_engine.runs.settings import layered

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """The new bundle's `path`, and the counts of nodes. It stands for its folder, as a run does."""

    path: Path
    added: int
    changed: int
    removed: int
    unchanged: int

    def __fspath__(self) -> str:
        return str(self.path)


def update(
    saved: SavedRun,
    nodes: Path,
    edges: Path | None,
    out: Path,
    replace: bool | None,
    progress: bool,
) -> Update:
    if not saved.record.task.nodes:
        raise InputError(f"{saved.folder.path} has no knowledge base to update.")
    check_unused(out, "--out")
    with Watcher(progress).bars():
        settings = layered(None, {}, saved.settings_for_use())
        encoders = saved.context(settings, ()).encoders
        assert encoders is not None
        needs_model = encoders.kb(None).has_ready_vectors
        old = encoders.kb(encoders.default if needs_model else None)
        kb, changes = changed_knowledge(old, nodes, edges, _config(saved, nodes), replace)
    _warn_of_priors(saved, changes)
    path = export(saved, out, False, (), progress, kb)
    return Update(path, *changes)


def _config(saved: SavedRun, nodes: Path) -> TaskConfig:
    """A task.toml beside the file names its columns, or else that of the run's task does."""
    source = Path(saved.record.task.source or "")
    is_own = (nodes.parent / "task.toml").is_file() or not (
        source.is_absolute() and source.is_dir()
    )
    return read_config(nodes.parent if is_own else source)


def _warn_of_priors(saved: SavedRun, changes: Changes) -> None:
    recipes = {signal.recipe for signal in saved.policy[PROGRAM]} - {Prior(of="classifier")}
    if changes.added and any(map(uses_answers, recipes)) and is_closed_set(saved.policy[ANSWERED]):
        log.warning(
            "This policy's priors give nothing to a new node, so it will seldom win. Optimize "
            "again with an embedding model, and update that run."
        )
