"""Tells which route a request's body is for, when its line names none."""

from collections.abc import Mapping
from typing import Any

_ONLY_MESSAGES = {"system", "stop_sequences", "output_config"}
_ONLY_EMBEDDINGS = {"encoding_format", "dimensions"}
_ONLY_RESPONSES = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "seed"),
    *("tools", "tool_choice", "text", "reasoning"),
}


def urls_for(body: Mapping[str, Any]) -> list[str]:
    """The routes that it could be meant for."""
    given = {name for name, value in body.items() if value is not None}
    if "messages" in given:
        blocks = [block for message in _objects(body["messages"]) for block in _objects(message.get("content"))]
        anthropic = (
            given & _ONLY_MESSAGES
            or any("input_schema" in tool for tool in _objects(body.get("tools")))
            or any(block.get("type") in ("tool_use", "tool_result") for block in blocks)
        )
        return ["/v1/messages" if anthropic else "/v1/chat/completions"]
    if "input" in given:
        if given & _ONLY_RESPONSES or _objects(body["input"]):
            return ["/v1/responses"]
        if given & _ONLY_EMBEDDINGS or isinstance(body["input"], list):
            return ["/v1/embeddings"]
        return ["/v1/embeddings", "/v1/responses"]
    if given & {"query", "documents"} and "prompt" not in given:
        return ["/v1/rerank"]
    return ["/v1/completions"] if "prompt" in given else []


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
