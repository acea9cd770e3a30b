"""Answers in words: finding one in a model's reply, the metrics for it, and class labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from avatar_engine.core import matching
from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.matching import last_number, unfenced, unwrapped
from avatar_engine.core.metrics import rank_metric

JUDGE = "judge"
ENVIRONMENT = "environment"
TOOL_CALLS = "tool_calls"
JSON_SCHEMA = "json_schema"
RUBRIC = "rubric"
WITHOUT_ANSWERS = (ENVIRONMENT, TOOL_CALLS, JSON_SCHEMA, RUBRIC)
"""The metrics under which an example needs no answer."""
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

_ASKS = re.compile(r"""\banswer\**["'`]?[:：]|<answer>|答案[:：]""", re.I)
_MARKS = [  # at the start of a line, or failing that anywhere
    re.compile(r"^[ \t>*#_-]*(?:(?:final )?answer|(?:最终)?答案)\**[ \t]*[:：]\**", re.I | re.M),
    re.compile(r"^[ \t]*[#*][ \t#*]*(?:final )?answer[ \t*]*\r?\n", re.I | re.M),
    re.compile(r"\banswer\**[:：]\**", re.I),
]
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
_THEN_REASONS = re.compile(r"([^\n]{0,100}[^\n:,])\n[ \t]*\n\s*(?:\S+\s+){2}.*[.!。]", re.S)


def asks_for_mark(prompt: str) -> bool:
    """Whether a prompt tells the model to mark its answer, with "Answer:" or with tags."""
    return bool(_ASKS.search(prompt))


def final_answer(reply: str) -> str:
    """All that follows the last "Answer:", or is in answer tags; failing that, the whole reply."""
    reply = unfenced(reply)
    if tagged := _TAGGED.findall(reply):
        reply = tagged[-1]
    elif mark := next((mark for mark in _MARKS if mark.search(reply)), None):
        reply = mark.split(reply)[-1].strip()
        if reply.count("**") == 1:  # the whole line was in bold
            reply = reply.removesuffix("**")
    return unfenced(reply)


def without_reasons(answer: str) -> str:
    """The short line that an answer opens with, if sentences follow it after an empty line."""
    found = _THEN_REASONS.fullmatch(answer.strip())
    return found[1] if found else answer


def canonical_metric_name(name: str) -> str:
    """The usual spelling of any metric's name."""
    kind, colon, label = name.strip().partition(":")
    if colon and kind.lower() == "f1" and label.strip():
        return f"f1:{label.strip()}"
    plain = re.sub(r"[ -]", "_", name.strip().lower())
    if (plain := _OTHER_NAMES.get(plain, plain)) in (*_METRICS, JUDGE, *WITHOUT_ANSWERS):
        return plain
    try:
        rank_metric(name := name.strip().lower())
    except InputError as error:
        raise InputError(
            f"{error} For answers in words, use exact_match, f1, numeric, choice, judge, "
            "macro_f1, f1:LABEL, squad_em, squad_f1, tool_calls, json_schema or rubric."
        ) from None
    return name


def is_answer_metric(name: str) -> bool:
    """Whether it is for an actor that answers in words, and not with ranked ids."""
    return compares_words(name) or name in (JUDGE, *WITHOUT_ANSWERS)


def compares_words(name: object) -> bool:
    """Whether it is one that `answer_metric` gives."""
    return isinstance(name, str) and (name in _METRICS or name.startswith("f1:"))


def is_corpus_level(name: str) -> bool:
    """Whether the metric is no mean of per-example scores."""
    return name == "macro_f1" or name.startswith("f1:")


def answer_metric(name: str, lookalikes: Collection[str] = ()) -> AnswerMetric:
    """The best score against any right answer. One of the `lookalikes` must be given as it is."""
    compare = _exact_match if is_corpus_level(name) else _METRICS[name]
    spelled = lookalikes if compare in (_exact_match, _token_f1) else ()

    def score(example: Example, answer: str, right: str) -> float:
        if "\n" not in right:
            answer = without_reasons(answer)
        if right in spelled:
            return float(label_of(answer, spelled) == right)
        return compare(example, answer, right)

    return lambda example, answer: max(score(example, answer, right) for right in example.answers)


def labels(examples: Sequence[Example]) -> list[str]:
    """The classes, commonest first, if the answers are a few short ones that keep recurring."""
    return [label for spellings in _classes(examples) for label in spellings]


def lookalike_labels(examples: Sequence[Example]) -> list[str]:
    """The classes that differ from another only in what a match forgives, such as Aa and AA."""
    return [label for spellings in _classes(examples) if len(spellings) > 1 for label in spellings]


def label_of(answer: str, lookalikes: Collection[str]) -> str:
    """Equal for answers that name the same class."""
    for spelled in (answer.strip(), unwrapped(answer), unwrapped(answer).removesuffix(".")):
        if spelled in lookalikes:
            return spelled
    return f" {matching.normal(answer)}"  # the space keeps it from being one of the lookalikes


def _classes(examples: Sequence[Example]) -> list[list[str]]:
    """Each group of answers that match, as its spellings. One that occurs once is a slip."""
    spellings = Counter(example.answer for example in examples if example.answer)
    if len(spellings) > 3 * _MOST_LABELS:
        return []
    groups = defaultdict[str, Counter[str]](Counter)
    for answer, count in spellings.items():
        groups[matching.normal(answer)][answer] = count
    once, total = sum(group.total() == 1 for group in groups.values()), spellings.total()
    if len(groups) > min(_MOST_LABELS, total / 3) or once > max(1, total / 50):
        return []
    if any(len(label.split()) > 5 or label[0] == "{" for label in spellings):
        return []
    return [
        [label for label, count in group.most_common() if count > 1] or list(group)[:1]
        for group in sorted(groups.values(), key=lambda group: -group.total())
    ]


def pseudo_values(
    name: str, examples: Sequence[Example], answers: Sequence[str], lookalikes: Collection[str] = ()
) -> Array:
    """Each example's share in a metric over the set: values whose mean is the metric.

    They are jackknife pseudo-values, so the gate and the intervals can treat them as scores.
    """
    rights = [label_of(example.answer or "", lookalikes) for example in examples]
    matches = answer_metric(name, lookalikes)
    pairs = [
        (
            right,
            right if matches(example, answer) else label_of(without_reasons(answer), lookalikes),
        )
        for example, right, answer in zip(examples, rights, answers, strict=True)
    ]
    classes = set(rights) if name == "macro_f1" else {label_of(name[len("f1:") :], lookalikes)}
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


def _exact_match(example: Example, answer: str, right: str) -> float:
    return float(matching.same(answer, right))


def _token_f1(example: Example, answer: str, right: str) -> float:
    if matching.same(answer, right):
        return 1.0
    return _overlap(matching.words(answer), matching.words(right))


def _squad_em(example: Example, answer: str, right: str) -> float:
    return float(matching.squad_words(answer) == matching.squad_words(right))


def _squad_f1(example: Example, answer: str, right: str) -> float:
    return _overlap(matching.squad_words(answer), matching.squad_words(right))


def _overlap(given: list[str], wanted: list[str]) -> float:
    """As in HotpotQA, yes and no earn no partial credit."""
    if given == wanted or any(words in (["yes"], ["no"]) for words in (given, wanted)):
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))


def _numeric(example: Example, answer: str, right: str) -> float:
    given, wanted = last_number(answer), last_number(right)
    return float(given is not None and wanted is not None and given.equals(wanted))


def _choice(example: Example, answer: str, right: str) -> float:
    """Two options with the same text are the same answer."""
    offered = matching.offered_options(example.prompt)
    given, wanted = (matching.picked_letter(text, offered) for text in (answer, right))
    if given is None or wanted is None:
        return 0.0
    return float(offered.get(given, given) == offered.get(wanted, wanted))


_METRICS: dict[str, Callable[[Example, str, str], float]] = {
    "exact_match": _exact_match,
    "f1": _token_f1,
    "token_f1": _token_f1,
    "macro_f1": _exact_match,
    "numeric": _numeric,
    "choice": _choice,
    "squad_em": _squad_em,
    "squad_f1": _squad_f1,
}
