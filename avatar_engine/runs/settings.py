"""Every setting of a run. `--config FILE` is a TOML file with these keys."""

from typing import Literal

from pydantic import Field

from avatar_engine.core.data import Data


class Settings(Data, frozen=True):
    """docs/reference.md describes each."""

    actor: Literal["program"] = "program"
    comparator: Literal["evidence", "blind"] = "evidence"
    epochs: int = Field(default=12, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    max_time: float | None = Field(default=None, gt=0)
    patience: int = Field(default=2, ge=1)
    sample: int = Field(default=2000, ge=1)
    margin: float = Field(default=0.5, ge=0)
    priors: bool = True
    embedding_model: str | None = None
