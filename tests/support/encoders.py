"""Tiny random encoders, written by transformers, and what transformers gets from them."""

import copy
import json
import string
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors

from .tiny import ABSENT, VOCAB, _write_tokenizer

MINILM, MULTILINGUAL = (
    f"sentence-transformers/{name}" for name in ("all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2")
)
GRANITE_30M, MS_MARCO = "ibm-granite/granite-embedding-30m-english", "cross-encoder/ms-marco-MiniLM-L6-v2"
# What tokenizers most often get wrong.
HARD_TEXTS = [
    "The cat sat on the mat, playing.",
    "Café naïve ÜBER cafe\u0301 İstanbul",
    "東京に行く 한국어 ไทย",
    "  two  spaces\tand\na line \u00a0\u200b\x00 ",
    "\ufb01ne \uff21\uff22 ½ 😀 don't 3.14 ##ing",
    "x" * 120,
    "",
]
CONTEXT = 64
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
}
_ROBERTA = {"max_position_embeddings": CONTEXT + 2, "pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
ENCODERS = {
    "bert": {"layer_norm_eps": 1e-12},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "modernbert": {
        "local_attention": 12,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 5e3,
        "local_rope_theta": 50.0,
        **dict.fromkeys(("bos_token_id", "cls_token_id"), 0),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    },
    "nomic_bert": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "query_pre_attn_scalar": 24,
        "sliding_window": 12,
        "sliding_window_pattern": 2,
    },
}
_LETTERS = [*string.ascii_letters, *string.digits, *"éü"]
WORD_PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *string.punctuation, *"東京に"),
    *(f"##{piece}" for piece in (*_LETTERS, "ing", "ed", "er")),
    *("the", "cat", "sat", "on", "mat", "cafe", "café", "The", "play", "query", "passage"),
]


def tiny_encoder(folder, family="bert", head=False, **overrides):
    """With `head` it is a cross-encoder, or whichever class of transformers' that names."""
    folder = Path(folder)
    config = COMMON | ENCODERS[family] | ({"id2label": {"0": "LABEL_0"}} if head else {}) | overrides
    config = {"model_type": family} | {key: value for key, value in config.items() if value is not ABSENT}
    kind = "AutoModelForSequenceClassification" if head is True else head or "AutoModel"
    with torch.random.fork_rng():
        model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    _randomise(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__], **config}))
    if family in ("bert", "nomic_bert"):
        transformers.BertTokenizer({token: id for id, token in enumerate(WORD_PIECES)}).save_pretrained(folder)
    else:
        _write_byte_tokenizer(folder)
    return folder


def write_modules(
    folder, mode="mean", dense=(), include_prompt=True, prompts=None, default_prompt=None, max_seq_length=None
):
    """sentence-transformers' files. `dense` lists (outputs, a class of torch.nn). Returns those as torch modules."""
    width, layers = json.loads((folder / "config.json").read_text())["hidden_size"], []
    key = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "last": "lasttoken"}.get(mode, mode)
    files = {"1_Pooling/config.json": {f"pooling_mode_{key}": True, "include_prompt": include_prompt}}
    paths = ["", "1_Pooling"]
    for outputs, activation in dense:
        function = getattr(torch.nn, activation.capitalize() if activation.islower() else activation)()
        layers += [
            linear := torch.nn.Linear(width, outputs, bias=not isinstance(function, torch.nn.Identity)),
            function,
        ]
        _randomise(linear)
        paths.append(path := f"{len(paths)}_Dense")
        (folder / path).mkdir(exist_ok=True)
        save_file(
            {f"linear.{name}": each for name, each in linear.state_dict().items()}, folder / path / "model.safetensors"
        )
        files[f"{path}/config.json"] = {
            "in_features": width,
            "out_features": outputs,
            "bias": linear.bias is not None,
            "activation_function": f"{type(function).__module__}.{type(function).__name__}",
        }
        width = outputs
    files["modules.json"] = [
        {"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for path in (*paths, f"{len(paths)}_Normalize")
    ]
    files["config_sentence_transformers.json"] = {"prompts": prompts or {}, "default_prompt_name": default_prompt}
    files["sentence_bert_config.json"] = {"max_seq_length": max_seq_length, "do_lower_case": False}
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    return torch.nn.Sequential(*layers).requires_grad_(False)


def reference_hidden(folder, ids, types=None):
    """float32 [len(ids), hidden]"""
    return _run(_reference(transformers.AutoModel, folder), ids, types).last_hidden_state[0].numpy()


def reference_logit(folder, ids, types=None):
    return _run(_reference(transformers.AutoModelForSequenceClassification, folder), ids, types).logits.item()


def pair_of(tokenizer, *texts):
    """Ids and token types."""
    (before, between, after, type), (first, second) = tokenizer.added_around_pair(), tokenizer.encode_batch(texts)
    start, end = before + first + between, second + after
    return start + end, [0] * len(start) + [type] * len(end)


def check_ids(tokenizer, expected):
    """`expected` is transformers'."""
    for text in (*HARD_TEXTS, " ".join(HARD_TEXTS) * 80):  # the last is tokenised in parts
        assert tokenizer.encode(text) == expected(text).input_ids, text[:40]
    pair = expected(*HARD_TEXTS[:2], return_token_type_ids=True)
    ours = pair_of(tokenizer, *HARD_TEXTS[:2])
    assert ours == (pair.input_ids, pair.token_type_ids)


@cache
def _reference(kind, folder):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def _run(model, ids, types):
    typed = types is not None and hasattr(model.config, "type_vocab_size")
    return model(torch.tensor([[*map(int, ids)]]), **({"token_type_ids": torch.tensor([types])} if typed else {}))


@torch.no_grad()
def _randomise(model):
    """Freshly initialised weights are so small that attention is uniform and a wrong position or mask goes unseen."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.3 * noise)
        elif "norm" in name.lower():
            parameter.copy_(("Gemma" not in type(model).__name__) + 0.25 * noise)
        else:
            parameter.copy_(1.3 * noise / parameter.shape[-1] ** 0.5)


def _write_byte_tokenizer(folder):
    """The tiny decoders' vocabulary, with RoBERTa's special tokens."""
    _write_tokenizer(folder)
    text = (folder / "tokenizer.json").read_text()
    for old, new in {"<|endoftext|>": "<s>", "<|im_start|>": "<pad>", "<|im_end|>": "</s>"}.items():
        text = text.replace(old, new)
    tokenizer = Tokenizer.from_str(text)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
