"""Labels as published data sets give them: numbers with class names, or hidden altogether."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from avatar_engine.data import arrow_files
from avatar_engine.data.rows import Row, as_text, column_key

log = logging.getLogger(__name__)

UNLABELLED = "-1"
"""What Hugging Face's data sets have in place of a class."""
HAS_CLASSES = "has classes"

_PLACEHOLDERS = (UNLABELLED, "-1.0", "-100", "<unk>", "?", "-", "hidden", "unknown", "n/a", "null")
_RARE = 0.03
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


def with_class_names(rows: Sequence[Row], file: Path, folder: Path) -> list[Row]:
    """The answers and inputs by name, if the file, or a card in `folder`, names their classes."""
    if not (classes := _own_classes(file) or _card_classes(file, folder)):
        return list(rows)
    roles = {role: classes[name] for role, name in rows[0].names.items() if name in classes}
    marks = {HAS_CLASSES: True} if "answer" in roles else {}
    return [
        row.updated(
            {role: _named(row.values[role], roles[role]) for role in roles.keys() & row.values}
            | marks
        )
        for row in rows
    ]


def _named(cell: Any, names: dict[str, str]) -> Any:
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if isinstance(cell, str) and cell in names.values():
        return cell
    return names.get(as_text(cell), cell)


def _own_classes(file: Path) -> dict[str, dict[str, str]]:
    """The datasets library writes its features into each file's schema, or beside the file."""
    with suppress(*_MALFORMED, OSError):
        if file.suffix.lower() in arrow_files.SUFFIXES:
            return _of_features(json.loads(arrow_files.metadata(file)[b"huggingface"])["info"])
    with suppress(*_MALFORMED, OSError):
        return _of_features(json.loads(file.with_name("dataset_info.json").read_bytes()))
    return {}


def _of_features(info: Any) -> dict[str, dict[str, str]]:
    features = {name: kind for name, kind in info["features"].items() if isinstance(kind, dict)}
    inner = {name: kind.get("feature", kind) for name, kind in features.items()}
    return {
        column_key(name): _numbered(kind["names"])
        for name, kind in inner.items()
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }


def _card_classes(file: Path, folder: Path) -> dict[str, dict[str, str]]:
    if not (card := folder / "README.md").is_file():
        return {}
    from huggingface_hub import metadata_load

    try:
        about = metadata_load(card) or {}
    except Exception:  # noqa: BLE001 - a README need not be a card, whatever its parser raises
        return {}
    with suppress(*_MALFORMED):
        return dict(_of_card(about["dataset_info"], file))
    return {}


def _of_card(info: Any, file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    configs = info if isinstance(info, list) else [info]
    if len(configs) > 1:
        configs = [config for config in configs if config["config_name"] in file.parts]
    for feature in configs[0]["features"]:
        kind = feature.get("dtype") or feature.get("sequence") or feature.get("list")
        if isinstance(kind, dict) and "class_label" in kind:
            yield column_key(feature["name"]), _numbered(kind["class_label"]["names"])


def _numbered(names: Any) -> dict[str, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(number): as_text(name) for number, name in pairs}


def hidden(rows: Sequence[Row], others: Sequence[Row], needs_answers: bool) -> str | None:
    """Why these rows' labels cannot be the real ones, judging by the `others`; or None."""
    given, known = set(map(_label, rows)), [label for row in others if (label := _label(row))]
    if len(given) != 1:
        return None
    if not (label := given.pop()):
        return "no row has an answer" if known and needs_answers else None
    if label.lower() not in _PLACEHOLDERS or known.count(label) > _RARE * len(known):
        return None
    are_classes = 0 < 3 * len(set(known)) <= len(known)
    if len(rows) > 1 or are_classes:
        return f"every label is {label}, so the real ones are hidden"
    return None


def _label(row: Row) -> str:
    return row.text("answer") or row.text("answer_ids") or row.text("supporting_ids")


def labelled(rows: Sequence[Row]) -> list[Row]:
    """Without the rows that a data set with class names marks as having no class."""
    kept, left_out = [], []
    for row in rows:
        if HAS_CLASSES in row.values and row.text("answer") == UNLABELLED:
            left_out.append(row.where)
        else:
            kept.append(row)
    if left_out:
        said = "%s: a row whose label is -1 has no class, and is left out (%d in this split)."
        log.warning(said, left_out[0], len(left_out))
    return kept
