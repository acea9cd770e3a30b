"""Running episodes against a model, many at a time."""

import time
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import takewhile

from avatar_engine.agents.calls import call_tool, caller
from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.agents.episode import Episode, Run
from avatar_engine.agents.moves import Moves
from avatar_engine.agents.prompt import Prompter
from avatar_engine.agents.ranking import ranked
from avatar_engine.config import Settings
from avatar_engine.core import chains, workers
from avatar_engine.core.answers import asks_for_mark, final_answer
from avatar_engine.core.errors import AvatarError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.trajectory import RANKED, Status, Trajectory
from avatar_engine.models.chat import ContextError, OutageError, RefusedError, Reply, TruncatedError
from avatar_engine.models.model import Model, metered
from avatar_engine.models.prompts import render
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.kb_tools import Browser
from avatar_engine.supervisor.supervisor import StepSupervisor
from avatar_engine.supervisor.triggers import SUPERVISOR
from avatar_engine.tools.tool import Tool

_BATCH, _SHORT_BATCH = 32, 128
_VERIFYING_STEPS = 8
_prompter = lru_cache(maxsize=8)(Prompter)


class Agent:
    """Given the knowledge base that it `retrieves` from, its answers become ranked ids."""

    def __init__(
        self,
        models: ModelRegistry,
        tools: Sequence[Tool],
        settings: Settings,
        retrieves: KnowledgeBase | None = None,
    ) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self._models, self.settings = models, settings
        self.browser = Browser(retrieves) if retrieves else None
        self.moves = Moves(self.browser, self.built_in) if self.browser else None

    @property
    def built_in(self) -> set[str]:
        return {name for name, tool in self.tools.items() if not tool.own}

    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        return self.play(self.episodes(policy, examples), examples, k)

    def as_completed(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[tuple[int, Trajectory], None, None]:
        """For episodes that are to be scored. These end at an outage, and are tried again."""
        episodes = self.episodes(policy, examples)
        for episode in episodes:
            episode.ends_at_outage = True
        jobs, at_once = (
            list(zip(episodes, examples, strict=True)),
            self.at_once(self._models["actor"]),
        )
        return workers.as_completed(partial(self._finished, None, k), jobs, at_once)

    def play(
        self,
        episodes: Sequence[Episode],
        examples: Sequence[Example],
        k: int = RANKED,
        model: Model | None = None,
    ) -> Generator[Trajectory, None, None]:
        """Take each episode to its end, from wherever it stands, with the actor or with `model`."""
        jobs = list(zip(episodes, examples, strict=True))
        live = any(episode.status is None for episode in episodes)
        at_once = self.at_once(model or self._models["actor"]) if live else 1
        return workers.each(partial(self._finished, model, k), jobs, at_once)

    def _finished(self, model: Model | None, k: int, job: tuple[Episode, Example]) -> Trajectory:
        episode, example = job
        while episode.status is None:
            self.turn(episode, model or self._models.actor(episode.adapter))
        return self._trajectory(episode, example, k)

    def turn(self, episode: Episode, model: Model) -> Reply | None:
        """One reply and its calls. If the model gives none, the episode ends."""
        reply = None
        episode.openers = episode.openers if model.role == "actor" else ()
        with _charged(episode):
            reply = self._fitting(episode, model)
            episode.advance(reply, self._calls(episode))
        return reply

    def episodes(self, policy: Policy, examples: Sequence[Example]) -> list[Episode]:
        """An example with an id gets a seed of its own; one without is sampled afresh each time."""
        prompter, settings = _prompter(policy), self.settings
        described = {note.name: note.description for note in policy[TOOL_NOTES]}
        schemas = [tool.schema(described.get(name)) for name, tool in self.tools.items()]
        name, outer, inherited = caller.get()
        openers = dict.fromkeys([chains.REASONING, *map(chains.indicator, self.tools)])
        marked = (adapter := policy[ADAPTER]) and adapter.indicators and self.tools
        supervisor = self._supervisor(policy, inherited)
        return [
            Episode(
                systems=list(dict.fromkeys([prompter(example.prompt), prompter.bare])),
                query=example.prompt,
                tools=schemas,
                max_steps=settings.max_steps,
                room=settings.max_observation,
                sample=zlib.crc32(f"{settings.seed} {example.id}".encode()) if example.id else None,
                adapter=policy[ADAPTER],
                moves=self.moves if settings.constrained and self.tools else None,
                supervisor=supervisor,
                openers=tuple(openers) if marked else (),
                sure=settings.smart.sure,
                persona=str(example.meta.get(chains.PERSONA) or ""),
                name=name,
                outer=outer,
            )
            for example in examples
        ]

    def at_once(self, model: Model) -> int:
        """A student in this process gains from large batches, the more so if it writes little."""
        student = model.endpoint.tool_protocol == "compact" and not model.endpoint.remote
        if self.settings.concurrency or not student:
            return self._models.concurrency
        return _SHORT_BATCH if self.settings.constrained else _BATCH

    def enact(self, episode: Episode, replies: Iterable[Reply]) -> None:
        """Take these replies as if the model had written them. Their calls are really made."""
        for reply in takewhile(lambda _: episode.status is None, replies):
            with _charged(episode):
                episode.advance(reply, self._calls(episode))

    def _calls(self, episode: Episode) -> Run:
        return partial(call_tool, self.tools, episode, self.settings.tool_timeout)

    def _supervisor(
        self, policy: Policy, inherited: StepSupervisor | None
    ) -> StepSupervisor | None:
        limits = inherited.thresholds if inherited else policy[SUPERVISOR]
        if limits is None:
            return None
        model = inherited.model if inherited else self._models.get("supervisor")
        verifier = partial(self._verified, model) if model else None
        read_only = {name for name, tool in self.tools.items() if not tool.own} - {"ask_user"}
        room = self.settings.max_observation
        return StepSupervisor(limits, model, verifier, room, frozenset(read_only))

    def _verified(self, model: Model, question: str) -> str:
        """The supervisor's model checks a fact with this agent's tools, itself unsupervised."""
        [episode] = self.episodes(
            Policy(instructions=render(__file__, "verify")), [Example("", question)]
        )
        episode.supervisor, episode.moves, episode.sample = None, None, 0
        episode.max_steps = _VERIFYING_STEPS
        while episode.status is None:
            self.turn(episode, model)
        if episode.reply is None:
            raise AvatarError(f"the verification gave no finding: {episode.error}")
        return episode.reply

    def _trajectory(self, episode: Episode, example: Example, k: int) -> Trajectory:
        assert episode.status is not None
        done = Trajectory(
            query=example.prompt,
            ids=(),
            answer=self._answer(episode),
            messages=episode.transcript(),
            status=episode.status,
            seconds=episode.seconds,
            reply=episode.reply,
            error=episode.error,
            usage=episode.usage,
            output_tokens=episode.output_tokens,
            confidence=episode.confidence,
        )
        return ranked(self.browser, done, episode, example, k) if self.browser else done

    def _answer(self, episode: Episode) -> str:
        """The whole reply, unless the model was asked, or is trained, to mark its answer."""
        said, settings = episode.reply or "", self.settings
        if settings.smart.on:
            return final_answer(chains.unmarked(said))
        trained = episode.adapter or settings.student_model or settings.constrained
        if trained or asks_for_mark(f"{episode.systems[-1]}\n{episode.query}"):
            return final_answer(said)
        has_demos = len(episode.systems) > 1  # whose replies all open with the mark
        return (said.removeprefix("Answer:") if has_demos else said).strip()

    def _fitting(self, episode: Episode, model: Model) -> Reply:
        """The next reply. How far the prompt had to shrink is replayed too."""
        replay = self._models.reply_cache
        first = model.key(request := episode.request())
        known, cuts = replay.get(f"cuts {first}") or 0, 0
        while True:
            try:
                if cuts >= known:
                    reply = model(request)
                    break
                episode.shrink()
            except ContextError:
                if not episode.shrink():
                    raise
            cuts, request = cuts + 1, episode.request()
        if cuts > known:
            replay.put(f"cuts {first}", cuts)
        return reply


@contextmanager
def _charged(episode: Episode) -> Iterator[None]:
    """Count a turn's time and model calls. If a call gets no reply, the episode ends."""
    started = time.perf_counter()
    with metered() as meter:
        try:
            yield
        except ContextError as error:
            dropped = isinstance(error, TruncatedError)
            episode.end("truncated" if dropped else "context_error", str(error))
        except OutageError as error:
            status: Status = "refused" if isinstance(error, RefusedError) else "outage"
            episode.end(status, str(error))
    episode.usage = episode.usage.plus(meter.usage)
    episode.seconds += time.perf_counter() - started
