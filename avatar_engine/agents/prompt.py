"""What a policy says to the model: the system prompt, with demos chosen for the query."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from math import log, sqrt

from avatar_engine.agents.components import DEMOS, DEMOS_AS_TURNS, SHOTS, TOOL_NOTES, Demo
from avatar_engine.core import answers, matching, text, tokens
from avatar_engine.core.messages import Message, ToolResult, parse_call
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.queries import same_query
from avatar_engine.data.task import Task
from avatar_engine.models.prompts import render
from avatar_engine.retrieval.components import ANSWERED, ENCODER, PROGRAM, SHORTLIST, advice_in

DEMO_CHARACTERS = 1200
"""A demo's query is shortened to this."""
NOT_PROSE = [
    component.name
    for component in (DEMOS, TOOL_NOTES, ADAPTER, PROGRAM, SHORTLIST, ANSWERED, ENCODER)
]
_MOST_NAMED = 40


def first_policy(
    task: Task, *, tools: bool = False, passages: bool = False, constrained: bool = False
) -> Policy:
    """The task's own words, and the form of answer that its metric needs.

    The model is told if it has `tools`, or is to answer from `passages`.
    """
    kb = task.kb
    types = kb.nodes.type_names if kb else []
    relations = (
        list(dict.fromkeys(h.relation for h in kb.graph.hops)) if kb and kb.edge_count else []
    )
    labels = answers.labels(task.train)
    objects = [matching.fields(e.answer) for e in task.train if e.answer and e.answer[0] == "{"]
    instructions = render(
        __file__,
        "first",
        task=task,
        passages=passages,
        constrained=constrained,
        tools=tools,
        types=types if len(types) <= _MOST_NAMED else [],
        relations=relations if len(relations) <= _MOST_NAMED else [],
        keys=list(dict.fromkeys(key for found in objects for key in found or ())),
        labels=labels if len(labels) > 1 and isinstance(task.metric, str) else [],
    )
    return Policy(instructions=instructions or None)


def size(policy: Policy) -> int:
    """The estimated tokens of its longest system prompt, and of its tool descriptions."""
    longest = sorted(policy[DEMOS], key=lambda demo: -len(demo.model_dump_json()))
    described = "".join(note.description for note in policy[TOOL_NOTES])
    return tokens.estimate(_render(policy, longest[: policy[SHOTS]]) + described)


def announcement(tool: str) -> str:
    """What comes before a demo's call. After bare calls, a small model often skips its tool."""
    return f"I will call `{tool}`."


class Prompter:
    """Demos are chosen by the rare words that they share with the query, which needs no model."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.bare = policy, _render(policy, ())
        self._terms = [set(text.terms(demo.query)) for demo in policy[DEMOS]]
        self._queries = [same_query(demo.query) for demo in policy[DEMOS]]
        counts = Counter(term for terms in self._terms for term in terms)
        self._rarity = {term: log(1 + len(self._terms) / n) for term, n in counts.items()}

    def __call__(self, query: str) -> str:
        """The system prompt, with the demos in it."""
        return _render(self._policy, self.demos(query)) if self._policy[DEMOS] else self.bare

    def turns(self, query: str, tools: Collection[str] | None = None) -> list[Message]:
        """The demos as a conversation, in which each answer has the form that is asked for.

        Given the `tools` that are offered, it leaves out the demos that call another.
        """
        demos = self.demos(query)
        demos = [d for d in demos if tools is None or all(s.tool in tools for s in d.steps)]
        mark, messages = "Answer: " if answers.asks_for_mark(self.bare) else "", list[Message]()
        for number, demo in enumerate(demos):
            messages.append(Message("user", demo.query))
            for place, step in enumerate(demo.steps):
                call = parse_call(step.tool, step.arguments, f"demo{number:03}{place:02}")
                result = ToolResult(step.observation, call.id)
                opening = f"{announcement(step.tool)}\n"
                messages += [Message("assistant", [opening, call]), Message("tool", result)]
            messages.append(Message("assistant", mark + demo.answer))
        return messages

    def demos(self, query: str) -> list[Demo]:
        """A query is never shown its own demo. The nearest comes last.

        A set of turns that is shown whole keeps its order, so that servers can cache the prompt.
        """
        policy, pool = self._policy, self._policy[DEMOS]
        asked, own = set(text.terms(query)), same_query(tokens.shorten(query, DEMO_CHARACTERS))
        nearness = {
            n: sum(self._rarity[term] for term in sorted(asked & terms)) / sqrt(1 + len(terms))
            for n, terms in enumerate(self._terms)
            if self._queries[n] != own
        }
        if policy[DEMOS_AS_TURNS] and policy[SHOTS] >= len(pool):
            return [pool[n] for n in nearness]
        nearest = sorted(nearness, key=lambda n: -nearness[n])[: policy[SHOTS]]
        return [pool[n] for n in reversed(nearest)]


prompter = lru_cache(maxsize=8)(Prompter)


def _render(policy: Policy, demos: Sequence[Demo]) -> str:
    return render(
        __file__, "system", instructions=policy.instructions, rules=advice_in(policy), demos=demos
    )
