"""Starting a run: from a task and settings to an actor, a folder, and the search carried out."""

import logging
import platform
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pydantic_core import to_json

from avatar_engine.agents import texts
from avatar_engine.agents.components import without_demos
from avatar_engine.agents.held_examples import with_current_rows
from avatar_engine.agents.prompt import first_policy
from avatar_engine.config import Settings
from avatar_engine.core.data import digest
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.queries import query_key
from avatar_engine.core.record import Job, RunRecord, TaskInfo
from avatar_engine.core.trajectory import Case
from avatar_engine.data.feedback import with_feedback
from avatar_engine.data.folder import tools_file
from avatar_engine.data.task import SPLITS, Task
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import MANUAL, url_from_environment
from avatar_engine.optimizer.actor import NEEDS_MODEL
from avatar_engine.optimizer.advisor import Advisor, AwaitingReplyError, Manual, seems_small
from avatar_engine.optimizer.comparator import Comparator, SearchContext
from avatar_engine.optimizer.optimization import Optimization, Trainer
from avatar_engine.optimizer.planner import warn_if_too_small
from avatar_engine.optimizer.recorder import Event, RunRecorder
from avatar_engine.optimizer.rollouts import SavedEpisodes, evaluate
from avatar_engine.optimizer.rubric import report_agreement
from avatar_engine.optimizer.run_folder import RunFolder, slug
from avatar_engine.report import rankings, standings
from avatar_engine.report.terminal import Watcher
from avatar_engine.runs import seeding, students
from avatar_engine.runs.actors import ActorSource, comparators_from
from avatar_engine.runs.saved import Run, SavedRun
from avatar_engine.runs.settings import models_for
from avatar_engine.runs.store import write_report
from avatar_engine.runs.user_code import (
    code_version,
    data_versions,
    environment_versions,
    file_of,
    helper_versions,
)
from avatar_engine.serving.tool_files import check_no_keys
from avatar_engine.store.connection import prepare
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.store.recorder import Recorder
from avatar_engine.tools.tool import Tool, source_version
from avatar_engine.train.rewards import Reward

log = logging.getLogger(__name__)

_STAGES = ("distill", "rl")
_PACKAGES = ("avatar-engine", "bm25s", "duckdb", "numpy", "onnxruntime", "PyStemmer", "scipy")
_IF_USED = ("accelerate", "dspy", "peft", "torch", "transformers", "vllm")


@dataclass(frozen=True)
class RunOptions:
    """What a caller gives besides the task and the settings."""

    out: str | Path | None = None
    store: str | Path | None = None
    progress: bool = True
    comparators: Sequence[str | Comparator] | None = None
    on_event: Callable[[Event], object] | None = None
    reward: Reward | str | None = None
    logs: seeding.LogNames | None = None
    started: float = field(default_factory=time.monotonic)


class Setup:
    """A task with its actor and models, checked. Nothing has been called or written yet."""

    def __init__(
        self,
        job: Job,
        task: Task,
        settings: Settings,
        source: ActorSource,
        options: RunOptions,
        saved_url: str | None,
    ) -> None:
        self.job, self.task, self.source, self.options = job, task, source, options
        budget = Budget(settings.limits, options.started)
        self.models = models_for(settings, budget, saved_url, judged=task.is_judged)
        self.models.timed = {"actor"} if task.time_price else set()
        self.actor = source.for_task(task, settings, self.models)
        self.actor.check(task)
        self.settings = settings.model_copy(
            update={"sample": settings.sample or self.actor.sample_size}
        )
        if not (options.on_event is None or callable(options.on_event)):
            raise InputError("on_event must be a function of an event.")
        self.comparators = comparators_from(options.comparators)
        self.reward = students.own_reward(settings, job, options.reward)
        self._load_models()
        self._set_initial_policy()
        self.feedback: Sequence[Case] = ()
        self.inherits = False
        self.teacher_policy: Policy | None = None
        self.before_search: Callable[[RunFolder, RunRecorder], None] = lambda folder, recorder: None
        self._is_inside = False

    def join(self, whole: Budget, as_role: str) -> None:
        """Become a part of another run, in which this actor's model has that role."""
        self.models.budget.part_of, self.models.budget.known_as = whole, {"actor": as_role}
        self._is_inside = True

    def add_feedback(self, cases: Sequence[Case]) -> dict[str, int]:
        """Join served queries to the task. Returns their counts, by what became of them."""
        self.task, self.feedback, counts = with_feedback(self.task, cases, self.actor.needs_answers)
        if cases:  # they may bring new labels, which the instructions list
            self._set_initial_policy()
        return counts

    def start_from(self, policy: Policy) -> None:
        self.first, self.inherits = self.completed(policy), True

    def completed(self, policy: Policy) -> Policy:
        """An earlier run's policy. The components that it lacks are the initial policy's."""
        lacking = {name: self.initial[name] for name in self.initial if name not in policy}
        return self.actor.adapt(policy.but(**lacking))

    def record(self, source: str | None, folder: RunFolder, store: Path) -> RunRecord:
        encoders, references = self.actor.context.encoders, [name for _, name in self.comparators]
        return RunRecord(
            id=f"{slug(self.task.name)}-{secrets.token_hex(4)}",
            job=self.job,
            started_at=datetime.now(UTC),
            folder=str(folder.path.resolve()),
            store=str(store.resolve()),
            task=self._task_info(source),
            settings=self.settings.model_dump(mode="json"),
            versions=_versions(),
            embedding_model=encoders.default if encoders else None,
            policy_id=self.first.id,
            actor=self.actor.name,
            actor_source=self.source.reference,
            actor_version=code_version(self.actor) if self.source.reference else None,
            comparators=None if self.options.comparators is None else tuple(references),
            base_url=url_from_environment() if self.models.endpoints else None,
        )

    def carry_out(
        self, folder: RunFolder, record: RunRecord, watcher: Watcher, resumed: bool
    ) -> Run:
        self._prepare(folder, record)

        def show(event: Event) -> None:
            if event.kind != "finish":
                watcher(event.record)

        recorder = RunRecorder(
            folder,
            Recorder(Path(record.store), record.id),
            record,
            self.first,
            self.models.budget,
            [show, *filter(None, [self.options.on_event])],
            texts.files,
        )
        if resumed:
            recorder.rewind(folder.checkpoint())
            watcher.resumed(recorder.record)
        try:
            recorder.save()
            self.before_search(folder, recorder)
            self._optimize(folder, recorder)
        except AwaitingReplyError as error:
            recorder.abandon("waiting", str(error))
        except (KeyboardInterrupt, Exception) as error:
            self._abandon(folder, recorder, error)
            raise
        if recorder.record.test and not self.models.budget.spent.get("actor"):
            self._write_rankings(recorder.policy, folder)
        try:
            write_report(folder.path)
        except Exception as error:  # noqa: BLE001 - the run itself has succeeded
            log.warning("The run is saved, but its report could not be written: %s", error)
        folder.unfinished.unlink()
        recorder.announce("finish")
        comparators = self.options.comparators
        return Run(folder.path, recorder.record, recorder.policy, self.source, comparators)

    def _set_initial_policy(self) -> None:
        self.first = self.initial = self.actor.initial_policy(self.task)
        if not isinstance(self.initial, Policy):
            raise InputError(f"{self.actor.name}.initial_policy must return a Policy.")
        self.guard = self.source.guard(self.actor, self.task, self.initial)

    def _optimize(self, folder: RunFolder, recorder: RunRecorder) -> None:
        # The run that this one started from may have learned from some of the test queries.
        task = self.task
        unseen = folder.unseen(task.test) if recorder.record.parent else task.test
        if seen := len(task.test) - len(unseen):
            log.warning("The earlier run saw %d test queries, which are left out.", seen)
        search = SearchContext(
            replace(task, test=unseen) if seen else task,
            self.guard,
            self._advisor(folder),
            recorder,
        )
        comparators = [
            each
            for own, _ in self.comparators
            for each in ([own] if own else self.actor.comparators(search))
        ]
        if not (comparators or self.settings.student_model) and self.settings.epochs:
            log.warning("%s has no comparator, so nothing is proposed.", self.actor.name)
        training: AbstractContextManager[Trainer | None] = nullcontext()
        if self.settings.student_model:
            training = students.training(
                task.answerable(), self.actor, self.settings, folder, recorder, self.reward
            )
        if logs := folder.logs():
            self.guard.cover(seeding.guarded_examples(logs))
        with training as trainer:
            saved = SavedEpisodes(self.models.reply_cache, self._conditions())
            Optimization(
                self.actor, comparators, self.settings, search, saved, self.feedback, trainer, logs
            ).run(self._baselines, seen)

    def _baselines(self) -> Mapping[str, Policy]:
        report_agreement(self.task, self.models)  # within the budget, before anything else
        self.actor.prepare(self.task)
        if (initial := self.actor.initial_policy(self.task)) != self.initial:
            self.guard.start_from(initial)
            self.first = self.actor.adapt(self.first) if self.inherits else initial
        if not (self.inherits or self.settings.student_model):
            return self.source.baselines(self.actor, self.task)
        self.actor.warm(self.first, self.task.train[0].query)  # here, where its progress shows
        return {students.start_name(self.settings, self.first): self.first}

    def _advisor(self, folder: RunFolder) -> Advisor | None:
        if "comparator" not in self.models:
            return None
        endpoints, prompts = self.models.endpoints, self.settings.comparator_prompts
        if endpoints["comparator"].model == MANUAL:
            return Advisor(Manual(folder.manual))
        is_small = seems_small(endpoints["comparator"], endpoints.get("actor"))
        return Advisor(self.models["comparator"], prompts == "short" if prompts else is_small)

    def _conditions(self) -> str:
        """A hash of all that can change an episode or its score, but its policy and its example."""
        names = ("reranker", "max_steps", "tool_timeout", "max_observation")
        limits = to_json({name: self.settings.model_dump()[name] for name in names}).decode()
        sampling = {"model", "base_url", "temperature", "max_output_tokens", "extra"}
        sampling |= {"tool_protocol", "chat_template_kwargs"}
        metric = self.task.metric
        conditions = [limits]
        conditions += [metric if isinstance(metric, str) else source_version(metric)]
        conditions += self.task.metric_settings
        conditions += [tool.version for tool in self.actor.tools.values()]
        for role, endpoint in sorted(self.models.endpoints.items()):
            if role not in ("comparator", "teacher"):
                conditions.append(endpoint.model_dump_json(include=sampling))
        if self.source.reference:
            conditions += [code_version(self.actor), *map(source_version, self.task.tools)]
            conditions += data_versions(self.actor)
            conditions += filter(None, [self.settings.agent_command])
        conditions += helper_versions([self.task.metric, *self.task.tools])
        if self.task.environment:
            conditions += environment_versions(self.task.environment)
        if self.task.has_user:
            conditions.append(str(self.settings.max_user_turns))
        return digest(conditions)

    def _load_models(self) -> None:
        """So that a missing key, package or model shows before a run exists."""
        for role, endpoint in self.models.endpoints.items():
            if role != "embedding" and endpoint.model != MANUAL:
                self.models[role]
        if self.task.is_judged and "judge" not in self.models:
            raise InputError(f"the metric is a model's judgement. {NEEDS_MODEL}")
        if self.settings.reranker:
            self.models.reranker(self.settings.reranker)
        if encoders := self.actor.context.encoders:
            encoders.load(self.settings.encoders)

    def _prepare(self, folder: RunFolder, record: RunRecord) -> None:
        self.models.adapters = folder.adapters
        if encoders := self.actor.context.encoders:
            encoders.tuned = folder.encoders
        self.models.budget.keep_in(folder.ledger)
        folder.unfinished.touch()
        if self.settings.cache:
            self.models.reply_cache.keep_in(folder.replies)
        if record.task.own_tools:
            _copy_code(tools_file(record.task.source), folder.tools)
        _copy_code(file_of(record.actor_source), folder.actor)

    def _abandon(self, folder: RunFolder, recorder: RunRecorder, error: BaseException) -> None:
        self.models.budget.close()
        if isinstance(error, KeyboardInterrupt):
            recorder.abandon("interrupted", "it was interrupted")
        else:
            recorder.abandon("failed", keys.scrub(str(error)).rstrip(".") or type(error).__name__)
        if self._is_inside:
            return
        message = ["Stopped."]
        if recorder.record.baseline:
            message.append(f"The best policy so far is in {folder.path}.")
        if self.job != "compile":
            message.append(f"To go on: avatar resume {shlex.quote(str(folder.path))}")
        log.warning("%s", " ".join(message))

    def _write_rankings(self, policy: Policy, folder: RunFolder) -> None:
        """The files for the task's leaderboard. `bench` writes them for an actor that costs."""
        task, name = self.task, folder.path.resolve().name
        try:
            for split, examples in task.leaderboard.splits.items() if task.leaderboard else ():
                label = f"Ranking the {split} queries"
                ranked = evaluate(self.actor, policy, task, examples, label, rankings.DEPTH)
                rankings.write(folder.rankings, name, split, examples, ranked)
        except AvatarError as error:
            log.warning("The run is saved, but not its rankings: %s. Use avatar bench.", error)

    def _task_info(self, source: str | None) -> TaskInfo:
        task, reading = self.task, None
        may_use = self.actor.tools or (self.source.reference and not self.actor.brings_own_tools)
        tools = self.actor.context.tools if may_use else ()
        if not task.on_answers and all(example.answer for example in task.examples):
            reading = first_policy(replace(task, metric="exact_match"), passages=True).instructions
        in_world = [tool.name for tool in task.environment_tools]
        return TaskInfo(
            name=task.name,
            description=task.description,
            metric=task.metric_name,
            synthetic=task.synthetic,
            inputs=tuple(dict.fromkeys(name for e in task.train for name in e.inputs)),
            sample=next((example.query for example in task.train if example.query), ""),
            nodes=len(task.kb.nodes) if task.kb else 0,
            edges=task.kb.edge_count if task.kb else 0,
            examples={split: len(task.split(split)) for split in SPLITS},
            on_answers=bool(task.on_answers),
            source=source,
            fingerprint=task.fingerprint,
            tools=(*(t if isinstance(t, str) else Tool(t).name for t in tools), *in_world),
            own_tools=(*(Tool(t).name for t in tools if not isinstance(t, str)), *in_world),
            reading=reading,
            test_split=digest(sorted(set(map(query_key, task.test)))),
            lookalike_labels=task.lookalike_labels,
            instructions=digest([self.initial.instructions]),
            descriptions={name: tool.description for name, tool in self.actor.tools.items()},
        )


def start(setup: Setup, source: str | None, origin: SavedRun | None, watcher: Watcher) -> Run:
    """Make the run's folder, and carry it out. `source` is where its task is found again."""
    store, training = Path(setup.options.store or DEFAULT_STORE).expanduser(), _trains(setup.job)
    with closing(setup.models):
        is_first_student = training and not (origin and _trains(origin.record.job))
        is_for_feedback = not (is_first_student or setup.job in _STAGES)
        served = origin.feedback(store, setup.task, is_for_feedback) if origin else []
        about: dict[str, object] = {"feedback": setup.add_feedback(served)}
        if origin:
            _inherit(setup, origin)
        if training:
            students.check(setup.settings, setup.models)
        else:
            warn_if_too_small(setup.task, setup.actor, setup.first, setup.settings)
        logs = seeding.logged_cases(setup.options.logs, store, setup.task, setup.actor)
        prepare(store)  # a store that cannot be used should stop the run before it exists
        with RunFolder.create(setup.options.out, setup.task.name) as folder:
            record, task = setup.record(source, folder, store), setup.task
            if origin:
                about |= {"parent": origin.record.id, "test_uses": origin.test_uses(record.task)}
                about["base_url"] = record.base_url or origin.record.base_url
                origin.hand_down(folder, training)
            if origin and setup.teacher_policy is not None:
                folder.save_guide(setup.teacher_policy, "teacher")
                about |= _about_teacher(origin.record, setup.settings)
            record = record.model_copy(update=about)
            seen = [*task.train, *task.val, *(example for example, _ in logs)]
            folder.save_task(task.kb, seen, origin.folder if origin else None)
            folder.save_logs(logs)
            folder.save_feedback(served)
            folder.save(record, setup.first)
        with folder.exclusive():
            return setup.carry_out(folder, record, watcher, resumed=False)


def _trains(job: Job) -> bool:
    return job == "evolve" or job in _STAGES


def _inherit(setup: Setup, origin: SavedRun) -> None:
    """A student can also learn from a program, whose policy it does not take over."""
    fits, policy = (
        setup.source.can_start_from(origin.record, setup.actor),
        origin.policy_to_inherit(),
    )
    if _trains(setup.job):
        if fits:  # it needs no demos
            setup.start_from(without_demos(policy))
        taught = policy if fits and not policy[ADAPTER] else None
        if (taught := origin.folder.guide("teacher") or taught) is not None:
            setup.teacher_policy = setup.completed(with_current_rows(taught, setup.task))
    elif fits:
        setup.start_from(with_current_rows(policy, setup.task))
    else:
        raise InputError(
            f"{origin.folder.path} holds the policy of the actor {origin.record.actor}, which this "
            f"{setup.actor.name} cannot start from. Remove --actor, or --from."
        )


def _about_teacher(origin: RunRecord, settings: Settings) -> dict[str, object]:
    """Nothing is known of a teacher that is not the earlier run's model."""
    if origin.settings.get("model") != settings.model:
        return {}
    if _trains(origin.job):
        return {"teacher": origin.teacher, "teacher_run": origin.teacher_run}
    return {"teacher": tuple(standings.of_teacher(origin)), "teacher_run": origin.id}


def _copy_code(original: Path | None, copy: Path) -> None:
    """Keep the user's file with the run, unless a key is written in it."""
    if not (original and original.is_absolute() and original.is_file()):
        return
    try:
        check_no_keys([original])
    except InputError:
        copy.unlink(missing_ok=True)
        log.warning("%s holds a key, so the run keeps no copy of it, and needs it there.", original)
    else:
        shutil.copyfile(original, copy)


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in (*_PACKAGES, *filter(sys.modules.get, _IF_USED)):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
