"""Tiny random checkpoints, written by transformers, and the logits that transformers gets from them."""

import copy
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

transformers.logging.disable_progress_bar()

ABSENT = ...  # as a config override: leave the key out of config.json
VOCAB = 300
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# No width is a multiple of the 32-wide tile, and head_dim is not hidden_size / heads.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS_ID,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_LATENT = {  # no two sizes are equal, so a swap shows
    "num_key_value_heads": 6,
    "head_dim": ABSENT,
    "q_lora_rank": 44,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}
LATENT = {
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5},
    "glm4_moe_lite": _LATENT,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
BY_TYPE = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.17,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "granite": {
        "attention_multiplier": 0.17,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "ministral": {"sliding_window": 16, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "norm_topk_prob": True},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2, "head_dim": ABSENT},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "phi3": {"pad_token_id": 0, "head_dim": ABSENT, "original_max_position_embeddings": 512},
    "gemma3_text": {
        "sliding_window": 16,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 4,
        "tie_word_embeddings": True,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 16,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 20,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "rope_parameters": YARN | {"truncate": False},
    },
    "glm4_moe": {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "attention_bias": True},
    **LATENT,
    "qwen3_vl_text": {"rope_parameters": MROPE},
    "qwen3_vl_moe_text": _EXPERTS | {"rope_parameters": MROPE},
}

# The hybrids have attention between two recurrent layers. No two sizes of a mixer are equal, so a swap shows.
_DELTA_NET = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 20,
    "partial_rotary_factor": 0.5,
}
_LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "head_dim": ABSENT,
    "rms_norm_eps": ABSENT,
    "tie_word_embeddings": True,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 56, "intermediate_size": ABSENT},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 56},
    "lfm2": _LFM2 | {"block_multiple_of": 20},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1},
    "granitemoehybrid": {
        **BY_TYPE["granitemoe"],
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "head_dim": ABSENT,
        "intermediate_size": 40,
        "shared_intermediate_size": 56,
        "position_embedding_type": "nope",
        "mamba_n_heads": 6,
        "mamba_d_head": 24,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*M-",
        "rms_norm_eps": ABSENT,
        "mamba_num_heads": 6,
        "mamba_head_dim": 20,
        "n_groups": 3,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "moe_shared_expert_intermediate_size": 56,
        "routed_scaling_factor": 1.5,
    },
}
BY_TYPE |= HYBRIDS


def _with_a_head(text_model, causal_model):
    """transformers has Qwen3-VL's text models only without a head, or beside the vision model."""

    def __init__(self, config):
        transformers.PreTrainedModel.__init__(self, config)
        self.model, self.lm_head = text_model(config), torch.nn.Linear(config.hidden_size, config.vocab_size, False)
        self.post_init()

    def forward(self, input_ids, **options):
        outputs = self.model(input_ids, **options)
        logits, routers = self.lm_head(outputs.last_hidden_state), outputs.get("router_logits")
        return transformers.modeling_outputs.MoeCausalLMOutputWithPast(logits=logits, router_logits=routers)

    members = {"__init__": __init__, "forward": forward, "config_class": text_model.config_class}
    members["from_config"] = classmethod(lambda cls, config: cls(config))
    return type(text_model.__name__.replace("Model", "ForCausalLM"), (causal_model,), members)


def _model_class(model_type):
    if model_type == "qwen3_vl_text":
        return _with_a_head(transformers.Qwen3VLTextModel, transformers.Qwen3ForCausalLM)
    if model_type == "qwen3_vl_moe_text":
        return _with_a_head(transformers.Qwen3VLMoeTextModel, transformers.Qwen3MoeForCausalLM)
    return transformers.AutoModelForCausalLM


def tiny_config(model_type="llama", **overrides):
    """The contents of config.json. Overrides keep their spelling, so old and new forms can both be tested."""
    config = {"model_type": model_type, **COMMON, **BY_TYPE[model_type], **overrides}
    return {key: value for key, value in config.items() if value is not ABSENT}


def write_tiny(
    folder, model_type="llama", dtype="bfloat16", seed=0, *, sharded=False, expert_layout="original", **config_overrides
):
    """Writes a model and its tokenizer into `folder`, and returns that as a Path.

    `sharded` writes several files and an index. `expert_layout` is "original" (Mixtral's experts.N.w1/w2/w3,
    Granite's input_linear/output_linear) or "fused" (experts.gate_up_proj/down_proj). One seed gives the same
    weights in every layout.
    """
    folder = Path(folder)
    config = tiny_config(model_type, **config_overrides)
    with torch.random.fork_rng():
        model = _model_class(model_type).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    _randomise(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder,
        max_shard_size="60KB" if sharded else "50GB",
        save_original_format={"original": True, "fused": False}[expert_layout],
    )
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__], "dtype": dtype, **config}))
    _write_tokenizer(folder)
    return folder


def reference_model(folder, attention="eager"):
    """The checkpoint as transformers loads it, widened to float32."""
    model_class = _model_class(transformers.AutoConfig.from_pretrained(folder).model_type)
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention).eval()


def reference_logits(folder, token_ids):
    """float32 [len(token_ids), vocab]"""
    with torch.no_grad():
        ids = torch.tensor([[int(token) for token in token_ids]])
        return reference_model(folder)(ids, use_cache=False).logits[0].numpy()


def choice_biases(model):
    """What each router adds to its scores when it chooses experts."""
    return [each for name, each in model.named_buffers() if name.endswith(("expert_bias", "e_score_correction_bias"))]


_ADD_ONE_TO_GAINS = ("gemma3", "qwen3_5", "qwen3_next")
_BEFORE_A_SOFTMAX = ("q_proj", "k_proj", "qkv_proj", "gate", "router", "embed_tokens", "lm_head")


@torch.no_grad()
def _randomise(model, seed):
    """Freshly initialised weights are so small that attention is uniform and a wrong rope or mask goes unseen."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter.copy_((1 + 0.25 * noise) * 1.5 / len(noise) ** 0.5)  # nothing else scales its scores down
        elif name.endswith(("router.scale", "per_expert_scale")):  # the first is divided by the root of its length
            parameter.copy_((1 + 0.25 * noise) * (len(noise) ** 0.5 * 1.5 if name.endswith("router.scale") else 1))
        elif "norm" in name:
            adds_one = model.config.model_type.startswith(_ADD_ONE_TO_GAINS) and "linear_attn" not in name
            parameter.copy_((not adds_one) + 0.25 * noise)
        elif name.endswith(("A_log", "dt_bias")):  # some heads forget within a token or two, and some within fifty
            parameter.copy_(noise - 1.25)
        elif name.endswith("linear_attn.conv1d.weight"):
            # SiLU then leaves q and k mostly positive. Where q . k is near 0, the head's norm magnifies any rounding.
            parameter.copy_(2.5 * noise)
        elif name.endswith(".D"):
            parameter.copy_(0.5 * noise)
        elif name.endswith("sinks"):
            parameter.copy_(3 + noise)
        elif name.endswith("bias"):
            parameter.copy_(0.5 * noise)
        else:
            feeds_softmax = name.split(".")[-2] in _BEFORE_A_SOFTMAX
            parameter.copy_((1.5 if feeds_softmax else 1.0) * noise / parameter.shape[-1] ** 0.5)
    for scalar in (each for name, each in model.named_buffers() if name.endswith("layer_scalar")):
        scalar.copy_(0.5 + torch.rand(1, generator=generator))
    for bias in choice_biases(model):
        bias.copy_(0.2 * torch.randn(bias.shape, generator=generator))


def _write_tokenizer(folder):
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "Ġtehsa" for second in "aehinot"][: VOCAB - len(tokens)]  # Ġ is a space
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[EOS_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
