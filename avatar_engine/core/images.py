"""Image files as people save them: checked, decoded upright, and made small enough to send.

An image's *source* is a path or a `data:` URL. No address is ever fetched. Decoding needs Pillow.
"""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from os import PathLike
from pathlib import Path
from sys import getsizeof
from typing import Any

from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.memo import MB, ByteCache

MAX_PIXELS, MAX_BYTES = 80_000_000, 100_000_000
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_SENT_SIDE, _SENT_BYTES = 1568, 1_500_000  # the larger providers shrink or refuse beyond these
_THUMBNAIL_SIDE = 160
_ORIENTATION = 0x0112
_OF_PIXELS = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "aspect", "icc_profile"}
_OF_PIXELS |= {"progressive", "progression", "interlace", "adobe", "adobe_transform", "gamma"}
_OF_PIXELS |= {"srgb", "chromaticity", "transparency", "background", "compression", "version"}
_OF_PIXELS |= {"duration", "loop", "timestamp"}
_DATA_URL = re.compile(r"data:([\w*.+/-]*);base64,")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|//", re.IGNORECASE)

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of an upright image's width and height."""

_sent = ByteCache[tuple[str, Box | None], str](128 * MB, getsizeof)


class ImageError(InputError):
    """The image at `source` cannot be used."""

    def __init__(self, source: str, problem: str) -> None:
        name = "the image" if is_inline(source) else f"the image {source[:300]}"
        super().__init__(f"{name} {problem}")
        self.source = source

    def at(self, where: str) -> InputError:
        """For the row of a task that names it."""
        hint = "Correct the row, or to go without images, put images = false in task.toml."
        return InputError(f"{where}: {self} {hint}")


def is_inline(source: str) -> bool:
    return source.startswith("data:")


def is_address(source: str) -> bool:
    return bool(_ADDRESS.match(source))


def source_of(given: object) -> str | None:
    """From a path, a `data:` URL, a file's bytes or a Pillow image. A path becomes a whole one."""
    if isinstance(given, bytes):
        return inline("image/*", given)
    if is_pillow_image(given):
        return _encoded(_flattened(given), "PNG")
    if not isinstance(given, str | PathLike | None):
        kind = type(given).__name__
        raise InputError(f"an image is a path, a data: URL, bytes or a Pillow image, not a {kind}.")
    if not given or is_inline(source := str(given)):
        return str(given) if given else None
    if is_address(source):
        raise ImageError(source, "is an address, and none is fetched. Give a file.")
    return str(Path(source).expanduser().absolute())


def is_image(value: object) -> bool:
    """Whether a value of unknown meaning is one: a path counts if it ends like an image's."""
    if not isinstance(value, str | PathLike):
        return isinstance(value, bytes) or is_pillow_image(value)
    is_file = str(value).lower().endswith(SUFFIXES) and not is_address(str(value))
    return is_file or is_inline(str(value))


def is_pillow_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def inline(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def split_inline(url: str) -> tuple[str, bytes]:
    """The media type and the bytes of a `data:` URL."""
    try:
        if head := _DATA_URL.match(url):
            return head[1], base64.b64decode(url[head.end() :], validate=True)
    except ValueError:
        pass
    raise ImageError(url, "is not of the form data:image/png;base64,...")


def content_of(source: str) -> bytes:
    if is_inline(source):
        return split_inline(source)[1]
    if state_of(source)[0] > MAX_BYTES:
        raise ImageError(source, f"has more than {MAX_BYTES:,} bytes. Save a smaller one.")
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise ImageError(source, f"cannot be read: {error.strerror}.") from None


def state_of(path: str) -> tuple[int, int, int]:
    """A file's size, its inode and when it was written. A new link to it changes none of them."""
    try:
        if Path(path).is_file():
            stat = Path(path).stat()
            return stat.st_size, stat.st_ino, stat.st_mtime_ns
    except OSError as error:
        raise ImageError(path, f"cannot be read: {error.strerror}.") from None
    raise ImageError(path, "is missing.")


def key_of(source: str) -> str:
    """A hash of its bytes."""
    return hash_of(content_of(source)) if is_inline(source) else _file_key(source, state_of(source))


def hash_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@lru_cache(maxsize=1 << 16)
def _file_key(path: str, state: object) -> str:
    return hash_of(content_of(path))


def decode(source: str, side: int, box: Box | None = None) -> Any:
    """Upright and in RGB, on white. A large JPEG is decoded at no less than `side` pixels."""
    with _opened(source) as image:
        if box is None:
            image.draft("RGB", (side, side))
        upright = _flattened(image)
    if box is None:
        return upright
    left, top, right, bottom = (round(x * n) for x, n in zip(box, upright.size * 2, strict=True))
    return upright.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def size_of(source: str) -> tuple[int, int]:
    """Its width and height, when upright."""
    with _opened(source) as image:
        width, height = image.size
        return (height, width) if image.getexif().get(_ORIENTATION, 1) > 4 else (width, height)


def for_model(source: str, box: Box | None = None) -> str:
    """As a `data:` URL that every provider takes, with no EXIF, which may say where it was made."""
    if (url := _sent.get(key := (key_of(source), box))) is None:
        _sent.put(key, url := _for_model(source, box))
    return url


def _for_model(source: str, box: Box | None) -> str:
    with _opened(source) as image:
        kind = image.format
        is_plain = kind in ("JPEG", "PNG") and image.mode == "RGB" and max(image.size) <= _SENT_SIDE
        is_bare = not (_has_metadata(image) or "transparency" in image.info)
    upright, content = decode(source, _SENT_SIDE, box), content_of(source)
    if is_plain and is_bare and box is None and len(content) <= _SENT_BYTES:
        return inline(f"image/{kind.lower()}", content)
    upright.thumbnail((_SENT_SIDE, _SENT_SIDE))
    if kind not in ("JPEG", "MPO") and len(exact := _encoded(upright, "PNG")) <= _SENT_BYTES:
        return exact  # the small print of a chart stays sharp
    return _encoded(upright, "JPEG")


def thumbnail(source: str) -> str:
    image = decode(source, _THUMBNAIL_SIDE)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return _encoded(image, "JPEG", quality=60)


def write_image(source: str, folder: Path, key: str = "", is_shared: bool = False) -> str:
    """Copy it into the folder's `images`, named by its `key`. Returns its path from there.

    If it `is_shared`, it loses its metadata. Its name then also has the hash of what is left.
    """
    with _opened(source) as image:
        kind, content = "JPEG" if image.format == "MPO" else image.format, content_of(source)
        if is_shared and _has_metadata(image):
            kind = "JPEG" if kind == "JPEG" else "PNG"
            content = split_inline(_encoded(_flattened(image), kind, quality=95))[1]
    key, own = key or key_of(source), hash_of(content)
    stem = key if own == key else f"{key}-{own}"
    (folder / "images").mkdir(exist_ok=True)
    (folder / (name := f"images/{stem}.{kind.lower().replace('jpeg', 'jpg')}")).write_bytes(content)
    return name


def is_copy_of(source: str, key: str) -> bool:
    """Whether it is the image with this key, or what `write_image` made of that."""
    own = key_of(source)
    return own == key or (not is_inline(source) and Path(source).stem == f"{key}-{own}")


def _has_metadata(image: Any) -> bool:
    """EXIF, XMP, IPTC or a comment, any of which may say where it was made, or by whom."""
    return bool(image.getexif() or image.info.keys() - _OF_PIXELS)


@contextmanager
def _opened(source: str) -> Iterator[Any]:
    """Only its header has been read."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError as error:
        raise missing_extra("reading an image", "images", error) from None
    too_large = ImageError(source, f"has more than {MAX_PIXELS:,} pixels. Save a smaller one.")
    file = io.BytesIO(content_of(source))
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(file, formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ImageError(
            source, "is damaged, or is no JPEG, PNG, WebP, GIF, BMP or TIFF."
        ) from None
    except ImageError:
        raise
    except Exception as error:  # noqa: BLE001 - each of Pillow's decoders raises its own kinds
        raise ImageError(source, f"is damaged ({error}).") from None


def _flattened(image: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image


def _encoded(image: Any, kind: str, quality: int = 88) -> str:
    image.save(file := io.BytesIO(), kind, quality=quality)
    return inline(f"image/{kind.lower()}", file.getvalue())
