"""Turning what a comparator asks for into a proposal: rules, edits and tool descriptions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from avatar_engine.agents.comparators import blame
from avatar_engine.agents.components import TOOL_NOTES, ToolNote
from avatar_engine.agents.texts import INSTRUCTIONS
from avatar_engine.core import passages
from avatar_engine.core.errors import suggest
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import SOURCES, TEXTS, Policy, Proposal
from avatar_engine.core.tokens import shorten
from avatar_engine.optimizer.advisor import Edit
from avatar_engine.optimizer.comparator import Epoch
from avatar_engine.optimizer.guards import Guard
from avatar_engine.retrieval.components import advice_in
from avatar_engine.tools.tool import Tool


class Passage(NamedTuple):
    """A sentence and the name of the text that has it; or a rule of the playbook, with none."""

    source: str
    words: str


@dataclass
class _Draft:
    """A policy on its way to a proposal. An edit is taken whole, or left out with a note."""

    policy: Policy
    guard: Guard
    notes: list[str]
    added: list[Rule] = field(default_factory=list)
    removed: list[Rule] = field(default_factory=list)

    def take(self, changed: Policy, new: Rule | None, old: Rule | None = None) -> None:
        if problem := self.guard.check(changed, self.policy):
            what = new or old
            self.notes.append(f'Refused "{shorten(what.text if what else "", 120)}": {problem}.')
        elif not changed.same_as(self.policy):
            self.policy = changed
            self.added += filter(None, [new])
            self.removed += filter(None, [old])


class Editor:
    """For the built-in agent. Its texts are its `instructions` and its tools' descriptions, and
    its rules are a list of their own."""

    has_playbook = True

    def __init__(self, tools: Mapping[str, Tool], guard: Guard) -> None:
        self.tools, self.guard = tools, guard

    def __call__(
        self,
        epoch: Epoch,
        diagnosis: str,
        origin: str,
        add: Sequence[Rule] = (),
        remove: Sequence[str] = (),
        describe: Mapping[str, str] | None = None,
        edits: Sequence[Edit] = (),
        notes: Sequence[str] = (),
        rewrite: Mapping[str, str] | None = None,
    ) -> Proposal:
        """What to `remove` is a rule's id or its words, or a passage of a text."""
        draft = _Draft(epoch.policy, self.guard, list(notes))
        for name, written in (rewrite or {}).items():
            self._rewrite(draft, name, written)
        for name in dict.fromkeys(remove):
            self._remove(draft, name)
        for edit in edits:
            self._edit(draft, edit)
        for name, written in (describe or {}).items():
            self._describe(draft, name, written)
        for rule in add:
            if rule.text and rule.id not in self.said(draft.policy):
                draft.take(self.with_rule(draft.policy, rule, epoch), rule)
        # What the user wrote may matter where no query shows it, so it must go for a better reason.
        learned = {Rule.saying(each.words).id for each in self.learned(epoch)}
        return Proposal(
            policy=draft.policy,
            diagnosis=diagnosis,
            added=tuple(draft.added),
            removed=tuple(draft.removed),
            origin=origin,
            notes=tuple(draft.notes),
            drops_originals=any(Rule.saying(old.text).id not in learned for old in draft.removed),
        )

    # What differs between agents

    def texts(self, policy: Policy) -> dict[str, str]:
        return built_in_texts(self.tools, policy)

    def descriptions(self, epoch: Epoch) -> dict[str, str]:
        """Of the tools, as the agent's author wrote them."""
        return {name: tool.description for name, tool in self.tools.items()}

    def tools_shown(self, epoch: Epoch) -> list[tuple[str, Any, str]]:
        """Each tool's name, parameters and description, for a model to read."""
        texts = self.texts(epoch.policy)
        return [(name, _parameters(tool), texts[name]) for name, tool in self.tools.items()]

    def text_describing(self, policy: Policy, tool: str) -> str | None:
        return tool if tool in self.tools else None

    def said(self, policy: Policy) -> set[str]:
        """The ids of the rules that it has."""
        return {rule.id for rule in policy.playbook}

    def learned(self, epoch: Epoch) -> list[Passage]:
        """What the search has added."""
        return [Passage("", rule.text) for rule in advice_in(epoch.policy)]

    def with_text(self, policy: Policy, name: str, text: str) -> Policy:
        if name not in self.tools:
            return policy.but(instructions=text or None)
        others = [note for note in policy[TOOL_NOTES] if note.name != name]
        return (
            policy.but(tools=(*others, ToolNote(name=name, description=text))) if text else policy
        )

    def with_rule(self, policy: Policy, rule: Rule, epoch: Epoch) -> Policy:
        return policy.but(playbook=(*policy.playbook, rule))

    # Each kind of change

    def without(self, policy: Policy, passage: Passage) -> Policy:
        if not passage.source:
            kept = tuple(rule for rule in policy.playbook if rule.text != passage.words)
            return policy.but(playbook=kept or None)
        shorter = passages.replaced(self.texts(policy)[passage.source], passage.words, "")
        return self.with_text(policy, passage.source, shorter)

    def _remove(self, draft: _Draft, name: str) -> None:
        ids = (name.strip("[] "), Rule.saying(name).id)
        if rule := next((rule for rule in advice_in(draft.policy) if rule.id in ids), None):
            draft.take(self.without(draft.policy, Passage("", rule.text)), None, rule)
        elif " " in name.strip() and self._having(draft.policy, name):
            self._edit(draft, Edit(old=name, new=""))
        elif (note := "Some ids to remove were not those of rules.") not in draft.notes:
            draft.notes.append(note)

    def _edit(self, draft: _Draft, edit: Edit) -> None:
        texts, old = self.texts(draft.policy), shorten(edit.old, 80)
        new = Rule.saying(edit.new) if edit.new.strip() else None
        names = [n for n in self._having(draft.policy, edit.old) if edit.text in (None, n)]
        rules = [rule for rule in advice_in(draft.policy) if passages.occurs(edit.old, rule.text)]
        if rules and not names and edit.text in (None, INSTRUCTIONS):
            reworded = Rule.saying(passages.replaced(rules[0].text, edit.old, edit.new))
            rest = self.without(draft.policy, Passage("", rules[0].text))
            changed = rest.with_rule(reworded.text) if reworded.text else rest
            draft.take(changed, reworded if reworded.text else None, rules[0])
        elif edit.text is not None and edit.text not in texts:
            unknown = shorten(edit.text, 60)
            draft.notes.append(f"There is no text {unknown!r}.{suggest(unknown, texts)}")
        elif edit.text is not None and new and not edit.old.strip():
            longer = passages.appended(texts[edit.text], edit.new.strip())
            draft.take(self.with_text(draft.policy, edit.text, longer), new)
        elif not names:
            draft.notes.append(f'"{old}" is not in {edit.text or "any text"}. Quote it exactly.')
        elif len(names) > 1:
            draft.notes.append(f'"{old}" is in {" and ".join(names)}. Name one under "text".')
        else:
            written = passages.replaced(texts[names[0]], edit.old, edit.new)
            draft.take(self.with_text(draft.policy, names[0], written), new, Rule.saying(edit.old))

    def _rewrite(self, draft: _Draft, name: str, written: str) -> None:
        if name not in (texts := self.texts(draft.policy)):
            unknown = shorten(name, 60)
            draft.notes.append(f"There is no text {unknown!r}.{suggest(unknown, texts)}")
        elif written.strip():
            changed = self.with_text(draft.policy, name, written)
            draft.take(changed, Rule.saying(written), Rule.saying(texts[name]))

    def _describe(self, draft: _Draft, tool: str, written: str) -> None:
        if (name := self.text_describing(draft.policy, tool)) is None:
            draft.notes.append(f"There is no tool {shorten(tool, 60)!r} to describe.")
        elif written.strip() and written != self.texts(draft.policy)[name]:
            rule = Rule.saying(f"Describe `{tool}` as: {written}")
            draft.take(self.with_text(draft.policy, name, written), rule)

    def _having(self, policy: Policy, passage: str) -> list[str]:
        return [name for name, text in self.texts(policy).items() if passages.occurs(passage, text)]


class TextsEditor(Editor):
    """For a user's own agent. A rule becomes a line of the text that the failing steps read."""

    has_playbook = False

    def __init__(self, guard: Guard) -> None:
        super().__init__({}, guard)

    def texts(self, policy: Policy) -> dict[str, str]:
        return dict(policy[TEXTS])

    def descriptions(self, epoch: Epoch) -> dict[str, str]:
        return blame.tools_called(epoch)

    def tools_shown(self, epoch: Epoch) -> list[tuple[str, Any, str]]:
        return []

    def text_describing(self, policy: Policy, tool: str) -> str | None:
        return next((s.name for s in policy[SOURCES] if s.tool == tool), None)

    def said(self, policy: Policy) -> set[str]:
        texts = policy[TEXTS].values()
        parts = (p for text in texts for p in (*text.splitlines(), *passages.sentences(text)))
        return {Rule.saying(part.lstrip("-*• \t")).id for part in parts}

    def learned(self, epoch: Epoch) -> list[Passage]:
        """What was added and replaced nothing. An edit may carry on what the user meant."""
        accepted = (each for each in epoch.memory.comparisons if each.verdict.accepted)
        added = (rule.text for each in accepted if not each.removed for rule in each.added)
        return [
            Passage(name, words) for words in added for name in self._having(epoch.policy, words)
        ]

    def with_text(self, policy: Policy, name: str, text: str) -> Policy:
        return policy.but(texts=policy[TEXTS] | {name: text})

    def with_rule(self, policy: Policy, rule: Rule, epoch: Epoch) -> Policy:
        name = blame.text_for(rule, epoch, self.guard.locks.names)
        return self.with_text(policy, name, passages.appended(policy[TEXTS][name], rule.text))


def built_in_texts(tools: Mapping[str, Tool], policy: Policy) -> dict[str, str]:
    described = {name: tool.description for name, tool in tools.items()}
    notes = {note.name: note.description for note in policy[TOOL_NOTES] if note.name in tools}
    return ({INSTRUCTIONS: policy.instructions} if policy.instructions else {}) | described | notes


def _parameters(tool: Tool) -> dict[str, object]:
    return tool.parameters["properties"] | {
        k: v for k, v in tool.parameters.items() if k == "$defs"
    }
