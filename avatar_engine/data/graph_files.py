"""Files that hold a graph's edges: tables, triple files, N-Triples and GraphML."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.images import ImageError
from avatar_engine.data.config import ColumnNames, TaskConfig
from avatar_engine.data.image_files import IMAGE, ImageCells
from avatar_engine.data.rows import Columns, NoColumnError, References, Row, absent, as_text
from avatar_engine.data.table import (
    delimited_records,
    may_be_stray,
    roles_of,
    stream_table,
    without_headers,
)
from avatar_engine.data.text_files import kind_of, read_text, unpacked_name
from avatar_engine.retrieval.knowledge.base import (
    DEFAULT_RELATION,
    Edge,
    KnowledgeBase,
    build_edges,
    read_networkx,
)
from avatar_engine.retrieval.knowledge.graph import Edges
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE, TEXT, Node, Nodes

COLUMNS = {
    "source": ["source", "head", "from", "source_id", "subject"],
    "relation": ["relation", "type", "relationship", "predicate", "label"],
    "target": ["target", "tail", "to", "target_id", "object"],
}
_LARGE_FILE = 1 << 20
_ROWS, _BYTES = 1 << 22, 1 << 26


_IRI = re.compile(r"<([^<>\s]*)>")
_RDF_TYPE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#type"
_NAMES = ("label", "prefLabel", "name", "title")


def read_edges(path: Path, names: ColumnNames, nodes: Nodes) -> Edges:
    """Row by row with every check, or by columns if the table is large."""
    columns, required = names.over(COLUMNS), ["source", "target", *names.chosen(COLUMNS)]
    if path.is_file() and path.stat().st_size > _LARGE_FILE:
        relations: list[str] = []
        try:
            batches = _batches(path, columns, required)
            header = [name for usual in columns.values() for name in usual]
            return Edges.of(_blocks(path, batches, header, nodes, relations), relations, len(nodes))
        except (pa.ArrowException, _NotPlainError):
            pass  # the rows' reader understands more, and says better what is wrong
    rows = (
        (row.where, (row.need("source"), row.text("relation"), row.need("target")))
        for row in stream_table(path, columns, required)
    )
    return checked(rows, nodes)


def checked(rows: Iterable[tuple[str, Edge]], nodes: Nodes) -> Edges:
    named = References(nodes)

    def node(where: str, end: str, written: str) -> str:
        if written in nodes:
            return written
        if (found := named(where, written)) not in nodes:
            raise _unknown(where, end, written)
        return found

    edges = (
        (node(where, "source", source), relation or DEFAULT_RELATION, node(where, "target", target))
        for where, (source, relation, target) in rows
    )
    return build_edges(nodes, edges)


class _NotPlainError(Exception):
    pass


def _batches(path: Path, columns: Columns, required: list[str]) -> Iterator[dict[str, Any]]:
    def roles(header: list[str]) -> dict[str, str]:
        try:
            return roles_of(path, header, columns, required)
        except NoColumnError:
            raise _NotPlainError from None

    if path.suffix.lower() == ".parquet":
        file = pyarrow.parquet.ParquetFile(path)
        named = roles(file.schema_arrow.names)
        batches = file.iter_batches(_ROWS, columns=list(named))
    elif path.suffix.lower() in (".csv", ".tsv"):
        parsing = pyarrow.csv.ParseOptions(delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        named = roles(pyarrow.csv.open_csv(path, parse_options=parsing).schema.names)
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(named, TEXT), include_columns=list(named)
        )
        sized = pyarrow.csv.ReadOptions(block_size=_BYTES)
        batches = pyarrow.csv.open_csv(path, sized, parsing, as_text)
    else:
        raise _NotPlainError
    for batch in batches:
        yield {
            role: pc.utf8_trim_whitespace(batch[name].cast(TEXT)).fill_null("")
            for name, role in named.items()
        }


def _blocks(
    path: Path,
    batches: Iterable[dict[str, Any]],
    header: list[str],
    nodes: Nodes,
    relations: list[str],
) -> Iterator[tuple[Array, Array, Array]]:
    offset = 0
    for batch in batches:
        size, ends = len(batch["source"]), pa.concat_arrays([batch["source"], batch["target"]])
        found = pc.index_in(ends, nodes.ids.array)
        if found.null_count:
            first = pc.index(found.is_null(), True).as_py()
            node = ends[first].as_py()
            if not node or not node.isascii() or node in References(nodes):
                raise _NotPlainError
            if may_be_stray(node, header):
                raise _NotPlainError
            end = "source" if first < size else "target"
            raise _unknown(f"{path}, row {offset + first % size + 1}", end, node)
        names = batch["relation"] if "relation" in batch else pa.repeat("", size)
        coded, positions, offset = names.dictionary_encode(), found.to_numpy(), offset + size
        codes = coded.indices.to_numpy() + len(relations)
        relations += (name or DEFAULT_RELATION for name in coded.dictionary.to_pylist())
        yield positions[:size], codes, positions[size:]


def _unknown(where: str, end: str, node: str) -> InputError:
    return InputError(
        f"{where}: the edge's {end} {node!r} is not the id of any node. "
        "Add the node or remove the edge."
    )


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


def read_graph(path: Path, config: TaskConfig) -> KnowledgeBase:
    vectors, cells = None, ImageCells(path.parent, config)
    if kind_of(path) == ".graphml":
        nodes, edges, vectors = _graphml(path)
    elif kind_of(path) == ".nt":
        nodes, edges = _n_triples(path)
    else:
        edges = [edge for _, edge in triples(path)]
        ids = dict.fromkeys(end for source, _, target in edges for end in (source, target))
        nodes = [Node(node, name=node.replace("_", " ")) for node in ids]
    nodes = [_with_image(node, path, cells) for node in nodes]
    try:
        return KnowledgeBase(nodes, edges, vectors, candidates=config.candidates)
    except ImageError as error:
        raise cells.located(error) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _with_image(node: Node, path: Path, cells: ImageCells) -> Node:
    if IMAGE not in node.fields:
        return node
    if not (
        image := cells.source(Row(f"{path}, node {node.id}", node.fields, {}, {IMAGE: IMAGE}), path)
    ):
        return node
    return replace(node, image=image, fields={k: v for k, v in node.fields.items() if k != IMAGE})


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
    literals: dict[str, dict[str, list[str]]] = {}
    edges = []
    for subject, predicate, target in _statements(path):
        own = literals.setdefault(subject, {})
        if isinstance(target, _Literal):
            values = own.setdefault(_local(predicate), [])
            values.insert(0 if target.language.startswith("en") else len(values), target.text)
        elif predicate == _RDF_TYPE:
            types.setdefault(subject, _local(target))
        else:
            literals.setdefault(target, {})
            edges.append((subject, _local(predicate), target))
    nodes = []
    for node, own in literals.items():
        names = [name for key in _NAMES for name in own.pop(key, ())]
        name, *aliases = names or [_local(node).replace("_", " ")]
        fields = {key: as_text(values) for key, values in own.items()}
        nodes.append(Node(node, types.get(node, DEFAULT_TYPE), name, "", tuple(aliases), fields))
    return nodes, edges


class _Literal(NamedTuple):
    text: str
    language: str


def _statements(path: Path) -> list[tuple[str, str, str | _Literal]]:
    from rdflib.exceptions import ParserError
    from rdflib.plugins.parsers import ntriples

    class Parser(ntriples.W3CNTriplesParser):
        """Keeps terms as they are written, since answers and saved runs name nodes by them.

        rdflib's own would give blank nodes random ids, and rewrite the number 007 as 7.
        """

        def uriref(self) -> Any:
            return self.peek("<") and self.eat(_IRI)[1]

        def nodeid(self, bnode_context: Any = None) -> Any:
            return self.peek("_") and self.eat(ntriples.r_nodeid)[0]

        def literal(self) -> Any:
            text, language, _ = self.eat(ntriples.r_literal).groups("")
            return _Literal(ntriples.unquote(text), language)

    found: list[Any] = []
    sink: Any = SimpleNamespace(triple=lambda *terms: found.append(terms))
    parser = Parser(sink)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        parser.line = line.strip()
        try:
            parser.parseline()
        except (ParserError, ValueError, OverflowError):
            raise InputError(f"{path}, line {number}: this is not an N-Triples line.") from None
    return found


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
    return read_networkx(graph, has_images=False)  # a file's paths are checked first


def _renamed(own: dict[str, Any], defaults: Any, usual: dict[str, tuple[str, ...]]) -> None:
    given = {key.lower(): value for key, value in (defaults | own).items()}
    for role, others in usual.items():
        if role not in given and (other := next((x for x in others if x in given), None)):
            given[role] = given.pop(other)
    own.clear()
    own.update(given)
