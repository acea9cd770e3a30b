"""The program actor: it ranks a knowledge base by a weighted sum of signals, with no model."""

import math
import shutil
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from types import ModuleType

from avatar_engine.config import SearchSettings, Settings
from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.example import Example
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.trajectory import RANKED, Step, Trajectory
from avatar_engine.core.usage import Load, Workload
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.actor import Actor, Context, Numbered, numbered
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext, on_failures
from avatar_engine.optimizer.gate import Gate
from avatar_engine.optimizer.search import Search
from avatar_engine.retrieval.components import (
    CALIBRATION,
    ENCODER,
    LEXICON,
    PROGRAM,
    QUERY_MAP,
    SHORTLIST,
    advice_in,
    policy_for,
    uses_vectors,
    with_encoder,
)
from avatar_engine.retrieval.encoders import TUNED, encoder_name
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.learner.advised import AdvisedComparator
from avatar_engine.retrieval.learner.basics import IMAGE_WEIGHT, Basics
from avatar_engine.retrieval.learner.comparators import (
    BlindComparator,
    EvidenceComparator,
    diagnosis,
    ranked_rollout,
)
from avatar_engine.retrieval.learner.finishing import finished
from avatar_engine.retrieval.learner.probes import DESCRIPTIONS, NAMES, make_probes
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.program.source import as_python
from avatar_engine.retrieval.signals import (
    Code,
    Costly,
    ImageMatch,
    Match,
    Prior,
    Rerank,
    Signal,
    needs_vectors,
)

_PROBES = 100
_MAX_TUNED, _TUNED_WEIGHT = 20_000, 10.0
_BM25, _VECTOR, _CHUNKS = (Signal(recipe=Match(method=m)) for m in ("bm25", "vector", "chunks"))
_BY_IMAGES = [
    Signal(recipe=ImageMatch(query=part), weight=IMAGE_WEIGHT) for part in ("text", "image")
]
_IMAGE_TO_TEXT = Signal(recipe=ImageMatch(query="image", node="text"), weight=IMAGE_WEIGHT)


def baselines(
    kb: KnowledgeBase, encoder: str | None = None, has_image_queries: bool = False
) -> dict[str, Policy]:
    """The untuned programs that an optimized one starts from and is measured against."""
    programs = {"bm25": [_BM25]} if kb.nodes.has_text else {}
    if kb.vectors is not None and kb.nodes.is_large:  # passages would have to be embedded
        programs |= {"vector": [_VECTOR], "fusion": [_BM25, _VECTOR]}
    elif kb.vectors is not None:
        programs |= {"vector": [_VECTOR], "multi-vector": [_CHUNKS]}
        programs["fusion"] = [_BM25, _VECTOR, _CHUNKS]
    if kb.nodes.has_images or has_image_queries:
        programs["image"] = _BY_IMAGES if kb.nodes.has_images else [_IMAGE_TO_TEXT]
        if kb.nodes.has_text:
            programs["image+bm25"] = [*programs["image"], _BM25.weighted(IMAGE_WEIGHT)]
    return {name: policy_for(program).but(encoder=encoder) for name, program in programs.items()}


class ProgramActor(Actor):
    name = "program"
    gives_ids_or_words = scores_nodes = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.encoders is None:
            raise InputError(
                f"{context.task_name} has no nodes file, and a program searches a knowledge base. "
                "Use an agent: --actor agent."
            )
        self.encoders = context.encoders
        self.sample_size = 500 if "actor" in context.models else 2000
        self._rankers: dict[str | None, Ranker] = {}
        self._made_basics: dict[Ranker, Basics] = {}
        self._probes: dict[str, list[Example]] | None = None
        self._lock = threading.Lock()

    def ranker(self, policy: Policy, learning: bool = False) -> Ranker:
        """The one for the policy's encoder. That is loaded only to learn, or if it is used."""
        encoder = policy[ENCODER] or (self.encoders.default if learning else None)
        if uses_vectors(policy):
            encoder = encoder or self.encoders.default
        elif not (learning or encoder in self._rankers):
            encoder = None
        with self._lock:
            if encoder not in self._rankers:
                kb, settings = self.encoders.kb(encoder), self.context.settings
                self._rankers[encoder] = Ranker(
                    kb, self.context.models, settings.reranker, settings.pool
                )
            return self._rankers[encoder]

    def run(self, policy: Policy, example: Example) -> Trajectory:
        return next(self.ranker(policy)(policy, [example]))

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        return numbered(self.ranker(policy)(policy, examples, k))

    def is_deterministic(self, policy: Policy) -> bool:
        return not any(isinstance(signal.recipe, Costly) for signal in policy[PROGRAM])

    def initial_policy(self, task: Task) -> Policy:
        program = [_BM25] if self.encoders.nodes.has_text else _BY_IMAGES
        return policy_for(program).but(encoder=self.encoders.default)

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        ranker = self.ranker(self.initial_policy(task), learning=True)
        return baselines(ranker.kb, self.encoders.default, task.has_image_queries)

    def comparators(self, search: SearchContext) -> Sequence[Comparator]:
        edits = partial(self._edits, search.task.answerable(), search.advisor, {})

        def before_the_map(epoch: Epoch) -> Iterable[Proposal]:
            """The map is learned for one encoder, so the others get their chance first."""
            is_due = epoch.policy[LEXICON] and not epoch.policy[QUERY_MAP]
            return self.other_encoders(epoch) if is_due else ()

        in_order: tuple[Comparator, ...] = (
            before_the_map,
            edits,
            self.other_encoders,
            self._finetuned,
        )
        return [*map(on_failures, in_order)]

    def other_encoders(self, epoch: Epoch) -> Iterator[Proposal]:
        """The same program under each of the setting `encoders`."""
        policy = epoch.policy
        for encoder in map(encoder_name, self.context.settings.encoders):
            rule = Rule.saying(f"Embed with {encoder}.")
            is_new = encoder != (policy[ENCODER] or self.encoders.default)
            if is_new and uses_vectors(policy) and rule.id not in epoch.memory.failed():
                yield Proposal(with_encoder(policy, encoder), rule.text, (rule,), origin="encoder")

    def check(self, task: Task) -> None:
        super().check(task)
        if name := self.context.settings.finetune:
            _finetuning().check_encoder(name)

    def _finetuned(self, epoch: Epoch) -> Iterator[Proposal]:
        """It is tried once, when nothing else helps, since the training queries then seem easy."""
        name, policy, encoders = self.context.settings.finetune, epoch.policy, self.encoders
        rule = Rule.saying(f"Embed with {name}, fine-tuned on the training queries.")
        tried = (r.id for comparison in epoch.memory.comparisons for r in comparison.added)
        if not name or rule.id in tried:
            return
        folder = encoders.tuned / policy.id
        folder.mkdir(parents=True, exist_ok=True)
        cases, sampled = list(epoch.cases), {example.id for example, _ in epoch.cases}
        if rest := [e for e in epoch.trials.examples if e.id not in sampled]:
            cases += zip(rest[:_MAX_TUNED], epoch.trial(policy, rest[:_MAX_TUNED]), strict=True)
        budget = self.context.models.budget
        _finetuning().finetune(name, encoders.nodes, cases, epoch.rng, budget, folder)
        tuned = with_encoder(policy, TUNED + folder.name, _TUNED_WEIGHT)
        yield Proposal(tuned, rule.text, (rule,), origin="encoder")
        shutil.rmtree(folder)  # it was refused

    def probe(self, task: Task, policy: Policy) -> Mapping[str, float]:
        """Signals that cost are left out."""
        cheap = [signal for signal in policy[PROGRAM] if not isinstance(signal.recipe, Costly)]
        ranker, policy = self.ranker(policy), policy.but(program=cheap, calibration=None)
        if self._probes is None:
            self._probes = make_probes(ranker.kb, task.train, _PROBES, seed=1)
        return {
            kind: fmean(trajectory.ranks[0] == 1 for trajectory in ranker(policy, probes, 1))
            for kind, probes in self._probes.items()
            if kind in (NAMES, DESCRIPTIONS)
        }

    def finish(self, task: Task, policy: Policy) -> Policy:
        if policy[CALIBRATION] and not self.context.settings.epochs:  # an earlier run's, unchanged
            return policy
        ranker = self.ranker(policy, learning=True)
        basics = self._basics(ranker, task.answerable()) if self.context.settings.epochs else None
        return finished(ranker, policy, task, basics)

    def _basics(self, ranker: Ranker, task: Task) -> Basics:
        if ranker not in self._made_basics:
            self._made_basics[ranker] = Basics(ranker, task.train)
        return self._made_basics[ranker]

    def evidence(self, task: Task, epoch: Epoch) -> Sequence[str]:
        return [diagnosis(epoch)]

    def texts(self, policy: Policy) -> list[str]:
        """A signal's rule is the engine's own wording, and priors are meant to hold answers."""
        code = (s.recipe.source for s in policy[PROGRAM] if isinstance(s.recipe, Code))
        return [*(rule.text for rule in advice_in(policy)), *code]

    def prompt_tokens(self, policy: Policy) -> None:
        return None

    def uses_priors(self, policy: Policy) -> bool:
        return any(isinstance(signal.recipe, Prior) for signal in policy[PROGRAM])

    def cost(self, task: Task, work: Workload) -> dict[str, Load]:
        """Its model, if it has one, writes code, which may call it for every query."""
        if "actor" not in self.context.models:
            return {}
        writing = work.calls("actor", work.epochs * (3 if work.high else 1.5), 4000, 400)
        calls = 4 * (work.rollouts + work.epochs * work.sample) if work.high else 0
        shown = min(3000, self.context.settings.shortlist * work.passage_tokens)
        return {"actor": writing.plus(Load(calls, calls * shown, calls * 200))}

    def adapt(self, policy: Policy) -> Policy:
        signals = (*policy[PROGRAM], *policy[SHORTLIST])
        recipes = (s.recipe for s in signals if not isinstance(s.recipe, Code))  # checked when run
        if any(map(needs_vectors, recipes)) and not (policy[ENCODER] or self.encoders.default):
            raise InputError("the policy to start from uses vectors. Give it an embedding model.")
        self.ranker(policy)
        return policy

    def warm(self, policy: Policy, query: str) -> None:
        ranker = self.ranker(policy)
        ranker.warm(policy, query)
        if policy[SHORTLIST]:  # code may call any tool
            ranker.kb.warm()

    def takes_images(self, policy: Policy) -> bool:
        recipes = (signal.recipe for signal in policy[PROGRAM])
        return any(isinstance(r, ImageMatch) and r.query in ("image", "learned") for r in recipes)

    def explain(
        self, policy: Policy, query: str | Example, nodes: Sequence[str]
    ) -> list[tuple[Step, ...]]:
        scored = self.ranker(policy).score(policy, [query])
        explanations = (scored.why(0, self.encoders.nodes.position(node)) for node in nodes)
        return [tuple(part.as_step() for part in parts) for parts in explanations]

    def needs(self, policy: Policy) -> list[str]:
        recipes = (signal.recipe for signal in policy[PROGRAM])
        return [f"the reranker {each.model}" for each in recipes if isinstance(each, Rerank)]

    def files(self, policy: Policy) -> dict[str, str]:
        return {"program.py": as_python(policy), "prompt.txt": self.context.reading or ""}

    def _edits(
        self, task: Task, advisor: Advisor | None, made: dict[Ranker, Comparator], epoch: Epoch
    ) -> Iterable[Proposal | Policy]:
        ranker, settings = self.ranker(epoch.policy, learning=True), self.context.settings
        if ranker not in made:
            writer, basics = self.context.models.get("actor"), self._basics(ranker, task)
            if settings.comparator == "blind":
                made[ranker] = BlindComparator(basics, task, settings)
            elif advisor or writer:
                made[ranker] = AdvisedComparator(basics, task, settings, advisor, writer)
            else:
                made[ranker] = EvidenceComparator(basics, task, settings)
        return made[ranker](epoch)


def _finetuning() -> ModuleType:
    try:
        from avatar_engine.retrieval.learner import finetuning
    except ImportError as error:
        raise missing_extra("--finetune", "train", error) from None
    return finetuning


def optimize_program(
    ranker: Ranker,
    task: Task,
    starts: Iterable[Policy],
    settings: Settings,
    budget: Budget,
    seconds: float = math.inf,
) -> Gate:
    """A whole search with no model, inside another run: for a reader, or for a student's guide."""

    def rollouts(split: str, policy: Policy, examples: Sequence[Example]) -> list[Trajectory]:
        return ranked_rollout(ranker, policy, task, examples, "Optimizing retrieval")

    limits = SearchSettings(
        epochs=8, patience=1, sample=2000, seed=settings.seed, margin=settings.margin
    )
    comparator = on_failures(EvidenceComparator(Basics(ranker, task.train), task, settings))
    return Search(task, rollouts, [comparator], limits, budget).best(starts, seconds)
