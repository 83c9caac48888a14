"""Makes signals end a command cleanly from its first moment."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """For imports: they have nothing to clean up, and can swallow a KeyboardInterrupt or make it another error."""
    before = signal.getsignal(signal.SIGINT)
    if before is not signal.SIG_IGN:  # as it is in a shell's background job
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def exit_on_sigterm() -> None:
    """A container's first process gets no default action for a signal, so SIGTERM would be lost without a handler."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
