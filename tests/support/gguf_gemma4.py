"""What llama.cpp's converter writes for Gemma 4, beyond the keys that all families have."""

import gguf
import numpy as np

_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def metadata(model):
    config, layers = model.config, model.model.layers
    windowed = [layer.self_attn.is_sliding for layer in layers]
    sizes = [config.per_layer_config[index] for index in range(len(layers))]
    dims = {"": sizes[-1].head_dim, "_swa": sizes[windowed.index(True)].head_dim}
    return {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "final_logit_softcapping": config.final_logit_softcapping,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [each.num_key_value_heads for each in sizes],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": windowed,
        "rope.freq_base": config.rope_parameters["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        **{
            key + ending: dim
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
            for ending, dim in dims.items()
        },
    }


def tensors(model):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(model.model.layers))
    found = {"rope_freqs.weight": np.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1, 1e30).astype("f4")}
    for name, tensor in model.model.state_dict(prefix="model.").items():
        if scale := _SCALES.get(name.split(".", 3)[-1]):
            found[f"blk.{name.split('.')[2]}.{scale}"] = tensor.numpy()
        else:
            found[names.get_name(name.removesuffix(".weight") + ".weight", (".weight",))] = tensor.numpy()
    return found
