"""llama.cpp as a benchmark worker. Converted models are kept in ~/.cache/llamacpp-peer."""

import ctypes
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as lc
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

Array = NDArray[Any]

CACHE = Path.home() / ".cache" / "llamacpp-peer"
QUANTS = {"q8_0": 7, "q5_k_m": 17, "q4_k_m": 15, "q3_k_m": 12}  # llama_ftype values
QUIET = lc.llama_log_callback(lambda level, text, user: None)


def read_checkpoint(model: str) -> tuple[dict[str, Any], dict[str, Array]]:
    folder = Path(model)
    if not folder.is_dir():
        folder = Path(snapshot_download(model, allow_patterns=["config.json", "model*.safetensors"]))
    tensors: dict[str, Array] = {}
    for path in folder.glob("model*.safetensors"):
        tensors |= load_file(path)
    return json.loads((folder / "config.json").read_text()), tensors


def feed_forward(config: dict[str, Any], tensors: dict[str, Array], layer: str) -> dict[str, Array]:
    moe = layer + "block_sparse_moe."
    if config["model_type"] == "granitemoe":
        gate, up = np.split(tensors[moe + "input_linear.weight"], 2, axis=1)
        down, router = tensors[moe + "output_linear.weight"], tensors[moe + "router.layer.weight"]
    elif config["model_type"] == "mixtral":
        experts = range(config["num_local_experts"])
        gate, down, up = (
            np.stack([tensors[f"{moe}experts.{e}.{w}.weight"] for e in experts]) for w in ("w1", "w2", "w3")
        )
        router = tensors[moe + "gate.weight"]
    else:
        return {f"ffn_{w}": tensors[f"{layer}mlp.{w}_proj.weight"] for w in ("gate", "up", "down")}
    return {"ffn_gate_inp": router, "ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}


def interleave_rope_halves(weight: Array, heads: int) -> Array:
    """llama.cpp rotates adjacent pairs; Hugging Face rotates the two halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_bf16(model: str, target: Path) -> None:
    """Write weights only, with no tokenizer and no rope scaling: enough for timing and logits."""
    config, tensors = read_checkpoint(model)
    granite = config["model_type"] == "granitemoe"
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    out = gguf.GGUFWriter(target, "granitemoe" if granite else "llama")
    out.add_tokenizer_model("none")
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_key_length(head_dim)
    out.add_value_length(head_dim)
    out.add_rope_dimension_count(head_dim)
    out.add_rope_freq_base(config.get("rope_theta") or config["rope_parameters"]["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "num_local_experts" in config:
        out.add_expert_count(config["num_local_experts"])
        out.add_expert_used_count(config["num_experts_per_tok"])
    if granite:
        out.add_attention_scale(config["attention_multiplier"])
        out.add_embedding_scale(config["embedding_multiplier"])
        out.add_residual_scale(config["residual_multiplier"])
        out.add_logit_scale(config["logits_scaling"])

    weights = {"token_embd": tensors["model.embed_tokens.weight"], "output_norm": tensors["model.norm.weight"]}
    if not config.get("tie_word_embeddings"):
        weights["output"] = tensors["lm_head.weight"]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}."
        block = {
            "attn_norm": tensors[layer + "input_layernorm.weight"],
            "attn_q": interleave_rope_halves(tensors[layer + "self_attn.q_proj.weight"], heads),
            "attn_k": interleave_rope_halves(tensors[layer + "self_attn.k_proj.weight"], kv_heads),
            "attn_v": tensors[layer + "self_attn.v_proj.weight"],
            "attn_output": tensors[layer + "self_attn.o_proj.weight"],
            "ffn_norm": tensors[layer + "post_attention_layernorm.weight"],
        } | feed_forward(config, tensors, layer)
        weights |= {f"blk.{index}.{name}": value for name, value in block.items()}
    for name, value in weights.items():
        if value.ndim == 1 or name.endswith("gate_inp"):
            out.add_tensor(name + ".weight", value.astype(np.float32))
        else:
            raw = np.ascontiguousarray(value.astype("bfloat16", copy=False)).view(np.uint8)
            out.add_tensor(name + ".weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def converted(model: str, weights: str) -> Path:
    if Path(model).is_file():
        return Path(model)
    target = CACHE / f"{Path(model).name}.{weights}.gguf"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")
        if weights == "bf16":
            write_bf16(model, partial)
        else:
            params = lc.llama_model_quantize_default_params()
            params.ftype = QUANTS[weights]
            if lc.llama_model_quantize(bytes(converted(model, "bf16")), bytes(partial), ctypes.byref(params)):
                raise SystemExit(f"llama.cpp could not quantise {model} to {weights}")
        partial.rename(target)
    return target


class Context:
    """One llama.cpp context with a KV stream per user."""

    def __init__(self, model: Any, users: int, length: int, threads: int, flash: bool, kv_type: str) -> None:
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_seq_max = users * (length + 8), users
        params.n_batch = capacity = max(length, users, 512)
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash)
        params.type_k = params.type_v = gguf.GGMLQuantizationType[kv_type.upper()]
        self.handle = lc.llama_init_from_model(model, params)
        self.memory = lc.llama_get_memory(self.handle)
        self.vocab = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
        self.batch = lc.llama_batch_init(capacity, 0, 1)
        self.rng = np.random.default_rng(0)

    def logits(self, rows: list[tuple[int, int, int, bool]]) -> Array:
        """Run rows of (token, position, user, wants logits)."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (token, position, user, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, user
        if lc.llama_decode(self.handle, batch):
            raise SystemExit("llama_decode failed")
        return np.ctypeslib.as_array(lc.llama_get_logits(self.handle), (sum(r[3] for r in rows), self.vocab))

    def prefill(self, tokens: int) -> float:
        lc.llama_memory_clear(self.memory, True)
        prompt = self.rng.integers(0, self.vocab, tokens).tolist()
        start = time.perf_counter()
        self.logits([(token, i, 0, i == tokens - 1) for i, token in enumerate(prompt)])
        return time.perf_counter() - start

    def step(self, users: int, position: int) -> float:
        """Users get different tokens, so they route to different experts."""
        tokens = self.rng.integers(0, self.vocab, users).tolist()
        start = time.perf_counter()
        self.logits([(token, position, user, True) for user, token in enumerate(tokens)]).argmax(axis=1)
        return time.perf_counter() - start

    def close(self) -> None:
        lc.llama_batch_free(self.batch)
        lc.llama_free(self.handle)


class Worker:
    """Every time is the better of llama.cpp's two attention paths. A quantised cache has only flash attention."""

    def __init__(self, model: str, weights: str, threads: str, kv_type: str) -> None:
        lc.llama_log_set(QUIET, None)
        lc.llama_backend_init()
        self.path = converted(model, weights)
        params = lc.llama_model_default_params()
        # Repacking copies the weights out of the mapped file, so a model that is larger than memory must go without.
        params.use_extra_bufts = self.path.stat().st_size < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.model = lc.llama_model_load_from_file(bytes(self.path), params)
        self.threads, self.kv_type = int(threads), kv_type
        self.flashes = (True, False) if kv_type == "f16" else (True,)
        self.contexts: list[Context] = []

    def file(self) -> str:
        return str(self.path)

    def prefill(self, tokens: int) -> float:
        return min(context.prefill(tokens) for context in self.contexts)

    def start(self, users: int, tokens: int, steps: int) -> None:
        for context in self.contexts:
            context.close()
        self.contexts = [
            Context(self.model, users, tokens + steps, self.threads, flash, self.kv_type) for flash in self.flashes
        ]
        self.users, self.position = users, tokens
        for context in self.contexts:
            context.prefill(tokens)
            for user in range(1, users):
                lc.llama_memory_seq_cp(context.memory, 0, user, -1, -1)

    def decode(self, steps: int) -> float:
        positions = range(self.position, self.position + steps)
        self.position += steps
        return min(statistics.median(context.step(self.users, p) for p in positions) for context in self.contexts)

    def mean_step(self, steps: int) -> float:
        """For steps that differ in what they read from disk."""
        positions = range(self.position, self.position + steps)
        self.position += steps
        return statistics.mean(self.contexts[0].step(self.users, position) for position in positions)

    def logits(self, tokens: list[int], path: str) -> None:
        context = Context(self.model, 1, len(tokens), self.threads, self.flashes[-1], self.kv_type)
        np.save(path, context.logits([(token, i, 0, True) for i, token in enumerate(tokens)]))
        context.close()


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    print(lc.llama_model_size(worker.model), flush=True)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
