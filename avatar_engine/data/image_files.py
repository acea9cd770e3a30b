"""A task's images: the `image` cell of a row, or a bare folder of them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from avatar_engine.core import images, text
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.images import ImageError
from avatar_engine.data.config import TaskConfig
from avatar_engine.data.rows import Row, as_text
from avatar_engine.data.workbooks import file_of
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.nodes import Node

log = logging.getLogger(__name__)

IMAGE = "image"
ALLOWED = "AVATAR_IMAGE_FOLDERS"
"""Names more folders that images may be in. A task.toml cannot, as it comes with the task."""

_UNREADABLE = (".heic", ".heif", ".avif", ".svg")
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, images.SUFFIXES))})\b", re.IGNORECASE)
_BETWEEN = re.compile(r"\s*[,;|]\s*")
_ROWS_SEEN = 20


class ImageCells:
    """Reads the `image` cells of a task's tables. No path may lead out of its `folder`.

    A cell that names no image file, such as an address, is text like any other.
    """

    def __init__(self, folder: Path, config: TaskConfig) -> None:
        more = [Path(each) for each in os.environ.get(ALLOWED, "").split(os.pathsep) if each]
        self._folders = [each.expanduser().resolve() for each in (folder, *more)]
        self._is_on, self._is_named = config.images, bool(config.columns.image)
        self._has_warned, self._rows_seen = False, 0
        self.places: dict[str, str] = {}
        """The first row that has each image."""

    def source(self, row: Row, table: Path) -> str | None:
        """A path starts from the table's folder."""
        if not self._is_on:
            return None
        if IMAGE not in row.names:
            self._name_a_likely_column(row, file_of(table).parent)
            return None
        cell = row.values.get(IMAGE)
        if isinstance(cell, dict):  # as Hugging Face's data sets hold it
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes) or images.is_inline(cell := as_text(cell)):
            found = images.source_of(cell)
        else:
            found = self._file(row, cell, file_of(table).parent) if cell else None
        if found:
            self.places.setdefault(found, row.where)
        return found

    def inside(self, path: Path, where: str) -> str:
        """Its whole path, with any links followed."""
        if not any(map((real := Path(os.path.realpath(path))).is_relative_to, self._folders)):
            raise InputError(
                f"{where}: the image {path} lies outside the task's folder. Copy it there, or "
                f"allow its folder with {ALLOWED}={real.parent}."
            )
        return str(real)

    def located(self, error: ImageError) -> InputError:
        return error.at(self.places[error.source]) if error.source in self.places else error

    def _name_a_likely_column(self, row: Row, folder: Path) -> None:
        self._rows_seen += 1
        for name, cell in row.extra.items() if self._rows_seen <= _ROWS_SEEN else ():
            if isinstance(cell, str) and images.is_image(cell) and _spelled(folder, cell):
                message = '%s: to have the images of the column %s read, put image = "%s" under '
                log.warning(message + "[columns] in task.toml.", row.where, name, name)
                self._rows_seen = _ROWS_SEEN
                return

    def _file(self, row: Row, cell: str, folder: Path) -> str | None:
        if images.is_address(cell):
            if not self._has_warned:
                message = "%s: image is an address, and none is fetched, so it is only text."
                log.warning(message + " Download such images, and give their paths.", row.where)
            self._has_warned = True
            return None
        if found := _spelled(folder, cell):
            return self.inside(found, row.where)
        if not (self._is_named or cell.lower().endswith((*images.SUFFIXES, *_UNREADABLE))):
            return None
        if len(_SUFFIX.findall(cell)) > 1:
            raise row.error("a row can have one image. Give each of these a row of its own.")
        if PureWindowsPath(cell).drive:
            raise row.error(f"the image {cell} is missing. Give its path from the table's folder.")
        return self.inside(folder / cell.replace("\\", "/").replace("\0", ""), row.where)


def _spelled(folder: Path, cell: str) -> Path | None:
    """The file that a cell names. Windows and macOS ignore case, and how accents are encoded."""

    def plain(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    path = folder / (written := cell.replace("\\", "/"))
    with suppress(OSError, ValueError):
        if not path.is_file() and images.is_image(cell):
            path = folder
            for part in PurePosixPath(written).parts:
                alike = [path / part] if (path / part).exists() else None
                [path] = alike or [p for p in path.iterdir() if plain(p.name) == plain(part)]
        return path if path.is_file() else None
    return None


# A bare folder


def images_in(folder: Path) -> list[Path]:
    """At any depth, but for hidden files and the folders of runs."""
    found, unreadable = list[Path](), list[Path]()
    for place, folders, files in os.walk(folder):
        if "run.json" in files:
            folders[:] = files[:] = []
        folders[:] = (name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = [Path(place, name) for name in files if not name.startswith(".")]
        found += (path for path in paths if path.suffix.lower() in images.SUFFIXES)
        unreadable += (path for path in paths if path.suffix.lower() in _UNREADABLE)
    if unreadable:
        message = "%s is of a kind that is not read, and is left out (%d in all). Save it as JPEG."
        log.warning(message, min(unreadable), len(unreadable))
    return sorted(found)


def read_image_folder(folder: Path, without: Iterable[str | None] = ()) -> KnowledgeBase | None:
    """A node for each image, but for those whose source is in `without`.

    Its id is its path in the folder, and its text is the words of that.
    """
    cells, left_out, nodes = ImageCells(folder, TaskConfig()), set(without), []
    for path in images_in(folder):
        if (source := cells.inside(path, str(folder))) not in left_out:
            relative = path.relative_to(folder)
            nodes.append(Node(relative.as_posix(), IMAGE, image=source))
    if not nodes:
        return None
    shared = os.path.commonpath([PurePosixPath(node.id).parent for node in nodes])
    return KnowledgeBase(replace(node, text=_words_in(node.id, shared)) for node in nodes)


def _words_in(path: str, shared: str) -> str:
    """A camera's name for a file, such as IMG_0412, says nothing."""
    parts = PurePosixPath(path).relative_to(shared).with_suffix("").parts
    words = ([w for w in text.spoken(part).split() if w.isalpha()] for part in parts)
    return " ".join(word for some in words if sum(map(len, some)) > 3 for word in some)


def with_whole_paths(examples: Iterable[Example], kb: KnowledgeBase) -> Iterator[Example]:
    """An answer may give an image's file name or stem alone, if no other has the same."""
    short: dict[str, set[str]] = {}
    for node in kb.nodes.ids:
        for name in (PurePosixPath(node).name, PurePosixPath(node).stem):
            short.setdefault(name, set()).add(node)

    def whole(given: str) -> str:
        path = PurePosixPath(given.replace("\\", "/")).as_posix()
        return next(iter(short[path])) if len(short.get(path, ())) == 1 else path

    split = {
        _BETWEEN.sub("", name): name for name in (*short, *kb.nodes.ids) if _BETWEEN.search(name)
    }
    for example in examples:  # a name with a comma in it has been taken for a list
        joined = split.get(_BETWEEN.sub("", "".join(example.answer_ids)))
        grades = {whole(node): grade for node, grade in example.grades.items()}
        ids = map(whole, [joined] if joined else example.answer_ids)
        yield replace(example, answer_ids=tuple(ids), grades=grades)
