"""A small model as the comparator: it is asked about one group of failures at a time, briefly."""

from collections.abc import Iterator
from dataclasses import replace

from avatar_engine.agents.comparators.contrast import Contrast
from avatar_engine.agents.comparators.editor import Editor
from avatar_engine.agents.comparators.mistakes import Group
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Proposal
from avatar_engine.models.prompts import render
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.optimizer.trial import outline
from avatar_engine.retrieval.components import advice_in

_GROUPS = 3
_LESSONS = _REFUSED = 3
_LAYOUTS = ((3, 300), (1, 100))
"""The cases, and the characters of a query, from most to least."""


class GroupComparator:
    def __init__(self, editor: Editor, advisor: Advisor, contrast: Contrast) -> None:
        self._editor, self._advisor, self._contrast = editor, advisor, contrast

    def __call__(self, epoch: Epoch) -> Iterator[Proposal]:
        for group in self._contrast.analysis(epoch).groups[:_GROUPS]:
            advice = self._advisor(epoch.number, self._prompts(epoch, group))
            proposal = self._editor(
                epoch,
                f"{group} {advice.diagnosis}",
                "model",
                add=[Rule.saying(written) for written in advice.add[:1]],
                notes=[f"No edit: {advice.problem}"] if advice.problem else [],
            )
            yield replace(proposal, targets=(group.ids,))

    def _prompts(self, epoch: Epoch, group: Group) -> Iterator[str]:
        """The failures that have twins come first."""
        analysis, editor, policy = self._contrast.analysis(epoch), self._editor, epoch.policy
        twins = {twin.mistake.example.id: twin.trajectory for twin in analysis.twins}
        cases = [(mistake, twins.get(mistake.example.id)) for mistake in group.mistakes]
        cases.sort(key=lambda case: case[1] is None)
        texts, tools = editor.texts(policy), editor.descriptions(epoch)
        describing = {editor.text_describing(policy, tool): tool for tool in tools}
        prompt = [text for name, text in texts.items() if name not in describing]
        failed = (each for each in epoch.memory.comparisons if not each.verdict.accepted)
        refused = [rule.text for each in failed if each.origin == "model" for rule in each.added]
        for count, max_chars in _LAYOUTS:
            yield render(
                __file__,
                "group",
                prompt="\n".join([*prompt, *(rule.text for rule in advice_in(policy))]),
                description=texts.get(editor.text_describing(policy, group.tool) or ""),
                group=group,
                lessons=[x for x in analysis.lessons if set(x.ids) & set(group.ids)][:_LESSONS],
                cases=cases[:count],
                outline=outline,
                refused=refused[-_REFUSED:],
                max_chars=max_chars,
            )
