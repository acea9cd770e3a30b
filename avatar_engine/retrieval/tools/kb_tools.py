"""Tools over a knowledge base that need no language model.

`RetrievalTools` has AvaTaR's tools and more, for programs and code. `Browser` has an agent's three
primitives: search, look up, and follow a relation. Models read the tools' docstrings and
signatures.
"""

from collections.abc import Sequence

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.metrics import top
from avatar_engine.core.tokens import shorten
from avatar_engine.models.embedding import unit
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.vectors import Vectors
from avatar_engine.retrieval.signals import WHOLE
from avatar_engine.tools.tool import Result

_DEBUG_CHARACTERS = 1024

_MAX_SHOWN = 20
_NEIGHBOURS_SHOWN = 5
_MAX_RESULT_CHARS = 3000
_BRIEFLY_SHOWN = 2
_MAX_NAME_CHARS = 80
_FUSED_CANDIDATES = 100
_DESCRIPTION_WORDS = 5


class RetrievalTools:
    """Nodes go in and come out as ids. A relation followed backwards is "inverse RELATION"."""

    def __init__(self, kb: KnowledgeBase) -> None:
        self._kb, self._nodes = kb, kb.nodes
        self.debug_log = ""

    @property
    def vectors(self) -> Vectors:
        if self._kb.vectors is None:
            raise InputError("this needs an embedding model, and none is in use.")
        return self._kb.vectors

    def match(
        self, queries: Sequence[str], method: str, field: str = WHOLE, among: Array | None = None
    ) -> Array:
        """Score every node, or those at the positions `among`, by a method of `signals.Match`."""
        index = self._kb.index
        match method:
            case "bm25":
                return index(field).bm25(queries, among)
            case "phrase":
                return index(field, "phrases").bm25(queries, among)
            case "letters":
                return index(field, "letters").cosine(queries, among)
            case "codes":
                return index(field, "codes").rare_share(queries, among)
            case "described":
                return self._described(queries, field, among)
            case "tokens":
                return index(field).rare_share(queries, among)
            case "covered":
                return index(field).document_share(queries, among)
            case "exact":
                return self._quoted_in(queries, field, among)
            case "vector":
                return self.vectors.similarity(queries, field, among)
            case "chunks":
                return self.vectors.best_chunk(queries)[:, slice(None) if among is None else among]
        raise InputError(
            f"unknown method {method!r}. "
            "Use bm25, phrase, tokens, covered, exact, described, letters, codes, vector or chunks."
        )

    def search(
        self, query: str, k: int = 10, method: str = "bm25", field: str = WHOLE
    ) -> dict[str, float]:
        """The best `k` nodes with their scores, best first."""
        among = self.near(query, k, field) if method == "vector" else None
        scores = self.match([query], method, field, among)[0]
        best = top(scores, k)
        best = best[scores[best] > 0]
        places: list[int] = (best if among is None else among[best]).tolist()
        return {self._nodes.ids[p]: float(x) for p, x in zip(places, scores[best], strict=True)}

    def near(self, query: str, k: int, field: str = WHOLE) -> Array | None:
        """In a large knowledge base, positions among which the `k` nearest nodes should be."""
        if not self._nodes.is_large:
            return None
        asked = self.vectors.of_texts([query])
        return np.unique(self.vectors.of_nodes(field).nearest(asked, 2 * k)[0])

    def link_entities(self, query: str) -> list[str]:
        """The nodes that a text names, in reading order."""
        mentions = self._kb.linker.link(query)
        return [self._nodes.ids[node] for mention in mentions for node in mention.nodes]

    def get_node_ids_by_type(self, type: str) -> list[str]:
        """Every node of a type."""
        if type not in (known := self._nodes.type_names):
            raise InputError(f"no node has the type {type!r}.{suggest(type, known)}")
        return [self._nodes.ids[int(p)] for p in np.flatnonzero(self._nodes.of_type(type))]

    def get_node_type_by_id(self, node: str) -> str:
        """A node's type."""
        return self._nodes[self._nodes.position(node)].type

    def get_text_info(self, node: str, field: str = WHOLE) -> str:
        """A node's name, text and fields together, or one field."""
        return self._nodes.column(field)[self._nodes.position(node)]

    def get_relation_dict(self, node: str) -> dict[str, list[str]]:
        """A node's neighbours, by relation."""
        graph = self._kb.graph
        related: dict[str, list[str]] = {}
        for label, other in zip(*graph.around(self._nodes.position(node)), strict=True):
            related.setdefault(graph.hops[label].name, []).append(self._nodes.ids[other])
        return related

    def get_relation_info(self, node: str) -> str:
        """A node's neighbours' names, a line per relation."""
        return "\n".join(
            f"{relation}: {', '.join(self._nodes.label(p) for p in self._positions(others))}"
            for relation, others in self.get_relation_dict(node).items()
        )

    def get_full_info(self, node: str) -> str:
        """A node's text, then its relations."""
        return f"{self.get_text_info(node)}\n{self.get_relation_info(node)}".strip()

    def get_related_nodes(self, node: str, relation: str) -> list[str]:
        """A node's neighbours along one relation."""
        return self.follow_path([node], [relation])

    def follow_path(self, nodes: Sequence[str], relations: Sequence[str]) -> list[str]:
        """The nodes reached from any of `nodes` along these relations in turn."""
        graph = self._kb.graph
        reached = np.unique(self._positions(nodes))
        for relation in relations:
            labels = [n for n, hop in enumerate(graph.hops) if hop.name == relation]
            if not labels:
                hint = suggest(relation, (hop.name for hop in graph.hops))
                raise InputError(f"there is no relation {relation!r}.{hint}")
            ends = [graph.follow(graph.sets(reached), label).indices for label in labels]
            reached = np.unique(np.concatenate(ends))
        return [self._nodes.ids[p] for p in reached]

    def get_relevant_chunk(
        self, node: str, attribute: str, k: int = 3, threshold: float = 0.3
    ) -> list[str]:
        """Up to `k` passages of a node that bear on `attribute`, best first."""
        pieces = text.chunks(self.get_text_info(node))
        scores = self.get_text_embedding(pieces) @ self.get_text_embedding([attribute])[0]
        return [pieces[p] for p in top(scores, k) if scores[p] >= threshold]

    def get_text_embedding(self, texts: Sequence[str]) -> Array:
        """A unit vector per text."""
        return self.vectors.of_texts([texts] if isinstance(texts, str) else texts)

    def get_node_embedding(self, nodes: Sequence[str]) -> Array:
        """A unit vector per node."""
        return self.vectors.of_nodes().of(self._positions(nodes))

    def compute_cosine_similarity(self, a: Array, b: Array) -> Array:
        """The similarity of each row of `a` to each row of `b`."""
        return unit(np.atleast_2d(a)) @ unit(np.atleast_2d(b)).T

    def compute_query_node_similarity(self, query: str, nodes: Sequence[str]) -> list[float]:
        """Each node's similarity in meaning to the query."""
        return (self.get_node_embedding(nodes) @ self.get_text_embedding([query])[0]).tolist()

    def compute_exact_match_score(self, string: str, nodes: Sequence[str]) -> list[float]:
        """1 for each node whose text contains the string, ignoring case."""
        documents, sought = self._nodes.column(WHOLE), string.casefold()
        return [float(sought in documents[p].casefold()) for p in self._positions(nodes)]

    def compute_recall_score(self, string: str, nodes: Sequence[str]) -> list[float]:
        """The share of the string's words that each node's text holds."""
        return self._kb.index().query_share([string], self._positions(nodes))[0].tolist()

    def debug_print(self, message: object) -> None:
        """Add a line to `debug_log`, which keeps its last 1,024 characters."""
        self.debug_log = f"{self.debug_log}{message}\n"[-_DEBUG_CHARACTERS:]

    def _positions(self, nodes: Sequence[str]) -> Array:
        ids = [nodes] if isinstance(nodes, str) else nodes
        return np.array([self._nodes.position(node) for node in ids], dtype=int)

    def _described(self, queries: Sequence[str], field: str, among: Array | None) -> Array:
        """From 0 for a node that holds half of the query, to 1 for one that holds it all.

        What its name holds does not describe it.
        """
        lengths = [[min(1, len(set(text.terms(query))) / _DESCRIPTION_WORDS)] for query in queries]
        shares = self._kb.index(field).whole_share(queries, among) * np.array(lengths, "f4")
        scores = np.zeros_like(shares)
        for query, own, row in zip(queries, shares, scores, strict=True):
            if len(held := np.flatnonzero(own > 0.5)):
                named = self._kb.index("name").query_share(
                    [query], held if among is None else among[held]
                )
                row[held] = (2 * own[held] - 1) * (1 - named[0])
        return scores

    def _quoted_in(self, queries: Sequence[str], field: str, among: Array | None) -> Array:
        values = self._nodes.column(field)
        scores = (self._kb.index(field).document_share(queries, among) > 0.999).astype(np.float32)
        rows, columns = (each.tolist() for each in np.nonzero(scores))
        padded = {row: f" {text.key(queries[row])} " for row in set(rows)}
        nodes = columns if among is None else among[columns]
        for row, column, node in zip(rows, columns, nodes, strict=True):
            scores[row, column] = f" {text.key(values[node])} " in padded[row]
        return scores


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
            if (among := self._tools.near(query, _FUSED_CANDIDATES)) is not None:
                among = np.union1d(among, top(scores, _FUSED_CANDIDATES))
            where = slice(None) if among is None else among
            scores[where] += self._tools.match([query], "vector", among=among)[0]
        best = top(scores, max(1, min(k, _MAX_SHOWN)))
        return self.listing([self._nodes.ids[p] for p in best if scores[p] > 0])

    def lookup(self, node: str) -> Result:
        """Read one entry, by its id or name, with its relations to others."""
        found = self._require(node)[0]
        if self._brief:
            relations = ", ".join(self._tools.get_relation_dict(found))
            return Result(
                shorten(f"{self._label(found)}: {relations}", _MAX_NAME_CHARS), ids=(found,)
            )
        lines = [self._format_node(found, _MAX_RESULT_CHARS)]
        for relation, others in self._tools.get_relation_dict(found).items():
            names = [self._label(other) for other in others[:_NEIGHBOURS_SHOWN]]
            line = f"{relation}: {'; '.join(names)}"
            if more := len(others) - len(names):
                line += f" and {more} more"
            lines.append(line)
        return Result("\n".join(lines), ids=(found,))

    def follow(self, nodes: list[str] | str, relation: str) -> Result:
        """List what a relation leads to from entries, given by id, name or a result's label such
        as "#1". To go backwards, write "inverse " before the relation."""
        names = [nodes] if isinstance(nodes, str) else nodes
        starts = [node for name in names for node in self._require(name)]
        if reached := self._tools.follow_path(starts, [relation]):
            return self.listing(reached)
        have = dict.fromkeys(r for s in starts[:5] for r in self._tools.get_relation_dict(s))
        return Result(f"Nothing found. These have the relations: {', '.join(have) or 'none'}.")

    def resolve(self, name: str) -> list[str]:
        """The nodes that have this id, name or alias."""
        for candidate in (name, name.strip(" \t\"'`*[].")):
            if candidate in self._nodes:
                return [candidate]
        return [self._nodes.ids[node] for node in self.kb.linker.called(name)]

    def _require(self, name: str) -> list[str]:
        if found := self.resolve(name):
            return found
        raise InputError(f"no entry has the id or name {name!r}. Use search to find it.")

    def listing(self, ids: Sequence[str]) -> Result:
        if self._brief:
            shown = ids[:_BRIEFLY_SHOWN]
            lines = [shorten(self._label(node), _MAX_NAME_CHARS) for node in shown]
        else:
            shown = ids[:_MAX_SHOWN]
            lines = [self._format_node(node, _MAX_RESULT_CHARS // len(shown)) for node in shown]
        if more := len(ids) - len(shown):
            lines.append(f"and {more} more")
        return Result("\n".join(lines) or "Nothing found.", ids=tuple(ids))

    def _format_node(self, node: str, max_chars: int) -> str:
        kind = ""
        if len(self._nodes.type_names) > 1:
            kind = f" ({self._tools.get_node_type_by_id(node)})"
        content = " ".join(self._tools.get_text_info(node).split())
        return f"[{node}]{kind} {shorten(content, max_chars)}"

    def _label(self, node: str) -> str:
        return self._nodes.label(self._nodes.position(node))
