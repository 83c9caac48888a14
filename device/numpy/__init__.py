"""Each op in a few plain lines: the definition that the other devices are tested against."""

from .device import NumpyDevice

__all__ = ["NumpyDevice"]
