"""Better calls with no model, found by trying small changes on a tool that only reads."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from avatar_engine.agents.comparators import content, repairs
from avatar_engine.agents.comparators.content import Arguments
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Step
from avatar_engine.tools.tool import Tool
from avatar_engine.train import scripts
from avatar_engine.train.pool import Stored

_STEPS_TRIED = 2


@dataclass(frozen=True)
class CallEditor:
    """No change may drop a value that the query names: the answer would be right by chance."""

    tools: Mapping[str, Tool]
    seconds: float

    def repaired(self, example: Example, miss: Stored) -> list[scripts.Script]:
        """One changed call whose result is the answer, and that answer."""
        different = {json.dumps(step.arguments): step for step in miss.steps if self._may_try(step)}
        for step in list(different.values())[:_STEPS_TRIED] if example.answer else ():
            call, description = self._calling(example, step), self.tools[step.tool].description
            if found := repairs.repaired(example, step, description, call):
                before = miss.steps[: miss.steps.index(step)]
                return scripts.answered(example, miss, [*before, self._simplest(example, found)])
        return []

    def simplified(self, example: Example, success: Stored) -> list[scripts.Script]:
        """With as much left out of its last call as leaves the answer in the result.

        Its reply may rest on all of that result, so it is kept only if the result is the same.
        """
        if not (success.steps and self._may_try(last := success.steps[-1])):
            return []
        if (simplest := self._simplest(example, last)) is last:
            return []
        steps = [*success.steps[:-1], simplest]
        if simplest.given == last.given:
            return [scripts.of(steps, success.reply)]
        return scripts.answered(example, success, steps)

    def _simplest(self, example: Example, step: Step) -> Step:
        share, call = content.answer_share(example, step), self._calling(example, step)
        for arguments in repairs.shortened(step.arguments) if share else ():
            result = call(arguments)
            if result.error in ("outage", "timeout"):
                break
            if content.answer_share(example, result) >= share:
                return self._simplest(example, result)
        return step

    def _may_try(self, step: Step) -> bool:
        return step.tool in self.tools and repairs.may_try(self.tools[step.tool])

    def _calling(self, example: Example, step: Step) -> Callable[[Arguments], Step]:
        call = partial(repairs.called, self.tools[step.tool], step, self.seconds)
        asked = content.tokens(example.prompt)

        def named(arguments: Arguments) -> int:
            values = {value for each in arguments.values() for value in content.values(each)}
            return sum(not asked.isdisjoint(content.tokens(value)) for value in values)

        at_first = named(step.arguments)

        def checked(arguments: Arguments) -> Step:
            if named(arguments) < at_first:
                return replace(step, arguments=arguments, observation="", error="malformed")
            return call(arguments)

        return checked
