"""A table of the things in the nodes' images: their phrases and their boxes."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from avatar_engine.core import images
from avatar_engine.data.rows import NoColumnError, Row
from avatar_engine.data.table import stream_table
from avatar_engine.retrieval.knowledge.nodes import Node, Region

log = logging.getLogger(__name__)

_REGION_COLUMNS = {
    "id": ["id"],
    "node_id": ["node_id"],
    "phrases": ["phrases", "phrase", "label"],
    "box": ["box"],
    "size": ["size"],
}
_SLACK = 1.02  # boxes are often drawn a pixel or two over the edge


def read_regions(path: Path, sources: Mapping[str, str]) -> dict[str, tuple[Region, ...]]:
    """For the nodes whose images are these. If a box cannot be its image's, none is trusted.

    A table of that name which lacks the columns is taken for one of the user's own.
    """
    found: dict[str, list[Region]] = {}
    misfit = None
    with suppress(NoColumnError):
        for row in stream_table(path, _REGION_COLUMNS, ["node_id", "phrases"]):
            if (node := row.text("node_id")) not in sources:
                raise row.error(f"{node!r} is not the id of a node with an image.")
            own, box = found.setdefault(node, []), _box(row, sources[node])
            if box and max(box) > _SLACK:
                misfit = misfit or row.where
            box = box and (box[0], box[1], min(box[2], 1), min(box[3], 1))
            own.append(Region(row.text("id") or str(len(own) + 1), row.items("phrases", "|;"), box))
    if misfit:
        log.warning(
            "%s: the box does not fit its image, which may have been resized, so the regions keep "
            "only their phrases. Give the width and height that the boxes were drawn on as size.",
            misfit,
        )
    return {
        node: tuple(region._replace(box=None) if misfit else region for region in own)
        for node, own in found.items()
    }


def _box(row: Row, source: str) -> images.Box | None:
    if not (box := _numbers(row, "box", 4)):
        return None
    width, height = _numbers(row, "size", 2) or images.size_of(source)
    left, top, across, down = box
    if not (left >= 0 and top >= 0 and all(side > 0 for side in (across, down, width, height))):
        raise row.error("box must be [left, top, width, height], in pixels.")
    return left / width, top / height, (left + across) / width, (top + down) / height


def _numbers(row: Row, column: str, count: int) -> list[float]:
    try:
        numbers = [float(each) for each in row.listed(column, ",; ") if each]
    except ValueError:
        numbers = [0.0]
    if len(numbers) not in (0, count):
        raise row.error(f"{column} must be a list of {count} numbers.")
    return numbers


def with_regions(node: Node, regions: tuple[Region, ...]) -> Node:
    """Their phrases become the field `phrases`, unless the node's text has them already."""
    phrases = [phrase for region in regions for phrase in region.phrases]
    listed = ", ".join(" / ".join(region.phrases) for region in regions)
    is_new = any(phrase not in node.text for phrase in phrases)
    fields = {"phrases": listed, **node.fields} if is_new else node.fields
    return replace(node, regions=regions, fields=fields)
