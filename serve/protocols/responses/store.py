"""The responses that `previous_response_id`, retrieving and deleting work on. They live in memory, and are bounded."""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...chat.history import Message
from ...json_limits import excess
from ..encoding import json_parts

ID_DIGITS = 32
MAX_RESPONSES = 10_000
MAX_BYTES = 64 << 20
MAX_RESPONSE_BYTES = 16 << 20


class Stored(NamedTuple):
    """As JSON, whose size is known. Each has its whole conversation, so it outlives the responses before it."""

    body: bytes
    conversation: bytes

    @property
    def size(self) -> int:
        return len(self.body) + len(self.conversation)


class ResponseStore:
    """The least recently used go first. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def new_digits(self) -> str:
        """For a response's id."""
        return uuid.uuid4().hex

    def add(self, body: Mapping[str, Any], messages: list[Message]) -> bool:
        """Whether it was small enough to keep."""
        entry = Stored("".join(json_parts(body)).encode(), "".join(json_parts(messages)).encode())
        return entry.size <= MAX_RESPONSE_BYTES and not excess(entry.conversation) and self.put(body["id"], entry)

    def put(self, id: str, entry: Stored) -> bool:
        with self._lock:
            self._entries[id] = entry
            self._bytes += entry.size
            while self._bytes > MAX_BYTES or len(self._entries) > MAX_RESPONSES:
                self._bytes -= self._entries.popitem(last=False)[1].size
        return True

    def get(self, id: str) -> Stored | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

    def delete(self, id: str) -> bool:
        with self._lock:
            entry = self._entries.pop(id, None)
            self._bytes -= entry.size if entry else 0
            return entry is not None
