"""Rejection-sampling fine-tuning."""

import math
from collections.abc import Callable, Sequence
from functools import cache

from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.progress import progress
from avatar_engine.models.local.tree import Tree
from avatar_engine.train.losses import Item, read
from avatar_engine.train.pool import Stored
from avatar_engine.train.stage import StageTrainer

_RATE = 1e-3
_WARM_UP = 0.03
_DECAY = 0.5  # the share of the stage over which the rate falls to nothing
_BATCH_TOKENS = {"cpu": 384, "mps": 1024, "cuda": 4096}
_WITH_PROMPT = 5  # one batch in so many
_PASSES, _MOST_PASSES, _FEW_ROWS = 2, 8, 1400


def fine_tune(trainer: StageTrainer, lessons: Sequence[tuple[Example, Stored]]) -> None:
    """Rows come in an endless seeded order, which a later stage takes up where this one stops.

    Where a learned prompt is being left out, some batches still have it, so that the gate can try
    the weights both ways.
    """
    context, state, settings = trainer.context, trainer.state, trainer.context.settings.distill
    usual = context.for_weights(trainer.policy)
    now_and_then = trainer.policy if settings.prompt == "auto" else usual

    @cache
    def items(policy: Policy, number: int) -> list[Item]:
        chats = context.player.chats(policy, *lessons[number])
        turns = [Item(turn) for chat in chats for turn in chat.turns(trainer.student.template)]
        return turns if trainer.fits(turns) else []

    if not any(items(usual, number) for number in range(len(lessons))):
        if not state.dropped:
            raise InputError(
                "the agent went another way each time that it was given the same replies again, so "
                "there is nothing to train on. Its steps must follow from its model's replies."
            )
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
            policy = now_and_then if state.steps % _WITH_PROMPT == 1 else usual
            while state.position < total and len(prefixes) - shared < size:
                turns = items(policy, row_at(state.position))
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
