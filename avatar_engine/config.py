"""Every setting of a run. `--config FILE` is a TOML file with these keys."""

import shlex
from math import inf
from typing import Any, Literal, get_args

from pydantic import Field, field_validator

from avatar_engine.core.answers import canonical_metric_name
from avatar_engine.core.data import Data
from avatar_engine.core.errors import InputError
from avatar_engine.core.trajectory import Operation
from avatar_engine.models import adapters, keys
from avatar_engine.models.budget import Limits
from avatar_engine.models.endpoint import MANUAL, Endpoint, check_spec, check_url
from avatar_engine.supervisor.triggers import Thresholds

LIMITS = ("max_calls", "max_tokens", "max_cost", "max_time")
SHORTHANDS = {"model": "actor", "student": "student"}
SHORTHANDS |= {f"{role}_model": role for role in ("comparator", "judge", "supervisor", "user")}
"""The settings that name a role's model."""
EMBEDDING_KEYS = {"model", "base_url", "api_key_env", "input_price", "output_price", "timeout"}
EMBEDDING_KEYS |= {"retries", "extra"}
_VLLM_SHARE = 0.4  # the trainer needs the rest
_USUAL = dict.fromkeys(("actor", "judge", "student", "user"), (0.0, 1024))
_USUAL |= {"comparator": (0.7, 4096), "supervisor": (0.0, 2048)}
"""Each role's temperature and output cap."""


class Roles(Data, frozen=True):
    actor: Endpoint = Endpoint()
    comparator: Endpoint = Endpoint()
    judge: Endpoint = Endpoint()
    embedding: Endpoint = Endpoint()
    student: Endpoint = Endpoint()
    supervisor: Endpoint = Endpoint()
    user: Endpoint = Endpoint()

    @field_validator("embedding")
    @classmethod
    def _for_embedding(cls, own: Endpoint) -> Endpoint:
        if unused := sorted(own.model_dump(exclude_defaults=True).keys() - EMBEDDING_KEYS):
            raise ValueError(f"{unused[0]} does not apply to an embedding model. Remove it")
        return own


class Flywheel(Data, frozen=True):
    rounds: int = Field(default=3, ge=1)
    operations: tuple[Operation, ...] = get_args(Operation)
    attempts: int = Field(default=200, ge=0)


class Smart(Data, frozen=True):
    chains: bool = False
    indicators: bool | None = None
    sure: float | None = Field(default=None, ge=0, le=1)

    @property
    def on(self) -> bool:
        return bool(self.chains or self.indicators)


class LoraShape(Data, frozen=True):
    rank: int = Field(default=16, ge=1)
    alpha: int = Field(default=32, ge=1)
    dropout: float = Field(default=0, ge=0, lt=1)
    modules: tuple[str, ...] = ()


class Distill(Data, frozen=True):
    prompt: Literal["auto", "short", "learned"] = "auto"
    passes: float | None = Field(default=None, gt=0)
    learning_rate: float | None = Field(default=None, gt=0)
    batch_tokens: int | None = Field(default=None, ge=1)
    seconds: float | None = Field(default=None, gt=0)


class Rl(Data, frozen=True):
    algorithm: Literal["arpo", "grpo"] = "grpo"
    rounds: int = Field(default=3, ge=0)
    adaptive: bool = True
    pareto: bool = False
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


class SearchSettings(Data, frozen=True):
    """Of the loop and its gate."""

    epochs: int = Field(default=12, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    patience: int | None = Field(default=None, ge=1)
    sample: int | None = Field(default=None, ge=1)
    val_sample: int | None = Field(default=None, ge=1)
    margin: float = Field(default=0.5, ge=0)
    comparator: Literal["evidence", "blind"] = "evidence"
    comparator_prompts: Literal["short", "long"] | None = None
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    demos: int = Field(default=6, ge=0)
    mend: int = Field(default=24, ge=0)
    lock: tuple[str, ...] = ()

    @field_validator("lock", mode="before")
    @classmethod
    def _one_or_more(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given


class BudgetSettings(Data, frozen=True):
    max_calls: int | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=0)
    max_cost: float | None = Field(default=None, ge=0)
    max_time: float | None = Field(default=None, gt=0)

    @property
    def limits(self) -> Limits:
        return Limits(
            *(inf if (limit := getattr(self, name)) is None else limit for name in LIMITS)
        )


class RetrievalSettings(Data, frozen=True):
    """Of a program, its learner and the reader."""

    priors: bool = True
    learn_encoder: bool = True
    finetune: str | None = None
    embedding_model: str | None = None
    image_model: str | None = None
    encoders: tuple[str, ...] = ()
    reranker: str | None = None
    pool: int | None = Field(default=None, ge=0)
    shortlist: int = Field(default=20, ge=2, le=50)
    passages: int = Field(default=5, ge=1, le=100)
    ray: str | None = Field(default=None, min_length=1, exclude=True)  # a run does not keep it


class AgentSettings(Data, frozen=True):
    """Of the built-in agent's loop and its hooks."""

    max_steps: int = Field(default=8, ge=1)
    max_user_turns: int = Field(default=10, ge=0)
    tool_timeout: float = Field(default=30.0, gt=0, le=86_400)
    max_observation: int = Field(default=4000, ge=100)
    constrained: bool | None = None
    supervise: bool | None = None
    supervisor: Thresholds = Thresholds()
    smart: Smart = Smart()

    @field_validator("smart", mode="before")
    @classmethod
    def _switch(cls, given: object) -> object:
        return {"chains": given} if isinstance(given, bool) else given


class OwnAgentSettings(Data, frozen=True):
    """Of a user's own agent. A command runs in `agent_folder`, which is where it was given."""

    agent_command: str | None = None
    agent_folder: str | None = None
    agent_timeout: float = Field(default=120.0, gt=0, le=86_400)
    max_agent_calls: int = Field(default=100, ge=1)

    @field_validator("agent_command", mode="before")
    @classmethod
    def _runnable(cls, given: object) -> object:
        command = shlex.join(map(str, given)) if isinstance(given, list | tuple) else given
        if not isinstance(command, str):
            return command
        if not (words := shlex.split(command)):
            raise ValueError("it is empty")
        if shell := [word for word in words if word in ("|", "||", "&&", ";", "<", ">", "2>&1")]:
            raise ValueError(f"it runs with no shell, so {shell[0]} means nothing. Use a script")
        if keys.scrub(command) != command or keys.spells_out_a_secret(command):
            raise ValueError("it is saved with the run, so put its key in the environment instead")
        return command


class TrainingSettings(Data, frozen=True):
    """docs/training.md describes each. Where one is None, the model and the device decide."""

    every: int | None = Field(default=None, ge=1)
    teacher_epochs: int | None = Field(default=None, ge=0)
    flywheel: Flywheel = Flywheel()
    lora: LoraShape = LoraShape()
    distill: Distill = Distill()
    rl: Rl = Rl()
    train: Train = Train()


class Settings(
    SearchSettings,
    BudgetSettings,
    RetrievalSettings,
    AgentSettings,
    OwnAgentSettings,
    TrainingSettings,
    frozen=True,
):
    """Every part's settings, and the models. Where one is None, the task or the models decide."""

    actor: Literal["program", "agent"] | str | None = None
    metric: str | None = None
    model: str | None = None
    student: str | None = None
    comparator_model: str | None = None
    judge_model: str | None = None
    supervisor_model: str | None = None
    user_model: str | None = None
    base_url: str | None = None
    roles: Roles = Roles()
    concurrency: int | None = Field(default=None, ge=1, le=1024)
    cache: bool = True

    _specs = field_validator(*SHORTHANDS)(check_spec)
    _url = field_validator("base_url")(check_url)

    @field_validator("metric")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        return canonical_metric_name(name) if name is not None else None

    @property
    def student_model(self) -> str | None:
        return self.student or self.roles.student.model

    @property
    def teacher_model(self) -> str | None:
        """Where there is a student, it is the actor, and the model given as the actor teaches."""
        return (self.model or self.roles.actor.model) if self.student_model else None

    @property
    def actor_model(self) -> str | None:
        return self.student_model or self.model or self.roles.actor.model

    @property
    def supervised(self) -> bool:
        """Naming the supervisor's model is asking for it."""
        named = bool(self.supervisor_model or self.roles.supervisor.model)
        return named if self.supervise is None else self.supervise

    def without_student(self) -> "Settings":
        roles = self.roles.model_copy(update={"student": Endpoint()})
        return self.model_copy(update={"student": None, "roles": roles})

    def graduated(self) -> "Settings":
        """With the student, if there is one, as the actor's model and with no teacher."""
        if not self.student_model:
            return self
        roles = self.roles.model_copy(update={"actor": self.roles.student})
        others = {
            self.judge_model,
            roles.judge.model,
            self.comparator_model,
            roles.comparator.model,
        }
        if self.teacher_model and others <= {None, MANUAL}:  # it stays the judge
            own = {"model": self.teacher_model, "temperature": None}
            judge = self.roles.actor.model_copy(
                update=own | roles.judge.model_dump(exclude_defaults=True)
            )
            roles = roles.model_copy(update={"judge": judge})
        changes = {"model": self.student_model, "roles": roles}
        return self.model_copy(update=changes).without_student()

    def deployed(self) -> "Settings":
        """Without the comparator, which only a run needs."""
        roles = self.roles.model_copy(update={"comparator": Endpoint()})
        return self.model_copy(update={"comparator_model": None, "roles": roles})

    def endpoints(self, default_url: str | None, judged: bool = False) -> dict[str, Endpoint]:
        """The roles that have a model. If the task is `judged`, some model will be the judge."""
        specs = {role: getattr(self, name) for name, role in SHORTHANDS.items()}
        specs |= {"embedding": self.embedding_model}
        found = {}
        for role, spec in specs.items():
            own: Endpoint = getattr(self.roles, role)
            own = own.model_copy(update={"model": spec or own.model})
            if own.model == MANUAL and role != "comparator":
                raise InputError(f"only the comparator can be manual. Give the {role} a model.")
            if own.model and (role != "embedding" or own.kind == "openai"):
                found[role] = own
        if self.supervise is False:
            found.pop("supervisor", None)
        judges = ("comparator", "actor", "student")
        others = [e for role in judges if (e := found.get(role)) and e.name]
        if not judged:
            found.pop("judge", None)
        elif "judge" not in found and others:
            changes = self.roles.judge.model_dump(exclude_defaults=True)
            found["judge"] = others[0].model_copy(update={"temperature": None, **changes})
        names = {"actor": "teacher", "student": "actor"} if "student" in found else {}
        return {names.get(r, r): self._filled(r, own, default_url) for r, own in found.items()}

    def _filled(self, role: str, own: Endpoint, default_url: str | None) -> Endpoint:
        priced = own.input_price is not None and (
            own.output_price is not None or role not in _USUAL
        )
        if self.max_cost is not None and own.remote and not priced:
            raise InputError(
                f"--max-cost needs the price of {own.model}. In the --config file, under "
                f"[roles.{role}], set input_price and output_price in dollars per million tokens."
            )
        if own.kind == "vllm" and self.student_model:
            sharing: dict[str, Any] = {"gpu_memory_utilization": _VLLM_SHARE}
            if own.model == self.student_model:  # in any role, so that one engine serves them all
                sharing |= adapters.vllm_options(self.lora.rank)
            own = own.model_copy(update={"extra": sharing | own.extra})
        temperature, cap = _USUAL.get(role, (None, None))
        shared = own.kind == "openai" or (own.kind == "dspy" and own.name.startswith("openai/"))
        return own.model_copy(
            update={
                "base_url": own.base_url or ((self.base_url or default_url) if shared else None),
                "temperature": temperature if own.temperature is None else own.temperature,
                "max_output_tokens": own.max_output_tokens or cap,
            }
        )
