"""Turning edits of a prompt into a proposal that copies no example and keeps to the size limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from avatar_engine.agents.components import TOOL_NOTES, ToolNote
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.optimizer.guards import Guard
from avatar_engine.retrieval.components import advice_in
from avatar_engine.tools.tool import Tool


@dataclass(frozen=True)
class Editor:
    """It leaves out the edits that the guard would refuse. An edit is taken whole or not at all."""

    tools: Mapping[str, Tool]
    guard: Guard

    def __call__(
        self,
        policy: Policy,
        diagnosis: str,
        origin: str,
        add: Sequence[Rule] = (),
        remove: Sequence[str] = (),
        describe: Mapping[str, str] | None = None,
        notes: Sequence[str] = (),
    ) -> Proposal:
        """A rule to remove is given by its id or its text."""
        said, added = list(notes), []
        gone = {key for name in remove for key in (name.strip("[] "), Rule.saying(name).id)}
        removed = tuple(rule for rule in advice_in(policy) if rule.id in gone)
        if len(removed) < len(set(remove)):
            said.append("Some ids to remove were not those of rules.")
        draft = policy.but(playbook=tuple(r for r in policy.playbook if r not in removed) or None)

        def take(changed: Policy, rule: Rule, written: str) -> Policy:
            if problem := self.guard.leak(written) or self.guard.oversize(changed):
                said.append(f'Refused "{shorten(rule.text, 120)}": {problem}.')
                return draft
            added.append(rule)
            return changed

        for name, written in (describe or {}).items():
            if name not in self.tools:
                said.append(f"There is no tool {shorten(name, 60)!r} to describe.")
            elif written.strip() and written != self.description(draft, name):
                others = [note for note in draft[TOOL_NOTES] if note.name != name]
                changed = draft.but(tools=(*others, ToolNote(name=name, description=written)))
                draft = take(changed, Rule.saying(f"Describe `{name}` as: {written}"), written)
        for rule in add:
            if rule.text and rule.id not in {other.id for other in draft.playbook}:
                draft = take(draft.but(playbook=(*draft.playbook, rule)), rule, rule.text)
        return Proposal(
            policy=draft,
            diagnosis=diagnosis,
            added=tuple(added),
            removed=removed,
            origin=origin,
            notes=tuple(said),
        )

    def description(self, policy: Policy, name: str) -> str:
        notes = (note.description for note in policy[TOOL_NOTES] if note.name == name)
        return next(notes, self.tools[name].description)
