"""Failures, named by who must act."""

import sysconfig
import traceback
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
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


def users_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The last place in the user's own code that an exception passed through."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    others = (f"{Path(__file__).parent.parent}/", "<frozen", *libraries)
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame for frame in frames if not frame.filename.startswith(others)), None)


def described(error: BaseException) -> str:
    """With its place in the user's code, by the file's name alone."""
    frame, text = users_frame(error), f"{type(error).__name__}: {error}"
    return f"{Path(frame.filename).name}, line {frame.lineno}: {text}" if frame else text
