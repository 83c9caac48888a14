"""Tiny random Qwen and Gemma models that can see: a text model of tiny.py's, saved again beside a vision tower."""

import io
import json
import re

import gguf
import numpy as np
import torch
import transformers
from PIL import Image

from .gguf_files import finish, setting
from .tiny import MROPE, VOCAB, reference_model, write_tiny

QWEN = {  # no two sizes are equal, so a swap shows
    "hidden_size": 48,
    "intermediate_size": 56,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": 72,
}
GEMMA4 = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 640,
}
GEMMA3 = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 40,
    "vision_use_head": False,
}
_DEEP = QWEN | {"deepstack_visual_indexes": [0, 1]}
_FAST_ROPE = {"rope_parameters": MROPE | {"rope_theta": 30.0}}  # so that every pair's axis shows
_PARTIAL_ROPE = {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "rope_theta": 30.0}}
_LARGE = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
MODELS = {  # the type, the text model's keys and the tower's
    "qwen3_vl": ("qwen3_vl", _FAST_ROPE | {"num_hidden_layers": 3}, _DEEP),
    "qwen3_vl_moe": ("qwen3_vl_moe", _FAST_ROPE, _DEEP),
    "qwen3_5": ("qwen3_5", _PARTIAL_ROPE, QWEN),
    "gemma3": ("gemma3", {}, GEMMA3),
    "gemma4_small": ("gemma4", {"pad_token_id": 1}, GEMMA4 | {"use_clipped_linears": True}),
    "gemma4_large": ("gemma4", _LARGE, GEMMA4 | {"standardize": True}),
}
START, TOKEN, END = range(VOCAB - 3, VOCAB)
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_FAMILIES = {  # those three tokens, what the template writes, the processor and its settings, and config.json's keys
    "qwen": (
        ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen2VL",
        _HALF | {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 200}},
        {"vision_start_token_id": START, "image_token_id": TOKEN, "vision_end_token_id": END},
    ),
    "gemma3": (
        ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        "<start_of_image>",
        "Gemma3",
        _HALF | {"size": {"height": 40, "width": 40}},
        {"boi_token_index": START, "image_token_index": TOKEN, "eoi_token_index": END, "mm_tokens_per_image": 25},
    ),
    "gemma4": (
        ("<|image>", "<|image|>", "<image|>"),
        "<|image|>",
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        {"boi_token_id": START, "image_token_id": TOKEN, "eoi_token_id": END},
    ),
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}PICTURE{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Seeing:
    """Writes one of the MODELS into `folder`, and holds it as transformers runs it."""

    def __init__(self, folder, name, **tower_keys):
        model_type, text, vision = MODELS[name]
        self.folder, self.family = folder, "qwen" if "qwen" in name else model_type
        tokens, placeholder, processor, settings, keys = _FAMILIES[self.family]
        inner = reference_model(write_tiny(folder, f"{model_type}_text", "float32", **text))
        config = transformers.AutoConfig.for_model(
            model_type,
            text_config=inner.config.to_dict() | {"architectures": None},
            vision_config=vision | tower_keys,
            tie_word_embeddings=inner.config.tie_word_embeddings,
            **keys,
        )
        whole = transformers.AutoModelForImageTextToText
        self.model = whole.from_config(config, dtype="float32", attn_implementation="eager").eval()
        self.model.model.language_model.load_state_dict(inner.model.state_dict())
        self.model.lm_head.load_state_dict(inner.lm_head.state_dict())
        randomise_tower(self.model)
        self.model.save_pretrained(folder)
        self.processor = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)
        self.processor.save_pretrained(folder)
        add_tokens(folder, tokens, TEMPLATE.replace("PICTURE", placeholder))
        if self.family == "gemma3":
            (folder / "processor_config.json").write_text('{"image_seq_length": 25}')

    def pixels(self, *files):
        inputs = self.processor(images=[Image.open(io.BytesIO(each)) for each in files], return_tensors="pt")
        return {key: value for key, value in inputs.items() if not key.startswith("num_")}

    @torch.no_grad()
    def features(self, file):
        """[tokens, the main features and then the deep ones]"""
        found = self.model.model.get_image_features(**self.pixels(file), return_dict=True)
        deep = [
            torch.cat([*each]) if isinstance(each, tuple | list) else each
            for each in found.get("deepstack_features") or ()
        ]
        return torch.cat([found.pooler_output[0], *deep], 1).numpy()

    @torch.no_grad()
    def logits(self, tokens, *files):
        ids = torch.tensor([tokens])
        kinds = {"token_type_ids" if self.family == "gemma3" else "mm_token_type_ids": (ids == TOKEN).long()}
        return self.model(ids, **self.pixels(*files), **kinds, use_cache=False).logits[0].numpy()

    def write_mmproj(self, path):
        """With the gguf package's names, laid out as llama.cpp's converter does it."""
        own, writer = self.model.config.vision_config, gguf.GGUFWriter(path, "clip")
        qwen = self.family == "qwen"
        keys = {
            "projector_type": "qwen3vl_merger" if qwen else "gemma4v",
            "projection_dim": self.model.config.text_config.hidden_size,
            "image_size": 20,
            "patch_size": own.patch_size,
            "embedding_length": own.hidden_size,
            "feed_forward_length": own.intermediate_size,
            "block_count": own.depth if qwen else own.num_hidden_layers,
            "attention.head_count": own.num_heads if qwen else own.num_attention_heads,
            "attention.layer_norm_epsilon": 1e-6,
            **_HALF,
        }
        deep = getattr(own, "deepstack_visual_indexes", [])
        keys |= {"is_deepstack_layers": [index in deep for index in range(own.depth)]} if qwen else {}
        setting({f"clip.vision.{key}": value for key, value in keys.items()})(writer)
        for name, values in _mmproj_tensors(self.model.state_dict(), deep):
            writer.add_tensor(name, np.ascontiguousarray(values))
        return finish(writer)


def _mmproj_tensors(tensors, deep):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for name, tensor in tensors.items():
        values, name = tensor.numpy(), name.replace("model.visual.", "visual.")
        if "language_model" in name or "lm_head" in name:
            continue
        if name.endswith("patch_embed.proj.weight"):
            yield from (("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1]))
        elif name.endswith("input_proj.weight"):
            yield "v.patch_embd.weight", values.reshape(len(values), 4, 4, 3).transpose(0, 3, 1, 2)
        elif found := re.search(r"merger_list\.(\d)\.(?:linear_)?(.*)", name):
            yield f"v.deepstack.{deep[int(found[1])]}.{found[2]}", values
        elif found := re.search(r"merger\.(\w+)(.*)", name):
            yield merger[found[1]] + found[2], values
        else:
            name = name.replace("model.vision_tower.encoder.", "vision_model.model.").replace(".linear.", ".")
            endings = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
            yield names.get_name(name.replace("_table", "_table.weight"), endings), values


def add_tokens(folder, tokens, template):
    """They take the places of the last merges."""
    tokenizer, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    vocab = {token: id for token, id in tokenizer["model"]["vocab"].items() if id < START}
    tokenizer["model"]["vocab"] = vocab | dict(zip(tokens, (START, TOKEN, END), strict=True))
    del tokenizer["model"]["merges"][-len(tokens) :]
    first = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [first | {"id": id, "content": token} for id, token in enumerate(tokens, START)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def randomise_tower(model):
    """Large enough that attention is far from uniform, and with bounds that clip about a tenth of the numbers."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.model.state_dict().items():
        if name.startswith("language_model."):
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.6 + 0.3 * noise) * (1 if name.endswith("_max") else -1))
        elif name.endswith("q_norm.weight"):
            tensor.copy_((1 + 0.25 * noise) * 2 / len(noise) ** 0.5)
        elif name.endswith("std_bias"):
            tensor.copy_(5 * noise)
        elif name.endswith("bias") or "pos_embed" in name or "position_embedding" in name:
            tensor.copy_(0.5 * noise)
        elif tensor.ndim == 1:
            tensor.copy_(1 + 0.25 * noise)
        else:
            tensor.copy_((1.5 if "qkv" in name else 1) * noise / noise[0].numel() ** 0.5)
