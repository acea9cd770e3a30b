"""Contrasting each failure with a success on the same query, which needs no model to read them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from avatar_engine.agents.comparators import mistakes
from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.comparators.lessons import Lesson, lessons
from avatar_engine.agents.comparators.mistakes import Group, Twin
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.optimizer.advisor import Edit
from avatar_engine.optimizer.comparator import Comparator, Epoch

CONTRAST = "contrast"

Mend = Callable[[Epoch, Sequence[Group], Mapping[str, str]], list[Twin]]
WithDemos = Callable[[Epoch, Proposal], Proposal]

_AT_ONCE = 4
_ALONE = 2
_GROUPS_NAMED = 3


class Analysis(NamedTuple):
    """Of one epoch's failures."""

    groups: list[Group]
    twins: list[Twin]
    lessons: list[Lesson]

    def summary(self) -> list[str]:
        mended = [twin.mistake.example.id for twin in self.twins]
        return [
            f"{group} {count} of them could be mended."
            if (count := sum(id in mended for id in group.ids))
            else str(group)
            for group in self.groups[:_GROUPS_NAMED]
        ]


class Contrast:
    """Without `mend`, it has no twins, and goes by counts. `with_demos` adds a set of demos."""

    def __init__(
        self, editor: Editor, mend: Mend | None = None, with_demos: WithDemos | None = None
    ) -> None:
        self._editor, self._mend, self._with_demos = editor, mend, with_demos
        self._analysed: tuple[Epoch, Analysis] | None = None

    def analysis(self, epoch: Epoch) -> Analysis:
        if self._analysed is None or self._analysed[0] is not epoch:
            self._analysed = epoch, self._analyse(epoch)
        return self._analysed[1]

    def proven(
        self, epoch: Epoch, meanwhile: Comparator | None = None
    ) -> Iterator[Proposal | Policy]:
        """The rules that twins bear out, with demos that show them. Then what is proposed
        `meanwhile`, and then each of the two parts alone."""
        found = self._from_twins(epoch)
        yield from found[:1]
        yield from meanwhile(epoch) if meanwhile else ()
        yield from found[1:]

    def _from_twins(self, epoch: Epoch) -> list[Proposal]:
        if not self.analysis(epoch).twins:
            return []
        rules = self._proposal(epoch, [x for x in self._untried(epoch) if x.mended][:_AT_ONCE])
        parts = [rules]
        if self._with_demos:
            demos = self._with_demos(epoch, self._proposal(epoch, []))
            parts = [self._with_demos(epoch, rules), demos, rules]
        distinct = {part.policy: part for part in parts if not part.policy.same_as(epoch.policy)}
        return list(distinct.values())

    def counted(self, epoch: Epoch) -> Iterator[Proposal]:
        """The other rules: together, and then alone, those for the most failures first."""
        found = [lesson for lesson in self._untried(epoch) if not lesson.mended]
        sets = [found[:_AT_ONCE]] if len(found) > 1 else []
        for chosen in (*sets, *([lesson] for lesson in found[:_ALONE])):
            if not (proposal := self._proposal(epoch, chosen)).policy.same_as(epoch.policy):
                yield proposal

    def _analyse(self, epoch: Epoch) -> Analysis:
        descriptions = self._editor.descriptions(epoch)
        groups = mistakes.groups(epoch.negatives, descriptions)
        found, twins = lessons(epoch.cases, groups, (), descriptions), []
        if self._mend:
            hints = {id: x.text for x in reversed(found) if x.tool for id in x.ids}
            twins = self._mend(epoch, groups, hints)
            found = lessons(epoch.cases, groups, twins, descriptions)
        return Analysis(groups, twins, found)

    def _untried(self, epoch: Epoch) -> list[Lesson]:
        taken = epoch.memory.failed() | self._editor.said(epoch.policy)
        written = " ".join(self._editor.texts(epoch.policy).values())
        found = self.analysis(epoch).lessons
        return [x for x in found if x.rule.id not in taken and x.text not in written]

    def _proposal(self, epoch: Epoch, chosen: Sequence[Lesson]) -> Proposal:
        """What is learned about a tool goes into its description, if that can be changed."""
        editor, analysis, edits, rules = self._editor, self.analysis(epoch), [], []
        for lesson in chosen:
            name = editor.text_describing(epoch.policy, lesson.tool) if lesson.tool else None
            if name and name not in editor.guard.locks.names:
                edits.append(Edit(old="", new=lesson.text, text=name))
            else:
                rules.append(lesson.rule)
        diagnosis = " ".join(analysis.summary())
        proposal = editor(epoch, diagnosis, CONTRAST, rules, edits=edits)
        targets = [lesson.ids for lesson in chosen] or [group.ids for group in analysis.groups[:1]]
        return replace(proposal, targets=tuple(targets))
