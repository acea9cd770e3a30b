"""Rejection-sampling fine-tuning."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER
from avatar_engine.core.progress import progress
from avatar_engine.models.local.tree import Tree
from avatar_engine.train import dataset
from avatar_engine.train.dataset import Stored
from avatar_engine.train.losses import Item, read
from avatar_engine.train.stage import StageTrainer

_RATE = 1e-3
_WARM_UP = 0.03
_DECAY = 0.5  # the share of the stage over which the rate falls to nothing
_BATCH_TOKENS = {"cpu": 384, "mps": 1024, "cuda": 4096}
_PASSES, _MOST_PASSES, _FEW_ROWS = 2, 8, 600


def fine_tune(trainer: StageTrainer, lessons: Sequence[tuple[Example, Stored]]) -> None:
    """Rows come in an endless seeded order, which a later stage takes up where this one stops."""
    context, state, settings = trainer.context, trainer.state, trainer.context.settings.distill
    endpoint = context.models.endpoints["actor"]

    @cache
    def items(number: int) -> list[Item]:
        example, row = lessons[number]
        [episode] = context.agent.episodes(trainer.policy, [example])
        messages = dataset.conversation(episode, row, endpoint).messages
        turns = [Item(turn) for turn in dataset.turns(trainer.student.template, messages)]
        return turns if trainer.fits(turns) else []

    if not any(map(items, range(len(lessons)))):
        limit = context.settings.train.max_length
        raise InputError(
            f"all {len(lessons):,} trajectories are longer than {limit:,} "
            "tokens, so there is nothing to train on. Raise max_length under [train] in the "
            "--config file."
        )
    passes = settings.passes or min(_MOST_PASSES, max(_PASSES, _FEW_ROWS / len(lessons)))
    total, row_at = math.ceil(passes * len(lessons)), _order(trainer, len(lessons))
    size = settings.batch_tokens or _BATCH_TOKENS.get(trainer.student.device.type, 384)
    peak = trainer.rate(settings.learning_rate, _RATE)
    with progress("Fine-tuning", 100) as advance:
        while state.position < total and (trainer.timed < 1 or not state.steps):
            prefixes, batch, shared = Tree(), list[Item](), 0
            while state.position < total and len(prefixes) - shared < size:
                turns = items(row_at(state.position))
                rows = [prefixes.add(read(item.turn)) for item in turns]
                if batch and rows and not shared:  # the system prompt is not what is learned
                    shared = len(rows[0].slots) - rows[0].new
                batch += turns
                state.position, state.rows = state.position + 1, state.rows + bool(turns)
            if batch:
                warm = max((state.steps + 1) / 10, state.done / _WARM_UP)
                rate = peak * min(1, warm, (1 - state.done) / _DECAY)
                values = {"loss": trainer.step(batch, rate), "rate": rate}
                trainer.report(advance, state.position / total, values)


def _order(trainer: StageTrainer, count: int) -> Callable[[int], int]:
    stages = trainer.context.recorder.record.stages
    earlier = sum(stage.rows for stage in stages if stage.name == "distill")
    parent = trainer.context.recorder.record.parent and trainer.policy[ADAPTER] is not None

    @cache
    def shuffled(lap: int) -> list[int]:
        return trainer.context.rng("distill", lap, parent or None).permutation(count).tolist()

    return lambda position: shuffled((earlier + position) // count)[(earlier + position) % count]
