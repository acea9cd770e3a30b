"""Finding the answer in a model's reply."""

import re

_ASKS = re.compile(r"""\banswer\**["'`]?[:：]|<answer>|答案[:：]""", re.I)
_MARKS = [  # at the start of a line, or failing that anywhere
    re.compile(r"^[ \t>*#_-]*(?:(?:final )?answer|(?:最终)?答案)\**[ \t]*[:：]\**", re.I | re.M),
    re.compile(r"^[ \t]*[#*][ \t#*]*(?:final )?answer[ \t*]*\r?\n", re.I | re.M),
    re.compile(r"\banswer\**[:：]\**", re.I),
]
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
_FENCED = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n)?((?:(?!```).)*)```", re.S)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LEAD_IN = re.compile(
    r"(?:the )?(?:final |correct )?answer is:?\s|(?:最终)?答案[是为為][:：]?", re.I
)
_WRAPPERS = [(mark, mark) for mark in ("**", "*", "`", '"', "'", "$")]
_WRAPPERS += [("“", "”"), ("\\(", "\\)"), ("\\text{", "}")]
_THEN_REASONS = re.compile(r"([^\n]{0,100}[^\n:,])\n[ \t]*\n\s*(?:\S+\s+){2}.*[.!。]", re.S)


def asks_for_mark(prompt: str) -> bool:
    """Whether a prompt tells the model to mark its answer, with "Answer:" or with tags."""
    return bool(_ASKS.search(prompt))


def final_answer(reply: str) -> str:
    """All that follows the last "Answer:", or is in answer tags; failing that, the whole reply."""
    reply = _unfenced(reply)
    if tagged := _TAGGED.findall(reply):
        reply = tagged[-1]
    elif mark := next((mark for mark in _MARKS if mark.search(reply)), None):
        reply = mark.split(reply)[-1].strip()
        if reply.count("**") == 1:  # the whole line was in bold
            reply = reply.removesuffix("**")
    return _unfenced(reply)


def unwrapped(answer: str) -> str:
    """Without what only presents it: a box, a code fence, bold, quotes or "The answer is"."""
    if "\\boxed" in answer and (boxed := _BOXED.findall(answer)):
        answer = boxed[-1]
    answer = _unfenced(answer)
    if lead_in := _LEAD_IN.match(answer):
        answer = _unfenced(answer[lead_in.end() :]) or answer
    for opening, closing in _WRAPPERS:
        body = answer.removesuffix(".")
        if body.startswith(opening) and body.endswith(closing):
            inner = body[len(opening) : -len(closing)].strip()
            if inner and opening not in inner and closing not in inner:
                answer = inner
    return answer


def without_reasons(answer: str) -> str:
    """The short line that an answer opens with, if sentences follow it after an empty line."""
    found = _THEN_REASONS.fullmatch(answer.strip())
    return found[1] if found else answer


def _unfenced(text: str) -> str:
    found = _FENCED.fullmatch(text := text.strip())
    return found[1].strip() if found else text
