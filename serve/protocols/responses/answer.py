"""Writes an answer as a response's output items, or as the typed events that build them."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...chat.events import ChatDelta
from ...chat.messages import decoded_arguments
from ...engine.request import Request
from ..blocks import Block, Blocks, Edge
from ..encoding import Json, sse
from ..endpoint import StreamableAnswer
from ..failures import Failure, error_body
from ..served import Served
from .request import ResponseRequest
from .store import ID_DIGITS
from .tools import Toolbox, text_input

Keep = Callable[[Json], bool]  # stores a finished response, and says whether it did

_ITEM_IDS = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXTS = {"reasoning": "reasoning_text", "text": "output_text"}
_NUMBER = re.compile(rb'^(data: {"type":"[\w.]+","sequence_number":)(\d+)', re.MULTILINE)


def response_of(item_id: str) -> str:
    """An item's id is its kind, its response's digits, and its index."""
    return f"resp_{item_id.partition('_')[2][:ID_DIGITS]}"


def renumbered(events: bytes, earlier: int) -> bytes:
    """Events that were written for the start of a stream, to follow `earlier` others. Other protocols' are kept."""
    return _NUMBER.sub(lambda match: b"%s%d" % (match[1], int(match[2]) + earlier), events)


class ResponseAnswer(StreamableAnswer[ChatDelta]):
    def __init__(
        self,
        served: Served,
        body: ResponseRequest,
        toolbox: Toolbox,
        request: Request[ChatDelta],
        keep: Keep,
        digits: str,
    ) -> None:
        super().__init__(served, request, body.stream)
        self._toolbox, self._keep, self._blocks, self._digits = toolbox, keep, Blocks(), digits
        self._written, self._begun, sampling = 0, False, request.choices[0].sampling
        self._head: Json = body.echo(toolbox) | {
            "id": f"resp_{self._digits}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            "store": body.store is not False,
        }

    def whole(self, results: list[ChatDelta]) -> Mapping[str, Any]:
        for _ in self._blocks.take(results[0]):
            pass
        return self._finished(results[0])

    def is_large(self, event: ChatDelta) -> bool:
        """The first and the last events repeat the request's tools and instructions."""
        return not self._begun or event.finish_reason is not None

    def events(self, event: ChatDelta) -> list[bytes]:
        written = self._beginning()
        for edge, block in self._blocks.take(event):
            written += self._block_events(edge, block)
        if event.finish_reason:
            response = self._finished(event)
            written.append(self._event(response["status"], response=response))
        return written

    def keep_alive(self) -> bytes:
        """Codex hangs up after 300 s with no event. Some SDKs take this one's response for all the output so far."""
        if not self._begun:
            return b"".join(self._beginning())
        blocks = self._blocks.all
        output = [self._item(block, done=block is not blocks[-1]) for block in blocks]
        return self._event("in_progress", response=self._head | {"output": output})

    def failure(self, failure: Failure) -> bytes:
        """The SDK raises on an event that has `error`. Other clients wait for `response.failed`."""
        error = {"code": "invalid_prompt" if failure.status == 400 else "server_error", "message": failure.message}
        fields = {"code": failure.code, "message": failure.message, "param": failure.param, **error_body(failure)}
        response = self._head | {"status": "failed", "error": error, "store": False}
        first = _numbered("error", self._written, fields)
        return first + _numbered("response.failed", self._written + 1, {"response": response})

    def _beginning(self) -> list[bytes]:
        names, self._begun = () if self._begun else ("created", "in_progress"), True
        return [self._event(name, response=self._head) for name in names]

    def _event(self, what: str, **fields: Any) -> bytes:
        self._written += 1
        return _numbered(f"response.{what}", self._written - 1, fields)

    def _block_events(self, edge: Edge, block: Block) -> Iterator[bytes]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if edge == "open":
            item: Json = self._item(block, done=False) | ({} if block.kind == "call" else {"content": []})
            yield self._event("output_item.added", output_index=block.index, item=item)
        for name, fields in self._call_events(edge, block) if block.kind == "call" else _text_events(edge, block):
            yield self._event(name, **place, **fields)
        if edge == "close":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _call_events(self, edge: Edge, block: Block) -> Iterator[tuple[str, Json]]:
        match self._toolbox.called(block.name), edge:
            case {"type": "function_call"}, "add":
                yield "function_call_arguments.delta", {"delta": block.parts[-1]}
            case {"type": "function_call", "name": name}, "close":
                yield "function_call_arguments.done", {"name": name, "arguments": block.text}
            case {"type": "custom_tool_call"}, "close":  # only now is it known which part of the JSON is the text
                text = text_input(block.text)
                yield "custom_tool_call_input.delta", {"delta": text}
                yield "custom_tool_call_input.done", {"input": text}

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_IDS[block.kind]}_{self._digits}{block.index}"

    def _item(self, block: Block, done: bool = True) -> Json:
        status = "in_progress" if not done else "incomplete" if block.cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        item |= self._toolbox.called(block.name) | {"call_id": block.call_id}
        if item["type"] == "custom_tool_call":
            return item | {"input": text_input(block.text) if done else ""}
        return item | {"arguments": block.text if item["type"] == "function_call" else decoded_arguments(block.text)}

    def _finished(self, last: ChatDelta) -> Json:
        usage, cut = self.request.usage, last.finish_reason == "length"
        response = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [self._item(block) for block in self._blocks.all],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
                | ({"image_tokens": usage.picture_tokens} if usage.picture_tokens else {}),
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": vars(self.request.timings),
        }
        return response | {"store": response["store"] and self._keep(response)}


def _numbered(kind: str, number: int, fields: Json) -> bytes:
    return sse({"type": kind, "sequence_number": number, **fields}, large="response" in fields, name=kind)


def _text_events(edge: Edge, block: Block) -> Iterator[tuple[str, Json]]:
    texts, place = _TEXTS[block.kind], {"content_index": 0}
    more: Json = place | ({"logprobs": []} if block.kind == "text" else {})
    if edge == "open":
        yield "content_part.added", place | {"part": _part(block)}
    elif edge == "add":
        yield f"{texts}.delta", more | {"delta": block.parts[-1]}
    else:
        yield f"{texts}.done", more | {"text": block.text}
        yield "content_part.done", place | {"part": _part(block)}


def _part(block: Block) -> Json:
    part = {"type": _TEXTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
