"""Reading pickles and torch files as plain data. No class or function that they name is run."""

import codecs
import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError

File = Path | zipfile.Path

_STORAGES = {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Byte": "u1"}
_STORAGES |= {"Double": "<f8", "Float": "<f4", "Half": "<f2"}


class _Type:
    """In place of NumPy's dtype, with which a file could pass bytes off as objects."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def read(self, raw: bytes) -> list[Any]:
        kind = np.dtype(self.code).newbyteorder(">" if self.order == ">" else "<")
        if kind.kind not in "biufUS":
            raise pickle.UnpicklingError(f"it holds NumPy values of the type {self.code}")
        return np.frombuffer(raw, kind).tolist() if kind.itemsize else [""]


class _List(list[Any]):
    """In place of a NumPy array, which is read flat."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, kind, _, content = state
        self.extend(content if isinstance(content, list) else kind.read(content))


class Tensor(NamedTuple):
    storage: tuple[str, str]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_PLAIN: dict[str, Any] = {
    "builtins.bytes": lambda: b"",
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda content, encoding: codecs.latin_1_encode(content)[0],
    "numpy.dtype": _Type,
    "numpy.ndarray": None,
    "numpy.core.multiarray.scalar": lambda kind, raw=b"": kind.read(raw)[0],
    "numpy.core.multiarray._reconstruct": lambda *_: _List(),
    "numpy.core.numeric._frombuffer": lambda raw, kind, *_: kind.read(raw),
    "pandas._libs.missing.NA": float("nan"),
}
_TORCH = _PLAIN | {f"torch.{name}Storage": code for name, code in _STORAGES.items()}
_TORCH["torch._utils._rebuild_tensor_v2"] = lambda *parts: Tensor(*parts[:4])


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        usual = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (whole := f"{usual}.{name}") not in self._known:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")
        found = self._known[whole]
        # A wrapper, so that a file cannot set attributes on what other files will use.
        return (lambda *arguments: found(*arguments)) if callable(found) else found

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        if pid[1] not in _STORAGES.values():
            raise pickle.UnpicklingError("it holds a tensor of an unknown type")
        return pid[1], str(pid[2])


def read_dict(path: File) -> dict[Any, Any]:
    with _reading(path), path.open("rb") as file:
        if not isinstance(found := _Unpickler(file, _PLAIN).load(), dict):
            raise ValueError("it holds no dictionary")
    return found


def read_tensor(path: File) -> Array:
    with tensors(path) as (found, read):
        return read(found)


@contextmanager
def tensors(path: File) -> Iterator[tuple[Any, Callable[[Tensor], Array]]]:
    """What `torch.save` was given, with a `Tensor` for each tensor, and a way to read those."""
    with (
        _reading(path),
        zipfile.ZipFile(path if isinstance(path, Path) else io.BytesIO(path.read_bytes())) as saved,
    ):
        [index] = [name for name in saved.namelist() if name.endswith("/data.pkl")]
        stored = lru_cache(maxsize=1)(lambda key: saved.read(f"{index[:-4]}/{key}"))

        def read(tensor: Tensor) -> Array:
            kind = np.dtype(tensor.storage[0])
            if kind.kind not in "iuf":
                raise ValueError("a tensor holds no numbers")
            offset, *strides = (kind.itemsize * n for n in (tensor.offset, *tensor.strides))
            return np.ndarray(tensor.shape, kind, stored(tensor.storage[1]), offset, strides)

        with saved.open(index) as file:
            found = _Unpickler(file, _TORCH).load()
        yield found, read


@contextmanager
def _reading(path: File) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # noqa: BLE001 - a damaged pickle can fail in any way
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}. Download it again.") from None
