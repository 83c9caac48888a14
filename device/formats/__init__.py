"""Weight formats. Each is one object that knows its size and defines its values; devices only lay out and decode it."""

from .base import Format
from .exact import EXACT
from .grouped import GROUPED, Grouped
from .hadamard import Q4, Q5, Q6, Q8

QUANTISED: tuple[Format, ...] = (Q4, Q5, Q6, Q8)

__all__ = ["EXACT", "GROUPED", "Q4", "Q5", "Q6", "Q8", "QUANTISED", "Format", "Grouped"]
