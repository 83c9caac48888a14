"""Walks a picture file's chunks without decoding them: its format, size and orientation, and whether it is whole.

Pillow then gets only the chunks that the first frame's pixels need. Left to itself, it would allocate before we knew
the size, inflate text chunks, and warn of odd metadata, and only globals can stop it from doing so.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from ...device import RingmillError

# What decodes in about 250 MB. A JPEG can be decoded at a fraction of its size, unless it comes in several scans.
# WebP's decoder holds four copies.
MOST_PIXELS = {"JPEG": 210_000_000, "WebP": 16_200_000} | dict.fromkeys(("progressive JPEG", "PNG", "GIF"), 51_000_000)
MOST_SIDE = 32_768
_MOST_CHUNKS = 200_000
_MOST_SCANS = 64  # each is a pass over the whole picture, and encoders write about 10

_OTHERS = {
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "PDF": rb"%PDF",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
}
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # one that ends a JPEG's scan


@dataclass(frozen=True)
class Container:
    format: str
    size: tuple[int, int]  # as stored
    chunks: list[memoryview]  # they join to a file with one frame and no metadata
    orientation: int = 1  # as in EXIF
    clear: tuple[int, ...] = ()  # a PNG's one transparent grey or colour, in the values that Pillow decodes

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation > 4 else self.size


def read_container(data: bytes) -> Container:
    for name, magic, read in (
        ("PNG", rb"\x89PNG", _png),
        ("JPEG", rb"\xff\xd8\xff", _jpeg),
        ("WebP", rb"RIFF....WEBP", _webp),
        ("GIF", rb"GIF8[79]a", _gif),
    ):
        if re.match(magic, data, re.DOTALL):
            try:
                return read(memoryview(data))
            except (struct.error, IndexError):
                raise damaged(name) from None
    other = next((name for name, magic in _OTHERS.items() if re.match(magic, data[:1024], re.DOTALL)), None)
    problem = f"is in {other} format" if other else "is not in a known format" if data else "is empty"
    raise RingmillError(f"the picture {problem}; send it as PNG, JPEG, WebP or GIF")


def damaged(name: str) -> RingmillError:
    return RingmillError(
        f"the picture is a {name} file that is cut off or damaged; send the whole file, or save it anew"
    )


def _sized(name: str, width: int, height: int, share: float = 1.0) -> tuple[int, int]:
    most = int(MOST_PIXELS[name] * share)
    if not width or not height:
        raise damaged(name)
    if width * height > most or max(width, height) > MOST_SIDE:
        raise RingmillError(
            f"the picture is {width} x {height} pixels; the limit for this {name} file is {most:,} pixels, "
            f"and {MOST_SIDE:,} on a side, so scale it down"
        )
    return width, height


def _steps() -> Iterator[int]:
    yield from range(_MOST_CHUNKS)
    raise RingmillError(f"the picture's file has more than {_MOST_CHUNKS:,} chunks; save it anew, with one frame")


def _orientation(exif: memoryview) -> int:
    """Viewers show a picture with unreadable EXIF as it is stored."""
    tiff = exif[6:] if bytes(exif[:6]) == b"Exif\0\0" else exif
    order = "<" if bytes(tiff[:2]) == b"II" else ">"
    try:
        [start] = struct.unpack_from(order + "I", tiff, 4)
        for index in range(struct.unpack_from(order + "H", tiff, start)[0]):
            at = start + 2 + 12 * index
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == 0x0112:
                [value] = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def _png(data: memoryview) -> Container:
    first, width, height, depth, colours = struct.unpack_from(">4sIIBB", data, 12)
    if first != b"IHDR":
        raise damaged("PNG")
    size = _sized("PNG", width, height)
    chunks, exif, at = [data[:8]], data[:0], 8
    clear: tuple[int, ...] = ()
    for step in _steps():
        length, kind = struct.unpack_from(">I4s", data, at)
        body, end = data[at + 8 : at + 8 + length], at + 12 + length
        if kind == b"eXIf":
            exif = body
        elif kind == b"tRNS" and colours != 3:
            if length == {0: 2, 2: 6}.get(colours):
                clear = struct.unpack(f">{length // 2}H", body)
        elif kind in (b"PLTE", b"tRNS", b"IDAT", b"IEND") or not step:
            too_long = length > {b"PLTE": 3 * 256, b"tRNS": 256}.get(kind, length)
            if too_long or struct.unpack_from(">I", data, end - 4)[0] != zlib.crc32(data[at + 4 : end - 4]):
                raise damaged("PNG")
            chunks.append(data[at:end])
        if kind == b"IEND":
            break
        at = end
    if colours == 3 and not any(bytes(chunk[4:8]) == b"PLTE" for chunk in chunks):
        raise damaged("PNG")
    if 0 < depth < 8 or (depth, colours) == (16, 2):
        clear = tuple(value >> 8 if depth == 16 else value * 255 // (2**depth - 1) for value in clear)
    return Container("PNG", size, chunks, _orientation(exif), clear)


def _jpeg(data: memoryview) -> Container:
    chunks, exif, frame, scans, at = [data[:2]], data[:0], data[:0], 0, 2
    in_first_scan = 0
    for _ in _steps():
        if not (found := _MARKER.search(data, at)):
            raise damaged("JPEG")
        if scans:
            chunks.append(data[at : found.start()])
        at, marker = found.start(), data[found.start() + 1]
        if marker == 0xD9:  # what follows is an MPO's other pictures, or a phone's video
            break
        end = at + 2 + max(2, struct.unpack_from(">H", data, at + 2)[0])
        if marker == 0xE1 and not exif and bytes(data[at + 4 : at + 10]) == b"Exif\0\0":
            exif = data[at + 4 : end]
        elif marker < 0xE1 or marker == 0xEE:  # JFIF's and Adobe's segments say how the colours are stored
            chunks.append(data[at:end])
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
            if frame:
                raise damaged("JPEG")
            frame = data[at:end]
        if marker == 0xDA and not scans:
            in_first_scan = data[at + 4]
        if (scans := scans + (marker == 0xDA)) > _MOST_SCANS:
            raise RingmillError(f"the picture is a JPEG file with more than {_MOST_SCANS} scans; save it anew")
        at = end
    kind, _, depth, height, width, channels = struct.unpack_from(">xBHBHHB", frame)
    if depth != 8 or kind not in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA):
        raise RingmillError("the picture is a lossless or 12-bit JPEG file; send it as PNG or as an ordinary JPEG")
    if in_first_scan == channels and kind not in (0xC2, 0xCA):
        size = _sized("JPEG", width, height)
    else:  # the decoder keeps every sample, and the limit is for the usual 1.5 to a pixel
        samples = [(factors >> 4) * (factors & 15) for factors in frame[11::3]]
        size = _sized("progressive JPEG", width, height, min(1, 1.5 * max(samples, default=1) / max(sum(samples), 1)))
    return Container("JPEG", size, [*chunks, data[at : at + 2]], _orientation(exif))


def _webp(data: memoryview) -> Container:
    length, kind = struct.unpack_from("<I4x4s", data, 4)
    if length + 8 > len(data):
        raise damaged("WebP")
    if kind == b"VP8X":
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    elif kind == b"VP8L":
        width, height = ((struct.unpack_from("<I", data, 21)[0] >> shift & 0x3FFF) + 1 for shift in (0, 14))
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    size, exif, at = _sized("WebP", width, height), data[:0], 12
    for _ in _steps():
        if at + 8 > length + 8:
            break
        kind, held = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF":
            exif = data[at + 8 : at + 8 + held]
        at += 8 + held + held % 2
    return Container("WebP", size, [data[: length + 8]], _orientation(exif))  # Pillow parses none of its metadata


def _gif(data: memoryview) -> Container:
    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 128 else 0

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at, steps = 13 + palette(flags), _steps()
    head, control, frame = data[:at], data[:0], data[:0]
    while not (frame and at == len(data)) and data[at] != ord(";"):  # some programs leave that trailer out
        start = at
        next(steps)
        if data[at] not in b",!":  # and some pad between blocks
            at += 1
            continue
        at += 11 + palette(data[at + 9]) if data[at] == ord(",") else 2
        while data[at]:
            at += data[at] + 1
            next(steps)
        at += 1
        if not frame and data[start] == ord(","):
            frame = data[start:at]
        elif not frame and data[start + 1] == 0xF9:
            control = data[start:at]
    left, top, across, down = struct.unpack_from("<xHHHH", frame)
    size = _sized("GIF", max(width, left + across), max(height, top + down))
    return Container("GIF", size, [head, control, frame, memoryview(b";")])
