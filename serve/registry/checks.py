"""What stops a registry from starting: names that clash, and devices or flags that its models cannot take."""

from collections.abc import Sequence

from ...device import RingmillError
from ...device.registry import shares_nothing
from ..engine.engine import Engine
from ..loading.memory import NoRoom
from ..loading.settings import Settings
from .entry import Entry


class Misconfigured(RingmillError):
    """Only other flags could mend it."""

    def __init__(self, entry: Entry, message: str) -> None:
        super().__init__(message)
        self.entry = entry


def opens_without_flags(settings: Settings) -> bool:
    try:
        Engine.survey(Settings(settings.model, settings.revision, cache=settings.cache))
    except RingmillError as error:
        return isinstance(error, NoRoom)
    return True


def by_name(entries: Sequence[Entry]) -> dict[str, Entry]:
    """Each adapter has a name too."""
    found: dict[str, Entry] = {}
    for entry in entries:
        for name in (*dict.fromkeys(entry.spec.names), *entry.settings.adapters()):
            if name in found:
                what = "both the model and an adapter" if found[name] is entry else "two models or adapters"
                raise RingmillError(f"{name!r} names {what} (--served-model-name, --lora)")
            found[name] = entry
    return found


def check_devices(entries: Sequence[Entry], idle_seconds: float | None) -> None:
    for device in (devices := [entry.settings.device for entry in entries if entry.fixed]):
        if devices.count(device) > 1 or (shares_nothing(device) and len(entries) > 1):
            raise RingmillError(f"{device} serves one model in a process; put the others on cpu, or in other processes")
        if idle_seconds is not None and len(entries) == 1:
            raise RingmillError(f"{device} cannot unload a model; leave out --idle-seconds")
