"""Reading a number from an answer, whole or not at all."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from avatar_engine.core.replies import unwrapped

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
_LONGEST = 100
_ROUNDING = Fraction(1, 10**15)  # what printing a float can change

# All that is written as one figure. It is then read as a whole, so 12,5 and 2^5 are never 5.
_FIGURE = re.compile(
    r"""(?<![A-Za-z_\d])(?P<sign>-)?(?P<currency>[$€£¥₹])?(?P<inner_sign>-)?
    (?P<digits>
        (?:√|\.(?<![\w.]\.))?\d+
        (?:[.,:/^']\d+ | \^-\d+ | \ \d{3}(?!\d) | \ \d+/\d+ | [eE][-+]?\d+)*
        [π²³]?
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
    figures = list(_FIGURE.finditer(_plain(text)))
    return _read(figures[-1]) if figures else None


def only_number(text: str) -> Number | None:
    """The number, if the text is nothing else."""
    figure = _FIGURE.fullmatch(_plain(text).removesuffix("."))
    return _read(figure) if figure else None


def _plain(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", unwrapped(text))
    text = re.sub(r"\\[!,]|\\(?=[$%])", "", text).replace("{,}", ",").replace("\\sqrt{", "√")
    text = re.sub(r"\^\{(-?\d+)\}", r"^\1", text)
    text = re.sub(r"(?i)(?:^|(?<=\bis ))(?:minus|negative) (?=\d)", "-", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub("[^²³]+", lambda part: unicodedata.normalize("NFKC", part[0]), text)
    return re.sub(" +", " ", re.sub("[−–‐]", "-", text).replace("⁄", "/")).strip()


def _read(figure: re.Match[str]) -> Number | None:
    if len(digits := figure["digits"]) > _LONGEST:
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
