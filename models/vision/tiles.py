"""What every family's preprocessing shares: tiles, and the way from resized pixels to patches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...device.arrays import Array
from ..fields import Fields
from .picture import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which the config files use too
WAY_OUT = "pictures cannot be prepared as the model expects"

_KEYS = "do_rescale rescale_factor do_normalize image_mean image_std resample do_resize do_convert_rgb data_format"
_IDLE_KEYS = "image_processor_type processor_class return_* disable_grouping device default_to_square transformers_*"


@dataclass(frozen=True)
class Tile:
    """What the tower encodes in one pass. Its tokens are one span of the prompt."""

    rows: int  # of patches
    columns: int
    tokens: int
    grid: tuple[int, int]  # the tokens' rows and columns

    @classmethod
    def merged(cls, rows: int, columns: int, merge: int) -> "Tile":
        """A tile in which each square of `merge` by `merge` patches makes a token."""
        return cls(rows, columns, rows * columns // merge**2, (rows // merge, columns // merge))


@dataclass(frozen=True)
class Pixels:
    """How a picture is resized, and how its bytes become numbers: (byte * scale - mean) / std."""

    resample: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    scale: float = 1 / 255

    def patches(self, image: "Image", patch: int) -> Array:
        """[rows * columns, 3 * patch * patch]: patches in row-major order, each as (channel, y, x)."""
        rows, columns = image.height // patch, image.width // patch
        cut = np.asarray(image)[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
        scaled = (np.arange(256) * self.scale).astype(np.float32)
        patches = np.empty((rows, columns, 3, patch, patch), np.float32)
        for channel in range(3):
            values = (scaled - np.float32(self.mean[channel])) / np.float32(self.std[channel])
            patches[:, :, channel] = values.take(cut[..., channel].transpose(0, 2, 1, 3))
        return patches.reshape(rows * columns, -1)


class Processor(ABC):
    """A model's way from a picture to its part of the prompt and to its tower's inputs."""

    placeholder: str  # what the chat template writes for a picture
    token_text: str  # the token that a tile's span repeats

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """In one tile."""

    @property
    @abstractmethod
    def most_patches(self) -> int:
        """In one tile."""

    @abstractmethod
    def layout(self, width: int, height: int) -> list[str | Tile]:
        """What takes the placeholder's place for a picture of that size."""

    @abstractmethod
    def patches(self, picture: Picture) -> list[Array]:
        """`Pixels.patches` for each tile of the layout. This decodes the picture, and may wait for its turn to."""


@dataclass(frozen=True)
class SquareProcessor(Processor):
    """Every tile is a square of one size."""

    side: int  # in pixels
    patch: int
    merge: int  # the side of the squares of patches that make one token

    @property
    def most_patches(self) -> int:
        return (self.side // self.patch) ** 2

    @property
    def most_tokens(self) -> int:
        return self.most_patches // self.merge**2


def read_pixels(fields: Fields, usual: Pixels, own_keys: str, normalise: bool = True) -> Pixels:
    """Read the keys that all families have, and refuse any that is neither one of those nor among `own_keys`."""
    fields.allow_keys(_KEYS, _IDLE_KEYS, own_keys, way_out=WAY_OUT)
    fields.allow_values({"do_resize": (True,), "data_format": ("channels_first",), "resample": range(6)}, WAY_OUT)
    resample = fields.count("resample", 0) if fields.given("resample") else usual.resample
    scale = fields.number("rescale_factor") if fields.given("rescale_factor") else usual.scale
    if not flag_or(fields, "do_rescale", True):
        scale = 1.0
    if not flag_or(fields, "do_normalize", normalise):
        return Pixels(resample, (0.0,) * 3, (1.0,) * 3, scale)
    mean = _channels(fields, "image_mean", -256) if fields.given("image_mean") else usual.mean
    std = _channels(fields, "image_std", 1e-6) if fields.given("image_std") else usual.std
    return Pixels(resample, mean, std, scale)


def _channels(fields: Fields, key: str, least: float) -> tuple[float, ...]:
    values = fields.values[key] if isinstance(fields.values[key], list) else [fields.values[key]] * 3
    if len(values) != 3 or not all(type(value) in (int, float) and least <= value <= 256 for value in values):
        fields.refuse(key, f"it must list 3 numbers from {least:g} to 256")
    return tuple(map(float, values))


def flag_or(fields: Fields, key: str, usual: bool) -> bool:
    return fields.flag(key) if fields.given(key) else usual


def count_or(fields: Fields, key: str, usual: int) -> int:
    return fields.count(key) if fields.given(key) else usual


def read_sizes(fields: Fields, key: str, **usual: int) -> list[int]:
    """The counts in an object such as `size`, which may hold no others."""
    if not fields.given(key):
        return list(usual.values())
    sizes = Fields(fields.table(key), fields.where, f"{fields.prefix}{key}.")
    sizes.allow_keys(*usual, way_out=WAY_OUT)
    return [sizes.count(name) for name in usual]


def require(fields: Fields, key: str, value: object) -> None:
    """A key that repeats what config.json says must agree with it."""
    fields.allow_values({key: (value,)}, "it does not fit the vision tower in config.json")
