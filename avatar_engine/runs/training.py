"""The settings of training, by their tables in the TOML file. docs/training.md describes each.

Where one is None, the model's size and the device decide.
"""

from typing import Literal, get_args

from pydantic import Field

from avatar_engine.core.data import Data
from avatar_engine.core.trajectory import Operation


class Flywheel(Data, frozen=True):
    rounds: int = Field(default=3, ge=1)
    operations: tuple[Operation, ...] = get_args(Operation)
    attempts: int = Field(default=200, ge=0)


class Smart(Data, frozen=True):
    chains: bool = False
    indicators: bool = False
    sure: float = Field(default=0.5, ge=0, le=1)

    @property
    def on(self) -> bool:
        return self.chains or self.indicators


class LoraShape(Data, frozen=True):
    rank: int = Field(default=16, ge=1)
    alpha: int = Field(default=32, ge=1)
    dropout: float = Field(default=0, ge=0, lt=1)
    modules: tuple[str, ...] = ()


class Distill(Data, frozen=True):
    passes: float | None = Field(default=None, gt=0)
    learning_rate: float | None = Field(default=None, gt=0)
    batch_tokens: int | None = Field(default=None, ge=1)
    seconds: float | None = Field(default=None, gt=0)


class Rl(Data, frozen=True):
    algorithm: Literal["arpo", "grpo"] = "arpo"
    rounds: int = Field(default=3, ge=0)
    pareto: bool = True
    pool: int | None = Field(default=None, ge=1)
    group: int = Field(default=16, ge=2, le=256)
    batch: int | None = Field(default=None, ge=1)
    updates: int = Field(default=2, ge=1)
    passes: int = Field(default=3, ge=1)
    temperature: float = Field(default=1, gt=0)
    learning_rate: float | None = Field(default=None, gt=0)
    clip: float = Field(default=0.2, gt=0, lt=1)
    sigma_calls: float = Field(default=0.1, ge=0, le=10)
    sigma_length: float = Field(default=0.1, ge=0, le=10)
    sigma_decay: float = Field(default=0.5, ge=0, le=1)
    reward: str | None = None
    seconds: float | None = Field(default=None, gt=0)


class Train(Data, frozen=True):
    max_length: int = Field(default=4096, ge=2)
    device_tokens: int | None = Field(default=None, ge=1)
    gradient_checkpointing: bool | None = None
    processes: int | None = Field(default=None, ge=1)
    vllm: bool | None = None
    checkpoint_seconds: float = Field(default=30, ge=0)
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = ()
