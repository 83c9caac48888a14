"""Weight and KV formats. Each is one object that knows its size and defines its values; devices lay it out."""

from .base import Format
from .codebook import INDEXED, Indexed
from .exact import EXACT
from .grouped import DIRECT, Grouped
from .hadamard import Q3, Q4, Q5, Q6, Q8, ROUGH_Q3, ROUGH_Q4
from .kv import KV_F16, KV_FORMATS, KV_Q8, KvFormat
from .small_floats import FP8, NVFP4

GROUPED: dict[str, Grouped] = {**DIRECT, **INDEXED, **{each.name: each for each in (NVFP4, *FP8)}}
QUANTISED: tuple[Format, ...] = (Q3, Q4, Q5, Q6, Q8)

__all__ = [
    "EXACT",
    "FP8",
    "GROUPED",
    "KV_F16",
    "KV_FORMATS",
    "KV_Q8",
    "NVFP4",
    "Q3",
    "Q4",
    "Q5",
    "Q6",
    "Q8",
    "QUANTISED",
    "ROUGH_Q3",
    "ROUGH_Q4",
    "Format",
    "Grouped",
    "Indexed",
    "KvFormat",
]
