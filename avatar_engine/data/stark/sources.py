"""Finding a STaRK knowledge base's files: in a local copy, or on the Hugging Face hub."""

import logging
import math
import os
import sys
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from avatar_engine.core.data import Data
from avatar_engine.core.errors import InputError, suggest

log = logging.getLogger(__name__)

PREFIX = "stark:"
EMBEDDING_MODEL = "text-embedding-ada-002"
QUERIES, HUMAN_QUERIES = "stark_qa/stark_qa.csv", "stark_qa/stark_qa_human_generated_eval.csv"
INDEXES = ("train", "val", "test", "test-0.1")
_REPOSITORY = "snap-stanford/stark"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class About(Data, frozen=True):
    description: str
    published: dict[str, float]
    memory: int = 0
    graph: str = ""
    candidates: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    relations: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """With no `root`, the files come from the hub."""

    name: str
    root: Path | None
    about: About

    @classmethod
    def of(cls, spec: str) -> "Source":
        name, _, folder = spec.removeprefix(PREFIX).partition(":")
        known = tomllib.loads(Path(__file__).with_name("sets.toml").read_text(encoding="utf-8"))
        if name not in known:
            raise InputError(f"STaRK has {', '.join(known)}, not {name!r}.{suggest(name, known)}")
        folder = folder or os.environ.get("AVATAR_STARK", "")
        root = Path(folder).expanduser().resolve() if folder else None
        return cls(name, root, About(**known[name]))

    def __str__(self) -> str:
        return f"{PREFIX}{self.name}" + (f":{self.root}" if self.root else "")

    def check_memory(self) -> None:
        """Refuse to download a knowledge base that this machine could not open."""
        if self.root or (have := _memory_bytes() / 1e9) >= self.about.memory:
            return
        from huggingface_hub import try_to_load_from_cache

        file = f"skb/{self.name}/processed.zip"
        if not isinstance(try_to_load_from_cache(_REPOSITORY, file, repo_type="dataset"), str):
            raise InputError(
                f"{self} needs about {self.about.memory} GB of memory for its first run, and "
                f"{have:.1f} GB can be used here, so it is not downloaded. Use a larger machine. "
                f"To try anyway, download {_REPOSITORY} yourself and name its folder: "
                f"{self}:FOLDER, or AVATAR_STARK=FOLDER."
            )

    def file(self, part: str, *names: str) -> Path:
        if found := self.optional(part, *names):
            return found
        raise InputError(
            f"{self.root or _REPOSITORY} has no {part}/{self.name}/{names[-1]}. Name the folder "
            f"that holds qa/ and skb/, as in {_REPOSITORY} on Hugging Face."
        )

    def optional(self, part: str, *names: str) -> Path | None:
        """The hub has PART/NAME/. The stark-qa package keeps both parts under NAME/."""
        if self.root is None:
            return _downloaded(f"{part}/{self.name}/{names[-1]}") if part != "emb" else None
        homes = (self.root / part / self.name, self.root / self.name, self.root)
        return next((path for h in homes for name in names if (path := h / name).exists()), None)


def _memory_bytes() -> float:
    """The least of the machine's memory, its container's limit and this process's."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(Path(path).read_bytes()))
    return min(limit for limit in limits if limit > 0)


def _downloaded(file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            return Path(
                hf_hub_download(_REPOSITORY, file, repo_type="dataset", local_files_only=True)
            )
        except errors.LocalEntryNotFoundError:
            if file.endswith(".zip"):
                log.warning("Downloading %s of %s (once).", file, _REPOSITORY)
            return Path(hf_hub_download(_REPOSITORY, file, repo_type="dataset"))
    except Exception as error:  # noqa: BLE001 - the hub's HTTP client has errors of its own
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, FileNotFoundError
        ):
            return None
        raise InputError(
            f"cannot download {file} of {_REPOSITORY} ({type(error).__name__}). If you have a "
            "copy, name its folder: stark:NAME:FOLDER, or AVATAR_STARK=FOLDER."
        ) from None
