"""The file that makes a folder a bundle."""

from pathlib import Path
from typing import Literal

from avatar_engine.core.data import Data
from avatar_engine.core.errors import InputError

BUNDLE_FORMAT = 2
MANIFEST = "bundle.json"
_DISPENSABLE = ("indexes/", "program.py", "prompt.txt", "tools.json")


class Manifest(Data, frozen=True):
    """`files` are all the others in the folder, and `needs` is what the actor uses besides.

    `examples` are the queries of the training examples that the policy holds. Format 1 lists
    neither those nor the files in tools/.
    """

    format: Literal[1, 2] = 2
    run: str
    policy: str
    files: tuple[str, ...]
    needs: tuple[str, ...]
    examples: tuple[str, ...] = ()

    def check(self, folder: Path) -> None:
        needed = (name for name in self.files if not name.startswith(_DISPENSABLE))
        if lost := [name for name in needed if not (folder / name).is_file()]:
            raise InputError(f"the bundle {folder} has lost {lost[0]}. Copy or export it again.")
