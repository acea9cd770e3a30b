"""Scoring a client's feedback on a served reply."""

from avatar_engine.core import answers
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.record import TaskInfo
from avatar_engine.core.trajectory import UNSCORED, Trajectory
from avatar_engine.models import keys
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.kb_tools import Browser
from avatar_engine.serving.schemas import RequestError, Verdict
from avatar_engine.store.recorder import Feedback


class FeedbackScorer:
    """Turns a client's feedback on a reply into a score and a right answer.

    No judge or user's metric runs here: hit@1 or an exact match stands in for those.
    """

    def __init__(self, task: TaskInfo, kb: KnowledgeBase | None, ranks: bool) -> None:
        self._kb, self._browser = kb, Browser(kb) if kb and ranks else None
        named = task.metric not in ("metric", answers.JUDGE, *answers.WITHOUT_ANSWERS)
        self._rank_metric = rank_metric(task.metric if named and ranks else "hit@1")
        self._answer_metric = answers.answer_metric(
            task.metric if named and task.on_answers else "exact_match", task.lookalike_labels
        )

    def __call__(self, feedback: Verdict, trajectory: Trajectory, run_id: str) -> Feedback:
        (expected, ids), score = self._expected(feedback), feedback.score
        places = sorted(
            trajectory.ids.index(n) + 1 if n in trajectory.ids else UNRANKED for n in ids
        )
        if score is None and self._browser and ids:
            score = self._rank_metric(places)
        elif score is None and expected:
            score = self._answer_metric(Example("", "", answer=expected), trajectory.answer)
        elif score is None:
            raise RequestError(400, "invalid_request", "this actor answers in words. Give answer.")
        return Feedback(
            run_id=run_id,
            example_id=feedback.id,
            score=None if trajectory.status in UNSCORED else score,
            expected=expected,
            expected_ids=ids or None,
            rank=places[0] if places and places[0] < UNRANKED else None,
            feedback=keys.scrub(feedback.comment or "") or None,
        )

    def _expected(self, feedback: Verdict) -> tuple[str | None, tuple[str, ...]]:
        """Where nodes are ranked, an answer in words is a node's name."""
        expected = keys.scrub(feedback.answer or "").strip() or None
        ids = tuple(dict.fromkeys(map(keys.scrub, feedback.answer_ids or ())))
        if unknown := [node for node in ids if self._kb is None or node not in self._kb.nodes]:
            raise RequestError(400, "unknown_node", f"{unknown[0][:200]!r} is not a node's id.")
        if not (self._browser and expected) or ids:
            return expected, ids
        if len(named := self._browser.resolve(expected)) != 1:
            message = f"{len(named)} nodes have the name {expected[:200]!r}. Give answer_ids."
            raise RequestError(400, "unknown_node", message)
        return None, tuple(named)
