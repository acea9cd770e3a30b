"""The actor: whatever runs a policy on an example. Built-in and outside actors are all one."""

import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from avatar_engine.config import Settings
from avatar_engine.core import tokens, workers
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.failures import is_outage
from avatar_engine.core.messages import Message, Part, Thinking, from_openai, to_openai
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import RANKED, Status, Step, Trajectory
from avatar_engine.data.task import Task
from avatar_engine.models import keys
from avatar_engine.models.chat import (
    ContextError,
    OutageError,
    RefusedError,
    Reply,
    Request,
    TruncatedError,
)
from avatar_engine.models.model import metered
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.encoders import Encoders
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.tools.tool import Tool

if TYPE_CHECKING:
    from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext
    from avatar_engine.optimizer.planner import Load, Workload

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
    from a saved program's passages.
    """

    task_name: str
    settings: Settings
    models: ModelRegistry
    on_answers: bool
    tools: Sequence[str | Callable[..., Any]] = ()
    encoders: Encoders | None = None
    reading: str | None = None

    @property
    def kb(self) -> KnowledgeBase | None:
        """The task's knowledge base, with vector search if the run has an embedding model."""
        return self.encoders.kb(self.encoders.default) if self.encoders else None


class Actor(ABC):
    """Runs a policy on an example. Subclass it and write `run`; all else has a default.

    An actor keeps nothing that it learns: that is the policy, which the engine hands to `run`.
    """

    tools: Mapping[str, Tool] = {}
    """The tools that its model may call."""
    sample_size = 100
    """The training queries of one epoch, unless the setting `sample` gives a number."""
    needs_answers = False
    """Whether its comparators can only learn from queries whose right answer is known."""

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

        The example has no answer and no `meta`. Several threads call this at once.
        """

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        """Each trajectory as soon as it ends, with its best `k` nodes.

        Episodes that are to be `scored` may end at a tool's outage, as they will be run again.
        """
        run = partial(self._run_one, policy, k)
        return workers.as_completed(run, examples, self.context.models.concurrency)

    def chat(self, messages: str | Sequence[Message | Mapping[str, Any]]) -> str:
        """The reply of the actor's model to a prompt, or to messages, which may be OpenAI's dicts.

        The call is under the run's budget and reply cache, and joins the episode's transcript.
        """
        sent = from_openai([Message("user", messages)] if isinstance(messages, str) else messages)
        episode = _episode.get(None) or _Episode(None)
        reply = self.context.models["actor"](Request(to_openai(sent), sample=episode.next_seed()))
        episode.add(sent, reply)
        return reply.text

    def is_deterministic(self, policy: Policy) -> bool:
        """Whether it calls no model or tool, so that running it again is quicker than saving it."""
        return False

    # Learning

    def check(self, task: Task) -> None:
        """Raise `InputError` for a task or settings that it cannot be optimized with."""
        if self.context.settings.supervised:
            raise InputError(
                f"the supervisor watches an agent's tool calls, and this {self.name} makes none. "
                "Remove --supervise, or give the task tools and use --actor agent."
            )

    def initial_policy(self, task: Task) -> Policy:
        """The policy before any learning."""
        return Policy(instructions=task.instructions or None)

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        """Untuned policies by name. The search starts from the best of them on validation."""
        return {"initial policy": self.initial_policy(task)}

    def comparators(self, search: "SearchContext") -> Sequence["Comparator"]:
        """What proposes changes, unless `optimize` is given other comparators."""
        return ()

    def evidence(self, task: Task, epoch: "Epoch") -> Sequence[str]:
        """What counting shows about an epoch's failures, in sentences."""
        return ()

    def texts(self, policy: Policy) -> list[str]:
        """The policy's prose, none of which may copy a training example or its answer."""
        texts = [rule.text for rule in policy.playbook]
        for name in policy:
            texts += _strings(policy[name]) if name != "playbook" else []
        return texts

    def prompt_tokens(self, policy: Policy) -> int | None:
        """The size that `max_prompt_tokens` limits. None if no model reads the policy."""
        if "actor" not in self.context.models:
            return None
        return tokens.estimate("\n".join(self.texts(policy)))

    def uses_priors(self, policy: Policy) -> bool:
        """If so, the last policy that used none is tested too."""
        return False

    def cost(self, task: Task, work: "Workload") -> dict[str, "Load"]:
        """What a run would ask of each role's model. By default, one call for each episode."""
        if "actor" not in self.context.models:
            return {}
        prompt = work.query_tokens + (self.prompt_tokens(self.initial_policy(task)) or 0)
        return {"actor": work.calls("actor", work.rollouts, prompt + work.learned_tokens, 80)}

    # Deploying

    def adapt(self, policy: Policy) -> Policy:
        """A saved policy, as it is to run under this context's settings."""
        return policy

    def warm(self, policy: Policy, query: str) -> None:  # noqa: B027 - most have nothing to load
        """Build or load whatever the first query would otherwise wait for."""

    def explain(
        self, policy: Policy, query: str, nodes: Sequence[str]
    ) -> list[tuple[Step, ...]] | None:
        """The parts of each node's score, if it gives nodes scores."""
        return None

    def files(self, policy: Policy) -> dict[str, str]:
        """The policy in forms that people read, by file name, for a bundle."""
        return {}

    def _run_one(self, policy: Policy, k: int, example: Example) -> Trajectory:
        """Whatever `run` raises costs this one episode, unless the whole job must stop."""
        started, seed = time.perf_counter(), f"{self.context.settings.seed} {example.id}"
        token = _episode.set(episode := _Episode(seed if example.id else None))
        with metered() as meter:
            try:
                result = self.run(policy, Example(example.id, example.query, inputs=example.inputs))
            except Exception as error:
                if (status := _status(error)) is None:
                    raise
                cause = keys.scrub(f"{type(error).__name__}: {error}")[:500]
                result = Trajectory(query="", status=status, error=cause)
            finally:
                _episode.reset(token)
        trajectory = self._as_trajectory(result)
        trajectory = replace(
            trajectory,
            query=example.prompt,
            messages=trajectory.messages or episode.messages,
            output_tokens=trajectory.output_tokens or episode.output_tokens,
            seconds=time.perf_counter() - started,
            usage=meter.usage if meter.usage.calls else trajectory.usage,
        )
        return _scrubbed(self._ranked(trajectory, example, k) if self.ranks else trajectory)

    def _as_trajectory(self, result: object) -> Trajectory:
        if isinstance(result, Trajectory):
            return result
        if self.ranks and isinstance(result, list | tuple):
            return Trajectory(query="", ids=tuple(result))
        if not self.ranks and isinstance(result, str | int | float):
            return Trajectory(query="", answer=str(result), reply=str(result))
        wanted = "a list of node ids" if self.ranks else "the answer as a string"
        raise InputError(
            f"{self.name}.run returned a {type(result).__name__}. For this task, return {wanted} "
            "or a Trajectory."
        )

    def _ranked(self, trajectory: Trajectory, example: Example, k: int) -> Trajectory:
        """With the ranks of the right nodes among those that the actor gave."""
        assert self.context.encoders is not None
        nodes, ids = self.context.encoders.nodes, list(dict.fromkeys(map(str, trajectory.ids)))
        if unknown := [node for node in ids if node not in nodes]:
            error = f"it ranked {unknown[0][:100]!r}, which is no node's id"
            trajectory, ids = replace(trajectory, status="format_error", error=error), []
        ids = [node for node in ids if nodes.is_candidate(nodes.position(node))]
        ids = [node for node in ids if node not in example.excluded_ids]
        places = {node: rank for rank, node in enumerate(ids, 1)}
        ranks, grades = example.graded(
            [places.get(node, UNRANKED + n) for n, node in enumerate(example.answer_ids)]
        )
        answer = trajectory.answer or (nodes.label(nodes.position(ids[0])) if ids else "")
        return replace(trajectory, ids=tuple(ids[:k]), answer=answer, ranks=ranks, grades=grades)


ActorFactory = Callable[[Context], Actor]
"""A subclass of `Actor`, or any function that makes one."""


class _Episode:
    """What `Actor.chat` has sent and received for one example."""

    def __init__(self, seed: str | None) -> None:
        self.messages: list[Message] = []
        self.output_tokens, self._seed, self._calls = 0, seed, 0

    def next_seed(self) -> int | None:
        """Each call is a sample of its own, and the same one when the run is resumed."""
        self._calls += 1
        return zlib.crc32(f"{self._seed} {self._calls}".encode()) if self._seed else None

    def add(self, sent: Sequence[Message], reply: Reply) -> None:
        """A conversation that goes on repeats its history, which is kept once."""
        goes_on = to_openai(sent[: len(self.messages)]) == to_openai(self.messages)
        self.messages += sent[len(self.messages) :] if goes_on else sent
        parts: list[str | Part] = (
            [Thinking(reply.reasoning), reply.text] if reply.reasoning else [reply.text]
        )
        self.messages.append(Message("assistant", parts, reply.usage.tokens))
        self.output_tokens += reply.output_tokens or 0


_episode = ContextVar[_Episode]("episode")
_TRAJECTORY = TypeAdapter(Trajectory)


def _scrubbed(trajectory: Trajectory) -> Trajectory:
    """The user's code may have put a key anywhere in it."""
    written = _TRAJECTORY.dump_python(trajectory, mode="json", fallback=str, warnings=False)
    clean = keys.scrub_data(written)
    return trajectory if clean == written else _TRAJECTORY.validate_python(clean)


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


def _status(error: Exception) -> Status | None:
    """None for what ends the whole job, such as a spent budget or a wrong key."""
    if isinstance(error, ContextError):
        return "truncated" if isinstance(error, TruncatedError) else "context_error"
    if isinstance(error, OutageError):
        return "refused" if isinstance(error, RefusedError) else "outage"
    if isinstance(error, AvatarError):
        return None
    return "outage" if is_outage(error) else "format_error"
