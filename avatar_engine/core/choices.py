"""Which option of a multiple-choice question an answer picks."""

import re

from avatar_engine.core.matching import same
from avatar_engine.core.replies import unwrapped

_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[).:][ \t]+(.+?)(?=\s+\(?[A-Z][).:][ \t]|$)", re.M)
_OPTION_LINE = re.compile(r"^\(?([A-Z])[).:][ \t]+(.+)$", re.M)
_LETTER = re.compile(
    r"\W*(?:(?i:option|choice) )?\(?([A-Za-z])(?:\W*$|[).:,\]*]+\s|[ \t]*\n| [-–—(]| because\b)"
)
_SAID_LETTER = re.compile(
    r"(?i:answer is|option|choice)\W+([B-HJ-Z]\b|[AI]\b(?! (?!because|as|since)[a-z]))|\(([A-Z])\)"
)
_SEVERAL = re.compile(r"\b[A-Z]\)?(?:,? (?:and|or) |\s*[,;/&\n]\s*)\(?[A-Z]\b(?! [a-z]|')")


def options(prompt: str) -> dict[str, str]:
    """The text of each option, by its letter."""
    found = dict(_OPTION_LINE.findall(prompt))
    return found if len(found) > 1 else dict(_OPTION.findall(prompt))


def letter(answer: str, offered: dict[str, str]) -> str | None:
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
    said = _SAID_LETTER.findall(answer)
    return "".join(said[-1]) if said else None


def _by_words(answer: str, offered: dict[str, str]) -> str | None:
    """An option that is spelled exactly so comes first, as two may differ only in case."""
    for spelled in (answer, answer.removesuffix(".")):
        if exact := [key for key, words in offered.items() if words == spelled]:
            return exact[0]
    alike = {words: key for key, words in offered.items() if same(answer, words)}
    return alike.popitem()[1] if len(alike) == 1 else None
