"""Whose a request is. On a server, each API key is a tenant."""

import hashlib
from collections import Counter
from typing import NamedTuple, Self


class Tenant(NamedTuple):
    name: str  # for the log, the metrics and fair shares
    salt: bytes  # stands before all its cached prefixes. It comes from the key, so a name that is reused shares none

    @classmethod
    def of(cls, name: str, key: str) -> Self:
        return cls(name, hashlib.blake2b(key.encode(), digest_size=16, person=b"tenant").digest())

    def salted(self, salt: bytes) -> bytes:
        return hashlib.blake2b(salt, digest_size=16, key=self.salt).digest() if self.salt else salt


ANYONE = Tenant("", b"")


def has_its_share(waiting: Counter[str], tenant: str, most: int) -> bool:
    """Of a queue of `most` places. A full one still takes a tenant that has not, so none can shut the others out."""
    sharing = {tenant, *+waiting}
    return len(sharing) == 1 or waiting[tenant] >= most / len(sharing)
