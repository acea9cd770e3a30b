"""What an actor did for one query: its transcript and outcome, and the steps derived from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, TypeAdapter

from avatar_engine.core.example import Example
from avatar_engine.core.messages import (
    CUT,
    Fault,
    Intervention,
    Message,
    Part,
    Pattern,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    call_id,
    from_openai,
)
from avatar_engine.core.usage import Usage

Status = Literal[
    "ok",
    "format_error",
    "exception",
    "step_limit",
    "context_error",
    "truncated",
    "refused",
    "outage",
]
Operation = Literal[
    "replay",
    "follow",
    "teach",
    "route",
    "explore",
    "label",
    "sample",
    "prune",
    "shorten",
    "correct",
    "hint",
    "repair",
    "simplify",
]
"""How the flywheel made a trajectory."""

GOOD = 0.8
"""The least score of a success, where scores run from 0 to 1. See `success_bar`."""
UNSCORED = ("truncated", "refused", "outage")
"""The statuses that are not the actor's own doing. `core/failures.py` has the rule."""
LIVE = "live"
"""The split of trajectories that were served, imported or watched."""
RANKED = 20
"""How many of the best nodes a trajectory keeps."""
NO_MATCH = "Nothing matches this query."


@dataclass(frozen=True, slots=True)
class Step:
    """A read-out of one tool call with its result, or of one part of a program's score.

    `thought` is what the model wrote before the call. The other fields are those of the
    `ToolCall`, the `ToolResult` and their `Message`, or of the `ScorePart`.
    """

    thought: str
    tool: str
    arguments: Mapping[str, Any]
    observation: str
    contribution: float | None = None
    rules: tuple[str, ...] = ()
    tokens: int = 0
    seconds: float | None = None
    error: Fault | None = None
    raw: str | None = None
    pattern: Pattern | None = None
    original: str | None = None
    interventions: tuple[Intervention, ...] = ()
    agent: str | None = None
    inner: tuple["Step", ...] = ()
    confidence: float | None = None

    @property
    def given(self) -> str:
        """What the tool gave."""
        return self.observation if self.original is None else self.original

    @property
    def cut(self) -> bool:
        return self.original is not None and CUT in self.observation


class ScorePart(NamedTuple):
    """What one signal of a program added to a node's score.

    `reason` says it in words. `tool` and `arguments` name the signal, `value` is what it gave,
    and `rules` are the ids of the playbook's rules behind it.
    """

    reason: str
    tool: str
    arguments: Mapping[str, Any]
    value: str
    contribution: float
    rules: tuple[str, ...] = ()

    def as_step(self) -> Step:
        return Step(*self)


@dataclass(frozen=True)
class Trajectory:
    """`ids` are ranked nodes, best first. `answer` is a model's answer, or the first node's name.

    `messages` is the transcript, and can be given as OpenAI's dicts too. A program has none: its
    `explanation` has the parts of its first node's score. Its `scores` go with `ids`, which are
    empty if it has no answer, and `corrections` has each word as it was typed and as it was read.

    `reply` is the model's whole last message, and `error` says why the status is not "ok".
    `ranks` are those of the right nodes, if known, in the whole knowledge base, from 1. `score` and
    `feedback` are filled in once the answer is judged, as is an agent's first error `pattern`.

    `parts` are the measures that a judge's score is made of. A program's `confidence` is the chance
    that its first id is right. That of a student with indicators is the chance that it gave, at
    the start, to going on from its own knowledge. `grades` go with `ranks`, if the example has any.
    """

    query: str = ""
    ids: tuple[str, ...] = ()
    answer: str = ""
    messages: Sequence[Message] = ()
    status: Status = "ok"
    seconds: float = 0.0
    ranks: tuple[int, ...] = field(default=(), repr=False)
    score: float | None = None
    feedback: str | None = None
    reply: str | None = None
    error: str | None = None
    usage: Usage = field(default=Usage())
    output_tokens: int = 0
    pattern: Pattern | None = None
    confidence: float | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    grades: tuple[float, ...] = field(default=(), repr=False)
    explanation: tuple[ScorePart, ...] = ()
    scores: tuple[float, ...] = field(default=(), repr=False)
    corrections: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", tuple(self.ids))
        object.__setattr__(self, "messages", from_openai(self.messages))

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Each tool call with its result, or the parts of a program's score."""
        return (*(part.as_step() for part in self.explanation), *steps_of(self.messages))

    @cached_property
    def dialogue(self) -> tuple[str, ...]:
        """The words before each of `steps`, and then those after the last. See `dialogue_of`."""
        return (*(part.reason for part in self.explanation), *dialogue_of(self.messages))

    def succeeded(self, bar: float = GOOD) -> bool:
        return self.score is not None and self.score >= bar

    @property
    def tool_calls(self) -> int:
        return len(self.steps)

    @property
    def interventions(self) -> list[Intervention]:
        """The supervisor's, on this agent and on any that it called."""
        return [each for step in self.all_steps() for each in step.interventions]

    def all_steps(self) -> Iterator[Step]:
        """Its own, and those of any agents that it called."""
        return _nested(self.steps)


Case = tuple[Example, Trajectory]


def success_bar(scores: Iterable[float | None]) -> float:
    """The least score of a success among these: the top fifth of their range.

    So a metric that never gives a full score, or never a low one, still has successes and
    failures. Where all are equal, only a full score is a success.
    """
    known = [score for score in scores if score is not None]
    worst, best = min(known, default=0), max(known, default=0)
    return round(worst + GOOD * (best - worst), 12) if best - worst > 1e-9 else 1.0


def _nested(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _nested(step.inner)


Place = tuple[int, int]
"""Where a part is in a transcript: its message, and its place in that, both from 0."""


@dataclass(slots=True)
class Exchange:
    """A call and its result, either of which may be missing, and the message that made it.

    Of the calls of one message, only the first has its `thought` and `tokens`. `places` are those
    of the call and the result.
    """

    message: Message
    thought: str
    tokens: int
    places: list[Place]
    call: ToolCall | None = None
    result: ToolResult | None = None

    def as_step(self) -> Step:
        result = self.result or ToolResult("")
        call = self.call or ToolCall("", raw=self.message.thinking, pattern=result.pattern)
        return Step(
            thought=self.thought,
            tool=call.name,
            arguments=call.arguments,
            observation=result.text,
            tokens=self.tokens,
            seconds=result.seconds,
            error="malformed" if self.call and call.raw is not None else result.error,
            raw=call.raw,
            pattern=call.pattern,
            original=result.original,
            interventions=result.interventions,
            agent=self.message.agent,
            inner=steps_of(result.inner),
            confidence=self.message.confidence if self.call else None,
        )


def exchanges(messages: Iterable[Message]) -> list[Exchange]:
    """The calls in order, each paired with its result."""
    found: list[Exchange] = []
    unanswered: list[tuple[str, Exchange]] = []
    author, thoughts, tokens = _NO_MESSAGE, list[str](), 0
    for number, message in enumerate(messages):
        if message.role == "assistant":
            author, tokens = message, message.tokens
            thoughts += _written(message)
        else:
            thoughts = []
        for place, part in enumerate(message.content):
            if isinstance(part, ToolCall):
                found.append(Exchange(author, "\n".join(thoughts), tokens, [(number, place)], part))
                unanswered.append((part.id, found[-1]))
                thoughts, tokens = [], 0
            elif isinstance(part, ToolResult) and unanswered:
                own = (n for n, (called, _) in enumerate(unanswered) if called == part.call_id)
                _, exchange = unanswered.pop(next(own, 0))
                exchange.result = part
                exchange.places.append((number, place))
            elif isinstance(part, ToolResult):
                found.append(Exchange(author, "", tokens, [(number, place)], result=part))
    return found


_NO_MESSAGE = Message("assistant", ())


def _written(message: Message) -> list[str]:
    return [p.text for p in message.content if isinstance(p, Text | Thinking) and p.text]


def steps_of(messages: Sequence[Message]) -> tuple[Step, ...]:
    return tuple(each.as_step() for each in exchanges(messages)) if messages else ()


def with_patterns(
    messages: Sequence[Message], patterns: Mapping[int, Pattern]
) -> tuple[Message, ...]:
    """The transcript in which the steps at these places, from 0, have these patterns."""
    labelled = list(messages)
    for step, exchange in enumerate(exchanges(messages)):
        part = exchange.call or exchange.result
        if part and part.pattern != patterns.get(step):
            number, place = exchange.places[0]
            content = list(labelled[number].content)
            content[place] = replace(part, pattern=patterns.get(step))
            labelled[number] = replace(labelled[number], content=tuple(content))
    return tuple(labelled)


def dialogue_of(messages: Sequence[Message], last_thinking: bool = False) -> list[str]:
    """What was said before each step, and then what was said after the last one.

    It is the assistant's words, with the user's later turns marked "User:". The system prompt and
    the query are left out, and so is the thinking after the last step, without `last_thinking`.
    """
    steps = {exchange.places[0]: exchange for exchange in exchanges(messages)}
    last = max((number for number, _ in steps), default=-1)
    dialogue, said, asked = list[str](), list[str](), False
    for number, message in enumerate(messages):
        if message.role == "assistant":
            with_thinking = last_thinking or number <= last
            said += _written(message) if with_thinking else filter(None, [message.text])
        elif message.role == "user" and not message.results:
            if asked:
                said.append(f"User: {message.text}")
            asked = True
        for place in range(len(message.content)):
            if exchange := steps.get((number, place)):
                dialogue.append("\n".join(said) if exchange.call else "")
                said = []
    return [*dialogue, "\n".join(said)]


def transcript(query: str, steps: Sequence[Step], reply: str | None) -> tuple[Message, ...]:
    """The transcript of an agent of which only the steps and the last reply are known."""
    ending = [] if reply is None else [Message("assistant", reply)]
    return (Message("user", query), *messages_of(steps), *ending)


def messages_of(steps: Iterable[Step]) -> tuple[Message, ...]:
    """A turn for each step. `steps_of` gives the steps back."""
    return tuple(message for n, step in enumerate(steps) for message in _turn(step, call_id(n)))


def _turn(step: Step, id: str) -> tuple[Message, Message]:
    parts: list[Part] = [Text(step.thought)] if step.thought else []
    if step.error == "format":
        parts.append(Thinking(step.raw or ""))
        shown = Message("user", replace(_result(step, ""), pattern=step.pattern))
    else:
        parts.append(ToolCall(step.tool, step.arguments, id, step.raw, step.pattern))
        shown = Message("tool", _result(step, id))
    return Message("assistant", parts, step.tokens, step.confidence, step.agent), shown


def _result(step: Step, answered: str) -> ToolResult:
    return ToolResult(
        text=step.observation,
        call_id=answered,
        error=step.error,
        seconds=step.seconds,
        original=step.original,
        interventions=step.interventions,
        inner=messages_of(step.inner),
    )


def _from_steps(saved: Any) -> Any:
    """A trajectory that was saved with `steps`, as in format 1, gets a transcript for them."""
    if not isinstance(saved, dict) or "steps" not in saved:
        return saved
    fields = dict(saved)
    steps, reply = _STEPS.validate_python(fields.pop("steps")), fields.get("reply")
    fields["explanation"] = [
        ScorePart(s.thought, s.tool, s.arguments, s.observation, s.contribution, s.rules)
        for s in steps
        if s.contribution is not None
    ]
    calls = [step for step in steps if step.contribution is None]
    if calls or reply is not None:
        fields["messages"] = transcript(fields.get("query", ""), calls, reply)
    return fields


_STEPS = TypeAdapter(list[Step], config={"defer_build": True})
SavedTrajectory = Annotated[Trajectory, BeforeValidator(_from_steps)]
"""The type to give pydantic for a trajectory in a file, which may be of the older shape."""
