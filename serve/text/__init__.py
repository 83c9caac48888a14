"""Text in and out: messages to a prompt, a prompt to token ids, and token ids to a stream of text."""

from .stream import TextStream
from .template import ChatTemplate
from .tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
