"""The families of vision towers."""

from .family import TowerFamily

TOWERS: tuple[TowerFamily, ...] = ()
