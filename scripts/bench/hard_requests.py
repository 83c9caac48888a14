"""Requests that are as costly as the server's limits allow, or just beyond them. `soak` and the tests send these."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_NEAR_THE_LIMIT = 16_000_000  # bytes
_ESCAPED = "\x7f" * 1000  # JSON need not escape it, and Python does
_HELLO = [{"role": "user", "content": "Hello"}]
_RESULT = {"role": "tool", "content": "Yes"}


class HardRequest(NamedTuple):
    route: str
    fields: Callable[[], dict[str, Any]]
    statuses: tuple[int, ...] = (400,)  # that are right

    def body(self) -> bytes:
        return json.dumps(self.fields(), separators=(",", ":"), ensure_ascii=False).encode()


def _completion(fields: Callable[[], dict[str, Any]], *statuses: int) -> HardRequest:
    return HardRequest(COMPLETIONS, lambda: {"prompt": "Hello", "max_tokens": 8} | fields(), statuses or (400,))


def _chat(fields: Callable[[], dict[str, Any]], *statuses: int) -> HardRequest:
    return HardRequest(CHAT, lambda: {"messages": _HELLO, "max_tokens": 8} | fields(), statuses or (400,))


def _chain(length: int) -> dict[str, Any]:
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}


def _lark(text: Callable[[], str]) -> HardRequest:
    return _completion(lambda: {"structured_outputs": {"grammar": text()}}, 200, 400)


def _nested(depth: int, value: Any) -> Any:
    return _nested(depth - 1, [value]) if depth else value


def _widest_text() -> str:
    """Its one emoji makes Python keep four bytes for every character."""
    return _ESCAPED * (_NEAR_THE_LIMIT // len(_ESCAPED)) + "🙂"


def _called(arguments: str) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def _tool(parameters: dict[str, Any]) -> dict[str, Any]:
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


HARD_REQUESTS = {
    "chained definitions": _completion(lambda: {"guided_json": _chain(1000)}, 200, 400),
    "more chained definitions": _completion(lambda: {"guided_json": _chain(15_000)}),
    "chained definitions in a tool": _chat(lambda: _tool({"properties": {"a": _chain(15_000)}})),
    "optional properties": _completion(
        lambda: {
            "guided_json": {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(10_000)}}
        },
        200,
        400,
    ),
    "nested groups in a regex": _completion(lambda: {"guided_regex": "(" * 100_000 + "a" + ")" * 100_000}),
    "a regex with many states": _completion(lambda: {"guided_regex": "(.*a.{200}){200}", "n": 64}, 200, 400),
    "chained terminals": _lark(
        lambda: "start: T0\n" + "".join(f'T{i}: "a" T{i + 1}\n' for i in range(40_000)) + 'T40000: "a"'
    ),
    "an ambiguous grammar": _lark(lambda: "start: s\ns: s s s | s s | /./"),
    "a schema as long text": _completion(lambda: {"guided_json": "[" + "[]," * 5_000_000 + "[]]"}),
    "many choices of text": _completion(lambda: {"guided_choice": [f"c{i}" for i in range(80_000)]}, 200, 400),
    "ids that end in null": _completion(lambda: {"prompt": [*[5] * 1_000_000, None]}),
    "nothing but nulls": _completion(lambda: {"prompt": [[None] * 8] * 200_000}),
    "two million ids": _completion(lambda: {"prompt": [1000] * 2_000_000}),
    "two million fractions": _completion(lambda: {"ignored": [0.123] * 2_000_000}),
    "many numbers": _completion(lambda: {"ignored": [1e-300] * 260_000 + [12345] * 1_800_000}, 200),
    "eight million ids": _completion(lambda: {"prompt": [5] * 8_000_000}),
    "empty lists": _completion(lambda: {"ignored": [[]] * 5_000_000}),
    "many objects": _completion(lambda: {"ignored": [{}] * 260_000}, 200),
    "long numbers": _completion(lambda: {"ignored": [10**4000] * 3900}),
    "many escapes": _completion(lambda: {"ignored": '"\\' * 3_900_000}, 200),
    "many fields": _completion(lambda: {"structured_outputs": dict.fromkeys(map(str, range(250_000)), 1)}),
    "many biases": _completion(lambda: {"logit_bias": dict.fromkeys(map(str, range(250_000)))}),
    "many stops": _completion(lambda: {"stop": [None] * 2_000_000}),
    "long prompts": _completion(lambda: {"prompt": ["1 2 3 4 " * 1900] * 1024}),
    "a thousand answers": _completion(
        lambda: {
            "prompt": [[5]] * 8,
            "n": 128,
            "logit_bias": dict.fromkeys(map(str, range(3, 250)), 1),
            "max_tokens": 2,
        },
        200,
    ),
    "scores for many answers": _completion(
        lambda: {"prompt": [5] * 360, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}, 200
    ),
    "streamed scores": _completion(
        lambda: {"prompt": [5] * 360, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}, 200
    ),
    "too many scores": _completion(lambda: {"prompt": [[5] * 400] * 1024, "echo": True, "logprobs": 20}),
    "one long message": _chat(
        lambda: {"messages": [{"role": "user", "content": "🙂" + "a b " * (_NEAR_THE_LIMIT // 4)}]}
    ),
    "a long name": _completion(lambda: {"model": _widest_text()}, 404),
    "a long bias": _completion(lambda: {"logit_bias": {_widest_text(): 1}}),
    "a long choice": _completion(lambda: {"guided_choice": [_widest_text()]}),
    "a long description": _chat(lambda: _tool({"description": _widest_text()})),
    "many messages": _chat(lambda: {"messages": _HELLO * 16_384}),
    "many bad messages": _chat(lambda: {"messages": [{}] * 250_000}),
    "many parts": _chat(lambda: {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 52_000}]}),
    "lists in a call's arguments": _chat(lambda: {"messages": [_called("[" + "[]," * 5000 + "[]]")] * 1000}),
    "a tool that indents widely": _chat(lambda: _tool({"default": _nested(50, [1] * 2_000_000)})),
    "many calls and results": _chat(lambda: {"messages": [*_HELLO, *[_called("{}"), _RESULT] * 8000]}),
    "many branches": _chat(lambda: _tool({"oneOf": [{"required": [f"p{i}"]} for i in range(20_000)]})),
    "many items": HardRequest("/v1/responses", lambda: {"input": [{"type": "function_call", "name": "f"}] * 32_000}),
    "a response that repeats its request": HardRequest(
        "/v1/responses",
        lambda: {"input": "Hi", "max_output_tokens": 2, "stream": True, "metadata": {"a": [[0.5] * 250] * 250}},
        (200,),
    ),
    "a long response": HardRequest(
        "/v1/responses",
        lambda: {"input": "Hi", "max_output_tokens": 2, "stream": True, "metadata": {"a": _widest_text()}},
        (200, 400),
    ),
    "many blocks": HardRequest(
        "/v1/messages", lambda: {"messages": [{"role": "user", "content": [{"type": "tool_result"}] * 16_000}]}
    ),
    "many inputs to embed": HardRequest("/v1/embeddings", lambda: {"input": [[5, 6]] * 2048}, (200,)),
    "tokenising digits": HardRequest(
        "/tokenize", lambda: {"prompt": "1234567 " * (1 << 19), "return_token_strs": True}, (200,)
    ),
    "tokenising emoji": HardRequest("/tokenize", lambda: {"prompt": "🙂🙂🙂🙂🙂🙂🙂 " * (1 << 18)}, (200,)),
    "tokenising one word": HardRequest("/tokenize", lambda: {"prompt": "1" * (1 << 19)}, (200,)),
    "tokenising a longer word": HardRequest("/tokenize", lambda: {"prompt": "1" * (1 << 22)}),
    "detokenising": HardRequest("/detokenize", lambda: {"tokens": [1] * (1 << 20)}, (200, 400)),
    "detokenising nulls": HardRequest("/detokenize", lambda: {"tokens": [None] * (1 << 20)}),
}
