"""From a picture file's chunks to upright RGB pixels, with Pillow."""

import io
import math
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from .containers import Container, damaged

# A larger picture is first shrunk to a half, a third or a quarter, which leaves it over 2.7 million pixels.
WHOLE_PIXELS = 25_000_000
_BAND_PIXELS = 1 << 18
_MORE_DATA = memoryview(bytes(range(254, 0, -1)))  # with no marker in it
_LIGHT = 200  # a grey that is hard to see on white

# Image.open would offer the file to other plugins too, and warn of its size.
_PLUGINS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DAMAGE = OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error, Image.DecompressionBombError


def check(container: Container) -> None:
    """Raise unless `decode` will give the whole picture."""
    small, _ = _load(container, 8)
    if container.format == "PNG" and not _has_every_row(container):
        raise damaged("PNG")
    if (
        container.format == "JPEG"
    ):  # the decoder makes up what an early end marker cuts off. Only then is more data read
        longer = replace(container, chunks=[*container.chunks[:-1], _MORE_DATA, container.chunks[-1]])
        if _load(longer, 8)[0].tobytes() != small.tobytes():
            raise damaged("JPEG")


def _has_every_row(png: Container) -> bool:
    """Where a PNG's compressed stream ends early, Pillow leaves the remaining rows black."""
    width, height, depth, colours = struct.unpack_from(">IIBB", png.chunks[1], 8)
    missing: int = height * (1 + math.ceil(width * depth * {2: 3, 4: 2, 6: 4}.get(colours, 1) / 8))
    stream = zlib.decompressobj()
    packed = b"".join(chunk[8:-4] for chunk in png.chunks if bytes(chunk[4:8]) == b"IDAT")
    with suppress(zlib.error):
        for at in range(0, len(packed), 4096):  # which inflate to at most 4 MB
            if (missing := missing - len(stream.decompress(packed[at : at + 4096]))) <= 0 or stream.eof:
                break
    return missing <= 0


def decode(container: Container) -> Image.Image:
    # The other formats are decoded whole, which leaves less room for the smaller copy.
    factors = (1, 2, 4) if container.format == "JPEG" else (1, 3)
    shrink = next(factor for factor in factors if math.prod(container.size) <= WHOLE_PIXELS * factor**2)
    image, shrink = _load(container, shrink)
    if shrink > 1 or image.mode != "RGB" or container.clear:
        image = _flattened(image, container, shrink)
    return image.transpose(_TURNS[container.orientation]) if container.orientation in _TURNS else image


def _load(container: Container, shrink: int) -> tuple[Image.Image, int]:
    """The first frame, and by how much it has still to shrink. Only JPEG's decoder can do that itself."""
    try:
        image = _PLUGINS[container.format](io.BytesIO(b"".join(container.chunks)))
        if image.size != container.size:
            raise ValueError("its headers disagree")
        if container.format == "JPEG":
            image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
            shrink = 1
        image.load()
    except _DAMAGE:
        raise damaged(container.format) from None
    return image, shrink


def _flattened(image: Image.Image, container: Container, shrink: int) -> Image.Image:
    """A band at a time, since each conversion makes a copy."""
    flat = Image.new("RGB", (math.ceil(image.width / shrink), math.ceil(image.height / shrink)))
    rows = _BAND_PIXELS // image.width // shrink * shrink
    ground = 0 if image.has_transparency_data and _is_light(image) else 255
    for top in range(0, image.height, rows):
        band = _on_ground(image.crop((0, top, image.width, min(top + rows, image.height))), container, ground)
        flat.paste(band.reduce(shrink), (0, top // shrink))
    return flat


def _is_light(image: Image.Image) -> bool:
    """Whether all that can be seen of it would vanish on white, as the text of a dark theme would."""
    size = min(image.width, 512), min(image.height, 512)
    sample = np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("RGBA"))
    seen = sample[sample[..., 3] > 127, :3]
    return bool(seen.size and seen.min() >= _LIGHT)


def _on_ground(band: Image.Image, container: Container, ground: int) -> Image.Image:
    if container.clear or band.mode == "I;16":
        values = np.atleast_3d(np.asarray(band.convert("L") if band.mode == "1" else band))
        # Pillow would clip 16-bit greys at 255. Of 16-bit colours it keeps the high byte, as here.
        shown = (values >> 8 if band.mode == "I;16" else values).astype(np.uint8)
        if container.clear:
            shown[(values == container.clear).all(axis=2)] = 255
        return Image.fromarray(shown if shown.shape[2] == 3 else shown[..., 0]).convert("RGB")
    if not band.has_transparency_data:
        return band.convert("RGB")
    return Image.alpha_composite(
        Image.new("RGBA", band.size, (ground, ground, ground, 255)), band.convert("RGBA")
    ).convert("RGB")
