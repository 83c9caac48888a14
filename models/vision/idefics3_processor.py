"""Idefics3 and SmolVLM: a grid of square tiles, and then the whole picture as one more."""

import math
from dataclasses import dataclass

from ...device.arrays import Array
from ..fields import Fields
from .picture import Picture
from .tiles import LANCZOS, Pixels, SquareProcessor, Tile, count_or, flag_or, read_pixels, read_sizes, require

_CENTRED = Pixels(LANCZOS)
_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST = 4096  # the model's own processor goes no further


@dataclass(frozen=True)
class Idefics3Processor(SquareProcessor):
    longest: int  # a picture's longer side is first brought to this
    pixels: Pixels = _CENTRED
    split: bool = True

    placeholder = token_text = "<image>"

    def layout(self, width: int, height: int) -> list[str | Tile]:
        tile = Tile.merged(self.side // self.patch, self.side // self.patch, self.merge)
        columns, rows = self._grid(*self._fitted(width, height))
        parts: list[str | Tile] = []
        if rows * columns > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    parts += [f"{_AROUND}<row_{row}_col_{column}>", tile]
                parts.append("\n" if row < rows else "\n\n")
        return [*parts, _AROUND + _WHOLE, tile, _AROUND]

    def patches(self, picture: Picture) -> list[Array]:
        side, resample = self.side, self.pixels.resample
        fitted = self._fitted(picture.width, picture.height)
        columns, rows = self._grid(*fitted)
        image = picture.resized(fitted, resample).resize((columns * side, rows * side), resample)
        tiles = [image]
        if rows * columns > 1:
            corners = [(x, y) for y in range(0, image.height, side) for x in range(0, image.width, side)]
            tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
            tiles.append(image.resize((side, side), resample))
        return [self.pixels.patches(tile, self.patch) for tile in tiles]

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        short = _other_side(width, height, self.longest)
        short = max(1, short + short % 2)
        return (self.longest, short) if width >= height else (short, self.longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of tiles."""
        if not self.split:
            return 1, 1
        along = math.ceil(max(width, height) / self.side)
        across = max(1, math.ceil(_other_side(width, height, along * self.side) / self.side))
        return (along, across) if width >= height else (across, along)


def _other_side(width: int, height: int, longer: int) -> int:
    # In floats and in this order, since the model's own processor rounds so.
    return int(longer / (width / height) if width >= height else longer * (width / height))


def read_idefics3(fields: Fields, prompt: Fields, config: Fields, tower: Fields) -> Idefics3Processor:
    own = "size max_image_size do_image_splitting do_pad video_sampling"  # tiles are of one size, so none is padded
    pixels = read_pixels(fields, _CENTRED, own)
    [longest] = read_sizes(fields, "size", longest_edge=4 * 364)
    [side] = read_sizes(fields, "max_image_size", longest_edge=364)
    patch, merge = count_or(tower, "patch_size", 32), count_or(config, "scale_factor", 2)
    if longest > _LONGEST:
        fields.refuse("size", f"its longest_edge must be at most {_LONGEST}")
    if side != count_or(tower, "image_size", 224) or side // patch % merge or side < patch:
        fields.refuse("max_image_size", "it does not fit the vision tower in config.json")
    processor = Idefics3Processor(side, patch, merge, longest, pixels, flag_or(fields, "do_image_splitting", True))
    require(prompt, "image_seq_len", processor.most_tokens)
    return processor
