"""The `manual` comparator: prompts go to files, and someone saves each reply beside its prompt."""

from pathlib import Path

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.models import keys


class AwaitingReplyError(AvatarError):
    """The run stops here until the reply is saved."""


class Manual:
    """A folder in which a person stands in for the comparator's model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def exchange(self, number: int, prompt: str) -> tuple[Path, str]:
        """The reply to this round's prompt, and the file that holds it."""
        asked = self._folder / f"prompt-{number}.md"
        for path in sorted(self._folder.glob(f"reply-{number}.*")):
            try:
                return path, keys.scrub(path.read_text(encoding="utf-8-sig"))
            except UnicodeDecodeError:
                raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        self._folder.mkdir(exist_ok=True)
        asked.write_text(prompt + "\n", encoding="utf-8")
        raise AwaitingReplyError(
            f"the comparator's prompt is in {asked}. Save the reply as "
            f"{self._folder / f'reply-{number}.json'}"
        )
