"""Settings from their layers: what a run saved, then a TOML file, then the caller's options."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from avatar_engine.config import SHORTHANDS, SearchSettings, Settings, TrainingSettings
from avatar_engine.core.errors import InputError, invalid, suggest
from avatar_engine.core.policy import Policy
from avatar_engine.data.config import read_toml
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.models.endpoint import Endpoint, url_from_environment
from avatar_engine.models.image_encoder import DEFAULT_IMAGE_MODEL
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.encoders import encoder_name
from avatar_engine.runs.tasks import resolve_metric
from avatar_engine.supervisor.triggers import SUPERVISOR

log = logging.getLogger(__name__)

_OF_LEARNING = {*SearchSettings.model_fields, *TrainingSettings.model_fields}
_OF_LEARNING |= {"actor", "priors", "encoders", "student"}
_OF_LEARNING -= {"seed", "max_prompt_tokens"}  # a benchmark's baselines use these


def layered(
    config: str | Path | None, given: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> Settings:
    if callable(given.get("metric")):
        raise InputError("a metric function belongs to the task: use Task(metric=...).")
    values = dict(saved or {})
    for source, layer in ((config, read_toml(Path(config)) if config else {}), ("options", given)):
        values = _merged(values, layer)
        if layer.get("agent_command") or layer.get("agent_folder"):
            values["agent_folder"] = str(
                Path(layer.get("agent_folder") or "").expanduser().resolve()
            )
        try:
            settings = Settings.model_validate(values)
        except ValidationError as error:
            raise invalid(source or "run.json", error, _hint) from None
        for shorthand, role in SHORTHANDS.items():  # a later layer's model wins, however written
            if not layer.get(shorthand) and layer.get("roles", {}).get(role, {}).get("model"):
                values[shorthand] = None
    settings = Settings.model_validate(values)
    if saved and given.get("base_url") and settings.roles.actor.base_url:
        return Settings.model_validate(
            _merged(values, {"roles": {"actor": {"base_url": given["base_url"]}}})
        )
    return settings


def for_use(
    config: str | Path | None, given: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> Settings:
    """`layered` where nothing is learned. One file can serve every command, so it may say more."""
    if unused := [name for name in given if name in _OF_LEARNING and given[name] is not None]:
        raise InputError(f"{unused[0]} is a setting of optimize or evolve, and does nothing here.")
    return layered(config, given, saved)


def learned(policy: Policy) -> dict[str, Any]:
    """The settings that a policy has its own values for. Options still override them."""
    return {"supervisor": policy["supervisor"]} if policy[SUPERVISOR] else {}


def resolve(task: Task, settings: Settings) -> tuple[Task, Settings]:
    """Fill in, once, whatever the user left to the task. The run saves the result."""
    if not task.train:
        raise InputError(
            f"{task.name} has no train file, such as train.jsonl, so it can only be benchmarked. "
            "Add one, or name its test file instead of the folder, to have that split three ways."
        )
    task = resolve_metric(task, settings.actor_model is not None)
    advised = bool(settings.comparator_model or settings.roles.comparator.model)
    if advised and settings.comparator == "blind":
        raise InputError("the blind comparator takes no model. Remove one of the two settings.")
    if settings.ray and task.kb is None:
        log.warning("--ray is not used: it shares out work on a knowledge base, and there is none.")
    if settings.judge_model and not task.is_judged:
        log.warning("--judge-model is not used, as the metric is not judge or rubric.")
    if task.lookalike_labels:
        log.warning(
            "These labels differ only in their spelling, and count as different classes: %s. "
            "If any are the same class, spell them alike.",
            ", ".join(map(repr, task.lookalike_labels)),
        )
    embedding = settings.embedding_model or settings.roles.embedding.model or task.embedding_model
    usual = {"embedding_model": embedding, "patience": settings.patience or (4 if advised else 2)}
    if task.kb and (task.kb.nodes.has_images or task.has_image_queries):
        named = settings.image_model or task.image_model or DEFAULT_IMAGE_MODEL
        usual["image_model"] = encoder_name(named)
    return task, settings.model_copy(update=usual)


def models_for(
    settings: Settings, budget: Budget, saved_url: str | None = None, judged: bool = False
) -> ModelRegistry:
    endpoints = settings.endpoints(url_from_environment() or saved_url, judged)
    return ModelRegistry(endpoints, budget, settings.concurrency)


def _hint(place: tuple[Any, ...]) -> str:
    name, table = str(place[-1]), Settings
    for key in place[:-1]:
        table = table.model_fields[key].annotation  # type: ignore[assignment]
    if len(place) == 1 and name in Endpoint.model_fields:
        return "; it belongs under a role, such as [roles.actor]"
    near = suggest("max_output_tokens" if name == "max_tokens" else name, table.model_fields)
    return f".{near}" if near else ""


def _merged(values: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, value in layer.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key, {}), Mapping):
            merged[key] = _merged(merged.get(key, {}), value)
        elif value is not None:
            merged[key] = value
    return merged
