"""The actor: whatever runs a policy on an example. Built-in and outside actors are all one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from avatar_engine.config import Settings
from avatar_engine.core import tokens, workers
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, from_openai
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Step, Trajectory
from avatar_engine.core.usage import Load, Workload
from avatar_engine.data.task import Task
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer import own_episode
from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext
from avatar_engine.retrieval.encoders import Encoders
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.tools.results import shown
from avatar_engine.tools.tool import Tool

Numbered = tuple[int, Trajectory]
"""A trajectory, and the position of its example."""

NEEDS_MODEL = (
    "Give one with --model, such as --model openai:NAME --base-url http://localhost:11434/v1."
)


@dataclass(frozen=True)
class Context:
    """What an actor is made from. It is the same when optimizing, benchmarking and serving.

    `on_answers` says whether an answer in words is wanted, or ranked ids. `tools` are the task's
    functions and the names of its built-in tools. `reading` is what to tell a model that answers
    from a saved program's passages. `environment` is the task's class of that name, for
    `data.environment.opened`, and `environment_tools` describe what it offers.
    """

    task_name: str
    settings: Settings
    models: ModelRegistry
    on_answers: bool
    tools: Sequence[str | Callable[..., Any]] = ()
    encoders: Encoders | None = None
    reading: str | None = None
    environment: type | None = None
    environment_tools: Sequence[Tool] = ()

    @property
    def kb(self) -> KnowledgeBase | None:
        """The task's knowledge base, with vector search if the run has an embedding model."""
        return self.encoders.kb(self.encoders.default) if self.encoders else None


class Actor(ABC):
    """Runs a policy on an example. Subclass it and write `run`; all else has a default.

    An actor keeps nothing that it learns: that is the policy, which the engine hands to `run`.
    """

    __slots__ = ("__dict__", "__weakref__", "_conversation")
    _conversation: own_episode.Conversation

    tools: Mapping[str, Tool] = {}
    """The tools that its model may call."""
    sample_size = 100
    """The training queries of one epoch, unless the setting `sample` gives a number."""
    needs_answers = True
    """Whether its comparators can only learn from queries whose right answer is known."""
    calls_per_episode: float = 1
    """The calls of `chat` that an estimate of the cost reckons with."""
    gives_ids_or_words = False
    """Whether one policy serves both for ranking nodes and for answering in words."""
    scores_nodes = False
    """Whether `explain` gives the parts of any node's score."""
    brings_own_tools = False
    """If so, it needs none of the task's, and the built-in agent is no baseline for it."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def name(self) -> str:
        """What the run's record and the store call it."""
        return type(self).__name__

    @property
    def ranks(self) -> bool:
        """Whether its result is ranked ids, and not an answer in words."""
        return not self.context.on_answers

    # Acting

    @abstractmethod
    def run(self, policy: Policy, example: Example) -> Trajectory | str | Sequence[str]:
        """The answer, the ids of the best nodes in order, or a whole trajectory.

        The example has no answer and no `meta`. Several threads call this at once. It may be async.
        """

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        """Each trajectory as soon as it ends, with its best `k` nodes.

        Episodes that are to be `scored` may end at a tool's outage, as they will be run again.
        """
        context, run = self.context, partial(self._run_in, policy)
        nodes = context.encoders.nodes if self.ranks and context.encoders else None
        play = partial(own_episode.play, run, context.settings.seed, nodes, k)
        return workers.as_completed(play, examples, context.models.concurrency)

    def chat(self, messages: str | Sequence[Message | Mapping[str, Any]]) -> str:
        """The reply of the actor's model to a prompt, or to messages, which may be OpenAI's dicts.

        The call is under the run's budget and reply cache, and joins the episode's transcript.
        """
        sent = from_openai([Message("user", messages)] if isinstance(messages, str) else messages)
        sent = tuple(message.with_image_urls(shown) for message in sent)
        own = getattr(self, "_conversation", None) or own_episode.current_conversation.get(None)
        return (own or own_episode.Conversation(None)).chat(self.context.models["actor"], sent).text

    def _run_in(
        self, policy: Policy, conversation: own_episode.Conversation, example: Example
    ) -> object:
        """On a view of this actor that shares its attributes, so that `chat` finds the episode's
        conversation from any thread."""
        view = copy.copy(self)
        view.__dict__, view._conversation = self.__dict__, conversation
        return view.run(policy, example)

    def is_deterministic(self, policy: Policy) -> bool:
        """Whether it calls no model or tool, so that running it again is quicker than saving it."""
        return False

    def takes_images(self, policy: Policy) -> bool:
        """Whether a query may have an image."""
        return True

    # Learning

    def check(self, task: Task) -> None:
        """Raise `InputError` for a task or settings that it cannot be optimized with."""
        if self.context.settings.supervised:
            raise InputError(
                f"the supervisor watches an agent's tool calls, and this {self.name} makes none. "
                "Remove --supervise, or give the task tools and use --actor agent."
            )

    def prepare(self, task: Task) -> None:
        """Whatever must be run to know the initial policy. It comes under the run's budget."""
        return

    def initial_policy(self, task: Task) -> Policy:
        """The policy before any learning."""
        return Policy(instructions=task.instructions or None)

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        """Untuned policies by name. The search starts from the best of them on validation."""
        return {"initial policy": self.initial_policy(task)}

    def comparators(self, search: SearchContext) -> Sequence[Comparator]:
        """What proposes changes, unless `optimize` is given other comparators."""
        return ()

    def probe(self, task: Task, policy: Policy) -> Mapping[str, float]:
        """The share that a policy gets right of each kind of query that it must never lose."""
        return {}

    def finish(self, task: Task, policy: Policy) -> Policy:
        """The search's best policy, as it is to be tested and shipped."""
        return policy

    def evidence(self, task: Task, epoch: Epoch) -> Sequence[str]:
        """What counting shows about an epoch's failures, in sentences."""
        return ()

    def texts(self, policy: Policy) -> list[str]:
        """The policy's prose, none of which may copy a training example or its answer."""
        texts = [rule.text for rule in policy.playbook]
        for name in policy:
            texts += _strings(policy[name]) if name != "playbook" else []
        return texts

    def named_texts(self, policy: Policy) -> dict[str, str]:
        """The texts that can be locked, by name."""
        return {name: policy[name] for name in policy if isinstance(policy[name], str)}

    def code(self) -> Sequence[Callable[..., Any] | Path]:
        """The user's functions and files that it runs, besides its own methods."""
        return ()

    def prompt_tokens(self, policy: Policy) -> int | None:
        """The size that `max_prompt_tokens` limits. None if no model reads the policy."""
        if "actor" not in self.context.models:
            return None
        return tokens.estimate("\n".join(self.texts(policy)))

    def uses_priors(self, policy: Policy) -> bool:
        """If so, the last policy that used none is tested too."""
        return False

    def mending_episodes(self, high: bool) -> int:
        """How many an epoch is likely to spend on mending failures; or if `high`, at most."""
        return 0

    def cost(self, task: Task, work: Workload) -> dict[str, Load]:
        """What a run would ask of each role's model."""
        if "actor" not in self.context.models:
            return {}
        prompt = work.query_tokens + (self.prompt_tokens(self.initial_policy(task)) or 0)
        calls = work.rollouts * self.calls_per_episode
        return {"actor": work.calls("actor", calls, prompt + work.learned_tokens, 80)}

    # Deploying

    def adapt(self, policy: Policy) -> Policy:
        """A saved policy, as it is to run under this context's settings."""
        return policy

    def warm(self, policy: Policy, query: str) -> None:
        """Build or load whatever the first query would otherwise wait for. A bundle gets it too."""
        if kb := self.context.kb:
            kb.warm()

    def explain(
        self, policy: Policy, query: str | Example, nodes: Sequence[str]
    ) -> list[tuple[Step, ...]]:
        """The parts of each node's score, if it `scores_nodes`.

        The query is an `Example` only if it has an image.
        """
        return []

    def needs(self, policy: Policy) -> list[str]:
        """What a bundle of this policy uses but does not hold, besides the roles' models."""
        return []

    def files(self, policy: Policy) -> dict[str, str]:
        """The policy in forms that people read, by file name, for a bundle."""
        return {}


ActorFactory = Callable[[Context], Actor]
"""A subclass of `Actor`, or any function that makes one."""


def numbered(trajectories: Generator[Trajectory, None, None]) -> Generator[Numbered, None, None]:
    with closing(trajectories):
        yield from enumerate(trajectories)


def in_order(trajectories: Generator[Numbered, None, None]) -> Generator[Trajectory, None, None]:
    waiting: dict[int, Trajectory] = {}
    position = 0
    with closing(trajectories):
        for number, trajectory in trajectories:
            waiting[number] = trajectory
            while position in waiting:
                yield waiting.pop(position)
                position += 1


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (f"{key} {text}" for text in _strings(item))
    elif isinstance(value, list):
        yield from (text for item in value for text in _strings(item))
