"""What to tell the model about a step that went wrong, without giving the answer away."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from avatar_engine.agents.comparators import content
from avatar_engine.agents.comparators.mistakes import Mistake, Twin
from avatar_engine.core import matching
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import Step

_MOST_NAMES = 12
_CALL_CHARACTERS = 400


class Hints:
    """For calls that failed or found nothing. What has mended other calls is suggested first."""

    def __init__(self, descriptions: Mapping[str, str]) -> None:
        self._descriptions = descriptions
        self._names, self._cases = set[str](), set[str]()

    def learn(self, twin: Twin) -> None:
        before, after = twin.mistake.trajectory.steps, twin.trajectory.steps[-1:]
        self._names |= self._given_values(after) - self._given_values(before)
        old, new = set(_values(before)), set(_values(after))
        self._cases |= {case for case, to in content.CASES.items() if new & {*map(to, old)} - old}

    def first(self, mistake: Mistake, lesson: str | None) -> str:
        """To go on from a failure's wrong step. A `lesson` is what counting says about it."""
        steps = mistake.trajectory.steps[: mistake.step + 1]
        if mistake.kind in ("empty", "error"):
            if lesson:
                return f"{lesson} Call `{mistake.tool}` again."
            return next(self.after(mistake.example.prompt, steps))
        if mistake.kind == "wrong call":
            given = shorten(json.dumps(steps[-1].arguments, ensure_ascii=False), _CALL_CHARACTERS)
            tried = f"Another try went on with {mistake.tool} {given}"
            return f"{tried}, which was not right. Do it differently."
        return "Use the tools before you answer." if mistake.kind == "no call" else ""

    def after(self, query: str, steps: Sequence[Step]) -> Iterator[str]:
        """About the last of the steps, the likeliest cause first. There is at least one."""
        *earlier, step = steps
        if step.error:
            causes = [*self._about_error(step), "That call failed. Read the error."]
        else:
            known = " ".join([query, *(each.given for each in earlier if not each.error)])
            causes = [*self._about_values(steps, known)] or ["That found nothing."]
        return (f"{cause} Call `{step.tool}` again, differently." for cause in causes)

    def _about_error(self, step: Step) -> Iterator[str]:
        """Where the error names a word of the call."""
        blamed = content.NAME.findall(step.given)
        for argument in content.texts_in(step.arguments).values():
            used = {found[0] for found in content.names(argument)}
            wrong = next((word for word in reversed(blamed) if word in used), None)
            if wrong and (others := self._others(step, argument, wrong)):
                yield f"In place of `{wrong}`, use {_either(others, '`')}."

    def _about_values(self, steps: Sequence[Step], known: str) -> Iterator[str]:
        step, tried = steps[-1], set(_values(steps))
        values = _values([step])
        cases = [case for case, to in content.CASES.items() if {*map(to, values)} - tried]
        yield from (f"Write the values {case}." for case in cases if case in self._cases)
        made_up = [value for value in values if not matching.contains(known, value)]
        if made_up and len(made_up) < len(values):
            yield f"The query does not say {_either(made_up)}. Leave that out."
        for argument in content.texts_in(step.arguments).values():
            for name, value in content.named_values(argument, self._description(step)):
                if name not in self._names and (others := self._others(step, argument, name)):
                    others = [other for other in others if other in self._names] or others
                    place = f"In place of `{name}`, use {_either(others, '`')}"
                    yield f'No `{name}` is "{value}". {place}{", or shorten it" * (" " in value)}.'
        if not self._cases:
            yield from (f"Write the values {case}." for case in cases)
        if values:
            yield f"Nothing was found for {_either(values)}. Shorten it, or look it up."

    def _others(self, step: Step, argument: str, wrong: str) -> list[str]:
        """Names that it has yet to use. There are none unless it is written with such names."""
        used = {found[0] for found in content.names(argument)}
        related = content.related_names(argument, self._description(step), without=wrong)
        return [name for name in related if name not in used][:_MOST_NAMES]

    def _given_values(self, steps: Sequence[Step]) -> set[str]:
        """The description's names that these calls gave a value."""
        return {
            name
            for step in steps
            for argument in content.texts_in(step.arguments).values()
            for name, _ in content.named_values(argument, self._description(step))
        }

    def _description(self, step: Step) -> str:
        return self._descriptions.get(step.tool, "")


def _values(steps: Sequence[Step]) -> list[str]:
    arguments = (argument for step in steps for argument in step.arguments.values())
    return [value for argument in arguments for value in content.values(argument)]


def _either(words: Iterable[str], quote: str = '"') -> str:
    return " or ".join(f"{quote}{word}{quote}" for word in dict.fromkeys(words))
