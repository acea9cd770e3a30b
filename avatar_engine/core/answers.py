"""Metrics for answers in words."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.text import spaced

JUDGE = "judge"
REPORTED = ("exact_match", "f1")
AnswerMetric = Callable[[Example, str], float]

_OTHER_NAMES = {
    "em": "exact_match",
    "exact": "exact_match",
    "accuracy": "exact_match",
    "numeric_match": "numeric",
    "multiple_choice": "choice",
}
_MOST_LABELS = 100
_MARKS = [  # at the start of a line, or failing that anywhere
    re.compile(r"^[ \t>*#_-]*(?:final )?answer\**\s*[:：]\**", re.I | re.M),
    re.compile(r"\banswer\**[:：]\**", re.I),
]
_THEN_REASONS = re.compile(r"([^\n]{0,100}[^\n:])\n[ \t]*\n")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.S)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"(?<![\w.])([-−]?)[$€£]?({_DIGITS})(?:/(\d+))?")
_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[).:][ \t]+(.+?)(?=\s+\(?[A-Z][).:][ \t]|$)", re.M)
_OPTION_LINE = re.compile(r"^\(?([A-Z])[).:][ \t]+(.+)$", re.M)
_LETTER = re.compile(
    r"\W*(?:(?i:option|choice) )?\(?([A-Za-z])(?:\W*$|[).:,\]*]+\s|[ \t]*\n| [-–—(])"
)
_SAID_LETTER = re.compile(
    r"(?i:answer is|option|choice)\W+([B-HJ-Z]\b|[AI]\b(?! (?!because|as|since)[a-z]))|\(([A-Z])\)"
)


def metric_named(name: str) -> str:
    """The usual spelling of any metric's name."""
    kind, colon, label = name.strip().partition(":")
    if colon and kind.lower() == "f1" and label.strip():
        return f"f1:{label.strip()}"
    plain = re.sub(r"[ -]", "_", name.strip().lower())
    if (plain := _OTHER_NAMES.get(plain, plain)) in (*_METRICS, JUDGE):
        return plain
    try:
        rank_metric(name := name.strip().lower())
    except InputError as error:
        raise InputError(
            f"{error} For answers in words, use exact_match, f1, numeric, choice, judge, "
            "macro_f1 or f1:LABEL."
        ) from None
    return name


def judges_answers(name: str) -> bool:
    return name in (*_METRICS, JUDGE) or name.startswith("f1:")


def over_the_set(name: str) -> bool:
    """Whether the metric is no mean of per-example scores."""
    return name == "macro_f1" or name.startswith("f1:")


def answer_metric(name: str) -> AnswerMetric:
    return exact_match if over_the_set(name) else _METRICS[name]


def final_answer(reply: str) -> str:
    """What follows the last "Answer:", or is in answer tags; failing that, the whole reply.

    If a short line follows the mark and then a new paragraph, that paragraph is left out.
    """
    if tagged := _TAGGED.findall(reply):
        reply = tagged[-1]
    elif mark := next((mark for mark in _MARKS if mark.search(reply)), None):
        reply = mark.split(reply)[-1].strip()
        reply = short[1] if (short := _THEN_REASONS.match(reply)) else reply
    return reply.strip()


@lru_cache(maxsize=1 << 16)
def normal(answer: str) -> str:
    """As in SQuAD, without case, articles or punctuation, but for that of C++, A-, -5 and 1.5."""
    answer = unicodedata.normalize("NFKC", _unboxed(answer)).casefold()
    answer = re.sub(r"(?<=\w)-(?![\w-])|(?<![\w-])-(?=\d)", "−", answer)
    answer = re.sub(r"(?<=\d)\.(?=\d)", "·", answer)
    kept = (c for c in answer if c in "+#−·" or unicodedata.category(c)[0] not in "PS")
    words = spaced("".join(kept)).split()
    return " ".join([w for w in words if w not in ("a", "an", "the")] or words) or answer.strip()


def number(text: str, alone: bool = False) -> float | None:
    """The last number in a text; with `alone`, only if nothing else is there."""
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _unboxed(text))
    text = re.sub(r"\\[!,$]", "", text).replace("{,}", ",")
    found = [_NUMBER.fullmatch(text.strip(" *\n%").rstrip("."))] if alone else None
    if not (found := found or list(_NUMBER.finditer(text))) or found[-1] is None:
        return None
    sign, digits, divisor = found[-1].groups()
    if alone and re.match(r"0\d|\d{16}|.*[eE]", digits):
        return None  # a code, such as 007, is text
    value = float(digits.replace(",", "")) / (float(divisor or 1) or math.nan)
    return (-value if sign else value) if math.isfinite(value) else None


def exact_match(example: Example, answer: str) -> float:
    return float(any(_same(answer, right) for right in example.answers))


def token_f1(example: Example, answer: str) -> float:
    return max(_overlap(answer, right) for right in example.answers)


def numeric(example: Example, answer: str) -> float:
    given = number(answer)
    rights = (number(right) for right in example.answers)
    return float(
        given is not None and any(r is not None and math.isclose(given, r) for r in rights)
    )


def choice(example: Example, answer: str) -> float:
    given = letter(answer, example)
    return float(given is not None and any(given == letter(r, example) for r in example.answers))


def letter(answer: str, example: Example) -> str | None:
    """The option that a text picks, by its letter or by its words."""
    options = dict(_OPTION_LINE.findall(example.prompt))
    options = options if len(options) > 1 else dict(_OPTION.findall(example.prompt))
    answer = _unboxed(answer)
    if len(answer.strip(" *.()[]")) > 1:
        for same in (str.__eq__, _same):
            if picked := [key for key, words in options.items() if same(answer, words)]:
                return picked[0]
    if (found := _LETTER.match(answer)) and (not options or found[1].upper() in options):
        return found[1].upper()
    if picked := [key for key, words in options.items() if _same(answer, words)]:
        return picked[0]
    said = _SAID_LETTER.findall(answer)
    return "".join(said[-1]) if said else None


def labels(examples: Sequence[Example]) -> list[str]:
    """The classes, commonest first, if the answers are a few short ones that keep recurring."""
    counts, spelled = Counter[str](), dict[str, str]()
    for answer in (example.answer for example in examples if example.answer):
        counts[normal(answer)] += 1
        spelled.setdefault(normal(answer), answer)
    once = sum(count == 1 for count in counts.values())
    if len(counts) > min(_MOST_LABELS, counts.total() / 3) or once > max(1, counts.total() / 50):
        return []
    short = all(len(label.split()) <= 5 and label[0] != "{" for label in spelled.values())
    return [spelled[label] for label, _ in counts.most_common()] if short else []


def shares(name: str, examples: Sequence[Example], answers: Sequence[str]) -> Array:
    """Each example's share in a metric over the set: values whose mean is the metric.

    They are jackknife pseudo-values, so the gate and the intervals can treat them as scores.
    """
    rights = [normal(example.answer or "") for example in examples]
    pairs = [
        (right, right if exact_match(example, answer) else normal(answer))
        for example, right, answer in zip(examples, rights, answers, strict=True)
    ]
    classes = set(rights) if name == "macro_f1" else {normal(name.removeprefix("f1:"))}
    counts = Counter(pairs)
    without = {pair: _class_f1(counts - Counter([pair]), classes) for pair in counts}
    left_out = np.array([without[pair] for pair in pairs])
    return _class_f1(counts, classes) + (len(pairs) - 1) * (left_out.mean() - left_out)


def _class_f1(counts: Counter[tuple[str, str]], classes: Iterable[str]) -> float:
    mentions = Counter[str]()
    for (right, given), count in counts.items():
        mentions[right] += count
        mentions[given] += count
    return float(np.mean([2 * counts[c, c] / max(mentions[c], 1) for c in sorted(classes)]))


def _unboxed(answer: str) -> str:
    boxed = _BOXED.findall(answer) if "\\boxed" in answer else None
    return boxed[-1] if boxed else answer


def fields(answer: str) -> dict[str, Any] | None:
    """The JSON object that a text holds, if any."""
    try:
        return json.loads(answer[answer.index("{") : answer.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None


def _same_value(given: Any, right: Any) -> bool:
    if isinstance(right, dict):
        same_keys = isinstance(given, dict) and given.keys() == right.keys()
        return same_keys and all(_same_value(given[key], right[key]) for key in right)
    if isinstance(right, list):
        same_size = isinstance(given, list) and len(given) == len(right)
        return same_size and all(map(_same_value, given, right))
    return _same(str(given), str(right))


def _same(answer: str, right: str) -> bool:
    if right.startswith("{") and (wanted_fields := fields(right)):
        return _same_value(fields(answer), wanted_fields)
    given, wanted = number(answer, alone=True), number(right, alone=True)
    if given is not None and wanted is not None:
        return given == wanted
    return normal(answer) == normal(right)


def _overlap(answer: str, right: str) -> float:
    """As in HotpotQA, yes and no earn no partial credit."""
    if _same(answer, right):
        return 1.0
    given, wanted = normal(answer).split(), normal(right).split()
    if given == wanted or any(words in (["yes"], ["no"]) for words in (given, wanted)):
        return 0.0
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))


_METRICS: dict[str, AnswerMetric] = {
    "exact_match": exact_match,
    "f1": token_f1,
    "token_f1": token_f1,
    "macro_f1": exact_match,
    "numeric": numeric,
    "choice": choice,
}
