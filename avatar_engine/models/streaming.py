"""Passing an actor's answer on while its model still writes it.

What was sent cannot be taken back, so text goes out only once it is known to be part of the answer,
or, for the words that open a turn which may still call a tool, once that is likely.
"""

import string
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from avatar_engine.core.errors import AvatarError, described
from avatar_engine.models import keys, parsing
from avatar_engine.models.chat import OutageError, RefusedError, Reply, Request, parameters

_WORD_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_SHORTEST_HOLD = 80  # characters: more than a sentence such as "Let me look up that order."
_REMEMBERED_CALLS = 50


class AnswerStream:
    """Gives `send` the pieces of one answer, in order and each once."""

    def __init__(self, send: Callable[[str], object]) -> None:
        self._send, self._hung_up = send, False
        self._sent, self._turn_ended = "", False

    def hang_up(self) -> None:
        """The model's call under way is then dropped, and no other is made. From any thread."""
        self._hung_up = True

    def check(self, billed: bool = False) -> None:
        if self._hung_up:
            raise RefusedError("the caller hung up", billed=billed)

    @property
    def sent(self) -> str:
        """Of the reply that the model is writing now."""
        return "" if self._turn_ended else self._sent

    def update(self, text: str) -> None:
        """`text` is all of that reply so far. A retry must repeat what an earlier attempt sent."""
        if self.sent.startswith(text):
            return
        if not text.startswith(self.sent):
            problem = "the model's reply broke off, and its next attempt began differently"
            raise OutageError(problem, billed=True)
        self._extend(text, self.sent)

    def end_turn(self) -> None:
        self._turn_ended = True

    def finish(self, answer: str) -> None:
        """Send what is left of the answer."""
        self._extend(answer, self._sent if answer.startswith(self._sent) else "")

    def _extend(self, text: str, known: str) -> None:
        """Text that does not go on from what was sent starts a new paragraph."""
        if piece := text[len(known) :]:
            try:
                self._send(f"\n\n{piece}" if self._sent and not known else piece)
            except Exception as error:  # which must not be taken for the server's fault
                raise AvatarError(f"the text could not be passed on: {described(error)}") from error
            self._sent, self._turn_ended = text, False


class Listener(NamedTuple):
    """Who waits for a model's answer. Words before a call of `caller_tools` are part of that."""

    model: object
    stream: AnswerStream
    caller_tools: Collection[str]


_listener = ContextVar[Listener | None]("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """For this thread's calls of that one model. Other roles and other actors are not heard."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def listener_of(model: object) -> Listener | None:
    listener = _listener.get()
    return listener if listener and listener.model is model else None


class AnswerFilter:
    """Finds the answer in one model's unfinished replies, by the habits of its finished ones."""

    def __init__(self) -> None:
        self._preambles = deque[int](maxlen=_REMEMBERED_CALLS)
        self._thinks_unopened = False

    def note(self, written: Reply, parsed: Reply) -> None:
        if parsed.calls:
            self._preambles.append(len(parsed.text))
        if parsed.reasoning and parsing.closes_unopened_thinking(written.text):
            self._thinks_unopened = True

    def on_text(self, listener: Listener, request: Request) -> Callable[[str], None]:
        """The function to give the reply so far, as the server wrote it."""
        stream, known, hold = listener.stream, parameters(request.tools), 0
        if known.keys() - listener.caller_tools:
            hold = max(_SHORTEST_HOLD, 2 * max(self._preambles.copy(), default=0))

        def on_text(written: str) -> None:
            stream.check(billed=True)
            text = parsing.after_thinking(keys.scrub(written), self._thinks_unopened)
            if parsing.may_open_with_markup(text, known):
                return
            text = _whole_words(text.removeprefix(request.answer_prefix or "").lstrip())
            text = text[: parsing.markup_start(text, known, len(stream.sent))].rstrip()
            if len(text) >= hold:
                stream.update(text)

        return on_text


def _whole_words(text: str) -> str:
    """Without its end, which may yet grow into a key or a mark."""
    return text[: max(0, len(text) - keys.longest_phrase())].rstrip(_WORD_CHARACTERS)
