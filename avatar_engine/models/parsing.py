"""Reading what a model wrote: its thinking, its tool calls and its JSON, in any family's markup.

A family marks a call with an opening mark and one of a few notations. After a mark, what no
notation reads is a malformed call. With no mark, only the exact shape of a call is taken for one.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from avatar_engine.models.chat import Call, Parameters, Reply, Tools, parameters

_MOST_TRIES = 50
_decoder = json.JSONDecoder(strict=False)


def parse(reply: Reply, tools: Tools) -> Reply:
    """Move thinking out of the text, then any tool calls. A call inside thinking is no call."""
    text, thoughts = _split_thinking(reply)
    calls = reply.calls
    if tools and not calls:
        text, calls = _split_calls(text, parameters(tools))
    reasoning = "\n".join(filter(None, map(str.strip, [reply.reasoning, *thoughts])))
    return replace(reply, text=text.strip(), calls=calls, reasoning=reasoning)


def first_object(text: str) -> dict[str, Any] | None:
    """The first JSON object in a text, whatever prose or code fence is around it."""
    for start in [match.start() for match in re.finditer(r'\{\s*["}]', text)][:_MOST_TRIES]:
        if decoded := _decoded(text, start):
            return decoded[0]
    return None


def _decoded(text: str, start: int) -> tuple[Any, int] | None:
    try:
        return _decoder.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None


# Thinking

_OPEN, _CLOSE = "<think>", "</think>"
THINKING_TAGS = {
    _OPEN: _CLOSE,
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",  # Seed
    "<|channel>thought": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
}
"""What opens and closes thinking, where a chat template may write it or it is a special token."""
_SPECIAL_TAGS = THINKING_TAGS | {
    "◁think▷": "◁/think▷",  # Kimi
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


def _split_thinking(reply: Reply) -> tuple[str, list[str]]:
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
    escaped = ""
    while call := _CALL.search(text):
        escaped, text = escaped + text[: call.end()], text[call.end() :]
        try:
            end = _decoder.raw_decode(text)[1]
        except (ValueError, RecursionError):
            break
        escaped += _MARKUP.sub(lambda mark: f"\\u{ord(mark[0]):04x}", text[:end])
        text = text[end:]
    return escaped + text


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


# Tool calls

_Found = tuple[list[Call], int] | None
"""The calls that a text starts with, and where they end."""

_MARKS = (
    r"<(?:\w+:)?(?:tool|function)_?calls?>",  # Hermes, Qwen, GLM, Seed, MiniMax, Nemotron
    r"<\|tool_call\|?>|<start_function_call>",  # Granite, Gemma
    r"<\|tool_calls?_(?:section_begin|begin|start)\|>",  # Kimi, LFM
    r"<\uff5ctool▁calls?▁begin\uff5c>|<\uff5cDSML\uff5c(?:tool|function)_calls>",  # DeepSeek
    r"<\|python_(?:tag|start)\|>",  # Llama
    r"\[TOOL_CALLS\]|\[TOOL_REQUEST\]|<\|START_ACTION\|>",  # Mistral, LM Studio, Command
    r"```tool_(?:code|call)|^functools(?=\[)",  # Gemma, Phi
    # These are part of the call itself.
    r"(?=<function=|<(?:\uff5cDSML\uff5c)?invoke name=|<\|channel\|>commentary to=|^call:\w+\{)",
)
_MARK = re.compile(rf"(?<![^`]`)(?:{'|'.join(_MARKS)})", re.I | re.M)  # but not as `inline code`
_END = re.compile(r"</(?:\w+:)?(?:tool|function)_?calls?>|<\|\w+\|>|<\w+_call\|?>|```|\Z", re.I)
_RESULT = re.compile(
    r"<\|?tool_response>|\[TOOL_RESULTS?\]|<function_results>|<\uff5ctool▁outputs?▁begin\uff5c>"
)
_NAME = re.compile(
    r"""(?:["']name["']\s*:\s*["']|<function=|name="|functions\.|\bcall:)([\w.-]{1,64})"""
)

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args", "input")
_OTHER_KEYS = {"id", "type", "tool_call_id"}
_NEXT_OBJECT = re.compile(r"[\s;,]*(?=\{)")
_NAMED = re.compile(
    r"(?:function<\uff5ctool▁sep\uff5c>|<function=|<\|channel\|>commentary to=|call:)?"
    r"(?:functions\.)?([\w.-]+)(?::\w+)?"
    r"(?:[\s>=]|\[CALL_ID\]\w+|\[ARGS\]|<[|\uff5c][^<>]+>|```(?:json)?)*(?=\{)"
)
_XML_OPEN = re.compile(r'<function=([\w.-]+)>|<\S*invoke name="([\w.-]+)">|([\w.-]+)')
_XML_PARAMETER = re.compile(
    r'\s*(?:<parameter=([^>]+)>|<\S*parameter name="([^"]+)"[^>]*>'
    r"|<arg_key>([^<]+)</arg_key>\s*<arg_value>)"
    r"\n?((?:(?!<parameter=|<arg_key>).)*?)\n?</(?:[^<>\s]*parameter|arg_value)>",
    re.S,
)
_XML_CLOSE = re.compile(r"\s*</(?:function|[^<>\s]*invoke|tool_call)>")
_GEMMA = re.compile(r"call:([\w.-]+)(\{.*?\})\s*(?=<tool_call\|>|<end_function_call>|\Z)", re.S)
_GEMMA_PART = re.compile(r'(<\|"\|>|<escape>)(.*?)\1|(\w+)(?=\s*:)', re.S)

_BARE_JSON = re.compile(r"""(?:```(?:json)?\s*)?(?=(?:\[\s*)?\{\s*["'])""")
_BARE_BROKEN = re.compile(  # which includes a call in Python's single quotes
    r"""\[?\s*\{\s*["']name["']\s*:\s*["']([\w.-]+)["']\s*,\s*["'](arguments|parameters)["']\s*:"""
)
_ANSWER = re.compile(r"^[^\w\n]*(?:final )?answer[^\w\n]*:", re.I | re.M)


def _split_calls(text: str, known: Parameters) -> tuple[str, tuple[Call, ...]]:
    """The text before the first call, and the calls."""
    if mark := _MARK.search(text):
        # What follows a result that the model made up itself rests on nothing.
        marked = _RESULT.split(text[mark.start() :])[0]
        return text[: mark.start()], tuple(_marked(marked, known))
    start, calls = _unmarked(text, known)
    return text[:start], tuple(calls)


def called_name(text: str) -> str:
    """The tool that a malformed call seems to be for, or nothing."""
    name = _NAME.search(text)
    return name[1] if name else ""


def _marked(text: str, known: Parameters) -> list[Call]:
    calls: list[Call] = []
    while mark := _MARK.search(text):
        text = text[mark.end() :].lstrip().removeprefix("```json").lstrip()
        readings = (read(text, known) for read in (_json, _named_json, _xml, _gemma, _python))
        if reading := next(filter(None, readings), None):
            calls += reading[0]
            text = text[reading[1] :]
        elif not (mark[0] and _MARK.match(text)):  # one mark may open a section of several calls
            following = _MARK.search(text, 1)
            end = following.start() if following else len(text)
            calls.append(_malformed(text[:end]))
            text = text[end:]
    return calls


def _malformed(text: str) -> Call:
    written = text.partition("</tool_call>")[0].strip()
    try:
        _decoder.decode(written)
    except (ValueError, RecursionError):
        return Call(called_name(written), written)
    return Call(called_name(written), f"This is no name with arguments: {written}")


def _unmarked(text: str, known: Parameters) -> tuple[int, list[Call]]:
    """Where the calls start. A server that drops special tokens leaves them like this."""
    listed = text.startswith(tuple(f"[{name}(" for name in known))
    reading = _python(text, known) if listed else _named_json(text, known)
    if reading and reading[1] == len(text) and all(call.name in known for call in reading[0]):
        return 0, reading[0]
    answered, after = _ANSWER.search(text), 0
    for found in list(_BARE_JSON.finditer(text))[:_MOST_TRIES]:
        if found.start() and answered:
            break
        if found.start() < after:
            continue
        rest, before = text[found.end() :], text[: found.start()].rstrip(" \t")
        values, end = _json_values(rest)
        after = found.end() + end
        opens_line = not before or before.endswith("\n")
        if not values:
            broken = _BARE_BROKEN.match(rest)
            if broken and (broken[1] in known or broken[2] == "arguments"):
                return found.start(), [_malformed(rest)]
        elif opens_line or not rest[end:].strip("` \n"):
            reading = _json(rest, known)
            if reading and all(_is_call(value, known) for value in values):
                return found.start(), reading[0]
    return len(text), []


def _is_call(value: Mapping[str, Any], known: Parameters) -> bool:
    """Whether unmarked JSON is meant as a call. An answer can have a name too."""
    if not isinstance(name := value.get("name"), str):
        return False
    if name in known:
        return "arguments" in value or "parameters" in value
    exact = value.keys() - _OTHER_KEYS == {"name", "arguments"}
    return exact and isinstance(value["arguments"], dict) and " " not in name


def _json(text: str, known: Parameters) -> _Found:
    """`{"name": ..., "arguments": ...}`, or several."""
    values, end = _json_values(text)
    calls = []
    for value in values:
        if not isinstance(value, dict):
            return None
        name = next((value[key] for key in _NAME_KEYS if key in value), None)
        given = [value[key] for key in _ARGUMENT_KEYS if key in value]
        if not isinstance(name, str) or (not given and value.keys() - {*_NAME_KEYS, *_OTHER_KEYS}):
            return None
        arguments = given[0] if given else {}
        if isinstance(arguments, str):
            calls.append(Call(name, arguments))
        else:
            calls.append(_call(name, arguments))
    return (calls, end) if calls else None


def _json_values(text: str) -> tuple[list[Any], int]:
    """The items of a list or the objects in a row, without OpenAI's wrapping, and their end."""
    values: list[Any] = []
    start = end = 0
    while decoded := _decoded(text, start):
        value, end = decoded
        if isinstance(value, dict) and isinstance(value.get("tool_calls"), list):
            value = value["tool_calls"]
        values += value if isinstance(value, list) else [value]
        if not (gap := _NEXT_OBJECT.match(text, end)):
            break
        start = gap.end()
    return [_unwrapped(value) for value in values], end


def _unwrapped(value: Any) -> Any:
    wrapped = isinstance(value, dict) and isinstance(value.get("function"), dict)
    return value["function"] if wrapped else value


def _named_json(text: str, known: Parameters) -> _Found:
    """A name, then the arguments as JSON: Mistral, DeepSeek, Kimi, Llama and gpt-oss."""
    if (named := _NAMED.match(text)) and (decoded := _decoded(text, named.end())):
        return [_call(named[1], decoded[0])], decoded[1]
    return None


def _xml(text: str, known: Parameters) -> _Found:
    """An element for each argument: Qwen3-Coder, GLM, MiniMax and DeepSeek."""
    if not (opening := _XML_OPEN.match(text)):
        return None
    name, end, arguments = "".join(opening.groups("")), opening.end(), {}
    while parameter := _XML_PARAMETER.match(text, end):
        key, end = "".join(parameter.groups("")[:3]).strip(), parameter.end()
        arguments[key] = _typed(parameter[4], known.get(name, {}).get(key, {}))
    closing = _XML_CLOSE.match(text, end)
    return ([_call(name, arguments)], closing.end()) if closing else None


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """An element holds text, so the parameter's type tells 007 from a number."""
    if any(option.get("type") == "string" for option in (schema, *schema.get("anyOf", ()))):
        return text
    try:
        return _decoder.decode(text)
    except (ValueError, RecursionError):
        return text


def _gemma(text: str, known: Parameters) -> _Found:
    """`call:name{key:value}`, with a token of its own for quotation marks."""
    if not (found := _GEMMA.match(text)):
        return None
    quoted = _GEMMA_PART.sub(lambda part: json.dumps(part[3] or part[2]), found[2])
    decoded = _decoded(quoted, 0)
    return ([_call(found[1], decoded[0])], found.end()) if decoded else None


def _python(text: str, known: Parameters) -> _Found:
    """`[name(key=value)]`: Llama, LFM and Gemma. It is parsed, and never run."""
    code, calls = _END.split(text, maxsplit=1)[0], []
    try:
        for statement in ast.parse(code.strip()).body:
            if not isinstance(statement, ast.Expr):
                return None
            nodes = statement.value.elts if isinstance(statement.value, ast.List) else None
            calls += [_python_call(node, known) for node in nodes or [statement.value]]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return (calls, len(code)) if calls else None


def _python_call(node: ast.expr, known: Parameters) -> Call:
    if not isinstance(node, ast.Call):
        raise ValueError("no call")
    name = ast.unparse(node.func).removesuffix(".call").rpartition(".")[2]
    if name == "print" and name not in known and len(node.args) == 1:
        return _python_call(node.args[0], known)
    names = list(known.get(name, ()))[: len(node.args)]
    given = dict(zip(names, node.args, strict=True)) | {k.arg: k.value for k in node.keywords}
    return _call(name, {key: ast.literal_eval(value) for key, value in given.items()})


def _call(name: str, arguments: object) -> Call:
    return Call(name, json.dumps(arguments, ensure_ascii=False))


# The compact protocol: `name("value", other=2)`

_OPENING = re.compile(r"^[ \t]*([\w-]+)\(", re.M)
_KEYWORD = re.compile(r"\s*(?:(\w+)\s*=\s*)?")
_AFTER = re.compile(r"\s*(,\s*\)|[,)])")


def parse_compact(reply: Reply, tools: Tools) -> Reply:
    """The first line that opens with a tool's name is the call. What follows it is dropped."""
    reply, known = parse(reply, tools), parameters(tools)
    opening = next((m for m in _OPENING.finditer(reply.text) if m[1] in known), None)
    if reply.calls or opening is None:
        return reply
    arguments = _compact_arguments(reply.text, opening.end(), [*known[opening[1]]])
    if arguments is None:
        call = Call(opening[1], reply.text[opening.start() :].strip())
    else:
        call = _call(opening[1], arguments)
    return replace(reply, text=reply.text[: opening.start()].strip(), calls=(call,))


def _compact_arguments(text: str, at: int, names: Sequence[str]) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    ended = text[at:].lstrip().startswith(")")
    while not ended:
        keyword = _KEYWORD.match(text, at)
        assert keyword is not None
        try:
            value, at = _decoder.raw_decode(text, keyword.end())
            found[keyword[1] or names[len(found)]] = value
        except (ValueError, IndexError, RecursionError):
            return None
        if not (after := _AFTER.match(text, at)):
            return None
        at, ended = after.end(), after[1].endswith(")")
    return found


# A reply that is still being written

_OPENINGS = _SPECIAL_TAGS | _PLAIN_TAGS
_CLOSING = re.compile("|".join(map(re.escape, _SPECIAL_TAGS.values())))
_MAYBE_THINKING = re.compile(
    "|".join([*map(re.escape, _SPECIAL_TAGS), _CLOSING.pattern, r"<[|\uff5c]|◁|</response>"])
)
_MAYBE_CALL = re.compile(
    rf"{_MARK.pattern}|<invoke\s*\Z|(?:```(?:json)?\s*)?(?:\[\s*)?\{{\s*(?:[\"']|\Z)"
    r"|```(?:json)?\s*(?:\[\s*)?\Z|\[\s*\Z",
    re.I | re.M,
)


def closes_unopened_thinking(text: str) -> bool:
    """Whether it is the chat template that opens this model's thinking."""
    return not text.lstrip().startswith(tuple(_OPENINGS)) and bool(_CLOSING.search(text))


def after_thinking(text: str, opened: bool) -> str:
    """What follows the thinking that a reply begins with, which a template may have `opened`."""
    text = text.lstrip()
    if opened:
        closing = _CLOSING.search(text)
        text = text[closing.end() :].lstrip() if closing else ""
    while opening := next((tag for tag in _OPENINGS if text.startswith(tag)), None):
        text = text.partition(_OPENINGS[opening])[2].lstrip()
    return text


def may_open_with_markup(text: str, known: Parameters) -> bool:
    """Whether it begins like those forms that can only be told once the reply is whole."""
    if text.startswith(("analysis", "commentary", "to=", "<response>")):
        return True
    return bool(known) and text.removeprefix("[").startswith((*known, "function", "call:"))


def markup_start(text: str, known: Parameters, start: int) -> int:
    """The first place from `start` where thinking or a call may begin, or else the text's end."""
    marks = [_MAYBE_THINKING.search(text, start)]
    if known:
        compact = (found for found in _OPENING.finditer(text, start) if found[1] in known)
        marks += [_MAYBE_CALL.search(text, start), next(compact, None)]
    return min((mark.start() for mark in marks if mark), default=len(text))
