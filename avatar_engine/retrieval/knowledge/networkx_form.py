"""Knowledge bases from and to networkx graphs."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from avatar_engine.core.data import Array
from avatar_engine.retrieval.knowledge.nodes import DEFAULT_TYPE, Node, Nodes

if TYPE_CHECKING:
    import networkx

DEFAULT_RELATION = "related to"
Edge = tuple[str, str, str]


def read(graph: "networkx.Graph") -> tuple[list[Node], list[Edge], dict[str, Any]]:
    nodes, vectors = [], {}
    for key, attributes in graph.nodes(data=True):
        given = {str(name): value for name, value in attributes.items() if value is not None}
        if "vector" in given:
            vectors[str(key)] = given.pop("vector")
        nodes.append(
            Node(
                id=str(key),
                type=str(given.pop("type", DEFAULT_TYPE)),
                name=str(given.pop("name", key)),
                text=str(given.pop("text", "")),
                aliases=given.pop("aliases", ()),
                fields=given,
            )
        )
    edges = [
        (str(source), str(relation), str(target))
        for source, target, relation in graph.edges(data="relation", default=DEFAULT_RELATION)
    ]
    if not graph.is_directed():
        edges += [(target, relation, source) for source, relation, target in edges]
    return nodes, edges, vectors


def write(
    nodes: Nodes, edges: Iterable[Edge], vectors: Mapping[str, Array]
) -> "networkx.MultiDiGraph":
    import networkx

    graph = networkx.MultiDiGraph()
    for position in range(len(nodes)):
        node = nodes[position]
        attributes: dict[str, Any] = {"type": node.type, "name": node.name, "text": node.text}
        if node.aliases:
            attributes["aliases"] = list(node.aliases)
        if vectors:
            attributes["vector"] = vectors[node.id].tolist()
        graph.add_nodes_from([(node.id, {**node.fields, **attributes})])
    graph.add_edges_from((source, target, {"relation": name}) for source, name, target in edges)
    return graph
