"""What a `deepseek2` GGUF file has of its own. Older files keep kv_b whole, and have no keys for the cache's sizes."""

import numpy as np


def metadata(config, split):
    key, value, rank = config.qk_head_dim, config.v_head_dim, config.kv_lora_rank
    keys = {
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length": key,
        "attention.value_length": value,
        "rope.dimension_count": config.qk_rope_head_dim,
        "leading_dense_block_count": getattr(config, "first_k_dense_replace", 1),
        "expert_weights_norm": config.norm_topk_prob,
    }
    keys |= {f"rope.scaling.yarn_{key}": config.rope_parameters.get(key) for key in ("beta_fast", "beta_slow")}
    if mscale := config.rope_parameters.get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * mscale
    if split:
        keys |= {"attention.key_length_mla": key, "attention.value_length_mla": value, "attention.head_count_kv": 1}
        keys |= {"attention.key_length": rank + config.qk_rope_head_dim, "attention.value_length": rank}
    return keys


def split_kv_b(tensors, config):
    for name in [name for name in tensors if "attn_kv_b" in name]:
        heads = tensors.pop(name).reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(heads, [config.qk_nope_head_dim], axis=1)
        tensors |= {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
