"""Finding what the student knows with no tools, and storing a chain for each query that fits it."""

import time
from collections.abc import Sequence
from functools import partial

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.prompt import first_policy
from avatar_engine.core import answers, workers
from avatar_engine.core.example import Example
from avatar_engine.core.matching import contains
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import GOOD, Trajectory
from avatar_engine.models.budget import BudgetError
from avatar_engine.store.experience import Stored
from avatar_engine.train.flywheel.pool import Pool
from avatar_engine.train.flywheel.scripts import Script
from avatar_engine.train.smart import writing
from avatar_engine.train.workshop import Workshop

_AT_ONCE = 64
_OPENINGS = (("Answer:",), ())
"""How a probe's reply may open. Left to talk, a small model can lose an answer that it knows."""


class Chains:
    """The student is probed without its adapter, which would only have it ask for its tools."""

    def __init__(self, shop: Workshop, policy: Policy) -> None:
        self._shop, self._policy, self._marked = shop, policy, shop.settings.smart.indicators
        self._unaided = Agent(shop.models, (), shop.settings)
        self._plain = first_policy(shop.task, "plain")
        self._labelled = bool(answers.labels(shop.task.train))
        self.probed = self.known = 0
        can_open = shop.models.endpoints["actor"].kind == "hf"
        self._openings: Sequence[tuple[str, ...]] = _OPENINGS if can_open else _OPENINGS[1:]

    def build(self, seconds: float) -> None:
        """A batch at a time, until the time or the budget is spent."""
        deadline, pool = time.monotonic() + seconds, self._shop.pool()
        left = [e for e in pool.examples if not pool.tried("probe", e) or pool.unchained(e)]
        left = [left[n] for n in self._shop.rng("probe").permutation(len(left))]
        with progress("Probing the student", len(left)) as advance:
            for start in range(0, len(left), _AT_ONCE):
                try:
                    self._batch(batch := left[start : start + _AT_ONCE], pool)
                except BudgetError:
                    break
                advance(len(batch))
                if time.monotonic() > deadline:
                    break

    def _batch(self, examples: Sequence[Example], pool: Pool) -> None:
        shop, drafts = self._shop, list[tuple[Example, Script, Stored | None]]()
        unknown = []
        for example, done in zip(examples, self._probe(examples), strict=True):
            shop.recorder.made(self._policy, example, done, "probe", None)
            self.probed += done.score is not None
            if self._knows(example, done):
                self.known += 1
                script = writing.from_knowledge(example, done, self._marked)
                drafts.append((example, script, None))
            elif done.score is not None and (row := pool.with_calls(example)):
                unknown.append((example, row))
        scripts = self._step_by_step([row for _, row in unknown])
        drafts += [(e, script, row) for (e, row), script in zip(unknown, scripts, strict=True)]
        chosen = [example for example, _, _ in drafts]
        episodes = shop.agent.episodes(self._policy, chosen)
        for episode, (_, script, _) in zip(episodes, drafts, strict=True):
            shop.agent.enact(episode, script)
        for (example, _, row), done in zip(drafts, shop.finished(episodes, chosen), strict=True):
            shop.recorder.made(self._policy, example, done, "chain", row.id if row else None)

    def _probe(self, examples: Sequence[Example]) -> list[Trajectory]:
        """The first batch is tried with each opening, and the one that knows more is kept."""
        tried = {}
        for openers in self._openings:
            episodes = self._unaided.episodes(self._plain, examples)
            for episode in episodes:
                episode.openers = openers
            tried[openers] = self._shop.finished(episodes, examples)
        best = max(tried, key=lambda openers: sum(map(self._knows, examples, tried[openers])))
        self._openings = (best,)
        return tried[best]

    def _step_by_step(self, rows: Sequence[Stored]) -> list[Script]:
        """The student is asked each step's question. It missed the whole, so one call stays."""
        models = self._shop.models
        split = partial(writing.subgoals, models.get("teacher"))
        goals = list(workers.each(split, rows, models.concurrency))
        places = [(r, n) for r, own in enumerate(goals) for n, x in enumerate(own) if x.question]
        asked = [Example("0", goals[r][n].question, answer=goals[r][n].answer) for r, n in places]
        known: list[set[int]] = [set() for _ in rows]
        replies = self._unaided(Policy(), asked)
        for (r, n), example, done in zip(places, asked, replies, strict=True):
            if _says(example, done) and len(known[r]) + 1 < len(rows[r].steps):
                known[r].add(n)
        cases = zip(rows, goals, known, strict=True)
        return [writing.with_tools(*case, self._marked) for case in cases]

    def _knows(self, example: Example, done: Trajectory) -> bool:
        """A small model that knows an answer often gives it in a sentence, against the form."""
        by_words = self._shop.task.metric in ("exact_match", "f1") and not self._labelled
        return (done.score or 0) >= GOOD or (by_words and _says(example, done))


def _says(example: Example, done: Trajectory) -> bool:
    """Whether the reply holds an answer that the question does not."""
    return any(
        contains(done.answer, right) and not contains(example.prompt, right)
        for right in example.answers
    )
