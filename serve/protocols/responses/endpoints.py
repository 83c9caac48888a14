"""Creates, retrieves and deletes responses."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import NotFound, RequestError, quoted
from ..encoding import SSE
from ..endpoint import Endpoint
from ..served import Models
from .answer import ResponseAnswer, response_of
from .items import Item, as_messages
from .request import ResponseRequest
from .store import MAX_RESPONSE_BYTES, ResponseStore

_GONE = "is not stored: it was deleted, made with store false, or dropped for room or by a restart"


class _References:
    """Finds earlier output items by their ids, for one request. A short id can stand for a long item."""

    def __init__(self, store: ResponseStore) -> None:
        self._store, self._bytes = store, 0
        self._items: dict[str, dict[str, Any]] = {}

    def __call__(self, id: str) -> Item | None:
        if id not in self._items and (stored := self._store.get(response_of(id))):
            self._count(len(stored.body) // 4)
            self._items |= {item["id"]: item for item in json.loads(stored.body)["output"]}
        if (item := self._items.get(id)) is None:
            return None
        self._count(len(json.dumps(item)))
        return Item.model_validate(item)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_RESPONSE_BYTES:
            raise RequestError("input refers to more stored text than one request may hold", "input")


def response_endpoints(new_store: Callable[[str], ResponseStore] = lambda tenant: ResponseStore()) -> list[Endpoint]:
    stores: dict[str, ResponseStore] = {}

    def store_of(models: Models) -> ResponseStore:
        """Each tenant has its own, so none can read another's responses or push them out."""
        return stores.setdefault(models.tenant.name, new_store(models.tenant.name))

    def create_response(models: Models, body: ResponseRequest) -> ResponseAnswer:
        """Answer some input, which may follow an earlier response."""
        served, store = models.find(body.model, "chat"), store_of(models)
        sampling, messages = body.sampling(served.adapter), []
        if (id := body.previous_response_id) is not None:
            if (previous := store.get(id)) is None:
                problem = f"previous_response_id {quoted(id)} {_GONE}; send the whole input"
                raise RequestError(problem, "previous_response_id", "previous_response_not_found")
            messages = json.loads(previous.conversation)
        messages += as_messages(body.items(), _References(store))
        toolbox = body.toolbox(messages)
        try:
            conversation = body.conversation(messages, toolbox)
            request = served.prepare_chat(conversation, sampling, body.grammar())
        except RequestError as error:
            error.param = "input" if error.param == "messages" else error.param
            raise

        def keep(response: dict[str, Any]) -> bool:
            output = as_messages(map(Item.model_validate, response["output"]), lambda id: None)
            return store.add(response, messages + output)

        return ResponseAnswer(served, body, toolbox, request, keep, store.new_digits())

    def retrieve_response(models: Models, response_id: str, stream: bool = False) -> Iterator[str]:
        if stream:
            raise RequestError("stream is not supported for a stored response; retrieve it whole", "stream")
        if (stored := store_of(models).get(response_id)) is None:
            raise NotFound(f"the response {quoted(response_id)} {_GONE}")
        return iter([stored.body.decode()])

    def delete_response(models: Models, response_id: str) -> dict[str, Any]:
        if not store_of(models).delete(response_id):
            raise NotFound(f"the response {quoted(response_id)} {_GONE}")
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return [
        Endpoint("POST", "/v1/responses", create_response, ResponseRequest, stream=SSE),
        Endpoint("GET", "/v1/responses/{response_id}", retrieve_response),
        Endpoint("DELETE", "/v1/responses/{response_id}", delete_response, reply=dict[str, Any]),
    ]
