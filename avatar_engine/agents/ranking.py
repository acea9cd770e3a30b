"""Reading the nodes that an agent's answer names."""

import re
from collections.abc import Sequence
from dataclasses import replace

from avatar_engine.agents.episode import Episode
from avatar_engine.core.example import UNRANKED, Example
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.retrieval.tools.kb_tools import Browser


def ranked(
    browser: Browser, done: Trajectory, episode: Episode, example: Example, k: int
) -> Trajectory:
    def named(part: str) -> Sequence[str]:
        first, *others = (episode.sets.get(label.strip(), ()) for label in part.split("&"))
        if first and others:
            shared = set(first).intersection(*others)
            return [node for node in first if node in shared]
        return episode.sets.get(part.strip(" \"'`*[].")) or browser.resolve(part.strip())

    def loosely(part: str) -> list[str]:
        pieces = re.findall(r"#\d+|(?<=\[)[^\[\]]+(?=\])", part)
        found = [node for piece in pieces or part.split(",") for node in named(piece)]
        linked = (node for m in browser.kb.linker.link(part) for node in m.nodes)
        return found or [nodes.ids[position] for position in linked]

    nodes, parts = browser.kb.nodes, re.split(r"[;\n]", done.answer)
    ids = list(dict.fromkeys(node for part in parts for node in named(part) or loosely(part)))
    ids = [node for node in ids if nodes.is_candidate(nodes.position(node))]
    ids = [node for node in ids if node not in example.excluded_ids]
    places = {node: rank for rank, node in enumerate(ids, 1)}
    ranks, grades = example.graded(
        [places.get(node, UNRANKED + n) for n, node in enumerate(example.answer_ids)]
    )
    return replace(
        done,
        ids=tuple(ids[:k]),
        answer=nodes.label(nodes.position(ids[0])) if ids else done.answer,
        ranks=ranks,
        grades=grades,
    )
