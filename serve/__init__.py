"""Serving. A request goes http, chat, text, engine, scheduling; decoding steers it, and telemetry listens."""

from .chat.events import ChatDelta, Reply, ToolCall
from .engine.engine import Engine
from .results import Delta, Logprob, Result, Timings

Piece = Delta  # its name in the first release

__all__ = ["ChatDelta", "Delta", "Engine", "Logprob", "Piece", "Reply", "Result", "Timings", "ToolCall"]
