"""Taking an episode through a failure's good steps, and then helping the model to go on."""

import json
from collections.abc import Sequence
from itertools import count

from avatar_engine.agents.comparators import content, lookups, repairs
from avatar_engine.agents.comparators.content import Arguments
from avatar_engine.agents.comparators.hints import Hints
from avatar_engine.agents.comparators.lookups import Lookup
from avatar_engine.agents.loop import Episode, parsed_call
from avatar_engine.core.answers import asks_for_mark
from avatar_engine.core.trajectory import Step
from avatar_engine.data.task import Task
from avatar_engine.models.chat import Call, Reply
from avatar_engine.models.model import Model

_TURNS = 3
"""What the model gets to find a given answer in. Without one, it goes to the end."""
_MOST_LOOKUPS = _MOST_HINTS = 3


class Coach:
    """For one episode. Outside an environment, that ends once a result holds the given answer."""

    def __init__(self, task: Task, episode: Episode, model: Model, hints: Hints) -> None:
        self._episode, self._model, self._hints = episode, model, hints
        self._most_turns = None if task.environment or not episode.example.answer else _TURNS
        self._given, self._lookups_left = set[str](), _MOST_LOOKUPS
        self._has_looked = False

    def tell(self, hint: str) -> None:
        if hint:
            self._given.add(hint)
            self._episode.tell(hint)

    def look_up(self, lookup: Lookup) -> None:
        """A turn in which only the source is offered, since a small model may pass over a hint."""
        episode, offered = self._episode, self._episode.schemas
        self._lookups_left -= 1
        self.tell(str(lookup))
        episode.schemas = [s for s in offered if s["function"]["name"] == lookup.source]
        episode.step(self._model)
        episode.schemas = offered
        self._has_looked = True

    def go_on(self) -> None:
        """A call that finds nothing gets a hint of its own, while there is a new one."""
        episode = self._episode
        for turn in count(1):
            if episode.status is None and not (self._has_looked and turn == 1):
                self._turn()
            if episode.status or not episode.steps:
                break
            self._loosen()
            last = episode.steps[-1]
            if self._most_turns and content.answer_share(episode.example, last):
                answer_after((), episode)
            elif turn == self._most_turns or (content.is_fruitless(last) and not self._hinted()):
                break
            elif self._has_looked and not content.is_fruitless(last):
                episode.tell("Now use the tools to do all that the query asks.")
                self._has_looked = False
        give_up(episode)

    def _turn(self) -> None:
        """A call with a made-up value is not made: it might run, and spoil the world."""
        episode = self._episode
        if (reply := episode.ask(self._model)) is None:
            return
        calls = (parsed_call(call, "")[0] for call in reply.calls if self._lookups_left)
        wanted = (lookups.needed(episode, call.name, call.arguments) for call in calls)
        if lookup := next(filter(None, wanted), None):
            self.look_up(lookup)
        else:
            episode.enact([reply])

    def _loosen(self) -> None:
        episode, step = self._episode, self._episode.steps[-1]
        tool = episode.tools.get(step.tool)
        if not (tool and content.is_empty(step) and lookups.is_harmless(tool)):
            return

        def finds(arguments: Arguments) -> bool:
            if episode.status:
                return False
            tried = repairs.called(tool, step, episode.settings.tool_timeout, arguments)
            if tried.error in ("outage", "timeout"):
                give_up(episode)
            return not content.is_fruitless(tried)

        if found := lookups.loosened(episode, tool, step.arguments, finds):
            _call(episode, step.thought, step.tool, found)

    def _hinted(self) -> bool:
        episode = self._episode
        if len(self._given) >= _MOST_HINTS:
            return False
        fitting = self._hints.after(episode.example.prompt, episode.steps)
        self.tell(hint := next((each for each in fitting if each not in self._given), ""))
        return bool(hint)


def retrace(steps: Sequence[Step], episode: Episode) -> None:
    """A user's tool may have effects, so it is called again only in the episode's own world."""
    for step in (step for step in steps if step.tool in episode.tools and step.raw is None):
        if (tool := episode.tools[step.tool]).has_state or not tool.own:
            _call(episode, step.thought, step.tool, step.arguments)
        else:
            episode.recall(step)


def answer_after(steps: Sequence[Step], episode: Episode) -> None:
    retrace(steps, episode)
    mark = "Answer: " if asks_for_mark(episode.messages[0].text) else ""
    episode.enact([Reply(f"{mark}{episode.example.answer}")])


def go_on_if_found(steps: Sequence[Step], episode: Episode) -> None:
    retrace(steps, episode)
    if any(map(content.is_fruitless, episode.steps[-1:])):
        give_up(episode)


def give_up(episode: Episode) -> None:
    if episode.status is None:
        episode.end("step_limit", "it was not mended")


def _call(episode: Episode, thought: str, tool: str, arguments: Arguments) -> None:
    episode.enact([Reply(thought, (Call(tool, json.dumps(arguments)),))])
