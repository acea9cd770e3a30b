"""Text to tokens by a model's chat template: one way for serving, training and RL."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from avatar_engine.models.chat import Message

Tokens = tuple[int, ...]

_MARK = "Sample reply."


class Template:
    """`end` is the token that closes a turn of the model's."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.end: int = self._end()
        self.reply = lru_cache(maxsize=1 << 14)(self._reply)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode("\n\n".join(m["content"] for m in messages))
        return self._tokenizer.encode(self._text(messages, True), add_special_tokens=False)

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _reply(self, text: str) -> Tokens:
        """What the model writes to say this, up to the end of its turn."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return (*tokens, self.end)

    def _text(self, messages: Sequence[Message], opened: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=opened, tokenize=False
            )
        except TemplateError:
            if messages[0]["role"] != "system":
                raise
        joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"  # it has no system role
        return self._text([{"role": "user", "content": joined}, *messages[2:]], opened)

    def _end(self) -> int:
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            after = self._text(turns, False).rpartition(_MARK)[2]
            tokens = tokenizer.encode(after, add_special_tokens=False)
            if special := [t for t in tokens if t in tokenizer.added_tokens_decoder]:
                return special[0]
        return tokenizer.eos_token_id


def following(options: Sequence[Tokens], written: Sequence[int]) -> list[int]:
    """The tokens that can come next, if the whole is to be one of the options."""
    size, start = len(written), tuple(written)
    return sorted({o[size] for o in options if len(o) > size and o[:size] == start})
