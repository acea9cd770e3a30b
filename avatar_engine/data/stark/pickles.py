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
from typing import IO, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError

File = Path | zipfile.Path
T = TypeVar("T")

_CHUNK = 1 << 20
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


def _stand_in(known: Mapping[str, Any], module: str, name: str) -> Any:
    usual = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
    if (qualified := f"{usual}.{name}") not in known:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")
    found = known[qualified]
    # A wrapper, so that a file cannot set attributes on what other files will use.
    return (lambda *arguments: found(*arguments)) if callable(found) else found


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(self._known, module, name)

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        if pid[1] not in _STORAGES.values():
            raise pickle.UnpicklingError("it holds a tensor of an unknown type")
        return pid[1], str(pid[2])


class _Memo(dict[int, Any]):
    """An unpickler's memo holds every object to the end. This one holds only the `wanted`."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted, self._count = wanted, 0

    def __len__(self) -> int:
        return self._count

    def __setitem__(self, number: int, value: Any) -> None:
        self._count += 1
        if number in self._wanted:
            super().__setitem__(number, value)


class _Converter(pickle._Unpickler):
    """Converts the values of the outermost dictionary as they come, and lets go of them.

    It is the unpickler that is written in Python, since the one in C takes no other memo.
    """

    stack: list[Any]
    metastack: list[Any]

    def __init__(self, file: IO[bytes], memo: _Memo, convert: Callable[[Any, Any], Any]) -> None:
        super().__init__(file)
        self.memo, self._convert, self.converted = memo, convert, dict[Any, Any]()

    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(_PLAIN, module, name)

    def drain(self, outermost: Any) -> None:
        if not isinstance(outermost, dict):
            raise ValueError("it holds no dictionary")
        self.converted |= {key: self._convert(key, value) for key, value in outermost.items()}
        outermost.clear()

    def _set_items(self) -> None:
        pickle._Unpickler.dispatch[pickle.SETITEMS[0]](self)  # type: ignore[arg-type]
        if not self.metastack and len(self.stack) == 1:
            self.drain(self.stack[0])

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.SETITEMS[0]: _set_items
    }


def read_converted(path: File, convert: Callable[[Any, Any], T]) -> dict[Any, T]:
    """A pickled dictionary with `convert(key, value)` for each value, of which only about a
    thousand are in memory at a time."""
    with _reading(path):
        with path.open("rb") as file:
            memo = _Memo(_fetched(file))
        with path.open("rb") as file:
            converter = _Converter(file, memo, convert)
            converter.drain(converter.load())
    return converter.converted


def _fetched(file: IO[bytes]) -> set[int]:
    """Every place of the memo that a pickle fetches, and some more: it is not parsed, so any byte
    that looks like the instruction counts. The first 256 places have a shorter instruction."""
    found, rest = set(range(256)), b""
    while chunk := file.read(_CHUNK):
        data = np.frombuffer(rest + chunk, np.uint8)
        starts = np.flatnonzero(data[:-4] == pickle.LONG_BINGET[0])
        found.update(np.unique(data[starts[:, None] + np.arange(1, 5)].view("<u4")).tolist())
        rest = data[-4:].tobytes()
    return found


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
