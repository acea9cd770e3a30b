"""Optimizing a teacher's prompt before it teaches: a run of its own, inside its student's."""

from contextlib import closing
from dataclasses import replace
from time import monotonic

from avatar_engine.config import LIMITS, Settings, Smart
from avatar_engine.optimizer.advisor import AwaitingReplyError
from avatar_engine.optimizer.recorder import RunRecorder
from avatar_engine.optimizer.run_folder import RunFolder, is_free
from avatar_engine.report import standings
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs.saved import Run, SavedRun
from avatar_engine.runs.settings import resolve
from avatar_engine.runs.start import Setup, start

_SHARE = 3  # it may spend one part in so many of each limit


def optimize(student: Setup, folder: RunFolder, recorder: RunRecorder) -> None:
    """Unless the student's run has its teacher's policy already. One that was stopped goes on."""
    if not student.settings.teacher_epochs or folder.guide("teacher") is not None:
        return
    watcher = Watcher(student.options.progress)
    watcher.heading(f"First the teacher, {student.settings.teacher_model}: optimizing its prompt.")
    run = _run(student, folder, recorder, watcher)
    if run.status == "waiting":
        raise AwaitingReplyError(run.record.stopped_because)
    recorder.taught_by(run.record.id, standings.of_teacher(run.record))
    recorder.save()
    folder.save_guide(run.policy, "teacher")
    watcher.heading(f"Now the student, {student.settings.student_model}.")


def _run(student: Setup, folder: RunFolder, recorder: RunRecorder, watcher: Watcher) -> Run:
    record, place = recorder.record, folder.teacher
    saved = None if is_free(place) else SavedRun(place)
    if saved and saved.record.status == "finished":
        return saved.as_run()
    options = replace(
        student.options, out=place, store=record.store, on_event=None, started=monotonic()
    )
    task, settings = resolve(student.task, _settings(student.settings))
    setup = Setup("optimize", task, settings, student.source, options, record.base_url)
    setup.join(student.models.budget, as_role="teacher")
    if saved is None:
        return start(setup, record.task.source, None, watcher)
    with closing(setup.models), saved.folder.exclusive():
        now = setup.record(record.task.source, saved.folder, recorder.store)
        renewed = {name: getattr(now, name) for name in ("settings", "folder", "store")}
        return setup.carry_out(saved.folder, saved.record.model_copy(update=renewed), watcher, True)


def _settings(student: Settings) -> Settings:
    shares = {
        name: limit // _SHARE if isinstance(limit, int) else limit / _SHARE
        for name in LIMITS
        if (limit := getattr(student, name)) is not None
    }
    own = {"epochs": student.teacher_epochs, "patience": None, "smart": Smart()}
    return student.without_student().model_copy(update=shares | own)
