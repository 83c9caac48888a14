"""Qwen3-VL, Qwen3.5 and Qwen3.6: one tile, as near to the picture's own size as whole tokens allow."""

import math
from dataclasses import dataclass

from ...device import RingmillError
from ...device.arrays import Array
from ..fields import Fields
from .picture import Picture
from .tiles import BICUBIC, Pixels, Processor, Tile, count_or, read_pixels, read_sizes, require

# The configs allow 16,384 tokens. The tower's attention grows with their square, and would then take hours on a CPU.
MOST_TOKENS = 2304  # a screen of 1,920 by 1,200 keeps every pixel
_MOST_ASPECT = 200
_CENTRED = Pixels(BICUBIC)
_CLIP = Pixels(BICUBIC, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


@dataclass(frozen=True)
class QwenProcessor(Processor):
    """The model's own processor repeats each patch for two frames of a video. Here a patch comes once."""

    patch: int
    merge: int
    least_pixels: int = 256 * 256
    most_pixels: int = 4096 * 4096  # MOST_TOKENS may lower it
    pixels: Pixels = _CENTRED

    placeholder = token_text = "<|image_pad|>"

    @property
    def most_tokens(self) -> int:
        least, most = (area / (self.patch * self.merge) ** 2 for area in self._areas)
        # Sides are rounded up for a small picture, and a thin one keeps a whole token across.
        grown = (math.sqrt(least * _MOST_ASPECT) + 1) * (math.sqrt(least / _MOST_ASPECT) + 1)
        return int(max(most, grown, math.sqrt(most * _MOST_ASPECT)))

    @property
    def most_patches(self) -> int:
        return self.most_tokens * self.merge**2

    def layout(self, width: int, height: int) -> list[str | Tile]:
        width, height = self._fitted(width, height)
        return [Tile.merged(height // self.patch, width // self.patch, self.merge)]

    def patches(self, picture: Picture) -> list[Array]:
        image = picture.resized(self._fitted(picture.width, picture.height), self.pixels.resample)
        return [self.pixels.patches(image, self.patch)]

    @property
    def _areas(self) -> tuple[int, int]:
        most = min(self.most_pixels, MOST_TOKENS * (self.patch * self.merge) ** 2)
        return min(self.least_pixels, most), most

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > _MOST_ASPECT * min(width, height):
            raise RingmillError(
                f"the picture is {width} x {height} pixels; this model takes none with one side more than "
                f"{_MOST_ASPECT} times the other, so crop or pad it"
            )
        step, (least, most) = self.patch * self.merge, self._areas
        columns, rows = round(width / step), round(height / step)
        if columns * rows * step**2 > most:
            shrink = math.sqrt(width * height / most)
            columns, rows = (max(1, math.floor(side / shrink / step)) for side in (width, height))
        elif columns * rows * step**2 < least:
            grow = math.sqrt(least / (width * height))
            columns, rows = (math.ceil(side * grow / step) for side in (width, height))
        return columns * step, rows * step


def read_qwen(fields: Fields, prompt: Fields, config: Fields, tower: Fields) -> QwenProcessor:
    pixels = read_pixels(fields, _CLIP, "size min_pixels max_pixels patch_size temporal_patch_size merge_size")
    patch, merge = count_or(tower, "patch_size", 16), count_or(tower, "spatial_merge_size", 2)
    require(fields, "patch_size", patch)
    require(fields, "merge_size", merge)
    require(fields, "temporal_patch_size", count_or(tower, "temporal_patch_size", 2))
    if fields.given("min_pixels") and fields.given("max_pixels"):  # the older spelling, which wins
        return QwenProcessor(patch, merge, fields.count("min_pixels"), fields.count("max_pixels"), pixels)
    least, most = read_sizes(fields, "size", shortest_edge=56 * 56, longest_edge=28 * 28 * 1280)
    least, most = count_or(fields, "min_pixels", least), count_or(fields, "max_pixels", most)
    return QwenProcessor(patch, merge, least, most, pixels)
