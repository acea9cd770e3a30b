"""One stage of training: its optimizer, its clock, its log and its checkpoints."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from pydantic import TypeAdapter, with_config
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from avatar_engine.agents.smart import ALWAYS_CALLS
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.policy import ADAPTER, Adapter, Policy
from avatar_engine.core.progress import Advance
from avatar_engine.core.record import Stage, StageName
from avatar_engine.models.jsonl import JsonlLog
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.gradient_workers import GradientWorkers
from avatar_engine.train.losses import Item, Objective, chosen
from avatar_engine.train.rewards import GradedGroup
from avatar_engine.train.student import Student

_FORMAT = 1
_REFERENCE_WIDTH = 576


@with_config(ser_json_inf_nan="constants")
@dataclass
class State:
    """`done` is the share of the stage that is behind it. The last five are for RL's rounds."""

    steps: int = 0
    rows: int = 0
    tokens: int = 0
    dropped: int = 0
    seconds: float = 0.0
    done: float = 0.0
    curves: dict[str, list[float]] = field(default_factory=dict)
    round: int = 0
    questions: list[int] | None = None
    position: int = 0
    probed: dict[int, GradedGroup] = field(default_factory=dict)
    chances: list[float] = field(default_factory=list)


_STATE = TypeAdapter(State)


class StageTrainer:
    """Takes the optimizer's steps. It goes on from the run's checkpoint, if that is of this stage.

    It ends in `seconds` from now, or once it has had `limit` seconds in all.
    """

    def __init__(
        self,
        name: StageName,
        context: TrainingContext,
        policy: Policy,
        student: Student,
        workers: GradientWorkers,
        seconds: float,
        limit: float | None,
    ) -> None:
        self.name, self.context, self.policy, self.student = name, context, policy, student
        self._workers, self._path, self._key = (
            workers,
            context.folder.stage,
            _key(name, context, policy),
        )
        self._log = JsonlLog(context.folder.log)
        self._optimizer = torch.optim.AdamW(
            student.weights, betas=(0.9, 0.99), weight_decay=0, fused=student.device.type != "mps"
        )
        self.state = self._restored() if has_checkpoint(name, context, policy) else State()
        self._before, self._spent, self._shown = self.state.done, self.state.seconds, 0
        self._allowed = max(1e-9, min(seconds, (limit or math.inf) - self._spent))
        self._started = self._saved = time.monotonic()

    @property
    def timed(self) -> float:
        """The share of the stage that is behind it, by the clock alone."""
        if self._allowed == math.inf:
            return 0.0
        passed = (time.monotonic() - self._started) / self._allowed
        return self._before + (1 - self._before) * passed

    def rate(self, given: float | None, usual: float) -> float:
        """Wider models take smaller steps."""
        return given or usual * min(1, _REFERENCE_WIDTH / self.student.width)

    def fits(self, turns: Sequence[Item]) -> bool:
        """Whether a trajectory is within the length limit. It is counted if not."""
        limit = self.context.settings.train.max_length
        within = all(len(item.turn.prompt) + len(item.turn.tokens) <= limit for item in turns)
        self.state.dropped += not within
        return within

    def step(
        self, items: Sequence[Item], rate: float, clip: float | None = None, temperature: float = 1
    ) -> float:
        tokens = sum(len(chosen(item.turn)) for item in items)
        loss = self._workers.backward(self.student, items, Objective(tokens, clip, temperature))
        size = float(torch.nn.utils.clip_grad_norm_(self.student.weights, 1.0))
        if not math.isfinite(loss + size):
            raise AvatarError(
                f"the loss is no longer a number. Lower learning_rate under [{self.name}], or use "
                "another dtype than float16."
            )
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self.state.steps += 1
        self.state.tokens += tokens
        return loss

    def report(self, advance: Advance, done: float, values: Mapping[str, float]) -> None:
        """Note that a share of the work is `done`. The state must be whole: it may be saved."""
        state, now = self.state, time.monotonic()
        state.done, state.seconds = min(1, max(done, self.timed)), self._spent + now - self._started
        for name, value in values.items():
            state.curves.setdefault(name, []).append(value)
        recorder = self.context.recorder
        if values:
            self._log.add(
                {"epoch": recorder.epoch, "stage": self.name, "step": state.steps, **values}
            )
            step = sum(stage.steps for stage in recorder.record.stages) + state.steps
            self._workers.accelerator.log({f"{self.name}/{k}": v for k, v in values.items()}, step)
        shown = (name for name in ("loss", "reward", "calls") if name in state.curves)
        note = ", ".join(f"{name} {fmean(state.curves[name][-8:]):.3f}" for name in shown)
        advance(round(100 * state.done) - self._shown, note)
        self._shown = round(100 * state.done)
        if now - self._saved >= self.context.settings.train.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        self.context.recorder.save()
        state = bytearray(_STATE.dump_json(self.state))  # it can be too large for the metadata
        tensors = {"state": torch.frombuffer(state, dtype=torch.uint8)}
        for number, weight in enumerate(self.student.weights):
            own = {"weight": weight, **self._optimizer.state.get(weight, {})}
            tensors |= {f"{number}.{name}": value.detach().cpu() for name, value in own.items()}
        draft = self._path.with_suffix(".draft")
        try:
            save_file(tensors, draft, {"key": self._key})
        except SafetensorError as error:
            raise AvatarError(f"cannot write {draft}: {error}") from None
        draft.replace(self._path)
        self._saved = time.monotonic()

    def finish(self, notes: Sequence[str]) -> Stage:
        state, context, adapter = self.state, self.context, None
        if state.steps:
            earlier = (before := self.policy[ADAPTER]) and before.indicators
            indicators = bool(earlier if self.name == "rl" else context.settings.smart.indicators)
            adapter = Adapter(
                id=self.student.save(context.folder.adapters).name,
                base=self.student.spec.name,
                indicators=indicators,
                sure=ALWAYS_CALLS if indicators else None,
            )
        if state.dropped:
            limit = context.settings.train.max_length
            notes = [
                *notes,
                f"{state.dropped:,} trajectories of over {limit:,} tokens were left out.",
            ]
        stage = Stage(
            name=self.name,
            epoch=context.recorder.epoch,
            start=self.policy.id,
            adapter=adapter,
            steps=state.steps,
            rows=state.rows,
            tokens=state.tokens,
            seconds=state.seconds,
            dropped=state.dropped,
            loss=_ends(state.curves.get("loss", [])),
            reward=_ends(state.curves.get("reward", [])),
            notes=tuple(notes),
        )
        context.recorder.trained(stage)
        self._path.unlink(missing_ok=True)
        return stage

    def _restored(self) -> State:
        with _reading(self._path) as saved:
            found: dict[int, dict[str, torch.Tensor]] = {}
            for key in sorted(set(saved.keys()) - {"state"}):
                number, _, name = key.partition(".")
                found.setdefault(int(number), {})[name] = saved.get_tensor(key).clone()
            for place, weight in enumerate(self.student.weights):
                weight.data.copy_(found[place].pop("weight"))
            state = _STATE.validate_json(saved.get_tensor("state").numpy().tobytes())
        moments = {place: own for place, own in found.items() if own}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        return state


def has_checkpoint(name: StageName, context: TrainingContext, policy: Policy) -> bool:
    """Whether the run has a checkpoint of this stage."""
    if not context.folder.stage.exists():
        return False
    with _reading(context.folder.stage) as saved:
        return bool(saved.metadata()["key"] == _key(name, context, policy))


def _key(name: StageName, context: TrainingContext, policy: Policy) -> str:
    return json.dumps(
        [_FORMAT, context.recorder.epoch, name, policy.id, context.settings.lora.rank]
    )


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as saved:
            yield saved
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} cannot be used ({error}). Delete it to start this stage again."
        ) from None


def _ends(values: Sequence[float]) -> tuple[float, float] | None:
    some = max(1, len(values) // 10)
    return (fmean(values[:some]), fmean(values[-some:])) if values else None
