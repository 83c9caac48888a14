"""A GGUF file as a model's source."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ....device import RingmillError
from ...config import Config
from ...encoder_config import EncoderConfig
from ...fields import Fields
from ..checkpoint import Checkpoint, Layout
from ..origin import Origin
from ..pooling import Pooling
from ..stored import Stored
from .config import drafting_blocks, family_of, read_config
from .container import WAY_OUT, Container
from .encoder import ARCHITECTURES, GgufEncoder
from .ollama import MEDIA_TENSORS, MTP_TENSORS, respelled
from .scales import with_second_scales
from .tensors import ROPE_TENSORS, TENSOR_NAMES, reshaped, with_grouped_heads, with_one_kv_b
from .tokenizer import Vocabulary

_UNSET, _MEAN, _LAST = 0, 1, 3  # kinds of pooling
_YES_AND_NO = "cls.output.weight"  # in Qwen3-Reranker's files, a copy of two of the head's rows
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_IDLE_SAMPLING = ("sequence", "penalty_last_n", "xtc_threshold", "mirostat_tau", "mirostat_eta")  # each needs another


class GgufSource:
    def __init__(self, path: Path) -> None:
        self.path, self._container = path, Container(path)
        self.metadata = respelled(self._container.metadata, self._container.places)
        family = ARCHITECTURES.get(str(self.metadata.values.get("general.architecture")))
        self._encoder = GgufEncoder(self._container, self.metadata, family) if family else None

    def config(self) -> Config:
        if self._encoder:
            return self._encoder.config()
        family = family_of(self.metadata)
        with ExitStack() as files:
            tensors = self._container.open(files)

            def vector(name: str) -> list[float]:
                if name not in tensors or tensors[name].problem or len(tensors[name].shape) != 1:
                    raise RingmillError(f"{self.path} has no vector {name}; download it again")
                return list(map(float, tensors[name].whole()))

            if not ((embedding := tensors.get("token_embd.weight")) and embedding.shape):
                raise RingmillError(f"{self.path} has no tensor token_embd.weight; name a whole language model")
            return read_config(self.metadata, family, embedding.shape[0], tensors, vector)

    def checkpoint(self, config: Config) -> Checkpoint:
        if self._encoder and isinstance(config, EncoderConfig):
            return self._encoder.checkpoint(config)
        own = family_of(self.metadata).gguf
        assert own
        layout = Layout({**TENSOR_NAMES, **own.tensors}, "blk.{}.", "its metadata", paired_rope=own.paired_rope)
        with ExitStack() as files:
            opened = self._container.open(files)
            drafting = (f"blk.{block}." for block in drafting_blocks(self.metadata)[: len(opened)])
            others = (*ROPE_TENSORS, *MEDIA_TENSORS, MTP_TENSORS, *drafting)
            others += (_YES_AND_NO,) * (self._labels() == ["yes", "no"])
            tensors: dict[str, Stored] = {
                name: reshaped(name, each) for name, each in opened.items() if not name.startswith(others)
            }
            origin = Origin(tensors.values())
            tensors = with_one_kv_b(with_second_scales(tensors, own.tensors))
            tensors = with_grouped_heads(tensors, config) if own.tiled_heads else tensors
            return Checkpoint(str(self.path), tensors, files, layout, config, origin)

    def tokenizer(self) -> Tokenizer:
        return self._vocabulary.encoder_tokenizer() if self._encoder else self._vocabulary.tokenizer()

    def pooling(self) -> Pooling:
        if self._encoder:
            return self._encoder.pooling()
        key = f"{self.metadata.values.get('general.architecture')}.pooling_type"
        if (kind := self.metadata.values.get(key, _UNSET)) not in (_UNSET, _MEAN, _LAST):
            return Pooling(
                problem=f"{self.path}: {key} is {kind}; only {_MEAN} (mean) and {_LAST} (last) are supported"
            )
        return Pooling("mean" if kind == _MEAN else "last", self._vocabulary.added_end())

    def document(self, name: str) -> Fields:
        values: dict[str, Any] = {}
        if name == "tokenizer_config.json":
            values = self._vocabulary.settings()
        elif name == "config.json":
            values = {"eos_token_id": self._vocabulary.stop_ids()}
        elif name == "generation_config.json":
            values = self._sampling()
        return Fields(values, str(self.path))

    def _labels(self) -> object:
        return self.metadata.values.get(f"{self.metadata.text('general.architecture')}.classifier.output_labels")

    def _sampling(self) -> dict[str, Any]:
        given = self.metadata.under("general.sampling.")
        if given.values.get("penalty_repeat", 1) != 1:
            given.allow_values({"penalty_last_n": (-1,)}, WAY_OUT)  # a penalty counts the whole context here
        given.allow_keys(*_SAMPLING.values(), *_IDLE_SAMPLING, way_out=WAY_OUT)
        values = {key: given.values.get(own) for key, own in _SAMPLING.items()}
        # Undoes their rounding to float32.
        values = {key: round(value, 6) if isinstance(value, float) else value for key, value in values.items()}
        return values | {"suppress_tokens": self.metadata.values.get("tokenizer.ggml.suppress_tokens")}

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        embedding = self._container.places.get("token_embd.weight")
        return Vocabulary(
            self.metadata, embedding.shape[0] if embedding and embedding.shape else None, bool(self._encoder)
        )
