"""Flickr30k Entities, in its official layout or with AvaTaR's queries and split.

A query is one of a photograph's captions. Its node has the phrases of the other captions alone.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avatar_engine.core import text
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.images import Box, ImageError
from avatar_engine.core.progress import progress
from avatar_engine.data.config import TaskConfig
from avatar_engine.data.image_files import ImageCells
from avatar_engine.data.regions import with_regions
from avatar_engine.data.table import read_table
from avatar_engine.data.task import SPLITS
from avatar_engine.data.text_files import read_text
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.nodes import Node, Region

_PHRASE = re.compile(r"\[/EN#(\d+)\S* ([^\]]+)\]")
_QUERY_COLUMNS = {"id": ["id"], "query": ["query"], "answer_ids": ["answer_ids"]}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_flickr30k(folder: Path) -> bool:
    return (_annotations(folder) / "Sentences").is_dir()


def read_flickr30k(folder: Path, config: TaskConfig) -> dict[str, Any]:
    """A task's `kb` and splits. The photographs are those that the splits list."""
    splits = {name: _listed(folder, name) for name in SPLITS}
    rows = (
        read_table(qa, _QUERY_COLUMNS, ["id", "query"])
        if (qa := folder / "qa.csv").exists()
        else ()
    )
    queries, cells = {row.text("id"): row.text("query") for row in rows}, ImageCells(folder, config)
    photos, nodes = list(dict.fromkeys(each for ids in splits.values() for each in ids)), []
    with progress("Reading annotations", len(photos)) as advance:
        for photo in photos:
            node, queries[photo] = _node(_annotations(folder), photo, queries.get(photo), cells)
            nodes.append(node)
            advance(1)
    try:
        kb = KnowledgeBase(nodes)
    except ImageError as error:
        raise cells.located(error) from None
    examples = {name: [Example(n, queries[n], (n,)) for n in ids] for name, ids in splits.items()}
    return {"kb": kb, **examples}


def _annotations(folder: Path) -> Path:
    return folder / "raw" if (folder / "raw" / "Sentences").is_dir() else folder


def _listed(folder: Path, split: str) -> list[str]:
    places = (folder / "split" / f"{split}.index", _annotations(folder) / f"{split}.txt")
    if (path := next(filter(Path.is_file, places), None)) is None:
        raise InputError(f"{folder} has neither {split}.txt nor split/{split}.index. Add one.")
    photos = read_text(path).split()
    if odd := [each for each in photos if not each.isdecimal()]:
        raise InputError(f"{path}: {odd[0][:60]!r} is not the number of a photograph.")
    return photos


def _node(folder: Path, photo: str, query: str | None, cells: ImageCells) -> tuple[Node, str]:
    """With its query, which is the first caption unless one is given."""
    path = folder / "Sentences" / f"{photo}.txt"
    if not (marked := path.is_file() and [*filter(str.strip, read_text(path).splitlines())]):
        raise InputError(f"{path} is missing or empty, and a split lists that photograph.")
    captions = [_PHRASE.sub(r"\2", line) for line in marked]
    query = query or captions[0]
    asked = set(text.words(query))
    likeness = [len(asked & w) / len(asked | w | {""}) for w in map(set, map(text.words, captions))]
    phrases: dict[str, dict[str, None]] = {}
    for line, alike in zip(marked, likeness, strict=True):
        for entity, phrase in _PHRASE.findall(line) if alike < max(likeness) else ():
            phrases.setdefault(entity, {})[phrase.lower()] = None
    phrases.pop("0", None)  # what cannot be seen
    boxes = dict(_boxes(folder / "Annotations" / f"{photo}.xml"))
    regions = tuple(Region(n, tuple(own), boxes.get(n)) for n, own in phrases.items())
    image = cells.inside(folder / "flickr30k-images" / f"{photo}.jpg", str(path))
    cells.places[image] = str(path)
    return with_regions(Node(photo, "photo", image=image), regions), query


def _boxes(path: Path) -> Iterator[tuple[str, Box]]:
    """An entity with several boxes comes again with each, as the box around all so far."""
    from defusedxml import ElementTree

    around: dict[str, list[float]] = {}
    try:
        root = ElementTree.parse(path).getroot()
        size = [float(root.findtext(f"size/{side}")) for side in ("width", "height")] * 2
        for thing in root.iterfind("object[bndbox]"):
            corners = (float(thing.findtext(f"bndbox/{corner}")) for corner in _CORNERS)
            box = [min(max((x - 1) / side, 0), 1) for x, side in zip(corners, size, strict=True)]
            for name in (each.text for each in thing.iterfind("name")):
                old = around.get(name, box)
                around[name] = new = [*map(min, old[:2], box[:2]), *map(max, old[2:], box[2:])]
                yield name, (new[0], new[1], new[2], new[3])
    except (OSError, SyntaxError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{path}: this is not a readable annotation ({error}).") from None
