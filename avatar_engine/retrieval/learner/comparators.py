"""The comparators that learn a program with no model.

In each epoch, `EvidenceComparator`:

1. mines paths from the misses, and lists the features to choose from (features.py);
2. samples (query, node) pairs and computes the features on them (evidence.py);
3. adds the most promising edits greedily (edits.py), for a few rounds;
4. fits the weights and prunes (fitting.py), and proposes the result to the gate.

Every proposal has the basics (basics.py). If none passes, it trains the encoder (linear_models.py).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from avatar_engine.config import RetrievalSettings
from avatar_engine.core.data import Array
from avatar_engine.core.example import Example
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.progress import progress
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.data.task import Task
from avatar_engine.optimizer.actor import numbered
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.optimizer.rollouts import rollout
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import (
    IMAGE_MAP,
    LEXICON,
    PROGRAM,
    QUERY_MAP,
    SHORTLIST,
    Answered,
    with_program,
)
from avatar_engine.retrieval.knowledge.vectors import NodeVectors
from avatar_engine.retrieval.learner.basics import Basics
from avatar_engine.retrieval.learner.edits import EditFinder
from avatar_engine.retrieval.learner.evidence import collect_evidence
from avatar_engine.retrieval.learner.features import (
    MAX_PATHS,
    MAX_SPREADS,
    FeatureSet,
    build_features,
    mine_paths,
    mine_spreads,
    path_recipe,
)
from avatar_engine.retrieval.learner.fitting import ScoredProgram, fit, fit_and_prune, price, tally
from avatar_engine.retrieval.learner.linear_models import fit_query_map
from avatar_engine.retrieval.program.ranker import Ranker

ROUNDS = 4
EDITS_PER_ROUND = 5
_STILL_USEFUL = 0.6
_MIN_REFIT_GAIN = 2.0
_MAX_ANSWERED = 5000
_FEWEST_FOR_AN_ENCODER = 100

T = TypeVar("T")


class ProgramComparator:
    """What all comparators of programs share: collecting evidence, and making a proposal."""

    def __init__(self, basics: Basics, task: Task, settings: RetrievalSettings) -> None:
        self._basics, self._ranker = basics, basics.ranker
        self._task, self._settings = task, settings
        train = [e for e in task.train[:_MAX_ANSWERED] if settings.priors and not e.image]
        self._answered = tuple(Answered(query=e.text, answer_ids=e.answer_ids) for e in train)

    def _feature_set(
        self, epoch: Epoch, paths: Sequence[s.Path], spreads: Sequence[tuple[s.Hop, ...]]
    ) -> FeatureSet:
        examples = [example for example, _ in (*epoch.negatives, *epoch.positives)]
        return build_features(self._ranker.kb, examples, paths, spreads, self._answered)

    def _equipped(self, policy: Policy) -> Policy:
        """With all that any signal may need."""
        policy = self._basics.added_to(policy)
        return policy.but(answered=self._answered, answer_types=self._basics.classifier)

    def _score_incumbent(
        self, epoch: Epoch, feature_set: FeatureSet, guide: Policy | None = None
    ) -> ScoredProgram:
        """The incumbent on new evidence. A `guide` chooses the hard negatives in its place."""
        examples = [example for example, _ in (*epoch.negatives, *epoch.positives)]
        policy, metric = self._equipped(guide or epoch.policy), self._task.rank_metric_name
        evidence = collect_evidence(
            self._ranker, policy, examples, self._basics.probes, feature_set, metric, epoch.rng
        )
        return ScoredProgram.of(evidence, self._equipped(epoch.policy)[PROGRAM])

    def _with_shortlist(self, policy: Policy, program: s.Program) -> Policy:
        """The policy with this program, and with a shortlist for costly signals to see."""
        policy = self._equipped(policy)
        policy = policy.but(program=program, playbook=with_program(policy, program, {}).playbook)
        if policy[SHORTLIST]:
            return policy
        # A prior would put the answers of similar queries on the shortlist.
        cheap = tuple(x for x in program if not isinstance(x.recipe, s.Costly | s.Prior))
        return policy.but(shortlist=cheap, shortlist_size=self._settings.shortlist)

    def _proposal(
        self,
        epoch: Epoch,
        before: ScoredProgram,
        program: s.Program,
        extended: Policy | None = None,
    ) -> Proposal:
        """Fit and prune a program, and give each rule the count of what it fixes and breaks.

        `extended` is the incumbent with any shortlist or encoder that the program needs.
        """
        after, tallies = fit_and_prune(before.evidence, program)
        policy = self._equipped(extended or epoch.policy)
        policy = with_program(policy, after.program, tallies).child_of(epoch.policy)
        old, new = ({rule.id for rule in each.playbook} for each in (epoch.policy, policy))
        metric = rank_metric(self._task.rank_metric_name)
        ranks = {example.id: trajectory.ranks for example, trajectory in epoch.cases}
        examples = before.evidence.examples[: before.evidence.training]
        earned = np.array([metric(ranks[example.id]) for example in examples])
        return Proposal(
            policy=policy,
            diagnosis=diagnosis(epoch),
            added=tuple(rule for rule in policy.playbook if rule.id not in old),
            removed=tuple(rule for rule in epoch.policy.playbook if rule.id not in new),
            evidence=tally(earned, after.metric_values[: len(earned)], len(earned)),
            origin="evidence",
        )


class EvidenceComparator(ProgramComparator):
    """Proposes the edits that counting shows would lift answers over the wrong winners."""

    _last: tuple[object, ScoredProgram] | None = None
    _encoded: Policy | None = None

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        before = self._scored(epoch)
        finder, start = EditFinder(before.evidence), fit(before.evidence, before.program)
        programs = _fallbacks(_greedy_search(finder, start, epoch.memory.failed(), priors=False))
        if start.loss < before.loss - _MIN_REFIT_GAIN or not epoch.policy[LEXICON]:
            programs.append(start.program)  # new weights for the same rules
        best = programs[0] if programs else before.program
        yield from self._advised_proposals(epoch, before, best)
        yield from _helpful(self._proposal(epoch, before, program) for program in programs)
        # The encoder and the reranker wait for good hard negatives. Priors come last: they can
        # paper over misses that a real rule would have explained.
        yield from _helpful(self._with_learned_encoder(epoch, start))
        yield from _helpful(self._reranked(epoch, before))
        if self._answered:
            programs = _fallbacks(_greedy_search(finder, start, epoch.memory.failed(), priors=True))
            yield from _helpful(self._proposal(epoch, before, program) for program in programs)

    def _scored(self, epoch: Epoch) -> ScoredProgram:
        """An epoch with the last one's policy and queries has its evidence too."""
        key = (epoch.policy, frozenset(example.id for example, _ in epoch.cases))
        if self._last is None or self._last[0] != key:
            self._last, misses = None, [example for example, _ in epoch.negatives]
            paths = mine_paths(self._ranker.parser(self._equipped(epoch.policy)), misses)
            spreads = mine_spreads(self._ranker.kb, misses)
            self._last = key, self._score_incumbent(epoch, self._feature_set(epoch, paths, spreads))
        return self._last[1]

    def _with_learned_encoder(self, epoch: Epoch, start: ScoredProgram) -> Iterator[Proposal]:
        evidence = start.evidence
        is_wanted = self._settings.learn_encoder and evidence.training >= _FEWEST_FOR_AN_ENCODER
        if not is_wanted or self._encoded == epoch.policy:
            return
        self._encoded, taken = epoch.policy, {x.id for x in start.program} | epoch.memory.failed()
        by_images = s.Signal(recipe=s.ImageMatch(query="learned"))
        if by_images.id not in taken and any(map(s.needs_images, evidence.feature_set.nodes)):
            sides = self._ranker.images.learned_sides(evidence.parsed_queries)
            yield from self._with_map(epoch, start, by_images, IMAGE_MAP.name, *sides)
        by_texts = s.Signal(recipe=s.Match(method="learned"))
        if by_texts.id not in taken and (vectors := evidence.kb.vectors):
            queries = vectors.of_texts([parsed.query for parsed in evidence.parsed_queries])
            queries = queries * np.array([[bool(q.typed)] for q in evidence.parsed_queries])
            yield from self._with_map(
                epoch, start, by_texts, QUERY_MAP.name, queries, vectors.of_nodes()
            )

    def _with_map(
        self,
        epoch: Epoch,
        start: ScoredProgram,
        signal: s.Signal,
        component: str,
        queries: Array,
        nodes: NodeVectors,
    ) -> Iterator[Proposal]:
        assert isinstance(signal.recipe, s.NodeRecipe)
        folds, values = fit_query_map(start, queries, nodes)
        evidence = replace(start.evidence, values={**start.evidence.values, signal.recipe: values})
        start = replace(start, evidence=evidence)
        if (trial := start.trial(signal)).gain > price(evidence, signal, ()):
            extended = epoch.policy.but(**{component: folds})
            yield self._proposal(epoch, start, (*start.program, trial.signal), extended)

    def _advised_proposals(
        self, epoch: Epoch, before: ScoredProgram, program: s.Program
    ) -> Iterator[Proposal]:
        """Proposals to try first, from a subclass that can improve on the counted `program`."""
        return iter(())

    def _reranked(self, epoch: Epoch, before: ScoredProgram) -> Iterator[Proposal]:
        if self._settings.reranker is None:
            return
        recipe = s.Rerank(model=self._settings.reranker)
        signal = s.Signal(recipe=recipe)
        if signal.id not in epoch.memory.failed() | {x.id for x in before.program}:
            shortlisting = self._with_shortlist(epoch.policy, before.program)
            feature_set = replace(before.evidence.feature_set, nodes=(recipe,))
            before = self._score_incumbent(epoch, feature_set, shortlisting)
            yield self._proposal(epoch, before, (*before.program, signal), shortlisting)


def ranked_rollout(
    ranker: Ranker, policy: Policy, task: Task, examples: Sequence[Example], label: str
) -> list[Trajectory]:
    """Scored trajectories that no run keeps."""
    return rollout(lambda some, k: numbered(ranker(policy, some, k)), task, examples, label)


def _helpful(proposals: Iterator[Proposal]) -> Iterator[Proposal]:
    return (p for p in proposals if p.evidence and p.evidence.net > 0)


def _greedy_search(
    finder: EditFinder, current: ScoredProgram, failed: set[str], priors: bool
) -> list[s.Program]:
    """Add edits one at a time, each judged on what the earlier ones left unfixed.

    Returns the program as it stood after each.
    """
    stages: list[s.Program] = []
    taken = failed | {signal.id for signal in current.program}

    def wanted(signal: s.Signal) -> bool:
        if s.uses_answers(signal.recipe) and signal.weight < 0:
            return False  # avoiding past answers would only learn how the splits were made
        if isinstance(signal.recipe, s.Distinct) and signal.weight < 0:
            return False
        return isinstance(signal.recipe, s.Prior) == priors and signal.id not in taken

    with progress("Trying edits", ROUNDS) as advance:
        for _ in range(ROUNDS):
            count = len(stages)
            trials = [(current.trial(x.signal), x) for x in finder.candidates(current, wanted)]
            for first, edit in sorted(trials, key=lambda pair: -pair[1].net_gain(pair[0].gain)):
                if edit.net_gain(first.gain) < 0 or len(stages) - count == EDITS_PER_ROUND:
                    break
                again = current.trial(first.signal)  # an edit just made may cover the same misses
                if again.gain >= max(edit.min_gain, _STILL_USEFUL * first.gain):
                    current = current.adding(again)
                    taken.add(again.signal.id)
                    stages.append(current.program)
            if len(stages) == count:
                break
            current = fit(current.evidence, current.program, steps=15)
            stages[-1] = current.program
            advance(1)
    return stages


def _fallbacks(stages: Sequence[s.Program]) -> list[s.Program]:
    """All the edits; failing that the first half of them; failing that the first alone."""
    counts = dict.fromkeys([len(stages), (len(stages) + 1) // 2, 1]) if stages else {}
    return [stages[count - 1] for count in counts]


def diagnosis(epoch: Epoch) -> str:
    """The epoch's misses in a sentence."""
    ranks = np.array([trajectory.ranks[0] for _, trajectory in epoch.negatives])
    return (
        f"{len(ranks)} of {len(ranks) + len(epoch.positives)} training queries missed; "
        f"{np.sum(ranks <= 5)} of them had an answer in the top 5, and {np.sum(ranks > 20)} "
        "had none in the top 20."
    )


class BlindComparator(ProgramComparator):
    """The ablation AvaTaR-C: one proposal per epoch, drawn at random with no contrast.

    It has as many edits as `EvidenceComparator` may make, of the same kinds, with the same weight
    fitting, pruning and gate. Only their choice ignores which queries failed and where the answers
    lie.
    """

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        rng, kb = epoch.rng, self._ranker.kb
        parse = self._ranker.parser(self._equipped(epoch.policy))
        mentions = (m for each in parse([e.text for e, _ in epoch.cases]) for m in each.mentions)
        named = [node for mention in mentions for node in mention.nodes if kb.graph.degree[node]]
        starts = named or np.flatnonzero(kb.graph.degree).tolist()
        paths = [self._random_path(rng, starts, s.MAX_HOPS) for _ in range(MAX_PATHS) if starts]
        spreads = [self._random_path(rng, starts, 2).hops for _ in range(MAX_SPREADS) if starts]
        feature_set = self._feature_set(epoch, [*dict.fromkeys(paths)], [*dict.fromkeys(spreads)])
        before = self._score_incumbent(epoch, feature_set)

        current = fit(before.evidence, before.program)
        conditions = EditFinder(before.evidence).conditions
        taken = epoch.memory.failed() | {signal.id for signal in current.program}
        for _ in range(ROUNDS * EDITS_PER_ROUND):
            if (signal := _random_signal(rng, current, conditions)).id not in taken:
                taken.add(signal.id)
                signs = (1,) if isinstance(signal.recipe, s.Cue) else (1, -1)
                trials = (current.trial(signal.weighted(sign)) for sign in signs)
                if (best := max(trials, key=lambda trial: trial.gain)).gain > 0:
                    current = current.adding(best)
        yield replace(self._proposal(epoch, before, current.program), origin="blind")

    def _random_path(
        self, rng: np.random.Generator, starts: Sequence[int], max_hops: int
    ) -> s.Path:
        kb, labels = self._ranker.kb, []
        node = start = _pick(rng, starts)
        for _ in range(rng.integers(1, max_hops + 1)):
            exits, others = kb.graph.around(node)
            edge = rng.integers(len(exits))
            node = int(others[edge])
            labels.append(int(exits[edge]))
        return path_recipe(kb, int(kb.nodes.types[start]), labels)


def _random_signal(
    rng: np.random.Generator, current: ScoredProgram, conditions: Sequence[s.Condition]
) -> s.Signal:
    """Each kind of recipe is equally likely; half of those that can have a condition get one."""
    feature_set, hops = current.evidence.feature_set, current.evidence.kb.graph.hops
    words = current.evidence.route_signals.matcher.words[1:]
    recipes: list[s.Recipe] = [*feature_set.nodes, *feature_set.openers, *feature_set.traits]
    if hops and words:
        recipes.append(s.Cue(word=_pick(rng, words), hop=_pick(rng, hops)))
        recipes += [s.Via(hop=_pick(rng, hops), at=at) for at in ("first", "last", "any")]
    kind = _pick(rng, sorted({recipe.tool for recipe in recipes}))
    recipe = _pick(rng, [recipe for recipe in recipes if recipe.tool == kind])
    conditional = conditions and kind not in ("cue", "trait", "walk") and rng.random() < 0.5
    return s.Signal(recipe=recipe, when=_pick(rng, conditions) if conditional else None)


def _pick(rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]
