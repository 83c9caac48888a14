"""The `context` of /api/generate: numbers that a client sends back to go on with a conversation.

Ollama's are token ids. These hold the conversation's texts, four bytes to a number, so that the chat template writes
every prompt, and a client's numbers never become control tokens.
"""

import json
import struct
from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from ...errors import RequestError
from ..generation import Strings
from ..openai.messages import MAX_MESSAGES

_TEXTS = TypeAdapter(Strings)
AFTER_PICTURES = [0]  # they would take millions of numbers, and going on without them would hide their loss


def packed(texts: Sequence[str]) -> list[int]:
    data = json.dumps(texts).encode()  # ASCII, so each number fits a signed 32-bit integer
    data += b" " * (-len(data) % 4)
    return list(struct.unpack(f"<{len(data) // 4}i", data))


def unpacked(context: Sequence[int]) -> list[str]:
    """A system prompt, which may be empty, and then pairs of a prompt and its answer."""
    if context == AFTER_PICTURES:
        raise RequestError("context cannot hold the last prompt's pictures; leave it out, or use /api/chat", "context")
    try:
        texts = _TEXTS.validate_json(struct.pack(f"<{len(context)}i", *context))
    except (struct.error, ValidationError):
        texts = []
    if len(texts) % 2 == 0 or len(texts) > MAX_MESSAGES:
        raise RequestError("context is not one that this server sent; leave it out to begin again", "context")
    return texts
