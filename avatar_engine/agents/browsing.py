"""Hooks for an agent on a knowledge base: results' labels, constrained moves and ranked ids."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from avatar_engine.agents.hook import Hook
from avatar_engine.agents.loop import Episode
from avatar_engine.core.example import UNRANKED
from avatar_engine.core.memo import MB, memoized, text_bytes
from avatar_engine.core.messages import ToolCall, ToolResult
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.chat import Request
from avatar_engine.models.prompts import compact_call
from avatar_engine.retrieval.tools.kb_tools import Browser
from avatar_engine.tools.tool import Result

NodeSets = Mapping[str, tuple[str, ...]]
"""The nodes that each result found, by its label."""

_MOST_NAMED = 8


@dataclass
class ResultLabels(Hook):
    """Names each result that found nodes, as #1, #2 and so on, for `follow` and for the answer."""

    sets: NodeSets = field(default_factory=dict)

    def before_call(self, episode: Episode, call: ToolCall) -> ToolCall:
        given = call.arguments.get("nodes")
        if (
            call.name != "follow"
            or episode.tools["follow"].own
            or not isinstance(given, str | list)
        ):
            return call
        names = map(str, [given] if isinstance(given, str) else given)
        nodes = [node for name in names for node in self.sets.get(name, [name])]
        return replace(call, arguments={**call.arguments, "nodes": nodes})

    def after_call(
        self, episode: Episode, call: ToolCall, output: Result, result: ToolResult
    ) -> ToolResult:
        if not output.ids:
            return result
        label = f"#{len(self.sets) + 1}"
        self.sets = {**self.sets, label: output.ids}
        return replace(result, text=f"{label}\n{result.text}")


def _sets_of(episode: Episode) -> NodeSets:
    return next((hook.sets for hook in episode.hooks if isinstance(hook, ResultLabels)), {})


class ConstrainedMoves(Hook):
    """Gives a small model the valid replies to pick among. A call is offered once.

    It may follow a relation that leads somewhere, from an entity that the query names or from a
    result; look up such an entity; search for the query; or answer with a result, or with what two
    share. The choices come from the query and the graph alone.
    """

    def __init__(self, browser: Browser, tools: Collection[str]) -> None:
        self._browser, self._kb, self._tools = browser, browser.kb, tools
        self.named = memoized(self._named, 8 * MB, text_bytes)
        self._relations = memoized(self._relations_of, 32 * MB, text_bytes)

    def before_model(self, episode: Episode, request: Request) -> Request:
        found = _sets_of(episode)
        sets = {label: set(nodes) for label, nodes in found.items()}
        answers = [f"Answer: {label}" for label in sets]
        answers += [
            f"Answer: {a} & {b}"
            for a, b in combinations(sets, 2)
            if 0 < len(sets[a] & sets[b]) < min(len(sets[a]), len(sets[b]))
        ]
        earlier = (call for message in episode.messages for call in message.calls)
        made = {compact_call(call.name, *call.arguments.values()) for call in earlier}
        calls = [] if episode.last_chance else self._calls(episode.example.prompt, found)
        choices = [*(call for call in calls if call not in made), *answers]
        return replace(request, choices=tuple(choices) or ("Answer:",))

    def name(self, node: str) -> str:
        """What a call says for a node: its name if the tools know it by that, or else its id."""
        label = self._kb.nodes.label(self._kb.nodes.position(node))
        return label if node in self._browser.resolve(label) else node

    def _calls(self, query: str, sets: NodeSets) -> list[str]:
        named = self.named(query)
        starts = {**{name: tuple(self._browser.resolve(name)) for name in named}, **sets}
        calls: dict[str, list[tuple[str, ...]]] = {"search": [(query,)]}
        calls["lookup"] = [(name,) for name in named]
        if "follow" in self._tools:
            calls["follow"] = [(s, r) for s, ids in starts.items() for r in self._relations(ids)]
        return [compact_call(t, *given) for t in calls if t in self._tools for given in calls[t]]

    def _named(self, query: str) -> list[str]:
        mentions = sorted(self._kb.linker.link(query), key=lambda mention: -mention.strength)
        names = (self.name(self._kb.nodes.ids[node]) for m in mentions for node in m.nodes)
        return list(dict.fromkeys(names))[:_MOST_NAMED]

    def _relations_of(self, nodes: tuple[str, ...]) -> list[str]:
        graph = self._kb.graph
        _, labels, _ = graph.exits(graph.sets([*map(self._kb.nodes.position, nodes)]))
        return list(dict.fromkeys(graph.hops[label].name for label in np.unique(labels)))


@dataclass
class RankedIds(Hook):
    """Reads the nodes that the answer names, by label, id or name, as the trajectory's ids."""

    browser: Browser

    def finish(self, episode: Episode, trajectory: Trajectory) -> Trajectory:
        nodes, example, sets = self.browser.kb.nodes, episode.example, _sets_of(episode)
        named = (
            node
            for part in re.split(r"[;\n]", trajectory.answer)
            for node in self._named(sets, part) or self._named_loosely(sets, part)
        )
        ids = [node for node in dict.fromkeys(named) if nodes.is_candidate(nodes.position(node))]
        ids = [node for node in ids if node not in example.excluded_ids]
        places = {node: rank for rank, node in enumerate(ids, 1)}
        ranks, grades = example.graded(
            [places.get(node, UNRANKED + n) for n, node in enumerate(example.answer_ids)]
        )
        answer = nodes.label(nodes.position(ids[0])) if ids else trajectory.answer
        return replace(trajectory, ids=tuple(ids), answer=answer, ranks=ranks, grades=grades)

    def _named(self, sets: NodeSets, part: str) -> Sequence[str]:
        first, *others = (sets.get(label.strip(), ()) for label in part.split("&"))
        if first and others:
            shared = set(first).intersection(*others)
            return [node for node in first if node in shared]
        return sets.get(part.strip(" \"'`*[].")) or self.browser.resolve(part.strip())

    def _named_loosely(self, sets: NodeSets, part: str) -> list[str]:
        kb, pieces = self.browser.kb, re.findall(r"#\d+|(?<=\[)[^\[\]]+(?=\])", part)
        found = [node for piece in pieces or part.split(",") for node in self._named(sets, piece)]
        linked = (node for mention in kb.linker.link(part) for node in mention.nodes)
        return found or [kb.nodes.ids[position] for position in linked]
