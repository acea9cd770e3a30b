"""Draws a small catalogue of crockery, and writes queries about it: in words, and as snapshots."""

import csv
import itertools
import random
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avatar_engine.core.errors import missing_extra

SIDE = 448  # pictures are drawn at twice their size, for smooth edges
COLOURS = {
    "red": "#d62828",
    "blue": "#1d5fd1",
    "green": "#2a9d48",
    "yellow": "#f2c200",
    "purple": "#7b2cbf",
    "black": "#222222",
}
PATTERNS = {
    "plain": ["plain {}", "{} with no pattern"],
    "stripes": ["striped {}", "{} with white stripes"],
    "dots": ["polka dot {}", "{} with white dots"],
}
SHAPES = ("mug", "teapot", "bowl", "bottle")
MAKERS = ("Alder", "Brindle", "Corran", "Dunmore")
TABLES = ("#e8d9c0", "#c9d6df", "#d8c3a5", "#dfe7da")


class Piece(NamedTuple):
    id: str
    shape: str
    colour: str
    pattern: str
    maker: str
    price: int


def sources() -> list[Path]:
    return []


def prepare(folder: Path) -> None:
    rng, pieces = random.Random(0), []
    for number, looks in enumerate(itertools.product(SHAPES, COLOURS, PATTERNS), 101):
        pieces.append(Piece(f"p{number}", *looks, rng.choice(MAKERS), rng.randrange(6, 60)))
    for name in ("images", "snapshots"):
        (folder / name).mkdir()
    nodes = []
    for piece in pieces:
        _drawn(piece, "white").save(folder / (image := f"images/{piece.id}.png"))
        name = f"{piece.maker} {piece.shape} {piece.id[1:]}"
        nodes.append([piece.id, name, piece.maker, piece.price, image])
    _write(folder / "nodes.csv", ["id", "name", "maker", "price", "image"], nodes)

    rows = [row for piece in pieces for row in _queries(piece, pieces, rng, folder)]
    rows = list(dict.fromkeys(rows))
    rng.shuffle(rows)
    half, quarter = len(rows) // 2, len(rows) // 4
    splits = {"train": rows[:half], "val": rows[half:-quarter], "test": rows[-quarter:]}
    for split, own in splits.items():
        _write(folder / f"{split}.csv", ["query", "image", "answer_ids"], own)
    shutil.copyfile(Path(__file__).with_name("task.toml"), folder / "task.toml")


def _queries(
    piece: Piece, pieces: list[Piece], rng: random.Random, folder: Path
) -> list[tuple[str, str, str]]:
    """Each as its words, its snapshot and its answers."""

    def alike(*traits: str, most: int = 100) -> str:
        same = (p for p in pieces if all(getattr(p, t) == getattr(piece, t) for t in traits))
        return "|".join(p.id for p in same if p.price < most)

    coloured, limit = f"{piece.colour} {piece.shape}", piece.price // 10 * 10 + 10
    patterned = rng.choice(PATTERNS[piece.pattern])
    snapshot = _drawn(piece, table := rng.choice(TABLES))
    snapshot = snapshot.rotate(rng.uniform(-20, 20), resample=3, fillcolor=table)
    snapshot.save(folder / (image := f"snapshots/{rng.getrandbits(32):08x}.jpg"))
    return [
        (patterned.format(coloured), "", piece.id),
        (f"{coloured} by {piece.maker}", "", alike("shape", "colour", "maker")),
        (
            f"{patterned.format(piece.shape)} under ${limit}",
            "",
            alike("shape", "pattern", most=limit),
        ),
        ("", image, piece.id),
    ]


def _drawn(piece: Piece, background: str) -> Any:
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise missing_extra("the task crockery", "images", error) from None
    glaze = Image.new("RGB", (SIDE, SIDE), COLOURS[piece.colour])
    pen = ImageDraw.Draw(glaze)
    for row, y in enumerate(range(0, SIDE, 44)):
        if piece.pattern == "stripes":
            pen.rectangle((0, y, SIDE, y + 14), "white")
        for x in range(22 * (row % 2), SIDE, 44) if piece.pattern == "dots" else ():
            pen.ellipse((x, y, x + 20, y + 20), "white")

    picture, body = Image.new("RGB", (SIDE, SIDE), background), Image.new("L", (SIDE, SIDE))
    _outline(piece.shape, ImageDraw.Draw(picture), ImageDraw.Draw(body), COLOURS[piece.colour])
    picture.paste(glaze, mask=body)
    return picture.reduce(2)


def _outline(shape: str, plain: Any, body: Any, colour: str) -> None:
    """Handles and rims are drawn `plain`. The `body` is the mask for the pattern."""
    if shape == "mug":
        plain.ellipse((250, 160, 390, 310), outline=colour, width=26)
        plain.rounded_rectangle((84, 104, 306, 366), 30, colour)
        body.rounded_rectangle((92, 140, 298, 358), 24, 255)
        plain.ellipse((84, 86, 306, 138), "#6b4226", colour, 9)
    elif shape == "teapot":
        plain.ellipse((290, 170, 420, 310), outline=colour, width=22)
        plain.polygon([(120, 310), (24, 160), (58, 152), (130, 226)], colour)
        plain.chord((160, 104, 290, 190), 180, 360, colour)
        plain.ellipse((210, 78, 240, 108), colour)
        plain.ellipse((94, 134, 356, 366), colour)
        plain.rectangle((165, 350, 285, 372), colour)
        body.ellipse((102, 142, 348, 358), 255)
    elif shape == "bowl":
        plain.chord((44, 20, 404, 340), 0, 180, colour)
        plain.rectangle((164, 326, 284, 354), colour)
        plain.ellipse((44, 146, 404, 214), "#f4f1ea", colour, 9)
        body.chord((52, 28, 396, 332), 0, 180, 255)
        body.ellipse((44, 146, 404, 214), 0)
    else:
        plain.rectangle((206, 22, 242, 50), "#b08950")
        plain.rectangle((200, 46, 248, 180), colour)
        plain.rounded_rectangle((156, 150, 292, 300), 66, colour)
        plain.rounded_rectangle((156, 220, 292, 420), 16, colour)
        body.rounded_rectangle((163, 200, 285, 412), 14, 255)


def _write(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
