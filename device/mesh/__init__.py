"""Devices made of devices. rules.py divides the ops among the members, and memory.py says what each one holds."""

from .device import Mesh
from .local import LocalMesh

__all__ = ["LocalMesh", "Mesh"]
