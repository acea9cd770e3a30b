"""The file that makes a folder a bundle."""

from pathlib import Path
from typing import Literal

from avatar_engine.core.data import Data
from avatar_engine.core.errors import InputError

BUNDLE_FORMAT = 1
MANIFEST = "bundle.json"


class Manifest(Data, frozen=True):
    """`files` are those that the actor reads. `needs` says what it uses that is not among them."""

    format: Literal[1] = 1
    run: str
    policy: str
    files: tuple[str, ...]
    needs: tuple[str, ...]

    def check(self, folder: Path) -> None:
        if lost := [name for name in self.files if not (folder / name).is_file()]:
            raise InputError(f"the bundle {folder} has lost {lost[0]}. Copy or export it again.")
