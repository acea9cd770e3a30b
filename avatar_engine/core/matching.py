"""When two answers say the same thing.

Only what cannot change the meaning is forgiven: case, spacing, a closing full stop, a leading
article, and how a number or JSON is laid out. Every digit, sign, unit and symbol counts.
"""

import json
import re
import string
import unicodedata
from typing import Any

from avatar_engine.core.replies import unwrapped
from avatar_engine.core.text import spaced

_TYPOGRAPHY = str.maketrans("−–—‐‑‘’“”。", "-----''\"\".", "\ufe0e\ufe0f\u200b\ufeff")
_NOT_RAISED = re.compile("[^²³¹¼-¾\u2070-\u209f\u2150-\u215f]+")  # NFKC would make 10² into 102
_MILLI = re.compile(r"(?<=\d) ?m(?=(?:Wh?|V|Ah?|Hz|Pa|J|M|N|Ω)\b)")  # mW is not MW
_BITS = re.compile(r"(?<=\d) ?([KMGT])b(?=\b|ps\b)")  # and Mb is not MB
_ARTICLE = re.compile(r"(?:the (?=\w\w)|an? (?=[^\W\d]{2})(?!(?:and|or)\b))")
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
# 1.500 is left as it is, since in much of the world it is 1500.
_AMOUNT = re.compile(r"([-$€£¥₹ ]*)(?![1-9]\d{0,2}\.\d{3}(?!\d))(\d*)\.(\d+)(\D*)")
_TOKEN = re.compile(r"\d+(?:\.\d+)*|(?<![\w.])\.\d+|[^\W\d]+|\S")
_AROUND_WORDS = re.compile(r"""(?<!\S)["'(\[]+|["')\].,;:!?]+(?!\S)|(?<=[^\W\d])['.-](?=[^\W\d])""")


def same(answer: str, right: str) -> bool:
    if right[:1] in ("{", "[") and (wanted := _json(right)) is not None:
        given = fields(answer) if isinstance(wanted, dict) else _json(unwrapped(answer))
        if given is not None:
            return _same_value(given, wanted)
    return normal(answer) == normal(right)


def normal(answer: str) -> str:
    """Its words, numbers and symbols, with a space between each two."""
    return " ".join(_TOKEN.findall(_plain(answer)))


def contains(text: str, answer: str) -> bool:
    return f" {normal(answer)} " in f" {normal(text)} "


def words(answer: str) -> list[str]:
    """For word overlap: without articles and the punctuation of sentences, but with symbols."""
    plain = re.sub(rf"(?<!\S){_ARTICLE.pattern}", "", _plain(answer))
    return _AROUND_WORDS.sub("", plain).split() or plain.split()


def squad_words(answer: str) -> list[str]:
    """As SQuAD's evaluation has them: without case, articles or any ASCII punctuation."""
    bare = "".join(c for c in answer.lower() if c not in string.punctuation)
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()


def fields(answer: str) -> dict[str, Any] | None:
    """The JSON object that a text holds, if any."""
    return _json(answer[answer.find("{") : answer.rfind("}") + 1]) if "{" in answer else None


def _json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return None


def _same_value(given: Any, right: Any) -> bool:
    if isinstance(right, dict):
        same_keys = isinstance(given, dict) and given.keys() == right.keys()
        return same_keys and all(_same_value(given[key], right[key]) for key in right)
    if isinstance(right, list):
        same_size = isinstance(given, list) and len(given) == len(right)
        return same_size and all(map(_same_value, given, right))
    if given is None or right is None:
        return given is right
    return same(str(given), str(right))


def _plain(answer: str) -> str:
    text = _NOT_RAISED.sub(lambda part: unicodedata.normalize("NFKC", part[0]), unwrapped(answer))
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text.translate(_TYPOGRAPHY))
    text = _BITS.sub(r" \1bit", _MILLI.sub(" milli", " ".join(text.split())))
    text = " ".join(spaced(text.casefold()).split())
    if len(text) > 1 and not text.endswith(".."):
        text = text.removesuffix(".").rstrip()
    if article := _ARTICLE.match(text):
        text = text[article.end() :]
    text = _GROUPED.sub(lambda number: number[0].replace(",", ""), text)
    if amount := _AMOUNT.fullmatch(text):  # 2.50 kg is 2.5 kg, but Python 3.10 is not Python 3.1
        sign, whole, decimals, unit = amount.groups()
        text = sign + f"{whole or 0}.{decimals}".rstrip("0").removesuffix(".") + unit
    return text
