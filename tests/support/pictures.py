"""Picture files for tests."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def word_picture(text, size=(512, 256), kind="PNG"):
    """A file that shows the text in large black letters on white."""
    image = Image.new("RGB", size, "white")
    height = min(size[1] * 0.4, 100 * 0.8 * size[0] / ImageFont.load_default(100).getlength(text))
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, "black", ImageFont.load_default(height), "mm")
    return saved(image, kind)


def noise(width, height, seed=0):
    """A PNG file of random colours."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return saved(Image.fromarray(pixels), compress_level=0)


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
