"""The valid actions on a knowledge base, for a small model to pick among."""

from collections.abc import Collection
from itertools import combinations

import numpy as np

from avatar_engine.agents.episode import Episode
from avatar_engine.core.memo import MB, memoized, text_bytes
from avatar_engine.models.prompts import compact_call
from avatar_engine.retrieval.tools.kb_tools import Browser

_MOST_NAMED = 8


class Moves:
    """Follow a relation that leads somewhere, from an entity that the query names or from a result;
    look up such an entity; search for the query; or answer with a result, or with what two share.

    They come from the query and the graph alone. A call is offered once.
    """

    def __init__(self, browser: Browser, tools: Collection[str]) -> None:
        self._browser, self._kb, self._tools = browser, browser.kb, tools
        self.named = memoized(self._named, 8 * MB, text_bytes)
        self._relations = memoized(self._relations_of, 32 * MB, text_bytes)

    def __call__(self, episode: Episode) -> tuple[str, ...]:
        sets = {label: set(nodes) for label, nodes in episode.sets.items()}
        answers = [f"Answer: {label}" for label in sets]
        answers += [
            f"Answer: {a} & {b}"
            for a, b in combinations(sets, 2)
            if 0 < len(sets[a] & sets[b]) < min(len(sets[a]), len(sets[b]))
        ]
        made = {compact_call(step.tool, *step.arguments.values()) for step in episode.steps}
        calls = [] if episode.last_chance else [c for c in self._calls(episode) if c not in made]
        return tuple((episode.nudge and calls) or [*calls, *answers] or ["Answer:"])

    def name(self, node: str) -> str:
        """What a call says for a node: its name if the tools know it by that, or else its id."""
        label = self._kb.nodes.label(self._kb.nodes.position(node))
        return label if node in self._browser.resolve(label) else node

    def _calls(self, episode: Episode) -> list[str]:
        named = self.named(episode.query)
        starts = {name: tuple(self._browser.resolve(name)) for name in named} | episode.sets
        calls: dict[str, list[tuple[str, ...]]] = {"search": [(episode.query,)]}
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
