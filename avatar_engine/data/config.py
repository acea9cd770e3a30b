"""`task.toml`."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from avatar_engine.core.answers import canonical_metric_name
from avatar_engine.core.data import Data
from avatar_engine.core.errors import InputError, invalid
from avatar_engine.data.choices import AnswerStyle
from avatar_engine.data.formats import FORMATS, PLAIN
from avatar_engine.data.own_code import METRIC_SECONDS
from avatar_engine.data.rows import Columns
from avatar_engine.data.table import find_file
from avatar_engine.data.text_files import read_text
from avatar_engine.retrieval.tools.toolbox import check_names


class ColumnNames(Data, frozen=True):
    """The user's name for any column that does not go by its usual one."""

    id: str | None = None
    query: str | None = None
    answer_ids: str | None = None
    answer: str | None = None
    options: str | None = None
    supporting_ids: str | None = None
    relevance: str | None = None
    group: str | None = None
    node_id: str | None = None
    type: str | None = None
    name: str | None = None
    text: str | None = None
    aliases: str | None = None
    vector: str | None = None
    image: str | None = None
    source: str | None = None
    relation: str | None = None
    target: str | None = None

    def over(self, usual: Columns) -> Columns:
        return {
            role: [chosen] if (chosen := getattr(self, role, None)) else names
            for role, names in usual.items()
        }

    def chosen(self, usual: Columns) -> list[str]:
        return [role for role in usual if getattr(self, role, None)]


class Wording(Data, frozen=True):
    """How `avatar synth` should speak of types and relations. `{}` is the related entity."""

    types: dict[str, list[str]] = Field(default_factory=dict)
    relations: dict[str, list[str]] = Field(default_factory=dict)
    inverses: dict[str, list[str]] = Field(default_factory=dict)

    @field_validator("relations", "inverses")
    @classmethod
    def _has_slot(cls, phrases: dict[str, list[str]]) -> dict[str, list[str]]:
        for phrase in (phrase for group in phrases.values() for phrase in group):
            if phrase.count("{}") != 1:
                raise ValueError(f"{phrase!r} needs one {{}} where the related entity goes")
        return phrases


class TaskConfig(Data, frozen=True):
    description: str = ""
    instructions: str = ""
    metric: str | None = None
    metric_timeout: float = METRIC_SECONDS
    rubric: str | tuple[str, ...] | dict[str, str] = ()
    json_schema: str | dict[str, Any] | None = None
    ordered_calls: bool = False
    free_tools: tuple[str, ...] = ()
    token_price: float = Field(default=0, ge=0)
    time_price: float = Field(default=0, ge=0)
    synthetic: bool = False
    embedding_model: str | None = None
    image_model: str | None = None
    images: bool = True
    examples: str | None = None
    format: str | None = None
    option_answers: AnswerStyle | None = None
    inputs: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    columns: ColumnNames = ColumnNames()
    synth: Wording = Wording()

    @field_validator("metric")
    @classmethod
    def _known(cls, name: str) -> str:
        return canonical_metric_name(name)

    @field_validator("format")
    @classmethod
    def _named(cls, name: str) -> str:
        if name.lower() not in (PLAIN, *FORMATS):
            raise ValueError(f"there is no format {name!r}. Use {PLAIN}, {', '.join(FORMATS)}")
        return name.lower()

    @field_validator("tools")
    @classmethod
    def _built_in(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        check_names(names, has_kb=True)
        return names


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid TOML: {error}.") from None


def read_config(folder: Path) -> TaskConfig:
    path = find_file(folder, "task.toml")
    try:
        config = TaskConfig.model_validate(read_toml(path) if path.exists() else {})
    except ValidationError as error:
        raise invalid(path, error) from None
    named = config.model_dump(include={"embedding_model", "image_model"}, exclude_none=True)
    places = {key: folder / name for key, name in named.items() if name}
    own = {key: str(place.resolve()) for key, place in places.items() if place.is_dir()}
    return config.model_copy(update=own)


def read_schema(config: TaskConfig, folder: Path) -> Any:
    """`json_schema` is a table, or names a JSON file in the task's folder."""
    if not isinstance(config.json_schema, str):
        return config.json_schema
    path = folder / config.json_schema
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder / 'task.toml'}: json_schema must name a file in this folder.")
    try:
        return json.loads(read_text(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not valid JSON: {error}.") from None


def write_config(folder: Path, **settings: object) -> None:
    lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in settings.items() if v]
    (folder / "task.toml").write_text("".join(lines), encoding="utf-8")
