"""What loading needs of a model, whether it is a folder of safetensors or a GGUF file."""

from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import tokenizers

from ...device import RingmillError
from ..config import Config
from ..encoder_config import EncoderConfig
from ..families import FAMILIES
from ..fields import Fields
from .checkpoint import Checkpoint, Layout
from .config_json import read_config
from .encoder_folder import encoder_checkpoint, encoder_pooling
from .encoder_vocabulary import lower_first, read_vocab_txt
from .files import read_document, read_json
from .origin import Origin
from .pooling import MODULES, Pooling
from .quantised import merger
from .safetensors import open_tensors
from .sentence_transformers import INPUTS, read_modules
from .tiktoken import read_tiktoken_model


class Source(Protocol):
    path: Path

    def config(self) -> Config: ...
    def checkpoint(self, config: Config) -> Checkpoint: ...
    def tokenizer(self) -> tokenizers.Tokenizer: ...
    def pooling(self) -> Pooling: ...

    def document(self, name: str) -> Fields:
        """What a JSON file of a Hugging Face model says, such as generation_config.json. Empty if there is none."""


def open_source(model: Path | Source) -> Source:
    if not isinstance(model, Path):
        return model
    if not model.is_file():
        return Folder(model)
    from .gguf.source import GgufSource  # its library takes a while to import

    return GgufSource(model)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def config(self) -> Config:
        return read_config(self.path)

    def checkpoint(self, config: Config) -> Checkpoint:
        if isinstance(config, EncoderConfig):
            return encoder_checkpoint(self.path, config)
        family = FAMILIES[config.model_type]
        with ExitStack() as files:
            merge = merger(settings := self.document("config.json"), self.path)
            origin = Origin((tensors := open_tensors(self.path, files)).values(), settings.values)
            merge(tensors)
            names = {**family.safetensors, **family.by_shape({name: each.shape for name, each in tensors.items()})}
            layout = Layout(names, "model.layers.{}.", "config.json", family.norm_offset)
            embeds = (self.path / MODULES).exists() or "Model'" in str(settings.values.get("architectures"))
            return Checkpoint(str(self.path), tensors, files, layout, config, origin, head_optional=embeds)

    def pooling(self) -> Pooling:
        config = self.config()
        try:
            return encoder_pooling(self.path, config) if isinstance(config, EncoderConfig) else read_modules(self.path)
        except RingmillError as error:
            return Pooling(problem=str(error))

    def document(self, name: str) -> Fields:
        return read_document(self.path / name)

    def tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self._tokenizer()
        if self.document(INPUTS).values.get("do_lower_case"):
            lower_first(tokenizer)
        return tokenizer

    def _tokenizer(self) -> tokenizers.Tokenizer:
        path = self.path / "tokenizer.json"
        if not path.exists() and (self.path / "tokenizer.model").exists():
            from .sentencepiece import read_tokenizer_model  # as for GGUF

            return read_tokenizer_model(
                self.path, self.document("tokenizer_config.json"), self.document("added_tokens.json")
            )
        if not path.exists() and (self.path / "tiktoken.model").exists():
            return read_tiktoken_model(self.path, self.document("tokenizer_config.json"))
        if not path.exists() and (self.path / "vocab.txt").exists():
            return read_vocab_txt(self.path / "vocab.txt", self.document("tokenizer_config.json"))
        if not path.exists() and (self.path / "sentencepiece.bpe.model").exists():
            from .sentencepiece import read_xlm_roberta_model

            return read_xlm_roberta_model(self.path / "sentencepiece.bpe.model", self.document("tokenizer_config.json"))
        if not path.exists():
            raise RingmillError(
                f"{self.path} has no tokenizer.json or tokenizer.model; copy in the base model's, or write one with "
                "transformers' AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        try:
            backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            read_json(path)  # has a better message for a cut-off file or a Git LFS pointer
            raise RingmillError(
                f"{path} is not a tokenizer that tokenizers {tokenizers.__version__} can read ({error}); "
                "download it again, or upgrade tokenizers"
            ) from None
        # Left over from training, these would cut or pad prompts without a word.
        backend.no_truncation()
        backend.no_padding()
        return backend
