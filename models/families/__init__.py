"""One short record for each model family: its config keys and defaults, its tensor names, and its kinds of layer."""

from .family import Family
from .granitemoe import GRANITE_MOE
from .llama import LLAMA
from .mistral import MISTRAL
from .mixtral import MIXTRAL

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, MIXTRAL, GRANITE_MOE)}

__all__ = ["FAMILIES", "Family"]
