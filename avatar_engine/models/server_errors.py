"""What a server means by an error or a finish reason, by one table for every provider.

Statuses alone mislead. A model's malformed call can come as a 500, a bad key as a 400, a content
filter as a 403, and any of them inside a 200.
"""

import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.tokens import shorten
from avatar_engine.models import keys
from avatar_engine.models.chat import (
    BadReplyError,
    Call,
    ContextError,
    ModelError,
    NeedsResponsesError,
    NoSystemError,
    NotFoundError,
    NoToolsError,
    OptionError,
    RateLimitError,
    RefusedError,
    Reply,
    Request,
    ToolSchemaError,
    TransientError,
    text_of,
)
from avatar_engine.models.parsing import called_name


class Meaning(Enum):
    """What a server means by an error or a finish reason."""

    MALFORMED_CALL = auto()
    INVALID_JSON = auto()
    CUT = auto()
    FILTERED = auto()
    NO_CREDIT = auto()
    BAD_KEY = auto()
    NOT_FOUND = auto()
    NEEDS_RESPONSES = auto()
    NO_RESPONSES = auto()
    NO_TOOLS = auto()
    BAD_TOOL = auto()
    NO_SYSTEM = auto()
    TOO_LONG = auto()
    RATE_LIMITED = auto()
    OUTAGE = auto()
    REFUSED = auto()


class _Row(NamedTuple):
    """`wording` is a regular expression for the error's message, type or code."""

    meaning: Meaning
    statuses: Container[int]
    wording: str


def _about(option: str) -> str:
    """The wording of an error about this field of the request, as against a mere mention."""
    filler = (
        r"the|value|parameters?|request|arguments?|supplied|name|field|schema|for|type|of|is|are"
        r"|json_schema|\d+"
    )
    before = r"unsupported|unknown|unrecognized|invalid|unexpected|(not|n't) support"
    after = (
        r"not (supported|permitted|allowed|enabled)|unsupported|does not support|deprecated"
        r"|unavailable|illegal|must be|may only be|extra inputs|input should be"
    )
    gap = rf"(\W+({filler}))*\W+"
    return rf"^param={option}\b|({before}){gap}{option}\b|\b{option}{gap}({after})"


_ANY = range(200, 600)
_CLIENT = {200, *range(400, 500)} - {401, 429}
_SERVER = {200, *range(500, 600)}
_EITHER = _CLIENT | _SERVER
_LOST_REASONING = "encrypted[ _]content|items are not persisted|without its required .*item"

_TABLE = (  # the first row that fits decides
    # These come first, since they quote what the model wrote, which could be anything.
    _Row(Meaning.MALFORMED_CALL, _EITHER, "tool_use_failed|output_parse_failed"),  # Groq
    _Row(Meaning.MALFORMED_CALL, _EITHER, "tool call validation failed|failed to call a function"),
    _Row(Meaning.MALFORMED_CALL, _EITHER, "error parsing tool call"),  # Ollama
    _Row(Meaning.MALFORMED_CALL, _SERVER, "XML syntax error|expected element type <"),
    _Row(Meaning.MALFORMED_CALL, _SERVER, "^failed to parse (JSON|XML)|^invalid character '[^<]"),
    _Row(Meaning.MALFORMED_CALL, _EITHER, "failed to parse (tool call|input at pos)"),  # llama.cpp
    _Row(Meaning.MALFORMED_CALL, _EITHER, "model produced output that does not match"),
    _Row(Meaning.MALFORMED_CALL, _EITHER, "tokens remaining in message header"),  # vLLM
    _Row(Meaning.MALFORMED_CALL, _EITHER, "model produced invalid content"),  # OpenAI, Azure
    _Row(Meaning.MALFORMED_CALL, _EITHER, "model produced invalid sequence"),  # Bedrock
    _Row(Meaning.MALFORMED_CALL, _EITHER, "invalid tool generation"),  # Cohere
    _Row(Meaning.MALFORMED_CALL, _EITHER, "malformed_function_call"),  # Gemini
    _Row(Meaning.INVALID_JSON, _EITHER, "json_validate_failed"),  # Groq
    _Row(Meaning.CUT, _EITHER, "could not finish the (message|tool call) because max_tokens"),
    _Row(Meaning.FILTERED, _EITHER, "^(content_filter|content_policy_violation|invalid_prompt)$"),
    _Row(Meaning.FILTERED, _CLIENT, "content (management|filtering) policy|prohibited_content"),
    _Row(Meaning.FILTERED, _CLIENT, "(input|prompt) was flagged"),  # OpenRouter
    _Row(Meaning.FILTERED, _EITHER, r"^(bio_policy|\w+_policy_violation)$"),
    _Row(Meaning.NEEDS_RESPONSES, _CLIENT, "(use|only supported in) (the )?/?v1/responses"),
    _Row(Meaning.NO_RESPONSES, _CLIENT, "not supported with the Responses API"),
    _Row(Meaning.NO_RESPONSES, {401, 403}, r"missing scopes:.*api\.responses\.write"),
    _Row(Meaning.REFUSED, _CLIENT, _LOST_REASONING),
    _Row(Meaning.NO_CREDIT, _ANY, "insufficient_quota|exceeded_current_quota_error"),
    _Row(Meaning.NO_CREDIT, _ANY, "not enough credits|balance is too low|insufficient balance"),
    _Row(Meaning.BAD_KEY, _CLIENT, "api_key_invalid|invalid_api_key|authentication_error"),
    _Row(Meaning.BAD_KEY, _CLIENT, "(a valid|invalid|incorrect) API key"),  # Gemini, xAI
    _Row(Meaning.BAD_KEY, _CLIENT, "API key (not valid|expired)"),
    _Row(Meaning.BAD_TOOL, _CLIENT, r"^param=tools\[\d|^invalid_function_parameters$"),
    _Row(Meaning.NO_TOOLS, _EITHER, _about("(tools|tool[ _](use|choice|calling))")),
    _Row(Meaning.NO_TOOLS, _EITHER, _about("function calling")),
    _Row(Meaning.NO_TOOLS, _EITHER, r"function tools with \S+ are not supported"),  # OpenAI
    _Row(Meaning.NO_TOOLS, _EITHER, "no endpoints found that support tool"),  # OpenRouter
    _Row(Meaning.NO_TOOLS, _EITHER, "not supported for (JSON mode/)?function calling"),  # Together
    _Row(Meaning.NO_TOOLS, _EITHER, "enable-auto-tool-choice|tool-call-parser|--jinja"),
    # Gemini and DeepSeek want their hidden reasoning back beside each call.
    _Row(Meaning.NO_TOOLS, _EITHER, "thought_signature|reasoning_content"),
    # A chat template that knows two roles takes neither tool results nor a system message.
    _Row(Meaning.NO_TOOLS, _EITHER, "roles must alternate|only user and assistant roles"),
    _Row(Meaning.NO_SYSTEM, _EITHER, "roles must alternate|only user and assistant roles"),
    _Row(Meaning.NO_SYSTEM, _EITHER, _about("system (role|message|prompt|instruction)s?")),
    _Row(Meaning.NO_SYSTEM, _EITHER, "not support 'system'|developer instruction is not enabled"),
    _Row(Meaning.NOT_FOUND, _CLIENT, "model_not_found|not a valid model|^model not (found|exist)"),
    _Row(Meaning.NOT_FOUND, _CLIENT, "^invalid[ _]model|supported API model names are"),
    # Any other 5xx about context can mean that parallel requests filled a cache that they share.
    _Row(Meaning.TOO_LONG, _EITHER, "exceed_context_size_error|context_length_exceeded"),
    _Row(Meaning.TOO_LONG, _CLIENT, "context[ _](length|size|window|limit)|max_model_len"),
    _Row(Meaning.TOO_LONG, _CLIENT, "maximum (model|prompt|(allowed )?input) length"),
    _Row(Meaning.TOO_LONG, _CLIENT, "(prompt|input) (is )?too long|too many (input )?tokens"),
    _Row(Meaning.TOO_LONG, _CLIENT, "token count.{0,30} exceeds the|exceeded model token limit"),
    _Row(Meaning.TOO_LONG, _CLIENT, "max_new_tokens` must be|input tokens exceed the"),
    _Row(Meaning.TOO_LONG, _CLIENT, "reduce the length of the messages|range of input length"),
    # An error inside a 200 may have no status to go by.
    _Row(Meaning.NOT_FOUND, {200}, "^unexpected endpoint or method"),  # LM Studio
    _Row(Meaning.RATE_LIMITED, {200}, "^rate_limit|^resource_exhausted$"),
    _Row(Meaning.REFUSED, {200}, r"^(invalid_request_error|data_residency_mismatch|\w*image\w*)$"),
)
_STATUSES = {
    401: Meaning.BAD_KEY,
    402: Meaning.NO_CREDIT,
    403: Meaning.BAD_KEY,
    404: Meaning.NOT_FOUND,
    405: Meaning.NOT_FOUND,
    408: Meaning.OUTAGE,
    409: Meaning.OUTAGE,
    413: Meaning.TOO_LONG,
    429: Meaning.RATE_LIMITED,
    501: Meaning.REFUSED,
}
_OPTIONS = {
    "max_tokens": "max_completion_tokens",
    "temperature": _about("temperature"),
    "seed": _about("seed"),
    "response_format": _about(r"(response[ _]|text\.)format") + "|json mode is not|for json mode",
    "stream_options": _about("stream_options"),
    "stream": _about("stream(ing)?"),
    "include": f"{_about('include')}|{_LOST_REASONING}",
}
_FINISH_REASONS = {
    Meaning.MALFORMED_CALL: "function_call_filter|malformed_|unexpected_tool_call|too_many_tool",
    Meaning.FILTERED: "content_filter|safety|recitation|blocklist|prohibited_content|spii|refusal",
    Meaning.CUT: "length|max_tokens|model_length|model_context_window_exceeded|incomplete",
    Meaning.OUTAGE: "error|abort|insufficient_system_resource|failed|cancelled|queued|in_progress",
}
_FINISH_PATTERNS = {meaning: re.compile(each, re.I) for meaning, each in _FINISH_REASONS.items()}
_ONLY_IN_CHAT = {Meaning.MALFORMED_CALL, Meaning.INVALID_JSON, Meaning.CUT, Meaning.NO_SYSTEM}
_WINDOW = re.compile(
    r"(?:(?:context|prompt) length is(?: only)?|n_ctx\"?:|model length of|max_model_len="
    r"|tokens allowed|tokens >|for model with|max_new_tokens` must be <=)[\s(]*(\d{2,8})"
)
_WAIT = re.compile(
    r"(?:retryDelay\W+|(?:retry|try again) (?:in|after) )(?:(\d+)m)?(\d+(?:\.\d+)?) ?(m?)s", re.I
)
_QUOTED = re.compile(r"""(?=["'“`]([^"'”`]+?)(?:\.\.\.|…)?["'”`])""")
_SHORTEST_QUOTE = 3  # words


@dataclass(frozen=True)
class ServerError:
    """An error's body, read.

    `generation` is what the model had written, if the server tells. An error that came inside a 200
    may be `billed`.
    """

    status: int
    message: str
    codes: tuple[str, ...] = ()
    generation: str = ""
    wait: float | None = None
    window: int | None = None
    billed: bool = False

    @classmethod
    def read(cls, status: int, body: str, wait: float | None = None) -> "ServerError":
        """`wait` is what the headers asked for."""
        fields, billed = _fields(body), status == 200
        if status == 200 and re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
            status = int(fields["code"])
        message, codes = _message(fields) or " ".join(body.split()), _codes(fields)
        generation = str(fields.get("failed_generation") or "")
        if raw := _object(fields.get("metadata")).get("raw"):  # OpenRouter wraps the provider's
            inner = cls.read(status, raw if isinstance(raw, str) else json.dumps(raw))
            message, codes = f"{message}\n{inner.message}", codes + inner.codes
            generation = inner.generation
        window = _WINDOW.search(message) or _WINDOW.search(body)
        return cls(
            status,
            message or "no reason given",
            codes,
            generation,
            _wait(body) if wait is None else wait,
            int(window[1]) if window else None,
            billed,
        )


def failure(
    name: str, error: ServerError, request: Request | None = None, variable: str = "OPENAI_API_KEY"
) -> AvatarError:
    """The exception for an error, in the server's own words, with what to do about it.

    `request` is the chat request that met it, and `variable` holds the key.
    """
    message = shorten(" ".join(keys.scrub(error.message).split()), 400).rstrip(".")
    problem = f"{name} answered {error.status}: {message}"
    wording = "\n".join([_without_quotes(error.message, request), *error.codes])
    match _meaning(error, wording, request):
        case Meaning.MALFORMED_CALL:
            call = rejected_call(error.message, error.generation)
            return BadReplyError(problem, Reply("", (call,)))
        case Meaning.INVALID_JSON:
            return BadReplyError(problem, Reply(""))
        case Meaning.CUT:
            return BadReplyError(problem, Reply("", cut=True))
        case Meaning.FILTERED:
            return RefusedError(problem)
        case Meaning.NO_CREDIT:
            return ModelError(f"{problem}. Its quota is used up (insufficient_quota): add credit.")
        case Meaning.BAD_KEY:
            return ModelError(f"{problem}. Check the key in {variable}.")
        case Meaning.NOT_FOUND:
            return NotFoundError(
                f"{problem}. Check the model's name, and that --base-url ends in /v1."
            )
        case Meaning.NEEDS_RESPONSES:
            return NeedsResponsesError(f'{problem}. Use an openai: model with api = "responses".')
        case Meaning.NO_RESPONSES:
            return NotFoundError(f'{problem}. Set api = "chat" for its role.')
        case Meaning.NO_TOOLS:
            return NoToolsError(f"{problem}.")
        case Meaning.BAD_TOOL:
            return ToolSchemaError(f"{problem}.")
        case Meaning.NO_SYSTEM:
            return NoSystemError(problem)
        case Meaning.TOO_LONG:
            return ContextError(f"{problem}.", error.window)
        case Meaning.RATE_LIMITED:
            return RateLimitError(problem, error.wait)
        case Meaning.OUTAGE:
            return TransientError(problem, error.wait, error.billed)
    options = [option for option, pattern in _OPTIONS.items() if _says(pattern, wording)]
    return OptionError(problem, options) if options else RefusedError(problem)


def finish_meaning(*reasons: object) -> Meaning | None:
    """None for a reply that ended normally. A router gives the provider's reason beside its own."""
    for meaning, pattern in _FINISH_PATTERNS.items():
        for reason in reasons:
            if pattern.match(str(reason)):
                return meaning
    return None


def rejected_call(reason: str, generation: str = "") -> Call:
    """A call that the server would not pass on. Its arguments are never valid JSON."""
    written = "\n".join(filter(None, [generation, reason]))
    return Call(called_name(written), f"The server rejected it: {written}")


def _meaning(error: ServerError, wording: str, request: Request | None) -> Meaning:
    for meaning, statuses, pattern in _TABLE:
        if meaning in _ONLY_IN_CHAT and request is None:
            continue
        if meaning in (Meaning.NO_TOOLS, Meaning.BAD_TOOL) and not (request and request.tools):
            continue
        if error.status in statuses and _says(pattern, wording):
            return meaning
    if error.status == 402 and error.wait is not None:  # OpenRouter's limit on calls in flight
        return Meaning.RATE_LIMITED
    if error.status in _STATUSES:
        return _STATUSES[error.status]
    if error.status in _SERVER:
        return Meaning.OUTAGE
    return Meaning.NOT_FOUND if error.status < 400 else Meaning.REFUSED


def _says(pattern: str, wording: str) -> bool:
    return re.search(pattern, wording, re.I | re.M) is not None


def _without_quotes(message: str, request: Request | None) -> str:
    """What an error quotes from the prompt is the user's wording, and not the server's."""
    prompt = "\n".join(map(text_of, request.messages)) if request else ""
    quotes = [quote for quote in _QUOTED.findall(message) if quote in prompt]
    for quote in [*prompt.splitlines(), *quotes]:
        if len(quote.split()) >= _SHORTEST_QUOTE:
            message = message.replace(quote.strip(), "…")
    return message


def _fields(body: str) -> Mapping[str, Any]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    if isinstance(content, list) and content:  # Gemini
        content = content[0]
    fields = _object(content)
    error = fields.get("error")
    if isinstance(error, str):
        return {"message": error, **fields}
    return _object(error) or fields


def _message(fields: Mapping[str, Any]) -> str:
    message = fields.get("message") or fields.get("detail") or ""
    if isinstance(message, dict):  # Mistral
        message = message.get("detail", message)
    if isinstance(message, list):  # a validation error names each field by its place
        problems = [_object(problem) for problem in message]
        return "\n".join(f"{problem.get('loc')}: {problem.get('msg')}" for problem in problems)
    return str(message)


def _codes(fields: Mapping[str, Any]) -> tuple[str, ...]:
    codes = [fields.get(name) for name in ("code", "type", "status")]
    if isinstance(details := fields.get("details"), list):  # Gemini
        codes += [_object(detail).get("reason") for detail in details]
    if param := fields.get("param"):
        codes.append(f"param={param}")
    return tuple(code for code in codes if isinstance(code, str))


def _wait(body: str) -> float | None:
    waits = [
        60 * int(minutes or 0) + float(amount) / (1000 if milli else 1)
        for minutes, amount, milli in _WAIT.findall(body)
    ]
    return max(waits, default=None)


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
