"""Serving: the engine loop, scheduling, text and HTTP."""

from .engine import Engine
from .results import Logprob, Piece, Result
from .timing import Timings

__all__ = ["Engine", "Logprob", "Piece", "Result", "Timings"]
