"""Tool calls: how model families spell them, how to force them, and how to read them out of a stream of text."""

from .formats import FORMATS, Tool, ToolFormat, detect_format, spell_out
from .grammar import auto_grammar, forced_grammar
from .parser import CallDelta, ToolParser

__all__ = [
    "FORMATS",
    "CallDelta",
    "Tool",
    "ToolFormat",
    "ToolParser",
    "auto_grammar",
    "detect_format",
    "forced_grammar",
    "spell_out",
]
