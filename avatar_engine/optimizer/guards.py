"""What no proposal may do, whoever made it: copy a training example, change what is locked, or
outgrow the size limit."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Protocol

from avatar_engine.config import SearchSettings
from avatar_engine.core import answers, passages, text
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.matching import only_number
from avatar_engine.core.policy import Policy
from avatar_engine.core.tokens import shorten
from avatar_engine.data.task import Task
from avatar_engine.tools.tool import Tool

LEARNED_TOKENS = 1500
"""How much a prompt may grow, unless `max_prompt_tokens` is set."""
_RARE = 2
_QUOTED_WORDS = 10
_TELLING_DIGITS = 4


class Prose(Protocol):
    """What the guard reads of an actor."""

    tools: Mapping[str, Tool]

    def texts(self, policy: Policy) -> list[str]: ...
    def named_texts(self, policy: Policy) -> dict[str, str]: ...
    def prompt_tokens(self, policy: Policy) -> int | None: ...


class Guard:
    """`first` is the actor's initial policy.

    `validate` raises for a policy that is a comparator's mistake, and not just a bad proposal.
    """

    def __init__(
        self,
        task: Task,
        actor: Prose,
        first: Policy,
        settings: SearchSettings,
        validate: Callable[[Policy], None] = lambda policy: None,
    ) -> None:
        self._task, self._actor, self._settings, self._validate = task, actor, settings, validate
        self.prompt_tokens = actor.prompt_tokens
        self._logged: Sequence[Example] = ()
        self.start_from(first)

    def cover(self, logged: Sequence[Example]) -> None:
        """Guard these as it does the training examples."""
        self._logged = logged
        self.leak.cover(logged)

    def start_from(self, first: Policy) -> None:
        size = self.prompt_tokens(first) or 0
        self.limit = self._settings.max_prompt_tokens or size + LEARNED_TOKENS
        if size > self.limit:
            raise InputError(
                f"the task's instructions alone have about {size:,} tokens, more than "
                f"max_prompt_tokens ({self.limit:,}). Raise it, or shorten them."
            )
        schemas = (str(tool.schema()) for tool in self._actor.tools.values())
        self.leak = LeakGuard(self._task, " ".join([*self._actor.texts(first), *schemas]))
        self.leak.cover(self._logged)
        self.locks = Locks(self._settings.lock, self._actor.named_texts(first))

    def check(self, candidate: Policy, incumbent: Policy) -> str | None:
        """Why the candidate is refused, if it is. Only the sentences that it adds are read."""
        self._validate(candidate)
        actor = self._actor
        if problem := self.locks(actor.named_texts(incumbent), actor.named_texts(candidate)):
            return problem
        known = {each for written in actor.texts(incumbent) for each in passages.sentences(written)}
        for written in actor.texts(candidate):
            new = "\n".join(each for each in passages.sentences(written) if each not in known)
            if new and (problem := self.leak(new)):
                return problem
        grows = (self.prompt_tokens(candidate) or 0) > (self.prompt_tokens(incumbent) or 0)
        return self.oversize(candidate) if grows else None

    def oversize(self, policy: Policy) -> str | None:
        if (size := self.prompt_tokens(policy) or 0) <= self.limit:
            return None
        return f"the prompt would have {size:,} tokens, over the limit of {self.limit:,}"


class Locks:
    """What the user has `locked`: the names of whole texts, and passages. Placeholders are too."""

    def __init__(self, locked: Sequence[str], texts: Mapping[str, str]) -> None:
        self.names = [each for each in locked if each in texts]
        self.passages = [each for each in locked if each not in texts]
        for each in self.passages if texts else ():  # a command's texts are not known at first
            if not any(passages.occurs(each, written) for written in texts.values()):
                raise InputError(
                    f"{shorten(each, 80)!r} cannot be locked: it is no passage of a text, nor the "
                    f"name of one ({', '.join(texts)}).{suggest(each, texts)}"
                )

    def __call__(self, before: Mapping[str, str], after: Mapping[str, str]) -> str | None:
        """The lock that a change breaks, if any."""
        for name, old in before.items():
            if (new := after.get(name, "")) == old:
                continue
            if name in self.names:
                return f"the text {name} is locked"
            for each in self.passages:
                if passages.occurs(each, old) and not passages.occurs(each, new):
                    return f'"{shorten(each, 80)}" is locked'
            kept = Counter(passages.PLACEHOLDER.findall(new))
            if lost := list(Counter(passages.PLACEHOLDER.findall(old)) - kept):
                return f"the agent fills in {lost[0]}, which must stay"
            if passages.VARIES in old and passages.moves_what_varies(old, new):
                return f"the agent fills in {passages.VARIES}, which must stay where it is"
        return None


class LeakGuard:
    """Class labels are no secret. Nor is what is in `public` text, such as tool descriptions."""

    def __init__(self, task: Task, public: str = "", examples: Sequence[Example] = ()) -> None:
        self._task, self._examples = task, examples or task.train
        self._further: LeakGuard | None = None
        self._public = _padded(f"{task.description} {task.instructions} {public}")
        self._labels = set(map(_padded, answers.labels(task.train)))

    def cover(self, examples: Sequence[Example]) -> None:
        """Guard these too. What is rare among them is counted apart."""
        self._further = LeakGuard(self._task, self._public, examples) if examples else None

    def __call__(self, written: str) -> str | None:
        """What the text copies, if anything."""
        padded, words = _padded(written), set(text.words(written))
        quoted = {run for run in _runs(text.words(written)) if 0 < self._run_counts[run] <= _RARE}
        for example in self._examples:
            if quoted and not quoted.isdisjoint(_runs(text.words(example.text))):
                return f"it quotes training example {example.id}"
            ids = () if self._task.on_answers else example.answer_ids
            if any(
                f"{mark}{node}{mark}" in written for node in ids if len(node) > 1 for mark in "\"'"
            ):
                return f"it names the answer of training example {example.id}"
            for answer in self._answers(example):
                if (key := _padded(answer)).strip() and key in padded:
                    known = key in self._labels or key in self._public
                    clues = (self._clues(example, known) & words) - set(key.split())
                    if clues or (not known and _telling(answer, written)):
                        return f"it gives the answer of training example {example.id}"
        return self._further(written) if self._further else None

    def _answers(self, example: Example) -> list[str]:
        if self._task.on_answers or self._task.kb is None:
            return list(example.answers)
        nodes = self._task.kb.nodes
        return [nodes.label(nodes.position(node)) for node in example.answer_ids]

    def _clues(self, example: Example, names_only: bool) -> set[str]:
        """The words that single out this query. Beside a label, only names and numbers count."""
        return {
            folded
            for place, word in enumerate(text.WORD.findall(example.text))
            if self._word_counts[folded := text.fold(word)] <= _RARE
            and len(word) > 2
            and folded not in text.STOP_WORDS
            and f" {folded} " not in self._public
            and (not names_only or not word.isalpha() or (place > 0 and word[0].isupper()))
        }

    @cached_property
    def _word_counts(self) -> Counter[str]:
        return Counter(word for e in self._examples for word in set(text.words(e.text)))

    @cached_property
    def _run_counts(self) -> Counter[int]:
        return Counter(run for e in self._examples for run in _runs(text.words(e.text)))


def _telling(answer: str, written: str) -> bool:
    """Whether it is unlikely to be there by chance, as "2", "100" or "list" could be."""
    if only_number(answer) is not None:
        return len("".join(filter(str.isdigit, answer)).strip("0")) >= _TELLING_DIGITS
    words = text.WORD.findall(answer)
    if len(words) > 1:
        return True
    name = len(words[0]) > 2 and not (words[0].isalpha() and words[0].islower())
    return name and words[0] in text.WORD.findall(written)


def _padded(phrase: str) -> str:
    return f" {' '.join(text.words(phrase))} "


def _runs(words: list[str]) -> set[int]:
    starts = range(len(words) - _QUOTED_WORDS + 1)
    return {hash(tuple(words[n : n + _QUOTED_WORDS])) for n in starts}
