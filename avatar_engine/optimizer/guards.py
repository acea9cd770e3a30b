"""What no proposal may do, whoever made it: copy a training example, or outgrow the size limit."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from avatar_engine.core import answers, text
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.matching import only_number
from avatar_engine.core.policy import Policy
from avatar_engine.data.task import Task
from avatar_engine.tools.tool import Tool

LEARNED_TOKENS = 1500
"""How much a prompt may grow, unless `max_prompt_tokens` is set."""
_RARE = 2
_QUOTED_WORDS = 10
_TELLING_DIGITS = 4


class Guard:
    """`texts` and `prompt_tokens` are the actor's, and `first` is its initial policy.

    `limit` is the setting `max_prompt_tokens`. `validate` raises for a policy that is a
    comparator's mistake, and not just a bad proposal.
    """

    def __init__(
        self,
        task: Task,
        first: Policy,
        texts: Callable[[Policy], list[str]],
        prompt_tokens: Callable[[Policy], int | None],
        tools: Iterable[Tool],
        limit: int | None,
        validate: Callable[[Policy], None] = lambda policy: None,
    ) -> None:
        self._texts, self.prompt_tokens, self._validate = texts, prompt_tokens, validate
        size = self.prompt_tokens(first) or 0
        self.limit = limit or size + LEARNED_TOKENS
        if size > self.limit:
            raise InputError(
                f"the task's instructions alone have about {size:,} tokens, more than "
                f"max_prompt_tokens ({self.limit:,}). Raise it, or shorten them."
            )
        schemas = (str(tool.schema()) for tool in tools)
        self.leak = LeakGuard(task, " ".join([*self._texts(first), *schemas]))

    def check(self, candidate: Policy, incumbent: Policy) -> str | None:
        """Why the candidate is refused, if it is. Only the lines that it adds are read."""
        self._validate(candidate)
        known = {line for text in self._texts(incumbent) for line in text.splitlines()}
        for written in self._texts(candidate):
            new = "\n".join(line for line in written.splitlines() if line not in known)
            if new and (problem := self.leak(new)):
                return problem
        grows = (self.prompt_tokens(candidate) or 0) > (self.prompt_tokens(incumbent) or 0)
        return self.oversize(candidate) if grows else None

    def oversize(self, policy: Policy) -> str | None:
        if (size := self.prompt_tokens(policy) or 0) <= self.limit:
            return None
        return f"the prompt would have {size:,} tokens, over the limit of {self.limit:,}"


class LeakGuard:
    """Class labels are no secret. Nor is what is in `public` text, such as tool descriptions."""

    def __init__(self, task: Task, public: str = "") -> None:
        self._task = task
        self._public = _padded(f"{task.description} {task.instructions} {public}")
        self._labels = set(map(_padded, answers.labels(task.train)))

    def __call__(self, written: str) -> str | None:
        """What the text copies, if anything."""
        padded, words = _padded(written), set(text.words(written))
        quoted = {run for run in _runs(text.words(written)) if 0 < self._run_counts[run] <= _RARE}
        for example in self._task.train:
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
        return None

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
        return Counter(word for e in self._task.train for word in set(text.words(e.text)))

    @cached_property
    def _run_counts(self) -> Counter[int]:
        return Counter(run for e in self._task.train for run in _runs(text.words(e.text)))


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
