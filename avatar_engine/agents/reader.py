"""QA over a knowledge base: a program retrieves passages, and a model answers from them."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from avatar_engine.agents import history, prompt
from avatar_engine.agents.actor import PromptActor, require_model
from avatar_engine.agents.agent import Agent
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.images import for_model
from avatar_engine.core.messages import Image, Message
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import RANKED, Step, Trajectory, messages_of
from avatar_engine.core.usage import Load, Workload
from avatar_engine.data.supports import with_supports
from avatar_engine.data.task import Task
from avatar_engine.optimizer.actor import Actor, Context, Numbered, numbered
from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext, on_failures
from avatar_engine.optimizer.rollouts import evaluate
from avatar_engine.retrieval.actor import ProgramActor, optimize_program
from avatar_engine.retrieval.signals import WHOLE

_KEPT_CHARACTERS = 300


def program_or_reader(context: Context) -> Actor:
    """A program is given a reader if answers in words are wanted, or a model is there to read."""
    reads = context.on_answers or (context.reading and "actor" in context.models)
    return Reader(context) if reads else ProgramActor(context)


class Reader(PromptActor):
    name = "reader"
    ranks = False
    needs_answers = gives_ids_or_words = scores_nodes = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.program, self._passages = ProgramActor(context), context.settings.passages
        self.agent = Agent(context.models, (), context.settings)

    def run(self, policy: Policy, example: Example) -> Trajectory:
        return next(self._read(policy, [example], RANKED))

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        return numbered(self._read(policy, examples, k))

    def check(self, task: Task) -> None:
        if task.is_interactive:
            raise InputError(
                "a reader answers once, with no environment or user. Use --actor agent."
            )
        require_model(self.context)
        super().check(task)

    def initial_policy(self, task: Task) -> Policy:
        instructions = prompt.first_policy(task, passages=True).instructions
        return self.program.initial_policy(task).but(instructions=instructions)

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        """Only the program that retrieves best on validation is read from, as that is paid for."""
        programs = self.program.baselines(task)
        name = list(programs)[-1]
        if retrieval := self._retrieval_task(task):
            name = max(programs, key=lambda name: self._recall(retrieval, programs[name]))
        instructions = self.initial_policy(task).instructions
        return {f"{name}+reader": programs[name].but(instructions=instructions)}

    def comparators(self, search: SearchContext) -> Sequence[Comparator]:
        comparators = [*super().comparators(search), on_failures(self.program.other_encoders)]
        retrieval = self._retrieval_task(search.task)
        if retrieval and self.context.settings.comparator != "blind":
            return [on_failures(partial(self._better_program, retrieval)), *comparators]
        return comparators

    def cost(self, task: Task, work: Workload) -> dict[str, Load]:
        size = work.query_tokens + prompt.size(self.initial_policy(task)) + work.learned_tokens
        size += 16 + self._passages * work.passage_tokens
        return {"actor": work.calls("actor", work.rollouts, size, 80)}

    def adapt(self, policy: Policy) -> Policy:
        instructions = policy.instructions or self.context.reading
        return self.program.adapt(policy).but(instructions=instructions)

    def warm(self, policy: Policy, query: str) -> None:
        self.program.warm(policy, query)

    def explain(
        self, policy: Policy, query: str | Example, nodes: Sequence[str]
    ) -> list[tuple[Step, ...]]:
        return self.program.explain(policy, query, nodes)

    def needs(self, policy: Policy) -> list[str]:
        return self.program.needs(policy)

    def files(self, policy: Policy) -> dict[str, str]:
        return self.program.files(policy) | super().files(policy)

    def _retrieval_task(self, task: Task) -> Task | None:
        """It asks for the passages that support each answer."""
        assert task.kb is not None
        train, val = with_supports(task.kb, task.train), with_supports(task.kb, task.val)
        if not (train and val):
            return None
        return Task(kb=task.kb, train=train, val=val, metric=f"recall@{self._passages}")

    def _recall(self, retrieval: Task, policy: Policy) -> float:
        trajectories = evaluate(self.program, policy, retrieval, retrieval.val, "Retrieving")
        return float(retrieval.values(retrieval.val, trajectories).mean())

    def _better_program(self, retrieval: Task, epoch: Epoch) -> Iterator[Proposal]:
        """Optimize the retrieval to its end, so that the reader is paid for one verdict."""
        if epoch.number > 1:
            return
        context, ranker = self.context, self.program.ranker(epoch.policy, learning=True)
        gate = optimize_program(
            ranker, retrieval, [epoch.policy], context.settings, context.models.budget
        )
        if gate.incumbent is not gate.start:
            scores = f"{100 * gate.start_score:.1f} → {100 * gate.score:.1f}"
            message = f"Validation {retrieval.metric_name} of the supporting passages: {scores}."
            yield Proposal(gate.incumbent, message, origin="evidence", notes=(message,))

    def _with_images(
        self, ids: Sequence[str], texts: Sequence[str], before: int
    ) -> tuple[list[Image], list[str]]:
        """The passages' images, which follow so many of the query's; and texts that name them."""
        nodes, shown, named = self.program.encoders.nodes, list[Image](), []
        for position, text in zip(map(nodes.position, ids), texts, strict=False):
            if nodes.image_keys[position]:
                shown.append(Image(for_model(nodes.unchanged_image(position))))
                text = f"Image {before + len(shown)}: {text or nodes.ids[position]}"
            named.append(text)
        return shown, named

    def _read(
        self, policy: Policy, examples: Sequence[Example], k: int
    ) -> Generator[Trajectory, None, None]:
        nodes = self.program.encoders.nodes
        found = list(self.program.ranker(policy)(policy, examples, max(k, self._passages)))
        episodes = self.agent.episodes(policy, examples)
        passages = [
            [nodes.column(WHOLE)[nodes.position(node)] for node in ranked.ids[: self._passages]]
            for ranked in found
        ]
        for episode, texts, ranked in zip(episodes, passages, found, strict=True):
            if texts:
                question = f"Question: {episode.example.prompt}"
                last = history.last_user_turn(episode.messages)
                own = episode.messages[last].images
                theirs, texts = self._with_images(ranked.ids, texts, len(own))
                episode.messages[last] = Message("user", [*own, *theirs, *texts, question])
        for trajectory, ranked, texts in zip(
            self.agent.play(episodes), found, passages, strict=True
        ):
            if ranked.status != "ok":  # a signal's model refused the query
                yield ranked
                continue
            shown = zip(ranked.ids, texts, strict=False)
            seen = "\n".join(f"[{node}] {shorten(text, _KEPT_CHARACTERS)}" for node, text in shown)
            retrieval = Step("", "retrieve", {"k": self._passages}, seen)
            yield replace(
                trajectory,
                ids=ranked.ids[:k],
                ranks=ranked.ranks,
                grades=ranked.grades,
                messages=(*messages_of([retrieval]), *trajectory.messages),
                seconds=trajectory.seconds + ranked.seconds,
                usage=trajectory.usage.plus(ranked.usage),
            )
