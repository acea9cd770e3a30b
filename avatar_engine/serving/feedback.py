"""Turning what a client says of a reply into a score and a right answer."""

from avatar_engine.core import answers
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.record import TaskInfo
from avatar_engine.core.trajectory import UNSCORED, Trajectory
from avatar_engine.models import keys
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.browsing import Browser
from avatar_engine.serving.forms import RefusalError, Verdict
from avatar_engine.store.recorder import Feedback


class Scorer:
    """No judge or user's metric runs here: hit@1 or an exact match stands in for those."""

    def __init__(self, task: TaskInfo, kb: KnowledgeBase | None, ranks: bool) -> None:
        self._kb, self._browser = kb, Browser(kb) if kb and ranks else None
        named = task.metric not in ("metric", answers.JUDGE)
        self._on_ranks = rank_metric(task.metric if named and ranks else "hit@1")
        self._on_words = answers.answer_metric(
            task.metric if named and task.on_answers else "exact_match", task.lookalike_labels
        )

    def __call__(self, verdict: Verdict, done: Trajectory, run_id: str) -> Feedback:
        (expected, ids), score = self._right(verdict), verdict.score
        places = sorted(done.ids.index(n) + 1 if n in done.ids else UNRANKED for n in ids)
        if score is None and self._browser and ids:
            score = self._on_ranks(places)
        elif score is None and expected:
            score = self._on_words(Example("", "", answer=expected), done.answer)
        elif score is None:
            raise RefusalError(400, "invalid_request", "this actor answers in words. Give answer.")
        return Feedback(
            run_id=run_id,
            example_id=verdict.id,
            score=None if done.status in UNSCORED else score,
            expected=expected,
            expected_ids=ids or None,
            rank=places[0] if places and places[0] < UNRANKED else None,
            feedback=keys.scrub(verdict.comment or "") or None,
        )

    def _right(self, verdict: Verdict) -> tuple[str | None, tuple[str, ...]]:
        """Where nodes are ranked, an answer in words is a node's name."""
        expected = keys.scrub(verdict.answer or "").strip() or None
        ids = tuple(dict.fromkeys(map(keys.scrub, verdict.answer_ids or ())))
        if unknown := [node for node in ids if self._kb is None or node not in self._kb.nodes]:
            raise RefusalError(400, "unknown_node", f"{unknown[0][:200]!r} is not a node's id.")
        if not (self._browser and expected) or ids:
            return expected, ids
        if len(named := self._browser.resolve(expected)) != 1:
            said = f"{len(named)} nodes have the name {expected[:200]!r}. Give answer_ids."
            raise RefusalError(400, "unknown_node", said)
        return None, tuple(named)
