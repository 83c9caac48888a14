"""Response bodies. Plain dictionaries, because one is built for every token; the types feed the OpenAPI page."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from ..timing import Timings


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class Candidate(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """In a stream, only a call's first event has its id, type and name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[ToolCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[AssistantMessage]  # in a whole response
    delta: NotRequired[AssistantMessage]  # in a stream
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    timings: Timings


class Completion(Envelope):
    choices: list[CompletionChoice]


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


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


class Health(TypedDict):
    status: Literal["ok"]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail
