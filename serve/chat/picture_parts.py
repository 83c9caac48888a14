"""Reads the picture in a part of a message. What a request names is never opened or fetched."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...device import RingmillError
from ..errors import quoted

PICTURE_TYPES = ("image", "image_url", "input_image")  # as chat, Responses, Messages and transformers name such parts

_HEAD = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_STANDARD = bytes.maketrans(b"-_", b"+/")
_WAY_OUT = (
    "this server takes pictures inline only, and opens no URL, path or file id; send the file's bytes in base64, "
    "after data: and its type, as in data:image/png;base64,iVBORw0K..."
)


def is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PICTURE_TYPES


def url_part(url: Any) -> dict[str, Any]:
    """The part that every protocol translates its pictures into."""
    return {"type": "image_url", "image_url": {"url": url}}


def base64_part(data: str) -> dict[str, Any]:
    """For bare base64. Some clients put a URL in its place, and that is left to be read or refused as one."""
    return url_part(data if ":" in data[:16] else f"data:;base64,{data}")


def content_of(parts: Sequence[str | dict[str, Any]]) -> str | list[str | dict[str, Any]]:
    """A message's content, from its texts and picture parts."""
    return "\n".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else list(parts)


def file_bytes(part: Mapping[str, Any]) -> bytes:
    """Only a Python caller can give bytes, a Path or a PIL image, since JSON has no such values."""
    match part:
        case {"image": bytes() | bytearray() | memoryview() as data}:
            return bytes(data)
        case {"image": Path() as path}:
            return _read(path)
        case {"image": image} if hasattr(image, "getbands"):
            return _saved(image)
        case {"image_url": {"url": str(url)} | str(url)}:
            return _decoded(url)
        case {"image": str(url)} if _HEAD.match(url):
            return _decoded(url)
        case {"image": other}:
            raise RingmillError(f"it is {quoted(other)}; {_WAY_OUT}, or from Python as bytes, a Path or a PIL image")
    raise RingmillError(f"it holds no picture's data; {_WAY_OUT}")


def _decoded(url: str) -> bytes:
    """The media type is not read, because the file says what it is."""
    if not (head := _HEAD.match(url)):
        raise RingmillError(f"it is {quoted(url)}; {_WAY_OUT}")
    digits = url[head.end() :].encode(errors="replace").translate(_STANDARD, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RingmillError(f"{quoted(url[head.end() :])} is not base64, or is cut off; {_WAY_OUT}") from None


def _read(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise RingmillError(f"{path} cannot be read ({error.strerror}); check the path") from None


def _saved(image: Any) -> bytes:
    """PNG loses nothing, and keeps the EXIF that says how the picture is turned."""
    file = io.BytesIO()
    try:
        if image.mode.startswith("I"):  # converting to colour would clip 16-bit greys at 255
            image = image.convert("I").convert("I;16")
        kept = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGBA")
        kept.save(file, "PNG", compress_level=1, exif=image.getexif())
    except (OSError, ValueError) as error:
        raise RingmillError(f"the PIL image cannot be read ({error}); give its file's bytes") from None
    return file.getvalue()
