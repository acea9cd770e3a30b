"""The built-in agent: it makes episodes with their hooks, and plays many at once."""

import copy
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from avatar_engine.agents import history, prompt, worlds
from avatar_engine.agents.browsing import ConstrainedMoves, RankedIds, ResultLabels
from avatar_engine.agents.components import DEMOS_AS_TURNS, TOOL_NOTES
from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.agents.smart import EVEN, Openers, SimulatedUser, UnmarkedAnswer, indicators
from avatar_engine.agents.supervision import (
    SubAgents,
    Supervision,
    current_caller,
    is_read_only,
    verify,
)
from avatar_engine.agents.window import Window
from avatar_engine.config import Settings
from avatar_engine.core import workers
from avatar_engine.core.answers import asks_for_mark, final_answer
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.core.policy import ADAPTER, Adapter, Policy
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.data import environment
from avatar_engine.data.environment import World
from avatar_engine.models.chat import OutageError, Request
from avatar_engine.models.model import Model
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.kb_tools import Browser
from avatar_engine.supervisor.supervisor import StepSupervisor
from avatar_engine.supervisor.triggers import SUPERVISOR
from avatar_engine.tools.tool import Tool

_BATCH, _SHORT_BATCH = 32, 128
_NO_ROW = (
    "A query that is asked has no row, so example.meta is empty. Give the environment defaults, "
    "or use your real tools: load_actor(run, tools=[...])."
)


class Agent:
    """Given the knowledge base that it `retrieves` from, its answers become ranked ids.

    Each episode gets a new instance of the `environment` class, and its tools beside the `tools`.
    """

    def __init__(
        self,
        models: ModelRegistry,
        tools: Sequence[Tool],
        settings: Settings,
        retrieves: KnowledgeBase | None = None,
        environment: type | None = None,
    ) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.built_in = {name for name, tool in self.tools.items() if not tool.own}
        self._models, self.settings, self._environment = models, settings, environment
        self.browser = Browser(retrieves) if retrieves else None
        self.moves = ConstrainedMoves(self.browser, self.built_in) if self.browser else None

    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        """For use: the caller is the user, and nothing is scored."""
        whole = partial(self._whole, policy, k, False)
        at_once = self.at_once(self._models.actor(policy[ADAPTER])) if examples else 1
        return workers.each(whole, self.episodes(policy, examples), at_once)

    def as_completed(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[tuple[int, Trajectory], None, None]:
        """For episodes that are to be scored. These end at an outage, and are tried again.

        The example's user talks back, and an environment scores its end state.
        """
        episodes = self.episodes(policy, examples)
        for episode in episodes:
            episode.ends_at_outage = True
        at_once = self.at_once(self._models.actor(policy[ADAPTER]))
        return workers.as_completed(partial(self._whole, policy, k, True), episodes, at_once)

    def play(
        self, episodes: Sequence[Episode], k: int = RANKED, model: Model | None = None
    ) -> Generator[Trajectory, None, None]:
        """Take each episode to its end, from wherever it stands, with the actor or with `model`."""
        live = any(episode.status is None for episode in episodes)
        at_once = self.at_once(model or self._models["actor"]) if live else 1
        return workers.each(partial(self._finished, model, k), episodes, at_once)

    def guided(
        self,
        policy: Policy,
        example: Example,
        guide: Callable[[Episode], None],
        model: Model | None = None,
    ) -> Trajectory:
        """An episode to be scored, which `guide` begins. The actor or `model` takes it on."""
        [episode] = self.episodes(policy, [example])
        episode.ends_at_outage = True
        return self._whole(policy, RANKED, True, episode, guide, model)

    @contextmanager
    def in_its_world(self, policy: Policy, episode: Episode) -> Iterator[World | None]:
        """If there is an environment, the episode has a new instance of it, and its tools."""
        kind, example = self._environment, episode.example
        seconds = self.settings.tool_timeout
        with environment.opened(kind, example, seconds) if kind else nullcontext() as world:
            if world:
                worlds.enter(episode, world, _descriptions(policy))
                if episode.window.demo_turns:
                    prompter = prompt.prompter(policy)
                    episode.window.demo_turns = prompter.turns(example.prompt, episode.tools)
            yield world

    def _whole(
        self,
        policy: Policy,
        k: int,
        scored: bool,
        episode: Episode,
        guide: Callable[[Episode], None] = lambda episode: None,
        model: Model | None = None,
    ) -> Trajectory:
        """The episode from start to end."""
        trajectory = Trajectory(query=episode.example.prompt)
        try:
            with self.in_its_world(policy, episode) as world:
                if scored:
                    episode.hooks.append(worlds.TalkingUser(world, self._models.get("user")))
                guide(episode)
                trajectory = self._finished(model, k, episode)
                return world.score(trajectory) if world and scored else trajectory
        except OutageError as error:
            return replace(trajectory, status="outage", error=str(error))
        except InputError as error:
            if scored or not isinstance(error.__cause__, LookupError):
                raise
            raise InputError(f"{error}. {_NO_ROW}") from None

    def _finished(self, model: Model | None, k: int, episode: Episode) -> Trajectory:
        if episode.status is None:
            episode.run(model or self._models.actor(episode.adapter))
        trajectory = episode.trajectory()
        if len(trajectory.ids) > k:
            return replace(trajectory, ids=trajectory.ids[:k])
        return trajectory

    def at_once(self, model: Model) -> int:
        """A student in this process gains from large batches, the more so if it writes little,
        as one does that is trained or constrained."""
        endpoint = model.endpoint
        student = endpoint.tool_protocol in ("compact", "native") and not endpoint.remote
        if self.settings.concurrency or not student:
            return self._models.concurrency
        return _SHORT_BATCH if self.settings.constrained or endpoint.adapter else _BATCH

    def episodes(self, policy: Policy, examples: Sequence[Example]) -> list[Episode]:
        """An example with an id gets a seed of its own; one without is sampled afresh each time."""
        prompter, settings, hooks = prompt.prompter(policy), self.settings, self._hooks(policy)
        described = _descriptions(policy)
        schemas = {name: tool.schema(described.get(name)) for name, tool in self.tools.items()}

        def episode(example: Example) -> Episode:
            bare, turns = history.system_prompt(prompter.bare, example), history.turns(example)
            # In a real conversation, turns that never took place would pass for part of it.
            if policy[DEMOS_AS_TURNS] and sum(map(history.is_user_turn, turns)) == 1:
                system, demos = bare, prompter.turns(example.prompt)
            else:
                system, demos = history.system_prompt(prompter(example.prompt), example), []
            taken = example.caller_tool_names
            tools = {name: tool for name, tool in self.tools.items() if name not in taken}
            return Episode(
                example=example,
                messages=[Message("system", system), *turns] if system else turns,
                tools=tools,
                schemas=[*(schemas[name] for name in tools), *example.caller_tools],
                settings=settings,
                window=Window(settings.max_observation, bare if system != bare else None, demos),
                hooks=[*map(copy.copy, hooks)],
                sample=zlib.crc32(f"{settings.seed} {example.id}".encode()) if example.id else None,
                adapter=policy[ADAPTER],
                earlier_turns=sum(message.role == "assistant" for message in turns),
            )

        return [*map(episode, examples)]

    def _hooks(self, policy: Policy) -> list[Hook]:
        """A result is labelled before it is supervised, and an answer read before it is ranked."""
        settings, adapter, hooks = self.settings, policy[ADAPTER], list[Hook]()
        caller = current_caller.get()
        supervisor = self._supervisor(policy, caller.supervisor)
        if self.built_in:
            hooks.append(ResultLabels())
        if self.moves and settings.constrained and self.tools:
            hooks.append(self.moves)
        if adapter and adapter.indicators and self.tools:
            hooks.append(Openers(indicators(self.tools), _sure(settings, adapter)))
        if "ask_user" in self.built_in:
            hooks.append(SimulatedUser())
        if caller.name or any(tool.delegates for tool in self.tools.values()):
            hooks.append(SubAgents(caller, supervisor))
        if supervisor:
            hooks.append(Supervision(caller, supervisor))
        if settings.smart.on:
            hooks.append(UnmarkedAnswer())
        else:
            trained = bool(adapter or settings.student_model or settings.constrained)
            hooks.append(FinalAnswer(prompt.prompter(policy).bare, trained))
        if self.browser:
            hooks.append(RankedIds(self.browser))
        return hooks

    def _supervisor(
        self, policy: Policy, inherited: StepSupervisor | None
    ) -> StepSupervisor | None:
        thresholds = inherited.thresholds if inherited else policy[SUPERVISOR]
        if thresholds is None:
            return None
        model = inherited.model if inherited else self._models.get("supervisor")
        read_only = {name: tool for name, tool in self.tools.items() if is_read_only(tool)}
        verifier = partial(verify, model, read_only, self.settings) if model and read_only else None
        max_chars = self.settings.max_observation
        return StepSupervisor(thresholds, model, verifier, max_chars, frozenset(read_only))


def _sure(settings: Settings, adapter: Adapter) -> float:
    """The user's threshold, or else the one that was chosen for these weights."""
    return next(x for x in (settings.smart.sure, adapter.sure, EVEN) if x is not None)


def _descriptions(policy: Policy) -> dict[str, str]:
    return {note.name: note.description for note in policy[TOOL_NOTES]}


@dataclass
class FinalAnswer(Hook):
    """The answer is the whole reply, unless the model was asked, or is `trained`, to mark it."""

    instructions: str
    trained: bool

    def _is_marked(self, episode: Episode) -> bool:
        return self.trained or asks_for_mark(f"{self.instructions}\n{episode.example.prompt}")

    def before_model(self, episode: Episode, request: Request) -> Request:
        """A marked answer is known only once the reply is whole. Any other can be streamed."""
        if self._is_marked(episode):
            return request
        return replace(request, answer_prefix="Answer:" if episode.window.shows_demos else "")

    def finish(self, episode: Episode, trajectory: Trajectory) -> Trajectory:
        answer = trajectory.answer
        if self._is_marked(episode):
            answer = final_answer(answer)
        elif episode.window.shows_demos:  # whose replies all open with the mark
            answer = answer.removeprefix("Answer:").strip()
        else:
            answer = answer.strip()
        return replace(trajectory, answer=answer)
