"""Random LoRA adapters, as PEFT saves them."""

import torch

from .models import random_tokens
from .tiny import reference_model

TOKENS = random_tokens(70)


def write_adapter(base, folder, seed=0, **settings):
    """Returns PEFT's logits for TOKENS."""
    import peft  # every process that collects the tests would pay its seconds

    model = peft.get_peft_model(
        reference_model(base), peft.LoraConfig(**{"target_modules": "all-linear", "r": 4} | settings)
    )
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.4 * torch.randn(parameter.shape, generator=generator) / parameter.shape[-1] ** 0.5)
        model.save_pretrained(folder)
        return model(torch.tensor([TOKENS])).logits[0].numpy()
