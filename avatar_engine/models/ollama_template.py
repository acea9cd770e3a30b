"""A chat template in Ollama's language, found from what it puts between sample turns."""

import json
from collections.abc import Sequence

from avatar_engine.core.errors import InputError
from avatar_engine.models.chat import ChatMessage
from avatar_engine.models.local.template import Template

_MARK = "Sample text."
_ARGUMENTS = {"sample": 1}
_SCHEMA = {"type": "object", "properties": {}}
_TOOL = {"type": "function", "function": {"name": "tool", "description": "", "parameters": _SCHEMA}}
_CALL = {"name": _MARK, "arguments": json.dumps(_ARGUMENTS)}
_CALLS = [{"id": f"sample00{n}", "type": "function", "function": _CALL} for n in range(2)]
_UNFIT = (
    "this student's chat template cannot be put into Ollama's language. Export with --merge, and "
    "serve that with vLLM or llama.cpp; or, if it calls tools natively, train it with "
    'tool_protocol = "compact".'
)


def of(template: Template, with_tools: bool) -> str:
    """Ollama joins neighbouring turns of one role, but for the results of tools."""
    start, after_system, to_reply, to_user, end = _pieces(template, "system user assistant user")
    head = _with_system(start, _quoted(after_system), _quoted(_pieces(template, "user")[0]))
    between = {("user", "assistant"): to_reply, ("assistant", "user"): to_user}
    ends, calls = {"user": end}, ""
    if with_tools:
        head = _when(".Tools", _listing_tools(template) + "{{ else }}" + head)
        calls, around_results, ends["tool"] = _calls(template)
        between |= around_results
    turn = "".join(
        _when(f'and (eq $last "{last}") (eq .Role "{role}")', _quoted(text))
        for (last, role), text in between.items()
    )
    turn += f"{{{{ .Content }}}}{calls}{{{{ $last = .Role }}}}"
    turns = "{{ range .Messages }}" + _when('ne .Role "system"', turn) + "{{ end }}"
    ending = "".join(_when(f'eq $last "{role}"', _quoted(text)) for role, text in ends.items())
    return f'{head}{{{{ $last := "" }}}}{turns}{ending}'


def _listing_tools(template: Template) -> str:
    def listed(before: str, between: str, after: str) -> str:
        each = _when("$n", _quoted(between)) + "{{ json $tool }}"
        every = "{{ range $n, $tool := .Tools }}" + each + "{{ end }}"
        return _quoted(before) + every + _quoted(after)

    start, *rest = _pieces(template, "system user", tools=2)[:4]
    return _with_system(start, listed(*rest), listed(*_pieces(template, "user", tools=2)[:3]))


def _calls(template: Template) -> tuple[str, dict[tuple[str, str], str], str]:
    """What writes a turn's calls, what stands around results, and what follows the last one.

    Ollama finds calls in a reply by the plain text that follows `if .ToolCalls`.
    """
    *_, after_text, named, to_next, _, to_result, next_result, to_reply, _, _ = _pieces(
        template, "user calls tool tool assistant user"
    )
    *_, to_user, _ = _pieces(template, "user calls tool tool user")
    end = _pieces(template, "user calls tool tool")[-1]
    opening = template.with_calls({"role": "assistant", "tool_calls": _CALLS}).partition(_MARK)[0]
    if not (after_text.endswith(opening) and to_next.endswith(opening)) or "{{" in opening:
        raise InputError(_UNFIT)
    call = _when("$n", _quoted(to_next)) + "{{ $call.Function.Name }}"
    call += _quoted(named) + "{{ $call.Function.Arguments }}"
    gap = _when("and .Content $calls", _quoted(after_text.removesuffix(opening)))
    calls = _when(".ToolCalls", f"{opening}{{{{ range $n, $call := $calls }}}}{call}{{{{ end }}}}")
    around = {("assistant", "tool"): to_result, ("tool", "tool"): next_result}
    around |= {("tool", "assistant"): to_reply, ("tool", "user"): to_user}
    return "{{ $calls := .ToolCalls }}" + gap + calls, around, end


def _pieces(template: Template, roles: str, tools: int = 0) -> Sequence[str]:
    """What is around each text, tool, called name and set of arguments. `calls` makes two."""
    messages = [*map(_message, roles.split())]
    text = template.rendered(messages, [_TOOL] * tools)
    if template.adds_bos:
        text = text.removeprefix(template.tokenizer.bos_token)  # Ollama adds it too
    text = text.replace(json.dumps(_TOOL), _MARK).replace(json.dumps(_ARGUMENTS), _MARK)
    pieces = text.split(_MARK)
    if len(pieces) != 1 + len(messages) + tools + 2 * len(_CALLS) * roles.count("calls"):
        raise InputError(_UNFIT)
    return pieces


def _message(role: str) -> ChatMessage:
    if role == "calls":
        return {"role": "assistant", "content": _MARK, "tool_calls": _CALLS}
    return {"role": role, "content": _MARK} | (
        {"tool_call_id": "sample000"} if role == "tool" else {}
    )


def _with_system(start: str, after: str, otherwise: str) -> str:
    return _when(".System", _quoted(start) + "{{ .System }}" + after + "{{ else }}" + otherwise)


def _when(condition: str, then: str) -> str:
    return f"{{{{ if {condition} }}}}{then}{{{{ end }}}}"


def _quoted(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
