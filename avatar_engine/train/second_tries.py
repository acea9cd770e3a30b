"""A teacher's second try at a query that it missed. No help that it gets holds the answer."""

from collections.abc import Iterator, Sequence
from functools import partial

from avatar_engine.agents.comparators.coaching import Coach
from avatar_engine.agents.comparators.demo_sets import demo_of
from avatar_engine.agents.comparators.hints import Hints
from avatar_engine.agents.comparators.mistakes import first_mistake
from avatar_engine.agents.loop import Episode
from avatar_engine.agents.prompt import Prompter
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.model import Model
from avatar_engine.train.context import TrainingContext
from avatar_engine.train.players import Draft
from avatar_engine.train.pool import Pool, Stored

_NEAREST = 3


def drafts(
    context: TrainingContext, policy: Policy, pool: Pool, misses: Sequence[tuple[Example, Stored]]
) -> Iterator[Draft]:
    """It is shown the successes on the nearest queries, and told about each call that fails.

    They follow its own demos, so that a server can keep those in its cache.
    """
    solved = [demo_of(r.query, r.steps, r.answer) for _, r in pool.lessons() if r.is_plain]
    own, nearest = Prompter(policy), Prompter(Policy(demos=solved, shots=_NEAREST))
    hints = Hints({name: tool.description for name, tool in context.actor.tools.items()})

    def coach(hint: str, episode: Episode, model: Model) -> None:
        helper = Coach(context.task, episode, model, hints)
        helper.tell(hint)
        helper.go_on()

    for example, row in misses:
        tried = Trajectory(answer=row.answer, messages=row.messages)
        mistake = first_mistake(example, tried, context.actor.tools)
        hint = hints.first(mistake, None) if mistake.kind == "no call" else ""
        demos = (*own.demos(example.prompt), *nearest.demos(example.prompt))
        shown = policy.but(demos=demos, shots=len(demos), demos_as_turns=True)
        yield Draft(example, parent=row, policy=shown, coach=partial(coach, hint))
