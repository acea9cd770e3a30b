"""One query's conversation. It makes requests and takes replies, but calls no model itself."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from avatar_engine.core import messages as typed
from avatar_engine.core.errors import suggest
from avatar_engine.core.policy import Adapter
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Status, Step, turn_messages
from avatar_engine.core.usage import Usage
from avatar_engine.models.chat import Call, ChatMessage, Reply, Request
from avatar_engine.supervisor.supervisor import StepSupervisor, with_reads
from avatar_engine.supervisor.triggers import StepContext
from avatar_engine.tools.tool import Result

Run = Callable[[str, Mapping[str, Any]], Result]

_SHORTEST = 100
_LAST_CHANCE = "\n\nNo more tool calls are allowed. Give your final answer now."
_NO_ANSWER = (
    "Error: that reply had no answer and no tool call outside its thinking. "
    "Think less, then give one."
)


@dataclass
class Turn:
    """A reply that did not end the episode, with a step for each of its calls."""

    text: str
    steps: list[Step]
    thinking: str = ""


@dataclass
class Episode:
    """`systems` are system prompts to fall back on, shortest last, if the window is too small.

    `room` is the most characters of one observation or passage. `sets` holds the nodes that each
    result found, by its label. `moves` gives the replies that are valid next. A `nudge` is put to
    the model once, and then reads as its own thought; under `moves` it only bars an answer.

    An agent that is another's tool has that tool's `name`, and its caller's scene as `outer`.
    `openers` and `sure` are a `Request`'s. `persona` is for a simulated user alone. Unless it
    `ends_at_outage`, the model is told when a tool's service is down, and goes on.
    """

    systems: list[str]
    query: str
    tools: Sequence[Mapping[str, Any]]
    max_steps: int
    room: int
    passages: Sequence[str] = ()
    sample: int | None = None
    adapter: Adapter | None = None
    moves: Callable[["Episode"], tuple[str, ...]] | None = None
    openers: tuple[str, ...] = ()
    sure: float = 0.5
    persona: str = ""
    supervisor: StepSupervisor | None = None
    name: str | None = None
    outer: StepContext | None = None
    ends_at_outage: bool = False
    nudge: str = ""
    turns: list[Turn] = field(default_factory=list)
    sets: dict[str, tuple[str, ...]] = field(default_factory=dict)
    status: Status | None = None
    error: str | None = None
    reply: str | None = None
    usage: Usage = field(default=Usage())
    output_tokens: int = 0
    seconds: float = 0.0
    confidence: float | None = None
    final: typed.Message | None = None

    @property
    def last_chance(self) -> bool:
        return len(self.turns) >= self.max_steps

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for turn in self.turns for step in turn.steps)

    @property
    def scene(self) -> StepContext:
        return StepContext(self.query, self.steps, self.name, self.outer)

    def fork(self, sample: int) -> "Episode":
        return replace(
            self, systems=[*self.systems], turns=[*self.turns], sets={**self.sets}, sample=sample
        )

    def request(self) -> Request:
        messages: list[ChatMessage] = []
        if self.systems[0]:
            messages.append({"role": "system", "content": self.systems[0]})
        passages = [shorten(passage, self.room) for passage in self.passages]
        question = f"Question: {self.query}" if passages else self.query
        messages.append({"role": "user", "content": "\n\n".join([*passages, question])})
        for number, turn in enumerate(self.turns):
            messages += self._messages(number, turn)
        added = f"\n\nGo on from this thought: {self.nudge}" * bool(self.nudge and not self.moves)
        added += _LAST_CHANCE * self.last_chance
        messages[-1] = {**messages[-1], "content": messages[-1]["content"] + added}
        choices = self.moves(self) if self.moves else ()
        return Request(
            messages,
            self.tools,
            sample=self.sample,
            choices=choices,
            sure=self.sure,
            openers=() if self.last_chance else self.openers,
        )

    def transcript(self) -> list[typed.Message]:
        """The conversation as the model saw it, from the system prompt to the final reply."""
        messages = [typed.Message("system", self.systems[0])] if self.systems[0] else []
        passages = [shorten(passage, self.room) for passage in self.passages]
        question = f"Question: {self.query}" if passages else self.query
        messages.append(typed.Message("user", [*passages, question]))
        steps = iter(with_reads([turn.steps for turn in self.turns]))
        for number, turn in enumerate(self.turns):
            own = [next(steps) for _ in turn.steps]
            text = "(no reply)" if own[0].error == "format" else turn.text
            messages += turn_messages(
                number, [typed.Thinking(turn.thinking), typed.Text(text)], own
            )
            if number + 1 == self.max_steps:
                notice = typed.Text(_LAST_CHANCE.strip())
                messages[-1] = replace(messages[-1], content=(*messages[-1].content, notice))
        return [*messages, self.final] if self.final else messages

    def advance(self, reply: Reply, run: Run) -> None:
        if self.nudge and not self.moves and (reply.calls or reply.text):
            reply = replace(reply, text=f"{self.nudge}\n{reply.text}".strip())
        thought, self.nudge = "\n".join(filter(None, [reply.reasoning, reply.text])), ""
        spent, over = reply.usage.tokens, self.last_chance
        self.output_tokens += reply.output_tokens or 0
        self.confidence = self.confidence if self.turns else reply.confidence
        if reply.text and not reply.calls:
            self.status, self.reply = "ok", reply.text
            parts: list[typed.Thinking | typed.Text] = [
                typed.Thinking(reply.reasoning),
                typed.Text(reply.text),
            ]
            written = [part for part in parts if part.text]
            self.final = typed.Message("assistant", written, spent, reply.confidence, self.name)
            self.error = "the output cap cut the reply short" if reply.cut else None
        elif not reply.calls:
            again = bool(self.turns) and self.turns[-1].steps[-1].error == "format"
            step = Step("", "", {}, _NO_ANSWER, tokens=spent, error="format", raw=thought)
            self.turns.append(Turn("", [step]))
            if again or over:
                cause = "; the output cap was spent on thinking" * reply.cut
                self.end("format_error", f"the reply had no answer and no tool call{cause}")
        elif over:
            said = f"there was no answer after {self.max_steps} steps"
            if self.turns and (last := self.turns[-1].steps[-1]).error:
                said += f", the last of which gave: {shorten(last.given, 200)}"
            self.end("step_limit", said)
        else:
            turn = Turn(reply.text, [], reply.reasoning)
            for call in reply.calls:
                step = self._step(call, run, thought, spent)
                if not turn.steps:
                    self.turns.append(turn)
                turn.steps.append(replace(step, confidence=reply.confidence))
                thought, spent = "", 0
                if step.error == "outage" and self.ends_at_outage:
                    return self.end("outage", step.given)

    def shrink(self) -> bool:
        """Halve the observations, or else drop the demos. False if nothing is left to cut."""
        seen = [*self.passages, *(step.observation for step in self.steps)]
        if (longest := min(self.room, max(map(len, seen), default=0))) >= 2 * _SHORTEST:
            self.room = longest // 2
        elif len(self.systems) > 1:
            del self.systems[0]
        else:
            return False
        return True

    def end(self, status: Status, error: str) -> None:
        self.status, self.error = status, error

    def _step(self, call: Call, run: Run, thought: str, tokens: int) -> Step:
        started = time.perf_counter()
        names = [tool["function"]["name"] for tool in self.tools]
        arguments, problem = _arguments(call.arguments)
        if problem:
            result = Result(f"Error: {problem}, so nothing was run. Call again.", "malformed")
        elif call.name not in names:
            said = f"there is no tool {call.name[:64]!r}.{suggest(call.name[:64], names)}"
            result = Result(
                f"Error: {said} The tools: {', '.join(names) or 'none'}.", "unknown_tool"
            )
        else:
            result = run(call.name, arguments)
        label = f"#{len(self.sets) + 1}\n" * bool(result.ids)
        if label:
            self.sets[label.strip()] = result.ids
        step = Step(
            thought=thought,
            tool=call.name,
            arguments=arguments,
            observation=label + result.text,
            tokens=tokens,
            seconds=time.perf_counter() - started,
            error=result.error,
            raw=call.arguments if problem else None,
            agent=self.name,
            inner=result.inner,
        )
        step = self.supervisor(self.scene, step) if self.supervisor else step
        seen = shorten(step.observation.removeprefix(label), self.room)
        return replace(step, observation=label + seen)

    def _messages(self, number: int, turn: Turn) -> list[ChatMessage]:
        """Only valid JSON and plain names are sent back: servers refuse a history with others."""
        if turn.steps[0].error == "format" or not self.tools:
            return [
                {"role": "assistant", "content": turn.text or "(no reply)"},
                {"role": "user", "content": turn.steps[0].observation},
            ]
        calls, results = [], []
        for place, step in enumerate(turn.steps):
            mark = f"call{number:03}{place:02}"  # Mistral's template wants nine letters or digits
            plain = step.tool.isascii() and step.tool.replace("-", "_").isidentifier()
            function = {
                "name": step.tool[:64] if plain else "unknown",
                "arguments": json.dumps(step.arguments, ensure_ascii=False),
            }
            calls.append({"id": mark, "type": "function", "function": function})
            seen = shorten(step.observation, self.room + 10)
            results.append({"role": "tool", "tool_call_id": mark, "content": seen})
        return [{"role": "assistant", "content": turn.text, "tool_calls": calls}, *results]


def _arguments(written: str) -> tuple[dict[str, Any], str | None]:
    try:
        value = json.loads(written, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it holds a value that JSON cannot")
        return {}, f"the call is not valid JSON ({cause}): {shorten(written, 200)}"
    if value is not None and not isinstance(value, dict):
        return {}, "the arguments must be one JSON object"
    return value or {}, None
