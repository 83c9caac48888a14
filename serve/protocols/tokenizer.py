"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from array import array
from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field
from typing_extensions import TypedDict

from ..errors import RequestError, blamed_on, check_tokens
from ..text.chat_text import encode_prompt
from ..text.tokenizer import Tokenizer
from .body import Body
from .encoding import json_parts
from .endpoint import Endpoint
from .foreign_fields import TOKENIZING, Neutral
from .generation import Ints, example
from .openai.logprobs import token_text
from .openai.messages import Messages, Templating
from .served import Models

MAX_CHARACTERS = 4 << 20
MAX_TEXT_BYTES = 16 << 20  # that /detokenize returns


class TokenizeRequest(Templating):
    model_config = example(prompt="The sky is blue.", return_token_strs=True)

    UNSUPPORTED: ClassVar[Neutral] = TOKENIZING

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    model_config = example(tokens=[100, 101, 102])

    model: str | None = None
    tokens: Ints = Field(max_length=1 << 20)


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Text(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    vocab_size: int
    model_max_length: int


def token_ids(tokenizer: Tokenizer, text: str, param: str, special: bool) -> "array[int]":
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{param} has {len(text)} characters; this route takes {MAX_CHARACTERS}", param)
    ids = array("i")  # a tenth of a list's size
    with blamed_on(param):
        for part in encode_prompt(tokenizer, text, special):
            ids.extend(part)
    return ids


def tokenize(models: Models, body: TokenizeRequest) -> Iterator[str]:
    """The token ids of a `prompt`, or of `messages` as the chat route would send them."""
    model = (served := models.find(body.model)).engine.model
    body.check_supported()
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    param = "messages" if body.messages else "prompt"
    text = served.render(body.conversation(body.messages)) if body.messages else body.prompt or ""
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    ids, context = token_ids(model.tokenizer, text, param, special), model.card.context
    spelled = (token_text(model.tokenizer, token) for token in ids) if body.return_token_strs else None
    return json_parts({"tokens": ids, "count": len(ids), "max_model_len": context, "token_strs": spelled})


def detokenize(models: Models, body: DetokenizeRequest) -> Text:
    model = models.find(body.model).engine.model
    check_tokens("tokens", body.tokens, model.card.vocab)
    if (size := sum(len(model.tokenizer.token_bytes(token)) for token in body.tokens)) > MAX_TEXT_BYTES:
        raise RequestError(f"tokens make {size} bytes of text; this route gives {MAX_TEXT_BYTES}", "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens, skip_special=False)}


def tokenizer_info(models: Models, model: str | None = None) -> TokenizerInfo:
    loaded = models.find(model).engine.model
    named = loaded.tokenizer.special_tokens
    return {
        "bos_token": named.get("bos_token"),
        "eos_token": named.get("eos_token"),
        "pad_token": named.get("pad_token"),
        "unk_token": named.get("unk_token"),
        "chat_template": loaded.card.template,
        "vocab_size": loaded.card.vocab,
        "model_max_length": loaded.card.context,
    }


ENDPOINTS = [
    Endpoint("POST", "/tokenize", tokenize, TokenizeRequest, Tokens),
    Endpoint("POST", "/detokenize", detokenize, DetokenizeRequest, Text),
    Endpoint("GET", "/tokenizer_info", tokenizer_info, reply=TokenizerInfo),
]
