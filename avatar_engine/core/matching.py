"""When two answers say the same thing: as text, as a number, or as a multiple-choice option.

Only what cannot change the meaning is forgiven: case, spacing, a closing full stop, a leading
article, and how a number or JSON is laid out. Every digit, sign, unit and symbol counts.
"""

import json
import re
import string
import unicodedata
from fractions import Fraction
from typing import Any, NamedTuple

from avatar_engine.core.text import spaced

_FENCED = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n)?((?:(?!```).)*)```", re.S)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LEAD_IN = re.compile(
    r"(?:the )?(?:final |correct )?answer is:?\s|(?:最终)?答案[是为為][:：]?", re.I
)
_WRAPPERS = [(mark, mark) for mark in ("**", "*", "`", '"', "'", "$")]
_WRAPPERS += [("“", "”"), ("\\(", "\\)"), ("\\text{", "}")]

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

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES |= {
    "lakh": 5,
    "crore": 7,
    "k": 3,
    "K": 3,
    "M": 6,
    "B": 9,
    "bn": 9,
    "千": 3,
    "万": 4,
    "亿": 8,
    "億": 8,
}
_LONGEST_FIGURE = 100
_ROUNDING = Fraction(1, 10**15)  # what printing a float can change

# All that is written as one figure. It is then read as a whole, so 12,5 and 2^5 are never 5.
_FIGURE = re.compile(
    r"""(?<![A-Za-z_\d])(?P<sign>-)?(?P<currency>[$€£¥₹])?(?P<inner_sign>-)?
    (?P<digits>
        (?:√|\.(?<![\w.]\.))?\d+
        (?:[.,:/^']\d+ | \^-\d+ | \ \d{3}(?!\d) | \ \d+/\d+ | [eE][-+]?\d+)*
        [π²³¹⁰-₉]?
    )
    (?P<scale>
        (?i:\ (?:hundred|thousand|lakh|million|crore|billion|trillion)s?)\b
        | (?:[kKMB]|bn)\b | [千万亿億]
    )?
    (?P<percent>\ ?%)?""",
    re.X,
)
_DECIMAL = re.compile(
    r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
)
_FRACTION = re.compile(r"(?:(\d+) )?(\d+)/(0*[1-9]\d*)")

_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[).:][ \t]+(.+?)(?=\s+\(?[A-Z][).:][ \t]|$)", re.M)
_OPTION_LINE = re.compile(r"^\(?([A-Z])[).:][ \t]+(.+)$", re.M)
_LETTER = re.compile(
    r"\W*(?:(?i:option|choice) )?\(?([A-Za-z])(?:\W*$|[).:,\]*]+\s|[ \t]*\n| [-–—(]| because\b)"
)
_NAMED_LETTER = re.compile(
    r"(?i:answer is|option|choice)\W+([B-HJ-Z]\b|[AI]\b(?! (?!because|as|since)[a-z]))|\(([A-Z])\)"
)
_SEVERAL = re.compile(r"\b[A-Z]\)?(?:,? (?:and|or) |\s*[,;/&\n]\s*)\(?[A-Z]\b(?! [a-z]|')")


def unwrapped(answer: str) -> str:
    """Without what only presents it: a box, a code fence, bold, quotes or "The answer is"."""
    if "\\boxed" in answer and (boxed := _BOXED.findall(answer)):
        answer = boxed[-1]
    answer = unfenced(answer)
    if lead_in := _LEAD_IN.match(answer):
        answer = unfenced(answer[lead_in.end() :]) or answer
    for opening, closing in _WRAPPERS:
        body = answer.removesuffix(".")
        if body.startswith(opening) and body.endswith(closing):
            inner = body[len(opening) : -len(closing)].strip()
            if inner and opening not in inner and closing not in inner:
                answer = inner
    return answer


def unfenced(text: str) -> str:
    found = _FENCED.fullmatch(text := text.strip())
    return found[1].strip() if found else text


def same(answer: str, right: str) -> bool:
    if right[:1] in ("{", "[") and (wanted := _json(right)) is not None:
        given = fields(answer) if isinstance(wanted, dict) else _json(unwrapped(answer))
        if given is not None:
            return same_value(given, wanted)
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


def same_value(given: Any, right: Any) -> bool:
    """Of two JSON values."""
    if isinstance(right, dict):
        same_keys = isinstance(given, dict) and given.keys() == right.keys()
        return same_keys and all(same_value(given[key], right[key]) for key in right)
    if isinstance(right, list):
        same_size = isinstance(given, list) and len(given) == len(right)
        return same_size and all(map(same_value, given, right))
    if given is None or right is None:
        return given is right
    return same(str(given), str(right))


def _standardized(answer: str) -> str:
    """Unwrapped, with plain characters for their variants, and 1/2 for LaTeX's fraction."""
    text = _NOT_RAISED.sub(_nfkc, unwrapped(answer))
    return re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text)


def _nfkc(part: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", part[0])


def _plain(answer: str) -> str:
    text = _standardized(answer).translate(_TYPOGRAPHY)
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


class Number(NamedTuple):
    """`unit` is its currency or per cent sign, if it has one."""

    value: Fraction
    unit: str

    def equals(self, other: "Number") -> bool:
        if self.unit and other.unit and self.unit != other.unit:
            return False
        if self.value.denominator == other.value.denominator == 1:
            return self.value == other.value
        return abs(self.value - other.value) <= _ROUNDING * abs(other.value)


def last_number(text: str) -> Number | None:
    figures = list(_FIGURE.finditer(_plain_figures(text)))
    return _read_figure(figures[-1]) if figures else None


def only_number(text: str) -> Number | None:
    """The number, if the text is nothing else."""
    figure = _FIGURE.fullmatch(_plain_figures(text).removesuffix("."))
    return _read_figure(figure) if figure else None


def _plain_figures(text: str) -> str:
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: f" {_nfkc(fraction)}", _standardized(text))
    text = re.sub(r"\\[!,]|\\(?=[$%])", "", text).replace("{,}", ",").replace("\\sqrt{", "√")
    text = re.sub(r"\^\{(-?\d+)\}", r"^\1", text)
    text = re.sub(r"(?i)(?:^|(?<=\bis ))(?:minus|negative) (?=\d)", "-", text)
    return re.sub(" +", " ", re.sub("[−–‐]", "-", text).replace("⁄", "/")).strip()


def _read_figure(figure: re.Match[str]) -> Number | None:
    if len(digits := figure["digits"]) > _LONGEST_FIGURE:
        return None
    if parts := _FRACTION.fullmatch(digits):
        value = int(parts[1] or 0) + Fraction(int(parts[2]), int(parts[3]))
    elif _DECIMAL.fullmatch(digits):
        value = Fraction(re.sub("[, ]", "", digits))
    else:
        return None
    if scale := (figure["scale"] or "").strip():
        value *= 10 ** (_SCALES.get(scale) or _SCALES[scale.lower().removesuffix("s")])
    if figure["sign"] or figure["inner_sign"]:
        value = -value
    return Number(value, figure["currency"] or (figure["percent"] or "").strip())


def offered_options(prompt: str) -> dict[str, str]:
    """The text of each option, by its letter."""
    found = dict(_OPTION_LINE.findall(prompt))
    return found if len(found) > 1 else dict(_OPTION.findall(prompt))


def picked_letter(answer: str, offered: dict[str, str]) -> str | None:
    """The option that a text picks, by its letter or by its words. To name several picks none."""
    answer = unwrapped(answer)
    if len(answer.strip(" *.()[]")) > 1 and (picked := _by_words(answer, offered)):
        return picked
    if _SEVERAL.search(answer.partition("\n\n")[0]):
        return None
    if (found := _LETTER.match(answer)) and (not offered or found[1].upper() in offered):
        return found[1].upper()
    if picked := _by_words(answer, offered):
        return picked
    named = _NAMED_LETTER.findall(answer)
    return "".join(named[-1]) if named else None


def _by_words(answer: str, offered: dict[str, str]) -> str | None:
    """An option that is spelled exactly so comes first, as two may differ only in case."""
    for spelled in (answer, answer.removesuffix(".")):
        if exact := [key for key, words in offered.items() if words == spelled]:
            return exact[0]
    alike = {words: key for key, words in offered.items() if same(answer, words)}
    return alike.popitem()[1] if len(alike) == 1 else None
