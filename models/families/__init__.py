"""One short record for each model family: its config keys and defaults, its tensor names, and its kinds of layer."""

from .deepseek_v3 import DEEPSEEK_V3, GLM4_MOE_LITE, KIMI_K2
from .family import Family
from .gemma3 import GEMMA3
from .gemma4 import GEMMA4, GEMMA4_UNIFIED
from .glm4_moe import GLM4_MOE
from .gpt_oss import GPT_OSS
from .granite import GRANITE, GRANITE_MOE
from .granite_hybrid import GRANITE_HYBRID
from .lfm2 import LFM2, LFM2_MOE
from .llama import LLAMA
from .ministral3 import MINISTRAL3
from .mistral import MINISTRAL, MISTRAL
from .mixtral import MIXTRAL
from .nemotron_h import NEMOTRON_H
from .olmoe import OLMOE
from .phi3 import PHI3
from .qwen import QWEN2, QWEN3
from .qwen3_5 import QWEN3_5, QWEN3_5_MOE
from .qwen3_moe import QWEN3_MOE
from .qwen3_next import QWEN3_NEXT
from .qwen3_vl import QWEN3_VL, QWEN3_VL_MOE
from .smollm3 import SMOLLM3

_ALL = (
    LLAMA,
    MISTRAL,
    MIXTRAL,
    MINISTRAL,
    MINISTRAL3,
    GRANITE,
    GRANITE_MOE,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    OLMOE,
    SMOLLM3,
    PHI3,
    GEMMA3,
    GEMMA4,
    GEMMA4_UNIFIED,
    GPT_OSS,
    GLM4_MOE,
    GLM4_MOE_LITE,
    DEEPSEEK_V3,
    KIMI_K2,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_NEXT,
    LFM2,
    LFM2_MOE,
    GRANITE_HYBRID,
    NEMOTRON_H,
)
FAMILIES = {family.model_type: family for family in _ALL}

__all__ = ["FAMILIES", "Family"]
