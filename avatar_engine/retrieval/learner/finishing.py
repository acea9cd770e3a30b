"""Finishing the program that a run ships: exact counts for its rules, and its confidence."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize
from scipy.special import expit

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.metrics import rank_metric, ranks_of
from avatar_engine.core.playbook import Tally
from avatar_engine.core.policy import Policy
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import (
    LEXICON,
    PROGRAM,
    Calibration,
    senses_in,
    with_program,
)
from avatar_engine.retrieval.learner.basics import Basics
from avatar_engine.retrieval.learner.fitting import most_harmful, tally
from avatar_engine.retrieval.learner.probes import DESCRIBED
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.program import confidence
from avatar_engine.retrieval.program.ranker import Ranker, is_match
from avatar_engine.retrieval.program.scores import BatchScores

_MAX_COUNTED = 5000
_MAX_SCORES_COUNTED = 3e9  # queries times nodes times rules
_MAX_CALIBRATED = 1000
_BEARABLE_LOSS = 0.01
_PENALTY = 3.0
_WORD_LOGITS, _VECTOR_LOGITS = 10.0, 20.0
_FEW_MISSES, _MAX_UNANSWERED = 10, 100


def finished(ranker: Ranker, policy: Policy, task: Task, basics: Basics | None) -> Policy:
    """A policy that learned nothing gets the `basics`, unless validation speaks against that."""
    train, val = ([e for e in split if e.answer_ids] for split in (task.train, task.val))
    metric, is_free = (
        task.rank_metric_name,
        not any(isinstance(x.recipe, s.Costly) for x in policy[PROGRAM]),
    )
    if basics and is_free and not policy[LEXICON]:
        equipped = basics.added_to(_as_logits(policy))
        before, after = (_values(ranker, each, val, metric).mean() for each in (policy, equipped))
        policy = equipped if after >= before - _BEARABLE_LOSS else policy
    train, probes = train[:_MAX_COUNTED], basics.probes if basics else []
    work = len(train) * len(ranker.kb.nodes) * len(policy[PROGRAM])
    if basics and is_free and policy[LEXICON] and work <= _MAX_SCORES_COUNTED:
        policy = _recounted(ranker, policy, train, probes, metric)
    seen = [*task.train[:_MAX_CALIBRATED], *probes] if is_free else []
    policy = policy.but(calibration=None)
    return policy.but(calibration=_calibration(ranker, policy, task, seen))


def _as_logits(policy: Policy) -> Policy:
    """A baseline's weights are 1. The built-in rules reckon with scores that are logits."""
    program = policy[PROGRAM]
    if any(signal.weight != 1 for signal in program):
        return policy
    weight = _VECTOR_LOGITS if all(s.needs_vectors(x.recipe) for x in program) else _WORD_LOGITS
    return policy.but(program=[signal.weighted(weight) for signal in program])


def _recounted(
    ranker: Ranker, policy: Policy, train: Sequence[Example], probes: Sequence[Example], metric: str
) -> Policy:
    """Run the training queries without each rule in turn, and drop any that does harm."""
    while True:
        tallies = _tallies(ranker, policy, [*train, *probes], len(train), metric)
        if not (worst := most_harmful(tallies)):
            return with_program(policy, policy[PROGRAM], tallies)
        playbook = [rule for rule in policy.playbook if rule.id not in worst]
        policy = _without(policy, *worst).but(playbook=playbook)


def _tallies(
    ranker: Ranker, policy: Policy, examples: Sequence[Example], training: int, metric: str
) -> dict[str, Tally]:
    parts: list[s.Signal | s.Sense] = [*policy[PROGRAM], *senses_in(policy)]
    others = {part.id: _without(policy, part.id) for part in parts}
    after, before = np.zeros(len(examples)), {part.id: np.zeros(len(examples)) for part in parts}
    touched: dict[str, list[int]] = defaultdict(list)
    with progress("Counting what each rule fixes", len(examples)) as advance:
        for batch in ranker.batches(len(examples)):
            place, some = slice(batch.start, batch.stop), examples[batch.start : batch.stop]
            scored = ranker.score(policy, some)
            after[place] = _batch_values(ranker, policy, scored, some, metric)
            for part in parts:
                before[part.id][place] = after[place]
                rows = [
                    n
                    for n, q in zip(batch, scored.parsed_queries, strict=True)
                    if _bears_on(part, q)
                ]
                if isinstance(part, s.Signal) and 2 * len(rows) > len(batch):
                    rest = others[part.id]
                    before[part.id][place] = _batch_values(
                        ranker, rest, scored.without(part), some, metric
                    )
                else:
                    touched[part.id] += rows
            advance(len(batch))
    for name, rows in touched.items():
        before[name][rows] = _values(ranker, others[name], [examples[n] for n in rows], metric)
    return {
        name: tally(values, after, training, name == DESCRIBED.id)
        for name, values in before.items()
    }


def _bears_on(part: s.Signal | s.Sense, parsed: ParsedQuery) -> bool:
    """False only where leaving it out cannot change the query's scores."""
    if isinstance(part, s.Sense):
        return bool(parsed.orders or parsed.limits)
    match part.recipe:
        case s.Cue(word=word):
            return f" {text.key(word)} " in f" {text.key(parsed.query)} "
        case s.Alone() | s.Limits() | s.Negated() | s.Superlative():
            return bool(parsed.alone or parsed.limits or parsed.negated or parsed.orders)
        case s.Closest():
            return bool(parsed.closest)
    return part.when is None or part.when.fact in parsed.facts


def _without(policy: Policy, *rules: str) -> Policy:
    if lexicon := policy[LEXICON]:
        senses = tuple(sense for sense in lexicon.senses if sense.id not in rules)
        policy = policy.but(lexicon=lexicon.model_copy(update={"senses": senses}))
    return policy.but(program=[signal for signal in policy[PROGRAM] if signal.id not in rules])


def _values(ranker: Ranker, policy: Policy, examples: Sequence[Example], metric: str) -> Array:
    ranked = ranker(policy.but(calibration=None), examples)
    return np.array([rank_metric(metric, t.grades)(t.ranks) for t in ranked])


def _batch_values(
    ranker: Ranker, policy: Policy, scored: BatchScores, examples: Sequence[Example], metric: str
) -> list[float]:
    values = []
    for row, example in enumerate(examples):
        answers, scores = [*map(ranker.kb.nodes.position, example.answer_ids)], scored.scores[row]
        is_answered = is_match(ranker, policy, scored, row, int(scores.argmax()))
        unranked = range(UNRANKED, UNRANKED + len(answers))
        ranks, grades = example.graded(ranks_of(scores, answers) if is_answered else unranked)
        values.append(rank_metric(metric, grades)(ranks))
    return values


def _calibration(
    ranker: Ranker, policy: Policy, task: Task, seen: Sequence[Example]
) -> Calibration | None:
    """Fitted on validation queries, and on `seen` ones with an offset of their own, since the
    rules were chosen to suit those."""
    examples = [*task.val[:_MAX_CALIBRATED], *seen]
    ranked = zip(examples, ranker(policy, examples, confidence.RIVALS), strict=True)
    cases = [(n >= len(examples) - len(seen), e, t) for n, (e, t) in enumerate(ranked) if t.ids]
    if not cases:
        return None
    if seen and sum(t.ids[0] not in e.answer_ids for _, e, t in cases) < _FEW_MISSES:
        # What a miss looks like is then learned from queries whose answers are withheld.
        some = [replace(e, excluded_ids=e.answer_ids) for e in examples[:_MAX_UNANSWERED]]
        missed = zip(some, ranker(policy, some, confidence.RIVALS), strict=True)
        cases += [(True, e, t) for e, t in missed if t.ids and e.answer_ids]
    clues = [confidence.clues(np.array(t.scores), t.explanation) for _, _, t in cases]
    names = sorted({name for found in clues for name in found})
    rows = np.array([[found.get(name, 0) for name in names] for found in clues])
    is_seen = np.array([is_seen for is_seen, _, _ in cases])
    is_right = np.array([t.ids[0] in e.answer_ids for _, e, t in cases])
    mean, spread = rows.mean(axis=0), np.maximum(rows.std(axis=0), 0.5)
    inputs = np.column_stack([(rows - mean) / spread, np.ones(len(rows))])
    *fitted, bias, _ = _logistic_regression(np.column_stack([inputs, is_seen]), is_right)
    weights = np.array(fitted) / spread
    chances = expit(inputs @ [*fitted, bias])
    return Calibration(
        weights=dict(zip(names, weights.round(5).tolist(), strict=True)),
        bias=round(bias - float(weights @ mean), 5),
        threshold=_threshold(task, [(e, t) for _, e, t in cases], chances),
    )


def _logistic_regression(inputs: Array, labels: Array) -> list[float]:
    """The last two columns are offsets, and are hardly penalized."""
    penalties = np.append(np.full(inputs.shape[1] - 2, _PENALTY), [0.05, 1.0])

    def objective(weights: Array) -> tuple[float, Array]:
        logits = inputs @ weights
        loss = np.sum(np.logaddexp(0, logits) - labels * logits) + penalties @ weights**2 / 2
        return loss, (expit(logits) - labels) @ inputs + penalties * weights

    return optimize.minimize(objective, 0 * penalties, jac=True, method="L-BFGS-B").x.tolist()


def _threshold(task: Task, cases: Sequence[tuple[Example, Trajectory]], chances: Array) -> float:
    """The confidence below which giving no answer scores best. It takes queries that have none."""
    metric, order = task.rank_metric_name, np.argsort(chances, kind="stable")
    gains = [-rank_metric(metric, t.grades)(t.ranks) if e.answer_ids else 1 for e, t in cases]
    totals = np.cumsum(np.array(gains)[order])
    if totals.max() <= 0:
        return 0.0
    last = int(totals.argmax())
    return round(float(np.append(chances[order], 1)[last : last + 2].mean()), 4)
