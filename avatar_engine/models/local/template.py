"""Text to tokens by a model's chat template: one way for serving, training and RL."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from avatar_engine.core.errors import InputError
from avatar_engine.core.memo import MB, memoized
from avatar_engine.core.tokens import shorten
from avatar_engine.models.chat import Call, ChatMessage, Reply, Tools, text_of
from avatar_engine.models.endpoint import THINKING_SWITCHES
from avatar_engine.models.parsing import THINKING_TAGS, first_object, parse

Tokens = tuple[int, ...]

_BLOCKS = THINKING_TAGS | {
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
"""What opens and closes thinking, where that can be in a prompt or be made of special tokens."""
_MARK = "Sample reply."
_SAMPLE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
_SAMPLE_CALLS = (Call("sample_tool", '{"n": 1}'), Call("sample_tool", '{"n": 2}'))
_SAMPLE_TURN = {
    "role": "assistant",
    "tool_calls": [
        {"id": f"sample00{n}", "type": "function", "function": call._asdict()}
        for n, call in enumerate(_SAMPLE_CALLS)
    ],
}
_SAMPLE_PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": ""}}}
_SAMPLE_TOOL = {"name": "sample_tool", "description": "Sample.", "parameters": _SAMPLE_PARAMETERS}
_SAMPLE_TOOLS = [{"type": "function", "function": _SAMPLE_TOOL}]
_TOKEN_BYTES = 40
_CALL_TAGS = "<tool_call></tool_call>"
_TAIL = 40  # tokens: enough for any opening tag, even spelled by the byte


class Template:
    """A tokenizer and its chat template's `variables`. `end` is the token that closes a turn."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.variables = tokenizer, dict(variables or {})
        self.thinks = thinks(self.variables)
        self.end: int = tokenizer.eos_token_id
        self._header = ""
        if tokenizer.chat_template:
            self._read_sample()
        added = tokenizer.added_tokens_decoder
        self._special = {n: token.content for n, token in added.items() if token.special}
        self.reply = memoized(self._reply, 16 * MB, lambda tokens: _TOKEN_BYTES * len(tokens))

    @property
    def adds_bos(self) -> bool:
        """Whether the tokenizer itself begins every text with its opening token."""
        return bool(self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id])

    @cached_property
    def has_tools(self) -> bool:
        """Whether it shows tools and results, and writes parallel calls that can be read back."""
        if not self._sample_calls:
            return False
        results = [
            {"role": "tool", "tool_call_id": f"sample00{n}", "content": _MARK}
            for n in range(len(_SAMPLE_CALLS))
        ]
        try:
            asked = self._text(_SAMPLE[:1], True, _SAMPLE_TOOLS)
            answered = self._text([_SAMPLE[0], _SAMPLE_TURN, *results], True, _SAMPLE_TOOLS)
        except InputError:
            return False
        read = parse(Reply(self.text(self.turn(_SAMPLE_TURN))), _SAMPLE_TOOLS).calls
        return "sample_tool" in asked and answered.count(_MARK) == 2 and read == _SAMPLE_CALLS

    def check_tools(self) -> None:
        if not self.has_tools:
            raise InputError(
                f"the chat template of {self.tokenizer.name_or_path} has no form for tool calls, "
                'or none for several at once. Remove tool_protocol = "native".'
            )

    def prompt(self, messages: Sequence[ChatMessage], tools: Tools = ()) -> list[int]:
        if tools:
            self.check_tools()
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode(self.rendered(messages))
        return self._encode(self._text(messages, True, tools))

    def turn(self, message: ChatMessage) -> Tokens:
        """What the model writes for an assistant's message, with any calls in its own form."""
        if not message.get("tool_calls"):
            return self.reply(text_of(message))
        return (*self._encode(self.with_calls(message)), self.end)

    def with_calls(self, message: ChatMessage) -> str:
        """The text of such a turn. It is empty if the template opens those in another way."""
        opening = self._text(_SAMPLE, False).rpartition(_MARK)[0]
        whole = self._text([_SAMPLE[0], message], False)
        written = whole.removeprefix(opening) if whole.startswith(opening) else ""
        return written.rpartition(self._decode([self.end]))[0]

    def rendered(self, messages: Sequence[ChatMessage], tools: Tools = ()) -> str:
        """The prompt as text, up to where the model begins to write."""
        if not self.tokenizer.chat_template:
            return "\n\n".join(m["content"] for m in messages)
        lead_in = [] if self.thinks else self.lead_in(self.prompt(messages, tools))
        return self._text(messages, True, tools) + self._decode(lead_in)

    def lead_in(self, prompt: Sequence[int]) -> list[int]:
        """What must follow a prompt for an answer to begin at once. For most, that is nothing."""
        if not (opened := self._opened(prompt)):
            return self._encode(self._header) if self._header else []
        closing = _BLOCKS[opened.rstrip()]
        return self._encode(f"{closing}\n\n" if opened.endswith("\n") else closing)

    def text(self, tokens: Sequence[int], prompt: Sequence[int] = ()) -> str:
        """A reply, behind the opening tag if its prompt ended inside a block of thinking.

        Special tokens are left out, unless they mark thinking or a call.
        """
        opened = self._opened(prompt)
        decoded = opened + self._decode(tokens)
        blocks = {a: b for a, b in _BLOCKS.items() if a in decoded or b in decoded}
        markup = "".join([*blocks, *blocks.values(), self._header, _CALL_TAGS, self._sample_calls])
        shown = [t for t in tokens if t not in self._special or self._special[t] in markup]
        text = opened + self._decode([t for t in shown if t != self.end])
        return text.removeprefix(self._header)

    @cached_property
    def _sample_calls(self) -> str:
        try:
            return self.with_calls(_SAMPLE_TURN) if self.tokenizer.chat_template else ""
        except InputError:
            return ""

    def _reply(self, text: str) -> Tokens:
        """What the model writes to say this, up to the end of its turn."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return (*tokens, self.end)

    def _opened(self, prompt: Sequence[int]) -> str:
        """The end of a prompt from the opening tag on, if the template left a block open there."""
        if self.tokenizer.chat_template:
            tail = self._decode(prompt[-_TAIL:])
            for start in _BLOCKS:
                if tail.rstrip().endswith(start):
                    return tail[tail.rindex(start) :]
        return ""

    def _read_sample(self) -> None:
        """Find the end of a turn, and any header before an answer, such as gpt-oss's channel."""
        before, _, after = self._text(_SAMPLE, False).rpartition(_MARK)
        added = self.tokenizer.added_tokens_decoder
        self.end = next((t for t in self._encode(after) if t in added), self.end)
        asked = self._text(_SAMPLE[:1], True)
        header = before.removeprefix(asked) if before.startswith(asked) else ""
        marked = any(t in added for t in self._encode(header))
        if marked and not any(end in header for end in _BLOCKS.values()):
            self._header = header

    def _text(self, messages: Sequence[ChatMessage], opened: bool, tools: Tools = ()) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [*map(_for_template, messages)],
                add_generation_prompt=opened,
                tokenize=False,
                **self.variables | ({"tools": [*tools]} if tools else {}),
            )
        except (TemplateError, TypeError) as error:
            if messages[0]["role"] != "system":
                given = f" with {self.variables}" if self.variables else ""
                problem = shorten(str(error), 300)
                raise InputError(f"the model's chat template fails{given}: {problem}") from None
        joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"  # it has no system role
        return self._text([{"role": "user", "content": joined}, *messages[2:]], opened, tools)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def _for_template(message: ChatMessage) -> ChatMessage:
    """Templates take a call's arguments as an object, and a message's content as one text."""
    calls = [
        {**call, "function": {**function, "arguments": first_object(function["arguments"]) or {}}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return {**message, "content": text_of(message), **({"tool_calls": calls} if calls else {})}


def thinks(variables: Mapping[str, Any]) -> bool:
    """Whether these variables of a chat template leave thinking allowed."""
    return all(variables.get(name, True) for name in THINKING_SWITCHES)


def following(options: Sequence[Tokens], written: Sequence[int]) -> list[int]:
    """The tokens that can come next, if the whole is to be one of the options."""
    size, start = len(written), tuple(written)
    return sorted({o[size] for o in options if len(o) > size and o[:size] == start})
