"""Gemma 3 squeezes a picture into one square. Gemma 4 keeps its shape, and fills a budget of tokens."""

import math
from dataclasses import dataclass

from ...device.arrays import Array
from ..fields import Fields
from .picture import Picture
from .tiles import (
    BICUBIC,
    BILINEAR,
    WAY_OUT,
    Pixels,
    Processor,
    SquareProcessor,
    Tile,
    count_or,
    read_pixels,
    read_sizes,
    require,
)

_CENTRED = Pixels(BILINEAR)
_UNIT_RANGE = Pixels(BICUBIC, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


@dataclass(frozen=True)
class Gemma3Processor(SquareProcessor):
    pixels: Pixels = _CENTRED

    placeholder, token_text = "<start_of_image>", "<image_soft_token>"

    def layout(self, width: int, height: int) -> list[str | Tile]:
        tile = Tile.merged(self.side // self.patch, self.side // self.patch, self.merge)
        return ["\n\n<start_of_image>", tile, "<end_of_image>\n\n"]

    def patches(self, picture: Picture) -> list[Array]:
        return [self.pixels.patches(picture.resized((self.side, self.side), self.pixels.resample), self.patch)]


@dataclass(frozen=True)
class Gemma4Processor(Processor):
    """Its values run from 0 to 1, and the tower centres them."""

    patch: int
    merge: int
    tokens: int = 280
    pixels: Pixels = _UNIT_RANGE

    placeholder = token_text = "<|image|>"

    @property
    def most_patches(self) -> int:
        return self.tokens * self.merge**2

    @property
    def most_tokens(self) -> int:
        return self.tokens

    def layout(self, width: int, height: int) -> list[str | Tile]:
        width, height = self._fitted(width, height)
        return ["<|image>", Tile.merged(height // self.patch, width // self.patch, self.merge), "<image|>"]

    def patches(self, picture: Picture) -> list[Array]:
        image = picture.resized(self._fitted(picture.width, picture.height), self.pixels.resample)
        return [self.pixels.patches(image, self.patch)]

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        step = self.patch * self.merge
        scale = math.sqrt(self.tokens * step**2 / (width * height))
        columns, rows = (math.floor(scale * side / step) for side in (width, height))
        if not rows:
            columns, rows = min(width // height, self.tokens), 1
        elif not columns:
            columns, rows = 1, min(height // width, self.tokens)
        return columns * step, rows * step


def read_gemma3(fields: Fields, prompt: Fields, config: Fields, tower: Fields) -> Gemma3Processor:
    fields.allow_values({"do_pan_and_scan": (False,)}, "set it to false, and a picture is seen whole")
    pixels = read_pixels(fields, _CENTRED, "size pan_and_scan_* image_seq_length")
    side, patch = count_or(tower, "image_size", 224), count_or(tower, "patch_size", 16)
    if read_sizes(fields, "size", height=224, width=224) != [side, side]:
        fields.refuse("size", "it does not fit the vision tower in config.json")
    tokens = count_or(config, "mm_tokens_per_image", 256)
    processor = Gemma3Processor(side, patch, max(1, side // patch // math.isqrt(tokens)), pixels)
    if processor.most_patches != tokens * processor.merge**2:
        config.refuse("mm_tokens_per_image", f"it must be a square that divides the {processor.most_patches} patches")
    require(prompt, "image_seq_length", tokens)
    return processor


def read_gemma4(fields: Fields, prompt: Fields, config: Fields, tower: Fields) -> Gemma4Processor:
    own = "patch_size pooling_kernel_size max_soft_tokens image_seq_length size"  # it uses neither of the last two
    pixels = read_pixels(fields, _UNIT_RANGE, own, normalise=False)
    patch, merge = count_or(tower, "patch_size", 16), count_or(tower, "pooling_kernel_size", 3)
    require(fields, "patch_size", patch)
    require(fields, "pooling_kernel_size", merge)
    fields.allow_values({"max_soft_tokens": (70, 140, 280, 560, 1120)}, WAY_OUT)
    return Gemma4Processor(patch, merge, count_or(fields, "max_soft_tokens", 280), pixels)
