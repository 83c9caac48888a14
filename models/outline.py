"""A checkpoint's shapes, worked out from its config alone, for a device that reads no weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..device import RingmillError
from ..device.tensor import FLOAT32, FLOATS, Array
from .config import read_config
from .files import read_json


@dataclass(frozen=True)
class OutlinedMatrix:
    experts: int
    outputs: int
    inputs: int
    dtype: np.dtype[Any]

    def as_float32(self) -> "OutlinedMatrix":
        return replace(self, dtype=FLOAT32)

    def read(self, expert: int, start: int, stop: int) -> NoReturn:
        raise RingmillError("a config has no weights to read")


class Outline:
    """Answers to the same names as a Checkpoint. A config that states no dtype is taken for bf16."""

    def __init__(self, folder: Path) -> None:
        c = self.config = read_config(folder)
        stated = read_json(folder / "config.json")
        dtypes: dict[str, np.dtype[Any]] = {dtype.name: dtype for dtype in FLOATS}
        name = str(stated.get("dtype") or stated.get("torch_dtype") or "bfloat16")
        if name not in dtypes:
            raise RingmillError(
                f"{folder / 'config.json'}: the dtype is {name!r:.40}; it must be {' or '.join(dtypes)}"
            )
        self._dtype = dtypes[name]
        self.tied = c.tied_embeddings
        self._shapes = {  # experts, outputs, inputs
            "qkv": (0, (c.heads + 2 * c.kv_heads) * c.head_dim, c.hidden),
            "out": (0, c.hidden, c.heads * c.head_dim),
            "router": (0, c.experts, c.hidden),
            "down": (c.experts, c.hidden, c.intermediate),
            **dict.fromkeys(("gate", "up"), (c.experts, c.intermediate, c.hidden)),
            **dict.fromkeys(("embedding", "head"), (0, c.vocab, c.hidden)),
        }

    def matrix(self, name: str, layer: int | None = None) -> OutlinedMatrix:
        return OutlinedMatrix(*self._shapes[name], self._dtype)

    def vector(self, name: str, layer: int | None = None) -> Array:
        width = self._shapes[name.removesuffix("_bias")][1] if name.endswith("_bias") else self.config.hidden
        return np.broadcast_to(np.float32(0), (width,))
