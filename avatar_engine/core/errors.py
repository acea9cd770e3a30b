"""Failures, named by who must act."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError


class AvatarError(Exception):
    """The work could not be done. The message says why and what to try."""


class InputError(AvatarError, ValueError):
    """A file, option or argument is wrong. The message says which, and how to mend it."""


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, or nothing if none is near."""
    near = get_close_matches(wrong, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def invalid(
    source: object,
    error: ValidationError,
    hint: Callable[[tuple[Any, ...]], str] = lambda place: "",
    under: tuple[str, ...] = (),
) -> InputError:
    """Restate a validation failure in terms of the user's file or options.

    `hint` goes on from the name of an unknown setting, given its place. `under` is the place of
    the value that was validated.
    """
    problems = []
    for item in error.errors():
        key = ".".join(map(str, (*under, *item["loc"])))
        if item["type"] == "extra_forbidden":
            problems.append(
                f"unknown setting {key!r}{hint(item['loc']) or '; remove it or check its spelling'}"
            )
        else:
            message = item["msg"].removeprefix("Value error, ")
            problems.append(f"{key}: {message}" if key else message)
    return InputError(f"{source}: {'; '.join(problems[:5])}")


def missing_extra(what: str, extra: str, error: ImportError) -> AvatarError:
    """An optional package is absent, or is there but broken."""
    if isinstance(error, ModuleNotFoundError) and "." not in (error.name or "."):
        return InputError(f'{what} needs {error.name}. Run: pip install "avatar-engine[{extra}]"')
    return AvatarError(f"{what} needs a package that fails to import: {error}")
