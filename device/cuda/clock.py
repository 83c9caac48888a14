"""Puts the GPU's clock readings on the host's axis. Durations and gaps stay as the GPU measured them."""

from ..arrays import Array

_DRIFT = 1e-4  # the most that the rates of two quartz clocks differ by


class Clock:
    """Estimates the offset between the two clocks. The host sees a run end some time after it does, so of the recent
    differences between the two readings, the smallest is nearest the true offset."""

    def __init__(self) -> None:
        self._offset: int | None = None
        self._heard = 0

    def to_host(self, spans: Array, launched: int, heard: int) -> Array:
        """`launched` and `heard` are the host's readings before and after the run."""
        offset = heard - int(spans[-1, 1])
        if self._offset is not None:
            offset = min(offset, self._offset + int((heard - self._heard) * _DRIFT))
        self._offset, self._heard = max(offset, launched - int(spans[0, 0])), heard
        return spans + self._offset
