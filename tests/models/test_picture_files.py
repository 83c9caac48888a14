"""Picture files as people save them, and as they arrive broken."""

import io
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from ringmill.device import RingmillError
from ringmill.models.vision import decoding
from ringmill.models.vision.picture import read_picture
from ringmill.serve.chat.picture_parts import file_bytes
from support.pictures import noise, saved

pytestmark = pytest.mark.filterwarnings("error")

COLOURS = Image.open(io.BytesIO(noise(6, 4))).resize((48, 32), Image.Resampling.BILINEAR)
KINDS = "PNG", "JPEG", "WEBP", "GIF"
WHITE = [255] * 3


def seen(data):
    picture = read_picture(data)
    image = picture.rgb()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return np.asarray(image)


def png(width, height, depth, colours, row, **extra):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    head = struct.pack(">IIBB3x", width, height, depth, colours)
    chunks = {"IHDR": head, **extra, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(kind.encode(), body) for kind, body in chunks.items())


def shorts(*values):
    return struct.pack(f">{len(values)}H", *values)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", KINDS[:3])
def test_exif_turns_a_picture(kind, orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x010F], exif[0x0112] = "a camera", orientation
    data = saved(COLOURS, kind, exif=exif)
    assert np.array_equal(seen(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("PNG", mode, {}) for mode in ("1", "L", "P")],
        *[("JPEG", mode, {"progressive": scans}) for mode in ("L", "RGB", "CMYK") for scans in (False, True)],
        ("JPEG", "RGB", {"restart_marker_blocks": 1, "comment": b"\xff\xd9", "keep_rgb": True}),
        ("WEBP", "RGB", {"lossless": True}),
        *[
            (kind, "RGB", {"save_all": True, "append_images": [COLOURS.rotate(90)]})
            for kind in (*KINDS[2:], "PNG", "MPO")
        ],
    ],
)
def test_modes_and_first_frames(kind, mode, options):
    data = saved(COLOURS.convert(mode), kind, **options)
    assert np.array_equal(seen(data + b"a phone's trailer"), Image.open(io.BytesIO(data)).convert("RGB"))
    if mode == "CMYK":
        assert np.abs(seen(data) - np.asarray(COLOURS, int)).mean() < 8


@pytest.mark.parametrize(
    ("data", "pixels"),
    [
        (png(2, 1, 8, 6, bytes([9, 9, 9, 0, 255, 0, 0, 51])), [WHITE, [255, 204, 204]]),
        (png(2, 1, 8, 4, bytes([9, 0, 0, 51])), [WHITE, [204] * 3]),
        (png(3, 1, 8, 3, b"\0\1\2", PLTE=bytes(8) + b"\7", tRNS=b"\0\x33"), [WHITE, [204] * 3, [0, 0, 7]]),
        (png(2, 1, 8, 2, b"\1\2\3\1\2\4", tRNS=shorts(1, 2, 3)), [WHITE, [1, 2, 4]]),
        (png(2, 1, 1, 0, b"\x40", tRNS=shorts(0)), [WHITE, WHITE]),
        (png(2, 1, 4, 0, b"\x12", tRNS=shorts(1)), [WHITE, [34] * 3]),
        (png(3, 1, 16, 0, shorts(200, 100 * 257, 65535)), [[0] * 3, [100] * 3, WHITE]),
        (png(2, 1, 16, 0, shorts(1000, 1001), tRNS=shorts(1000)), [WHITE, [3] * 3]),
        (png(2, 1, 16, 2, shorts(257, 514, 771, 0, 0, 25700), tRNS=shorts(257, 514, 771)), [WHITE, [0, 0, 100]]),
        (png(2, 1, 16, 4, shorts(0, 0, 25700, 65535)), [WHITE, [100] * 3]),
        *[(saved(Image.new("RGBA", (1, 1), (9, 9, 9, 0)), kind), [WHITE]) for kind in KINDS[2:]],
    ],
    ids=lambda value: "",
)
def test_transparency_lies_on_white_and_16_bits_are_scaled(data, pixels):
    assert seen(data).tolist() == [pixels]


def test_odd_metadata_is_passed_over_without_a_warning():
    text = b"key\0\0" + zlib.compress(bytes(2 << 20))
    assert seen(png(1, 1, 8, 0, b"\7", zTXt=text, acTL=bytes(8), eXIf=b"MM")).tolist() == [[[7] * 3]]
    cut_exif = b"Exif\0\0II*\0\x08\0\0\0\xff\xff\1"
    assert np.array_equal(seen(saved(COLOURS, "JPEG", exif=cut_exif)), seen(saved(COLOURS, "JPEG")))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_anywhere_is_refused(kind):
    data = saved(COLOURS.resize((12, 8)), kind)
    for length in range(12, len(data) - (kind == "GIF")):
        with pytest.raises(RingmillError, match="cut off or damaged"):
            read_picture(data[:length])


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_refused_when_read_or_else_decodes(kind):
    data, random, refused = saved(COLOURS.resize((12, 8)), kind), np.random.default_rng(0), 0
    for at in [*range(40), *random.integers(len(data), size=200)]:
        damaged = data[:at] + bytes([data[at] ^ 1 << random.integers(8)]) + data[at + 1 :]
        try:
            read_picture(damaged)
        except RingmillError:
            refused += 1
        else:
            seen(damaged)
    assert refused == 240 if kind == "PNG" else refused


@pytest.mark.parametrize(
    ("data", "said"),
    [
        *[(saved(COLOURS, kind), f"in {kind} format") for kind in ("BMP", "TIFF", "PDF")],
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "in HEIC format"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "in AVIF format"),
        (b'<?xml version="1.0"?>\n<svg/>', "in SVG format"),
        (saved(COLOURS, "PPM"), "not in a known format"),
        (b"", "is empty"),
        (png(1, 1, 8, 3, b"\0"), "damaged"),
        (png(0, 1, 8, 0, b""), "damaged"),
        (png(1, 500, 8, 0, b"\0"), "damaged"),
        (png(8000, 8000, 8, 0, b""), "8000 x 8000 pixels.* 51,000,000"),
        (png(1, 40000, 8, 0, b""), "32,768 on a side"),
        (b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\0\x70\0\x70\0\2\0;", "28672 x 28672"),
        (b"RIFF\x16\0\0\0WEBPVP8X\x0a\0\0\0\0\0\0\0\xff\x0f\0\xff\x0f\0", "4096 x 4096 pixels.* 16,200,000"),
        (saved(COLOURS, "JPEG").replace(shorts(32, 48), shorts(15000, 15000)), "210,000,000"),
        (saved(COLOURS, "JPEG", progressive=True).replace(shorts(32, 48), shorts(8000, 8000)), "51,000,000"),
        (b"\xff\xd8" + b"\xff\xda\0\2" * 65, "more than 64 scans"),
        (b"\xff\xd8" + b"\xff\xfe\0\2" * 200_001, "more than 200,000 chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_say_why(data, said):
    with pytest.raises(RingmillError, match=said):
        read_picture(data)


@pytest.mark.parametrize(("kind", "factor"), [("PNG", 3), ("JPEG", 2)])
def test_a_huge_picture_is_shrunk(kind, factor, monkeypatch):
    monkeypatch.setattr(decoding, "WHOLE_PIXELS", 1000)
    monkeypatch.setattr(decoding, "_BAND_PIXELS", 47 * 7)
    image = COLOURS.convert("L").crop((0, 0, 47, 31))
    shrunk = read_picture(saved(image, kind, quality=100)).rgb()
    assert np.abs(np.asarray(shrunk, int) - image.convert("RGB").reduce(factor)).max() <= (kind == "JPEG") * 2


def test_a_file_is_checked_once_in_each_scope(monkeypatch):
    checks, data = [], noise(5, 3, seed=77)
    monkeypatch.setattr(decoding, "check", checks.append)
    pictures = [read_picture(data, scope) for scope in ("ann", "ann", "bob")]
    assert len(checks) == 2
    assert {(picture.digest, picture.width, picture.height) for picture in pictures} == {(pictures[0].digest, 5, 3)}


def test_large_pictures_take_turns_and_small_ones_pass_them(monkeypatch):
    begun, go_on = threading.Semaphore(0), threading.Event()

    def check(container):
        if container.size[0] > 1000:
            begun.release()
            assert go_on.wait(10)

    monkeypatch.setattr(decoding, "check", check)
    with ThreadPoolExecutor(2) as users:
        large = [users.submit(read_picture, png(3000, 3000 + user, 8, 0, b"")) for user in range(2)]
        assert begun.acquire(timeout=10)
        read_picture(noise(3, 3, seed=78))
        alone = not begun.acquire(timeout=0.1)
        go_on.set()
    assert alone
    assert [user.result().height for user in large] == [3000, 3001]


MEASURE = """
import pathlib, re, sys
from ringmill.models.vision.processing import read_processor
from ringmill.models.vision.picture import read_picture
from ringmill.serve.housekeeping import bound_heaps
bound_heaps()
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
assert "PIL" not in sys.modules
before = peak()
read_picture(sys.stdin.buffer.read()).resized((2048, 1536), 1)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "mode", "size", "options"),
    [
        pytest.param("JPEG", "L", (12000, 9000), {}, marks=pytest.mark.full),
        pytest.param("JPEG", "RGB", (8192, 6144), {"progressive": True}, marks=pytest.mark.long),
        pytest.param("PNG", "RGBA", (8192, 6144), {"compress_level": 1}, marks=pytest.mark.long),
        pytest.param("WEBP", "RGBA", (4624, 3472), {"method": 0}, marks=pytest.mark.long),
    ],
)
def test_the_largest_pictures_decode_within_the_promised_memory(kind, mode, size, options):
    data = saved(Image.new(mode, size), kind, **options)
    done = subprocess.run([sys.executable, "-W", "error", "-c", MEASURE], input=data, capture_output=True, check=True)
    assert int(done.stdout) < 270e6  # which leaves room for the request's body


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_jpeg_that_is_cut_off_before_its_end_marker(share):
    Image.effect_noise((320, 240), 40).save(file := io.BytesIO(), "JPEG")
    whole = file.getvalue()
    assert read_picture(whole).width == 320
    with pytest.raises(RingmillError, match="cut off"):
        read_picture(whole[: int(share * len(whole))] + b"\xff\xd9")


@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (0, 255)])
def test_text_on_a_transparent_ground_can_be_seen(ink, ground):
    (image := Image.new("RGBA", (40, 20))).paste((ink, ink, ink, 255), (10, 5, 30, 15))
    image.save(file := io.BytesIO(), "PNG")
    shown = read_picture(file.getvalue()).rgb()
    assert (shown.getpixel((20, 10)), shown.getpixel((0, 0))) == ((ink,) * 3, (ground,) * 3)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4"])
def test_a_pil_image_of_16_bits_is_scaled(dtype):
    image = Image.fromarray(np.array([[0, 1000, 20000, 60000]], dtype))
    assert np.asarray(read_picture(file_bytes({"image": image})).rgb())[0, :, 0].tolist() == [0, 3, 78, 234]
