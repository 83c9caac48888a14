"""Gives a request the key of its conversation: the same in every turn, and different for another conversation."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ..tenant import Tenant

KEY_DIGITS = 12
_RESPONSE_ID = re.compile(f"resp_([0-9a-f]{{{KEY_DIGITS}}})")
_PREFIX_CHARACTERS, _PREFIX_TOKENS = 512, 128
_OPENING_ROLES = ("system", "developer", "user")
_WRAPPING = ("type", "role", "id", "status", "cache_control")  # clients add and move these from turn to turn
_BILLING = "x-anthropic-billing-header:"  # Claude Code's first block, which is new in every request


def conversation_key(tenant: Tenant, path: str, body: bytes) -> str:
    """Empty if no pages could help it. The body may be anything, since it is the replica that refuses a bad one."""
    try:
        fields = json.loads(body.decode("utf-8-sig"))
    except ValueError:
        return ""
    if not isinstance(fields, dict):
        return ""
    if chained := _RESPONSE_ID.match(str(fields.get("previous_response_id"))):
        return chained[1]  # a response's id begins with the key of the request that made it
    if not (start := _start(path, fields)):
        return ""
    text = json.dumps([fields.get("model"), fields.get("cache_salt"), start])
    return hashlib.blake2b(text.encode(), digest_size=KEY_DIGITS // 2, key=tenant.salt).hexdigest()


def _start(path: str, fields: dict[str, Any]) -> Any:
    """All that was said before the first answer, or else the beginning of the prompt."""
    if messages := fields.get("input" if path == "/v1/responses" else "messages"):
        opening = [*takewhile(_opens, messages)] if isinstance(messages, list) else messages
        return [*_texts([fields.get("system"), fields.get("instructions"), opening])]
    prompt = fields.get("input_prefix") or fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):  # a batch
        prompt = prompt[0]
    if isinstance(prompt, list):
        return prompt[:_PREFIX_TOKENS]
    return isinstance(prompt, str) and prompt[:_PREFIX_CHARACTERS]


def _opens(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in _OPENING_ROLES


def _texts(value: Any) -> Iterator[str]:
    """So that a text counts the same whether it is given alone or as a list of parts."""
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value) if name not in _WRAPPING]
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, str) and not value.startswith(_BILLING):
        yield value
