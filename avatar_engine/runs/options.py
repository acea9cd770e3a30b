"""Settings from their layers: what a run saved, then a TOML file, then the caller's options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from avatar_engine.config import LIMITS, SHORTHANDS, Settings
from avatar_engine.core.errors import InputError, invalid, suggest
from avatar_engine.core.policy import Policy
from avatar_engine.core.record import RunRecord
from avatar_engine.data.config import read_toml
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.supervisor.triggers import SUPERVISOR

_OF_LEARNING = {"actor", "comparator", "epochs", "patience", "sample", "val_sample", "margin"}
_OF_LEARNING |= {
    "priors",
    "demos",
    "student",
    "every",
    "flywheel",
    "lora",
    "distill",
    "rl",
    "train",
}


def layered(
    config: str | Path | None, given: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> Settings:
    if callable(given.get("metric")):
        raise InputError("a metric function belongs to the task: use Task(metric=...).")
    values = dict(saved or {})
    for source, layer in ((config, read_toml(Path(config)) if config else {}), ("options", given)):
        values = _merged(values, layer)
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


def supervised(policy: Policy, settings: Settings) -> Policy:
    return policy.but(supervisor=settings.supervisor if settings.supervised else None)


def learned(policy: Policy) -> dict[str, Any]:
    """The settings that a policy has its own values for. Options still override them."""
    return {"supervisor": policy["supervisor"]} if policy[SUPERVISOR] else {}


def usable(folder: RunFolder) -> RunRecord:
    """The record of a run whose actor the engine can make again."""
    if (record := folder.record()).job == "compile":
        raise InputError(
            f"{folder.path} optimized a DSPy program. Use the module that compile returned, or "
            "compile again."
        )
    return record


def reused(record: RunRecord) -> dict[str, Any]:
    """A run's settings, for using its actor. Its limits were for itself alone."""
    return layered(None, {}, record.settings).graduated().model_dump(exclude=set(LIMITS))


def of_actor(folder: RunFolder) -> dict[str, Any]:
    """The same with what its policy learned, and with a bundle's own weights."""
    saved = reused(folder.record()) | learned(folder.policy())
    if folder.merged.is_dir():
        saved["model"] = f"{saved['model'].partition(':')[0]}:{folder.merged}"
    return saved


def reused_whole(record: RunRecord) -> dict[str, Any]:
    """A run's settings, for training on from it."""
    own = {*LIMITS, "actor"} | ({"max_steps"} if record.actor != "agent" else set())
    kept = {key: value for key, value in record.settings.items() if key not in own}
    if record.actor == "program":  # its model wrote code, and was not chosen as a teacher
        return kept | {"model": None, "roles": kept["roles"] | {"actor": {}}}
    return kept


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
