"""Telling a model's thinking from its answer, in the markup of each model family."""

import json
import re

from avatar_engine.models.chat import Reply

_OPEN, _CLOSE = "<think>", "</think>"
_SPECIAL_TAGS = {
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<seed:think>": "</seed:think>",  # Seed
    "<|channel>thought": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
_PLAIN_TAGS = {"<thinking>": "</thinking>", "<thought>": "</thought>"}
"""An answer could hold these, so they count only where they open the reply."""

_TAG = re.compile(f"({_OPEN}|{_CLOSE})")
_CALL = re.compile(r"<tool_call>\s*(?=\{)")
_MARKUP = re.compile(r"<(?=[|/a-z])|◁|\[(?=/?[A-Z_]+\])")
_RESPONSE = re.compile(r"<response>(.*?)(?:</response>)?", re.S)  # Granite, after its thinking

# gpt-oss writes messages in channels. A server that drops special tokens leaves only their names.
_CHANNEL = re.compile(
    r"(?:<\|start\|>assistant)?(?P<early> ?to=[\w.-]+)?<\|channel\|>(?P<channel>[a-z]+)"
    r"(?P<late> to=[\w.-]+)?(?:\s|<\|constrain\|>|json|code)*(?:<\|message\|>)?"
)
_BARE_CHANNEL = re.compile(
    r"(?:^|assistant)(?P<early> to=[\w.-]+?)?(?P<channel>analysis|commentary|final)"
    r"(?:(?P<late> to=[\w.-]+?) ?(?:json|code)?(?=\{))?"
)
_BARE_START = re.compile(r"analysis.*assistant(?:final|commentary)|commentary to=", re.S)
_BARE_THOUGHT = re.compile("analysis[A-Z]")
_MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>")


def split(reply: Reply) -> tuple[str, list[str]]:
    """The text outside thinking, and the thoughts. Thinking that is not closed runs to the end."""
    text, thoughts = _without_channels(_with_calls_escaped(reply.text.strip()), reply.cut)
    answer, inside, closed = "", False, bool(reply.reasoning)
    *pieces, last = _TAG.split(_with_usual_tags(text))
    for piece, tag in zip(pieces[::2], pieces[1::2], strict=True):
        if inside:
            thoughts.append(piece)
        elif tag == _OPEN or (closed and not last.strip()):  # or a stray tag after the answer
            answer += piece
        else:  # the chat template had opened the block
            thoughts.append(answer + piece)
            answer = ""
        inside, closed = tag == _OPEN, closed or tag == _CLOSE
    if inside:
        return answer.strip(), [*thoughts, last]
    answer = (answer + last).strip()
    if closed and (response := _RESPONSE.fullmatch(answer)):
        answer = response[1].strip()
    return answer, thoughts


def _with_calls_escaped(text: str) -> str:
    """A tag inside a call's JSON is part of an argument. Escaped, it is not taken for markup."""
    done, decoder = "", json.JSONDecoder(strict=False)
    while call := _CALL.search(text):
        done, text = done + text[: call.end()], text[call.end() :]
        try:
            end = decoder.raw_decode(text)[1]
        except (ValueError, RecursionError):
            break
        done += _MARKUP.sub(lambda mark: f"\\u{ord(mark[0]):04x}", text[:end])
        text = text[end:]
    return done + text


def _with_usual_tags(text: str) -> str:
    for opening, closing in _PLAIN_TAGS.items():
        if text.startswith(opening):
            text = _OPEN + text.removeprefix(opening).replace(closing, _CLOSE, 1)
    for opening, closing in _SPECIAL_TAGS.items():
        text = text.replace(opening, _OPEN).replace(closing, _CLOSE)
    return text


def _without_channels(text: str, cut: bool) -> tuple[str, list[str]]:
    """A message to a tool is left in the text, in one form. What follows it is made up."""
    bare = _BARE_START.match(text) or (cut and _BARE_THOUGHT.match(text))
    header = _BARE_CHANNEL if bare and "<|channel|>" not in text else _CHANNEL
    headers = list(header.finditer(text))
    if not headers:
        return text, []
    thoughts, answer = [text[: headers[0].start()]], ""
    ends = [*(found.start() for found in headers[1:]), len(text)]
    for found, end in zip(headers, ends, strict=True):
        body = _MESSAGE_END.split(text[found.end() : end])[0]
        if recipient := found["early"] or found["late"]:
            return f"<|channel|>commentary {recipient.strip()}<|message|>{body}", thoughts
        if found["channel"] == "final":
            answer += body
        else:
            thoughts.append(body)
    return answer, [_MESSAGE_END.sub("", thought) for thought in thoughts]
