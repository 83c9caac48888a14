"""What every request to a model has: its name, and how long to keep it loaded."""

import math
import re
from typing import Annotated

from pydantic import Field

from ...errors import RequestError, quoted
from ..body import Body
from ..served import Models, Served

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"([-+]?)(?:({_NUMBER})|(?:{_PART.pattern})+)")


class ModelRequest(Body):
    model: str | None = None
    keep_alive: float | Annotated[str, Field(max_length=64)] | None = Field(
        None, description='How long the model stays loaded: seconds, or a text such as "5m". Negative is for ever.'
    )

    def keep_seconds(self) -> float | None:
        if self.keep_alive is None or self.keep_alive == "":
            return None
        seconds = _seconds(self.keep_alive) if isinstance(self.keep_alive, str) else self.keep_alive
        return math.inf if seconds < 0 else seconds

    def served(self, models: Models, needs: str | None = None) -> Served:
        """It checks first, so that a request with a bad field loads nothing."""
        self.check_supported()
        seconds = self.keep_seconds()
        served = models.find(self.model, needs)
        if seconds is not None:
            served.lease.keep_seconds = seconds
        return served


def _seconds(duration: str) -> float:
    if not (match := _DURATION.fullmatch(duration)):
        problem = f'keep_alive is {quoted(duration)}; give seconds, or a duration such as "10m" or "1h30m"'
        raise RequestError(problem, "keep_alive")
    seconds = float(match[2] or sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(duration)))
    return -seconds if match[1] == "-" else seconds
