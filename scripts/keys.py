"""A server's API keys, by their tenants' names. No message shows a key."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from ..device import RingmillError

_KEY_BY_ANOTHER_NAME = re.compile(r"RINGMILL_(?!API_KEY$)(API_|AUTH_|SECRET_)?(KEY|TOKEN)(_FILE)?")


def add_key(keys: dict[str, str], name: str, key: object, what: str) -> None:
    if not (isinstance(key, str) and key.isascii() and key.isprintable() and key == key.strip() != ""):
        text = "" if isinstance(key, str) else "text in quotes, of "
        raise RingmillError(f"{what} must be {text}printable ASCII, not empty, with no space at either end")
    if name in keys:
        raise RingmillError(f"{name} is the name that a key from --api-key gets; rename it in the [api-key] table")
    if twin := next((other for other, each in keys.items() if each == key), None):
        raise RingmillError(f"{twin} and {name} have the same key; each tenant needs its own (--api-key)")
    keys[name] = key


def with_unnamed(named: Mapping[str, str], unnamed: Sequence[object]) -> dict[str, str]:
    keys = dict(named)
    for number, key in enumerate(unnamed, 1):
        add_key(keys, f"key{number}", key, "--api-key" + f" number {number}" * (len(unnamed) > 1))
    return keys


def check_access(keys: Mapping[str, str], waived: bool, host: str, public: bool) -> None:
    """A server is never open by accident."""
    if keys and waived:
        raise RingmillError(
            "--no-api-key contradicts the key in --api-key, RINGMILL_API_KEY or --config; give only one"
        )
    if keys or waived:
        return
    if stray := next(filter(_KEY_BY_ANOTHER_NAME.fullmatch, os.environ), None):
        raise RingmillError(f"{stray} is not read; put the key in RINGMILL_API_KEY, or give --no-api-key")
    empty = os.environ.get("RINGMILL_API_KEY") == ""  # as a secret that was never set leaves it
    if public:
        raise RingmillError(
            f"--host {host} would serve anyone who can reach it{', as RINGMILL_API_KEY is empty' * empty}; "
            "set a key (--api-key, RINGMILL_API_KEY), or give --no-api-key"
        )
    if empty:
        print("ringmill: RINGMILL_API_KEY is empty, so the server asks for no key", file=sys.stderr)
