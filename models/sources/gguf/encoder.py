"""An encoder's config, weights and pooling, from a GGUF file."""

from contextlib import ExitStack
from dataclasses import replace

from ....device import RingmillError
from ...encoder_config import EncoderConfig
from ...families.encoders import ENCODERS, EncoderFamily
from ...families.encoders.family import Head, modules
from ...fields import Fields
from ..checkpoint import Checkpoint, Layout
from ..dense import Dense, read_classifier, read_module
from ..origin import Origin
from ..pooling import Mode, Pooling
from ..stored import FileTensor, Stored
from .container import WAY_OUT, Container
from .tensors import TENSOR_NAMES

ARCHITECTURES = {family.gguf: family for family in ENCODERS.values() if family.gguf}
_COUNTS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
}
_READ = """attention.head_count_kv attention.layer_norm_epsilon attention.layer_norm_rms_epsilon hidden_activation
    vocab_size classifier.output_labels"""
_NAMES = {name: stored for name, stored in TENSOR_NAMES.items() if name != "head"} | modules(
    position_embedding="position_embd",
    type_embedding="token_types",
    embedding_layer_norm="token_embd_norm",
    final_layer_norm="output_norm",
)
_MODES: dict[int, Mode] = {0: "mean", 1: "mean", 2: "cls", 3: "last"}  # 0 if it had no sentence-transformers files
_RANK = 4
_DENSE = ("dense_2", "dense_3")


class GgufEncoder:
    def __init__(self, container: Container, metadata: Fields, family: EncoderFamily) -> None:
        self._container, self._metadata, self._family = container, metadata, family
        self._own, self._where = metadata.under(f"{family.gguf}."), metadata.where

    def config(self) -> EncoderConfig:
        own, places, get = self._own, self._container.places, self._own.values.get
        if not ((embedding := places.get("token_embd.weight")) and embedding.shape):
            raise RingmillError(f"{self._where} has no tensor token_embd.weight; name a whole model")
        heads = own.count("attention.head_count")
        width = get("attention.key_length", own.count("embedding_length") // heads)
        safe: dict[str, tuple[object, ...]] = {
            **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), (width,)),
            "attention.causal": (False,),
            "rope.scaling.type": ("none",),
            "pooling_type": (*_MODES, _RANK),
        }
        own.allow_values(safe, WAY_OUT)
        own.allow_keys(*_COUNTS.values(), *safe, _READ, self._family.gguf_reads, way_out=WAY_OUT)
        scores = "cls.output.weight" in places or get("pooling_type") == _RANK
        keys = {key: own.count(name) for key, name in _COUNTS.items()} | {
            "vocab_size": embedding.shape[0],
            "head_dim": width,
            "num_key_value_heads": get("attention.head_count_kv", heads),
            "architectures": [self._family.class_name + ("ForSequenceClassification" if scores else "Model")],
            "type_vocab_size": self._metadata.values.get("tokenizer.ggml.token_type_count", 2),
            "layer_norm_eps": get("attention.layer_norm_epsilon"),
            **({"hidden_act": get("hidden_activation")} if own.given("hidden_activation") else {}),
        }
        if scores and not (self._family.head and "cls.weight" in places):
            raise RingmillError(
                f"{self._where} has no tensor cls.weight, so its scores would be wrong (llama.cpp's converter leaves "
                "out a BERT cross-encoder's pooler); use the model's safetensors"
            )
        return self._family.config(Fields(keys | self._family.gguf_keys(own), self._where))

    def checkpoint(self, config: EncoderConfig) -> Checkpoint:
        layout = Layout({**_NAMES, **self._family.gguf_tensors}, "blk.{}.", "its metadata")
        with ExitStack() as files:
            opened = self._container.open(files)
            tensors: dict[str, Stored] = {
                name: _as_table(tensor) if name == "token_types.weight" else tensor
                for name, tensor in opened.items()
                if not name.startswith(("cls.", *_DENSE))
            }
            return Checkpoint(self._where, tensors, files, layout, config, Origin(opened.values()))

    def pooling(self) -> Pooling:
        config = self.config()
        with ExitStack() as files:
            tensors = self._container.open(files)
            if config.classifier and (own := self._family.head):
                head = read_classifier(tensors, self._where, Head("cls", "cls.output", own.norm and "cls.norm"), config)
                return Pooling(config.classifier, dense=head, scores=True, max_tokens=config.max_positions)
            pooling = Pooling(_MODES[self._own.values.get("pooling_type", 0)], max_tokens=config.max_positions)
            for name in (name for name in _DENSE if f"{name}.weight" in tensors):
                dense = Dense(*read_module(tensors, self._where, name, None, pooling.width(config.hidden)))
                pooling = replace(pooling, dense=(*pooling.dense, dense))
            return pooling


def _as_table(tensor: FileTensor) -> FileTensor:
    """A table of one row may have lost an axis."""
    return replace(tensor, shape=(1, *tensor.shape)) if len(tensor.shape) == 1 else tensor
