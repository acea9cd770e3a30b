"""Graphs in other forms than tables: triple files, N-Triples and GraphML."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from avatar_engine.core.errors import InputError
from avatar_engine.data.edge_files import COLUMNS
from avatar_engine.data.grids import delimited_records
from avatar_engine.data.rows import NoColumnError, Row, absent, as_text
from avatar_engine.data.stray_rows import without_headers
from avatar_engine.data.table import roles_of
from avatar_engine.data.text_files import kind_of, read_text, unpacked_name
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.networkx_form import Edge, read
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE, Node

_TERM = r"(<[^<>\s]*>|_:[\w-]+)"
_LITERAL = r'("(?:[^"\\]|\\.)*")(?:@([\w-]+)|\^\^<[^<>\s]*>)?'
_STATEMENT = re.compile(rf"{_TERM}\s*{_TERM}\s*(?:{_TERM}|{_LITERAL})\s*\.\s*(?:#.*)?")
_RDF_TYPE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#type"
_NAMES = ("label", "prefLabel", "name", "title")


def find(folder: Path) -> Path | None:
    found = sorted(
        path
        for path in (folder.iterdir() if folder.is_dir() else ())
        if path.is_file()
        and (kind_of(path) in (".graphml", ".nt") or unpacked_name(path).stem.lower() == "triples")
    )
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def read_graph(path: Path, candidates: Iterable[str]) -> KnowledgeBase:
    vectors = None
    if kind_of(path) == ".graphml":
        nodes, edges, vectors = _graphml(path)
    elif kind_of(path) == ".nt":
        nodes, edges = _n_triples(path)
    else:
        edges = [edge for _, edge in triples(path)]
        ids = dict.fromkeys(end for source, _, target in edges for end in (source, target))
        nodes = [Node(node, name=node.replace("_", " ")) for node in ids]
    try:
        return KnowledgeBase(nodes, edges, vectors, candidates=tuple(candidates))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def triples(path: Path) -> Iterator[tuple[str, Edge]]:
    """A head, a relation and a tail on each line, with where they stand. A header is optional."""
    content = read_text(path)
    with suppress(NoColumnError):
        yield from _under_header(path, content)
        return
    lines = [(n, line) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    mark = next((mark for mark in "\t|,; " if len(_cells(lines[0][1], mark)) == 3), "\t")
    for number, line in lines:
        where, cells = f"{path}, line {number}", _cells(line, mark)
        if len(cells) == 3 and all(cells):
            if absent(cells, COLUMNS):
                yield where, (cells[0], cells[1], cells[2])
        elif any(cells):
            raise InputError(
                f"{where}: expected a head, a relation and a tail, separated by {mark!r}."
            )


def _under_header(path: Path, content: str) -> Iterator[tuple[str, Edge]]:
    for where, record in without_headers(delimited_records(path, content, COLUMNS)):
        if any(record.values()):
            named = roles_of(path, list(record), COLUMNS, ())
            row = Row(where, {role: record[name] for name, role in named.items()}, {})
            yield where, (row.need("source"), row.need("relation"), row.need("target"))


def _cells(line: str, mark: str) -> list[str]:
    if mark in ",;" or (mark != " " and line.startswith('"') and f'"{mark}"' in line):
        return [*map(as_text, next(csv.reader([line], delimiter=mark, skipinitialspace=True)))]
    return [*map(as_text, line.strip().split(None if mark == " " else mark))]


def _n_triples(path: Path) -> tuple[list[Node], list[Edge]]:
    """Literals become names and fields. English ones come first."""
    types: dict[str, str] = {}
    said: dict[str, dict[str, list[str]]] = {}
    edges = []
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        try:
            if not (match := _STATEMENT.fullmatch(line)):
                raise ValueError
            subject, predicate, target = (term.strip("<>") for term in match.groups("")[:3])
            literal = match[4] and _unescaped(match[4])
        except ValueError:
            raise InputError(f"{path}, line {number}: this is not an N-Triples line.") from None
        own = said.setdefault(subject, {})
        if match[4]:
            values = own.setdefault(_local(predicate), [])
            values.insert(0 if (match[5] or "").startswith("en") else len(values), literal)
        elif predicate == _RDF_TYPE:
            types.setdefault(subject, _local(target))
        else:
            said.setdefault(target, {})
            edges.append((subject, _local(predicate), target))
    nodes = []
    for node, own in said.items():
        names = [name for key in _NAMES for name in own.pop(key, ())]
        name, *aliases = names or [_local(node).replace("_", " ")]
        fields = {key: as_text(values) for key, values in own.items()}
        nodes.append(Node(node, types.get(node, DEFAULT_TYPE), name, "", tuple(aliases), fields))
    return nodes, edges


def _unescaped(literal: str) -> str:
    def as_json(escape: re.Match[str]) -> str:
        if escape[1]:
            return json.dumps(chr(int(escape[1], 16)))[1:-1]
        return "'" if escape[0] == "\\'" else escape[0]

    return json.loads(re.sub(r"\\U(00[0-9A-Fa-f]{6})|\\.", as_json, literal), strict=False)


def _local(iri: str) -> str:
    return unquote(re.split("[/#]", iri.rstrip("/#"))[-1]) or iri


def _graphml(path: Path) -> tuple[list[Node], list[Edge], dict[str, Any]]:
    import networkx

    try:
        graph = networkx.read_graphml(path, force_multigraph=True)
    except (
        SyntaxError,
        ValueError,
        LookupError,
        OSError,
        EOFError,
        networkx.NetworkXError,
    ) as error:
        raise InputError(f"{path}: this is not readable GraphML ({error}).") from None
    usual = {"name": ("label", "title"), "type": ("labels", "kind"), "text": ("description",)}
    for _, own in graph.nodes(data=True):
        _renamed(own, graph.graph["node_default"], usual)
        if isinstance(own.get("aliases"), str):
            own["aliases"] = [*filter(None, map(as_text, re.split("[|;]", own["aliases"])))]
        if isinstance(own.get("vector"), str):
            own["vector"] = own["vector"].strip("[] ").replace(",", " ").split()
    for *_, own in graph.edges(data=True):
        _renamed(own, graph.graph["edge_default"], {"relation": ("label", "type")})
    return read(graph)


def _renamed(own: dict[str, Any], defaults: Any, usual: dict[str, tuple[str, ...]]) -> None:
    given = {key.lower(): value for key, value in (defaults | own).items()}
    for role, others in usual.items():
        if role not in given and (other := next((x for x in others if x in given), None)):
            given[role] = given.pop(other)
    own.clear()
    own.update(given)
