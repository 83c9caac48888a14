"""/tokenize and /tokenizer_info."""

from ..core import Core
from ..errors import RequestError, blamed_on
from ..tools import ToolFormat
from .chat import render
from .logprobs import token_text
from .replies import TokenizerInfo, Tokens
from .requests import TokenizeRequest

MAX_CHARACTERS = 4 << 20  # the tokenizer holds about a hundred bytes for each while it works


def tokenize(core: Core, body: TokenizeRequest, tool_format: ToolFormat | None) -> Tokens:
    body.check_supported()
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages", "prompt")
    param = "prompt" if body.messages is None else "messages"
    text = (body.prompt or "") if body.messages is None else render(core, body.messages, body, tool_format)
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{param} has {len(text)} characters; this route takes {MAX_CHARACTERS}", param)
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    with blamed_on(param):
        ids = core.tokenizer.encode(text, special=special)
    spelled = [token_text(core.tokenizer, token) for token in ids] if body.return_token_strs else None
    return {"tokens": ids, "count": len(ids), "max_model_len": core.capacity.context, "token_strs": spelled}


def describe(core: Core) -> TokenizerInfo:
    named = core.tokenizer.special_tokens
    return {
        "bos_token": named.get("bos_token"),
        "eos_token": named.get("eos_token"),
        "pad_token": named.get("pad_token"),
        "unk_token": named.get("unk_token"),
        "chat_template": core.template.source,
        "vocab_size": core.config.vocab,
        "model_max_length": core.capacity.context,
    }
