"""How a layer's tokens see each other. Each file has a record of sizes, and the block that runs it."""

from collections.abc import Callable

from ..block import MixerBlock
from ..config import Mixer
from .attention import Attention, AttentionBlock
from .convolution import Convolution, ConvolutionBlock
from .delta_net import DeltaNet, DeltaNetBlock
from .gemma_attention import GemmaAttention, GemmaAttentionBlock
from .latent import Latent, LatentBlock
from .mamba import Mamba, MambaBlock

BLOCKS: dict[type[Mixer], Callable[..., MixerBlock]] = {
    Attention: AttentionBlock,
    Convolution: ConvolutionBlock,
    DeltaNet: DeltaNetBlock,
    GemmaAttention: GemmaAttentionBlock,
    Latent: LatentBlock,
    Mamba: MambaBlock,
}
