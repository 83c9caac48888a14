"""The families of vision towers."""

from .family import TowerFamily
from .gemma3_tower import GEMMA3
from .gemma4_family import GEMMA4
from .idefics3_tower import IDEFICS3
from .qwen_family import QWEN

TOWERS: tuple[TowerFamily, ...] = (IDEFICS3, GEMMA3, QWEN, GEMMA4)
