"""Ranked ids as files for other evaluators: STaRK's leaderboard, and trec_eval."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from avatar_engine.core.data import csv_safe
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.optimizer.run_folder import slug

DEPTH = 100


def write(
    folder: Path, system: str, split: str, examples: Sequence[Example], done: Sequence[Trajectory]
) -> list[Path]:
    """TREC scores only restate the ranks: an evaluator would break ties in its own way."""
    name, cases = slug(system), list(zip(examples, done, strict=True))
    table, run = (folder / f"{name}.{split}.{end}" for end in ("csv", "trec"))
    judged = folder / f"{split}.qrels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with table.open("w", encoding="utf-8", newline="") as file:
            rows = (
                (csv_safe(e.id), json.dumps([*map(_typed, t.ids)], ensure_ascii=False))
                for e, t in cases
            )
            csv.writer(file, lineterminator="\n").writerows([("query_id", "pred_rank"), *rows])
        with run.open("w", encoding="utf-8", newline="") as file:
            file.writelines(
                f"{_word(e.id)} Q0 {_word(node)} {rank} {DEPTH + 1 - rank} {name}\n"
                for e, t in cases
                for rank, node in enumerate(t.ids, 1)
            )
        lines = (
            f"{_word(e.id)} 0 {_word(node)} {e.grades.get(node, 1):g}\n"
            for e in examples
            for node in (*e.answer_ids, *e.absent_ids)
        )
        judged.write_text("".join(lines), encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Choose another.") from None
    return [table, run]


def _typed(node: str) -> int | str:
    return int(node) if re.fullmatch("0|[1-9][0-9]{0,17}", node) else node


def _word(name: str) -> str:
    return re.sub(r"[\s%]", lambda found: quote(found[0]), name)
