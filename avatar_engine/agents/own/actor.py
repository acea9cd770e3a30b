"""What a function and a command share as actors: their texts, their episodes and how they learn."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial

import numpy as np

from avatar_engine.agents import texts
from avatar_engine.agents.comparators import blame, rules
from avatar_engine.agents.comparators.contrast import Contrast
from avatar_engine.agents.comparators.deletions import Ablation
from avatar_engine.agents.comparators.editor import TextsEditor
from avatar_engine.agents.own import discovery
from avatar_engine.agents.own.episode import Episode, Turn
from avatar_engine.core import tokens, workers
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message, to_openai
from avatar_engine.core.policy import ADAPTER, SOURCES, TEXTS, Adapter, Policy, Source
from avatar_engine.core.trajectory import RANKED, UNSCORED, Trajectory
from avatar_engine.data import user
from avatar_engine.data.task import Task
from avatar_engine.gateway.chat_api import Asked
from avatar_engine.gateway.session import Session, Upstream
from avatar_engine.models.chat import Reply, Request
from avatar_engine.optimizer import own_episode
from avatar_engine.optimizer.actor import NEEDS_MODEL, Actor, Context, Numbered, in_order
from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext

log = logging.getLogger(__name__)

_TRIAL, _LONGEST_TRIAL = 8, 104
"""The training queries that the agent is first tried on; and at most, while a text is unseen."""


class OwnAgent(Actor):
    """Its policy has the `texts`, and their `sources`: what each was at the start."""

    needs_answers = False
    brings_own_tools = True
    calls_per_episode = 3
    is_async = False
    is_given_texts = True
    """If not, it gets the query alone. The gateway then adds the texts, and any earlier turns."""

    def __init__(self, context: Context, sources: Sequence[Source]) -> None:
        super().__init__(context)
        self.sources = tuple(sources)
        self._watched: list[tuple[Example, Sequence[Asked]]] | None = None
        self._upstreams: dict[Adapter | None, Upstream] = {}

    @property
    @abstractmethod
    def uses_gateway(self) -> bool: ...

    @abstractmethod
    def act(self, policy: Policy, turn: Turn) -> Trajectory:
        """Run the agent for one answer. Raises `AgentError` if it does not finish."""

    def swap(self, policy: Policy, asked: Asked) -> Asked:
        """What the gateway makes of each request."""
        return asked

    # Acting

    def run(self, policy: Policy, example: Example) -> Trajectory:
        return next(in_order(self.run_many(policy, [example])))

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        play = partial(self._played, policy, k, scored, self._upstream)
        return workers.as_completed(play, examples, self.context.models.concurrency)

    def written_by(
        self, policy: Policy, example: Example, writer: Callable[[Request], Reply]
    ) -> Trajectory:
        """An episode to be scored, in which `writer` gives every reply that the agent asks for."""
        upstream = Upstream(self.context.models, self._cap, writer=writer)
        return self._played(policy, RANKED, True, lambda adapter: upstream, example)

    def _played(
        self,
        policy: Policy,
        k: int,
        scored: bool,
        upstream: Callable[[Adapter | None], Upstream],
        example: Example,
    ) -> Trajectory:
        context = self.context
        nodes = context.encoders.nodes if self.ranks and context.encoders else None

        def run(*_: object) -> Trajectory:  # its environment gets the example whole
            own = upstream(policy[ADAPTER]) if self.uses_gateway else None
            return self._episode(policy, example, scored, own)

        return own_episode.play(run, context.settings.seed, nodes, k, example)

    def _episode(
        self, policy: Policy, example: Example, scored: bool, upstream: Upstream | None
    ) -> Trajectory:
        settings, session = self.context.settings, None
        if upstream:
            seed = f"{settings.seed} {example.id}" if example.id else None
            swap = partial(self.swap, policy)
            session = Session(upstream, seed, settings.max_agent_calls, swap)
        if session and self._watched is not None:
            self._watched.append((example, session.requests))

        def act(turn: Turn) -> Trajectory:
            if session and not self.is_given_texts:
                session.history = to_openai(_spoken(turn.example.messages)[:-1])
            return self.act(policy, turn)

        return Episode(act, self.context, example, session, scored, self.is_async).run()

    def _upstream(self, adapter: Adapter | None) -> Upstream:
        self.require_model()
        if adapter not in self._upstreams:
            self._upstreams[adapter] = Upstream(self.context.models, self._cap, adapter)
        return self._upstreams[adapter]

    @property
    def _cap(self) -> int | None:
        return self.context.settings.graduated().roles.actor.max_output_tokens

    def require_model(self) -> None:
        if self.uses_gateway and "actor" not in self.context.models:
            raise InputError(f"the gateway needs a model to pass calls on to. {NEEDS_MODEL}")

    # Learning

    def check(self, task: Task) -> None:
        self.require_model()
        if task.needs_user_model and "user" not in self.context.models:
            raise InputError(user.NEEDS_MODEL)
        if self.context.settings.supervised or self.context.settings.comparator == "blind":
            raise InputError("the supervisor and the blind comparator are for the built-in agent.")
        if self.context.settings.student_model and not self.uses_gateway:
            raise InputError(
                "a student takes the place of the model behind the gateway, which this agent does "
                "not use. Write it as agent(example, texts, llm), and call llm.base_url."
            )

    def prepare(self, task: Task) -> None:
        """Try the agent, to find its texts or to see that it sends them.

        The reply cache keeps these calls for the first epoch.
        """
        settings = self.context.settings
        only_trains = settings.student_model and not settings.epochs
        if not self.uses_gateway or (only_trains and self.sources):
            return
        order = np.random.default_rng(0).permutation(len(task.train))[:_LONGEST_TRIAL]
        self._watched = watched = list[tuple[Example, Sequence[Asked]]]()
        try:
            for first in range(0, len(order), _TRIAL):
                self._try(task, [task.train[n] for n in order[first : first + _TRIAL]])
                watched.sort(key=lambda seen: seen[0].id)
                self.sources = self.sources or discovery.discover(watched)
                if not (unseen := self._locate([asked for _, own in watched for asked in own])):
                    return
        finally:
            self._watched = None
        raise InputError(
            f"the text {unseen[0]!r} is in none of the agent's requests on {len(watched)} training "
            "queries, so changing it could do nothing. Have the agent send it, remove it, or keep "
            f"it as it is with --lock {unseen[0]}."
        )

    def _locate(self, requests: Sequence[Asked]) -> list[str]:
        """Note where each text is sent. Returns the names of those that changing would not help."""
        found = {source: discovery.located(source, requests) for source in self.sources}
        self.sources = tuple(place or source for source, place in found.items())
        return [
            source.name
            for source, place in found.items()
            if not (place or (self.is_given_texts and discovery.is_sent(source, requests)))
            and source.name not in self.context.settings.lock
        ]

    def _try(self, task: Task, examples: Sequence[Example]) -> None:
        """With the teacher, if there is one: an untrained student may not get far enough."""
        first, models = self.initial_policy(task), self.context.models
        if teacher := models.get("teacher"):
            play = partial(self.written_by, first, writer=teacher)
            ended = list(workers.each(play, examples, models.concurrency))
        else:
            ended = list(in_order(self.run_many(first, examples, scored=True)))
        if any(requests for _, requests in self._watched or ()):
            return
        if all(each.status in UNSCORED for each in ended):
            raise AvatarError(f"the agent met an outage on every query: {ended[0].error}")
        if all(each.status != "ok" for each in ended):
            raise InputError(f"the agent failed on every query: {ended[0].error}")
        raise InputError(
            "the agent answered with no call through the gateway, so its texts were in no request. "
            "Give its client the address and key of the gateway: llm.base_url and llm.api_key in a "
            "function, or OPENAI_BASE_URL and OPENAI_API_KEY in a command."
        )

    def initial_policy(self, task: Task) -> Policy:
        originals = {source.name: source.original for source in self.sources}
        return Policy(texts=originals, text_sources=self.sources)

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        return {"original texts": self.initial_policy(task)}

    def adapt(self, policy: Policy) -> Policy:
        """A learned text is dropped if the user has since written another in its source's place."""
        learned = policy[TEXTS]
        earlier = {source.name: source.original for source in policy[SOURCES]}

        def kept(source: Source) -> str:
            text = learned.get(source.name, source.original)
            if earlier.get(source.name, source.original) == source.original:
                return text
            if text not in (source.original, earlier[source.name]):
                log.warning("The text %s has changed, so it starts afresh.", source.name)
            return source.original

        adapted = {source.name: kept(source) for source in self.sources}
        return policy.but(texts=adapted, text_sources=self.sources) if self.sources else policy

    def comparators(self, search: SearchContext) -> Sequence[Comparator]:
        editor = TextsEditor(search.guard)
        ablation = Ablation(editor, texts.originals_of, blame.read_by)
        return rules.editing(search, editor, ablation, Contrast(editor))

    def evidence(self, task: Task, epoch: Epoch) -> Sequence[str]:
        return rules.evidence(task, blame.tools_called(epoch), epoch)

    def named_texts(self, policy: Policy) -> dict[str, str]:
        return dict(policy[TEXTS])

    def texts(self, policy: Policy) -> list[str]:
        return list(policy[TEXTS].values())

    def prompt_tokens(self, policy: Policy) -> int:
        return tokens.estimate("\n".join(self.texts(policy)))

    def files(self, policy: Policy) -> dict[str, str]:
        return texts.files(policy)


def _spoken(messages: Sequence[Message]) -> list[Message]:
    """Up to the user's last turn, without tool calls and their results."""
    spoken = [m for m in messages if m.role != "system" and not (m.calls or m.results)]
    last = max((n for n, message in enumerate(spoken) if message.role == "user"), default=0)
    return spoken[: last + 1]
