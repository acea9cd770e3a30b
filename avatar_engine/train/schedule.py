"""When each stage of training runs, and how much of the time it gets."""

from collections.abc import Sequence

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.policy import ADAPTER, Policy, Proposal
from avatar_engine.core.record import Job, Stage, StageName, TrainingStep
from avatar_engine.data.task import Task
from avatar_engine.models.budget import BudgetError
from avatar_engine.optimizer.gate import Gate
from avatar_engine.retrieval.actor import baselines, optimize_program
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.train import rewards, smart
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.distill import fine_tune
from avatar_engine.train.flywheel import Flywheel
from avatar_engine.train.gradient_workers import GradientWorkers
from avatar_engine.train.rl import CurriculumRL
from avatar_engine.train.stage import StageTrainer, has_checkpoint
from avatar_engine.train.student import Spec, Student

_WEIGHTS = {"distill": 3.0, "rl": 1.0}
_LATER = 0.5  # each cycle gets this much of the time of the one before
_FLYWHEEL = 0.25  # of a distillation's time
_PROBING = 0.4  # of what is left then
_VERDICT = 1.15


def allowance(weights: Sequence[float], left: float, verdict: float) -> float:
    """The first stage's share of the time that is `left`, once each has its `verdict`.

    The last stages are given up while one would train for less time than its verdict takes.
    """
    for count in range(len(weights), 0, -1):
        unit = (left - count * verdict) / sum(weights[:count])
        if count == 1 or unit * min(weights[:count]) >= verdict:
            break
    return unit * weights[0]


class TrainingSchedule:
    """The loop's `Trainer`: distillation and RL at intervals, over a run of `epochs` epochs."""

    def __init__(
        self,
        context: TrainingContext,
        job: Job,
        epochs: int,
        workers: GradientWorkers,
        reward: rewards.Reward | None,
    ) -> None:
        self._context, self._job, self._workers, self._reward = context, job, workers, reward
        self._epochs = epochs

    def due(self, epoch: int) -> tuple[TrainingStep, ...]:
        settings, steps = self._context.settings, list[TrainingStep]()
        for stage in self._stages(epoch):
            both_ways = stage == "distill" and settings.distill.prompt == "auto"
            steps += [stage, "prompt"] if both_ways else [stage]
        chooses = settings.smart.indicators and settings.smart.sure is None
        return (*steps, "threshold") if steps and chooses else tuple(steps)

    def _stages(self, epoch: int) -> tuple[StageName, ...]:
        settings = self._context.settings
        if self._job in ("distill", "rl"):
            return () if epoch else (self._job,)
        if epoch == self._epochs or epoch % (settings.every or 1) == 0:
            return ("distill", "rl") if self._has_rl(epoch) else ("distill",)
        return ()

    def _has_rl(self, epoch: int) -> bool:
        """Once RL has shown no gain on validation, its time goes to fine-tuning."""
        recorder = self._context.recorder
        tried = {s.epoch for s in recorder.record.stages if s.name == "rl" and s.epoch < epoch}
        gained = {c.epoch for c in recorder.comparisons if c.origin == "rl" and c.verdict.accepted}
        return bool(self._context.settings.rl.rounds) and tried <= gained

    def is_trained(self, policy: Policy) -> bool:
        return policy[ADAPTER] is not None

    def __call__(
        self, name: TrainingStep, epoch: int, gate: Gate, gate_seconds: float
    ) -> Proposal | None:
        context, policy = self._context, gate.incumbent
        if name == "prompt":
            return self._with_prompt(policy)
        if name == "threshold":
            return smart.threshold(context, gate)
        stages = context.recorder.record.stages
        stage = next(
            (s for s in stages if (s.name, s.epoch, s.start) == (name, epoch, policy.id)), None
        )
        verdict = _VERDICT * gate_seconds
        stage = stage or self._train(name, policy, self._seconds(name, epoch, verdict), verdict)
        if stage.adapter is None:
            return None
        prompted = context.for_weights(policy) if name == "distill" else policy
        notes = () if prompted.same_as(policy) else ("The learned prompt is left out.",)
        trained = prompted.but(adapter=stage.adapter).child_of(policy)
        return Proposal(trained, f"{stage}.", origin=name, notes=notes)

    def _with_prompt(self, incumbent: Policy) -> Proposal | None:
        """The weights that were just distilled, with the learned prompt that they went without."""
        recorder = self._context.recorder
        assert recorder.checkpoint is not None
        stage = next(s for s in reversed(recorder.record.stages) if s.name == "distill")
        learned = next(policy for policy in recorder.checkpoint.best if policy.id == stage.start)
        if stage.adapter is None or self._context.for_weights(learned).same_as(learned):
            return None
        return Proposal(learned.but(adapter=stage.adapter).child_of(incumbent), origin="prompt")

    def _seconds(self, name: StageName, epoch: int, verdict: float) -> float:
        now = self._stages(epoch)
        later = filter(None, map(self._stages, range(epoch + 1, self._epochs + 1)))
        cycles = [now[now.index(name) :] if name in now else (name,), *later][:8]
        weights = [_WEIGHTS[each] * _LATER**n for n, cycle in enumerate(cycles) for each in cycle]
        seconds = allowance(weights, self._context.models.budget.seconds_left, verdict)
        if seconds < (verdict / 2 if self._context.recorder.record.stages else 1):
            raise BudgetError("the time limit was reached")
        return seconds

    def _train(self, name: StageName, policy: Policy, seconds: float, verdict: float) -> Stage:
        context, budget = self._context, self._context.models.budget
        context.folder.training.mkdir(exist_ok=True)
        end, endpoint = budget.seconds + seconds, context.models.endpoints["actor"]
        start = context.models.actor(policy[ADAPTER]).endpoint.adapter
        settings = context.settings
        spec = Spec.of(endpoint, settings, settings.seed, start)

        def new_trainer(limit: float | None) -> StageTrainer:
            student = Student(spec, endpoint.device)
            self._weights = student.base  # so that the next stage does not load them again
            return StageTrainer(
                name, context, policy, student, self._workers, end - budget.seconds, limit
            )

        if name == "rl":
            trainer = new_trainer(settings.rl.seconds)
            return trainer.finish(CurriculumRL(trainer, self._reward).run())
        flywheel, notes = None, list[str]()
        # With a checkpoint, more rows would upset the saved place among them.
        if not has_checkpoint(name, context, policy):
            guide = self._guide(_FLYWHEEL * seconds)
            flywheel = Flywheel(context, policy, guide, _FLYWHEEL * (end - budget.seconds))
            flywheel.run()
            if context.agent and settings.smart.on:
                chains = smart.ChainBuilder(context, context.agent, policy)
                notes += chains.build(_PROBING * (end - budget.seconds))
            if context.recorder.record.stages:  # the test of those weights comes before more
                budget.check_time(verdict)
        pool = context.pool()
        if not (lessons := pool.lessons()):
            raise AvatarError(
                "no training query has a successful trajectory, so there is nothing to distil. "
                "Give a teacher that can do the task, with --model."
            )
        found = f"Successes for {len(lessons):,} of {len(pool.examples):,} training queries."
        if flywheel and (made := flywheel.summary(pool.bar)):
            found += f" The flywheel's: {made}."
        if pool.lucky:
            queries = "1 query" if pool.lucky == 1 else f"{pool.lucky:,} queries"
            notes.append(f"Successes on {queries} look like luck, and are left out.")
        fine_tune(trainer := new_trainer(settings.distill.seconds), lessons)
        return trainer.finish([found, *notes])

    def _guide(self, seconds: float) -> Policy | None:
        """A program optimized on the same task, for its routes. Priors have none to give."""
        context, task = self._context, self._context.task
        agent, wanted = context.agent, "route" in context.settings.flywheel.operations
        if not (agent and agent.browser and wanted and "follow" in agent.built_in):
            return None
        if (saved := context.folder.guide()) is not None:
            return saved
        kb = agent.browser.kb
        plain = agent.settings.model_copy(update={"priors": False})
        retrieval = Task(kb=kb, train=task.train, val=task.val, metric=task.rank_metric_name)
        starts, budget = baselines(kb).values(), context.models.budget
        best = optimize_program(Ranker(kb), retrieval, starts, plain, budget, seconds).incumbent
        context.folder.save_guide(best)
        return best
