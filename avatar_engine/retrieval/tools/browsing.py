"""An agent's primitives over a knowledge base: search, look up, follow a relation."""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core.errors import InputError
from avatar_engine.core.metrics import top
from avatar_engine.core.tokens import shorten
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.scoring import RetrievalTools
from avatar_engine.tools.tool import Result

_MOST_SHOWN = 20
_NEIGHBOURS_SHOWN = 5
_CHARACTERS = 3000
_BRIEFLY_SHOWN = 2
_NAME = 80
_COMPARED = 100


class Browser:
    """The docstrings of the three tools are what the model reads.

    If `brief`, results give only a few names: enough for a model that uses them by their labels.
    """

    def __init__(self, kb: KnowledgeBase, brief: bool = False) -> None:
        self.kb, self._nodes, self._tools, self._brief = kb, kb.nodes, RetrievalTools(kb), brief

    def search(self, query: str, k: int = 5) -> Result:
        """Find the k entries of the knowledge base that best match a text."""
        scores = self._tools.match([query], "bm25")[0]
        scores /= max(scores.max(), 1e-9)
        if self.kb.vectors is not None:
            if (among := self._tools.near(query, _COMPARED)) is not None:
                among = np.union1d(among, top(scores, _COMPARED))
            where = slice(None) if among is None else among
            scores[where] += self._tools.match([query], "vector", among=among)[0]
        best = top(scores, max(1, min(k, _MOST_SHOWN)))
        return self._listing([self._nodes.ids[p] for p in best if scores[p] > 0])

    def lookup(self, node: str) -> Result:
        """Read one entry, by its id or name, with its relations to others."""
        found = self._need(node)[0]
        if self._brief:
            relations = ", ".join(self._tools.get_relation_dict(found))
            return Result(shorten(f"{self._label(found)}: {relations}", _NAME), ids=(found,))
        lines = [self._line(found, _CHARACTERS)]
        for relation, others in self._tools.get_relation_dict(found).items():
            names = [self._label(other) for other in others[:_NEIGHBOURS_SHOWN]]
            more = len(others) - len(names)
            lines.append(f"{relation}: {'; '.join(names)}" + f" and {more} more" * bool(more))
        return Result("\n".join(lines), ids=(found,))

    def follow(self, nodes: list[str] | str, relation: str) -> Result:
        """List what a relation leads to from entries, given by id, name or a result's label such
        as "#1". To go backwards, write "inverse " before the relation."""
        names = [nodes] if isinstance(nodes, str) else nodes
        starts = [node for name in names for node in self._need(name)]
        if reached := self._tools.follow_path(starts, [relation]):
            return self._listing(reached)
        have = dict.fromkeys(r for s in starts[:5] for r in self._tools.get_relation_dict(s))
        return Result(f"Nothing found. These have the relations: {', '.join(have) or 'none'}.")

    def resolve(self, name: str) -> list[str]:
        """The nodes that have this id, name or alias."""
        for candidate in (name, name.strip(" \t\"'`*[].")):
            if candidate in self._nodes:
                return [candidate]
        return [self._nodes.ids[node] for node in self.kb.linker.called(name)]

    def _need(self, name: str) -> list[str]:
        if found := self.resolve(name):
            return found
        raise InputError(f"no entry has the id or name {name!r}. Use search to find it.")

    def _listing(self, ids: Sequence[str]) -> Result:
        if self._brief:
            shown = ids[:_BRIEFLY_SHOWN]
            lines = [shorten(self._label(node), _NAME) for node in shown]
        else:
            shown = ids[:_MOST_SHOWN]
            lines = [self._line(node, _CHARACTERS // len(shown)) for node in shown]
        if more := len(ids) - len(shown):
            lines.append(f"and {more} more")
        return Result("\n".join(lines) or "Nothing found.", ids=tuple(ids))

    def _line(self, node: str, characters: int) -> str:
        kind = f" ({self._tools.get_node_type_by_id(node)})" * (len(self._nodes.type_names) > 1)
        content = " ".join(self._tools.get_text_info(node).split())
        return f"[{node}]{kind} {shorten(content, characters)}"

    def _label(self, node: str) -> str:
        return self._nodes.label(self._nodes.position(node))
