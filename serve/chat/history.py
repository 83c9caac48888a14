"""Ways to reshape a conversation for a template that cannot take it as it is. None of them loses any text."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .tools.formats import Syntax, ToolFormat, numbered_id

Message = dict[str, Any]
Change = Callable[[list[Message]], list[Message]]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates and clients each know one of these
_BRIDGES = {"user": "Go on.", "assistant": "OK."}


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits. The same id always gives the same short one."""

    def short(id: Any) -> str:
        fits = isinstance(id, str) and re.fullmatch("[a-zA-Z0-9]{9}", id)
        return id if fits else hashlib.blake2b(ascii(id).encode()).hexdigest()[:9]

    changed = _each_call(messages, lambda call: call | {"id": short(call["id"])})
    return [m | {"tool_call_id": short(m.get("tool_call_id"))} if m["role"] == "tool" else m for m in changed]


def with_numbered_ids(messages: list[Message], restart: bool = False) -> list[Message]:
    """Kimi's templates show a call's id in place of its name. Its calls are numbered through the whole chat.

    Its first template makes the calls' ids itself, and `restart`s in each message. The results' ids must match those.
    """
    changed, numbers = [], itertools.count()
    for message, results in _with_results(messages):
        calls, numbers = message.get("tool_calls", ()), itertools.count() if restart else numbers
        renamed = [call | {"id": numbered_id(call["function"]["name"], next(numbers))} for call in calls]
        ids = {old["id"]: new["id"] for old, new in zip(calls, renamed, strict=True)}
        changed.append(message | {"tool_calls": renamed} if calls else message)
        changed += [
            m | {"tool_call_id": ids[m["tool_call_id"]]} if m.get("tool_call_id") in ids else m for m in results
        ]
    return changed


def with_text_arguments(messages: list[Message]) -> list[Message]:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return _each_call(messages, encoded)


def with_empty_content(messages: list[Message]) -> list[Message]:
    return [{"content": ""} | message for message in messages]


def with_null_content(messages: list[Message]) -> list[Message]:
    return [{"content": None} | message for message in messages]


def with_text_parts(messages: list[Message]) -> list[Message]:
    """Some templates of multimodal models take content only as a list of parts."""

    def listed(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return [m | {"content": listed(m["content"])} if m.get("content") else m for m in messages]


def with_named_results(messages: list[Message]) -> list[Message]:
    names, changed = {}, []
    for message in messages:
        names.update({call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())})
        name = names.get(message.get("tool_call_id")) if message["role"] == "tool" else None
        changed.append({"name": name} | message if name else message)
    return changed


def with_results_inside(messages: list[Message]) -> list[Message]:
    """Gemma 4's first templates take results only as a part of the message that called for them."""
    changed = []
    for message, results in _with_results(with_named_results(messages)):
        if results and "tool_calls" in message:
            responses = [{"name": each.get("name", "unknown"), "response": each["content"]} for each in results]
            message, results = message | {"tool_responses": responses}, []
        changed += [message, *results]
    return changed


def with_content_apart(messages: list[Message]) -> list[Message]:
    """What the assistant said before its calls becomes a message of its own."""
    changed = []
    for message in messages:
        if message.get("content") and "tool_calls" in message:
            changed.append({"role": message["role"], "content": message["content"]})
            message = _without(message, "content")
        changed.append(message)
    return changed


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become turns of one call, each followed by its result."""
    changed = []
    for message, results in _with_results(messages):
        by_id: dict[str, list[Message]] = {}
        for result in results:
            by_id.setdefault(result.get("tool_call_id", ""), []).append(result)
        for index, call in enumerate(message.get("tool_calls", ())):
            changed += [({"role": message["role"]} if index else message) | {"tool_calls": [call]}]
            changed += by_id.pop(call["id"], ())
        changed += [message] * ("tool_calls" not in message) + [each for rest in by_id.values() for each in rest]
    return changed


def in_call_order(messages: list[Message]) -> list[Message]:
    """Clients send results as they finish, and most templates show no ids, so only the order tells whose each is."""
    changed = []
    for message, results in _with_results(messages):
        order = {call["id"]: index for index, call in enumerate(message.get("tool_calls", ()))}
        changed += [message, *sorted(results, key=lambda result: order.get(result.get("tool_call_id"), len(order)))]
    return changed


def with_calls_as_text(messages: list[Message], call_format: ToolFormat) -> list[Message]:
    gap = "" if call_format.syntax in (Syntax.PYTHON, Syntax.SECTION, Syntax.GEMMA) else "\n"

    def written(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        return _appended(_without(message, "tool_calls"), call_format.write(calls), gap)

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_results_from_user(messages: list[Message], sign: Callable[[str], str]) -> list[Message]:
    changed, opener, closer = [], sign("<tool_response>"), sign("</tool_response>")
    for message, results in _with_results(messages):
        if message["role"] == "tool":
            results = [message, *results]
        else:
            changed.append(message)
        if results:
            text = "\n".join(f"{opener}\n{result.get('content', '')}\n{closer}" for result in results)
            changed.append({"role": "user", "content": text})
    return changed


def with_note(messages: list[Message], note: str) -> list[Message]:
    """At the end of the system message."""
    if messages[0]["role"] == "system":
        return [_appended(messages[0], note, "\n"), *messages[1:]]
    return [{"role": "system", "content": note}, *messages]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start are joined, and later ones come from the user."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    first = [_joined(messages[:count])] if count else []
    return first + [m | {"role": "user"} if m["role"] == "system" else m for m in messages[count:]]


def with_no_system_message(messages: list[Message]) -> list[Message]:
    first, *rest = with_one_system_message(messages)
    if first["role"] != "system":
        return [first, *rest]
    if rest and rest[0]["role"] == "user":
        return [_joined([first, rest[0]]) | {"role": "user"}, *rest[1:]]
    return [first | {"role": "user"}, *rest]


def alternating(messages: list[Message]) -> list[Message]:
    """Makes the user and the assistant take turns, by Mistral's rule that calls and results do not count.

    Neighbours of one role are joined. Where calls stand between them, a short turn of the other role is put in.
    """
    runs: list[list[Message]] = []
    due = "user"
    for message in messages:
        role, counts = message["role"], _is_a_turn(message)
        if counts and runs and runs[-1][0]["role"] == role and _is_a_turn(runs[-1][0]):
            runs[-1].append(message)
            continue
        if (counts and role != due) or ("tool_calls" in message and due == "user"):
            runs.append([{"role": due, "content": _BRIDGES[due]}])
            due = _other(due)
        runs.append([message])
        due = _other(role) if counts else due
    return [_joined(run) for run in runs]


def _other(role: str) -> str:
    return "assistant" if role == "user" else "user"


def _is_a_turn(message: Message) -> bool:
    return message["role"] in _BRIDGES and "tool_calls" not in message


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it."""
    starts = [index for index, message in enumerate(messages) if not index or message["role"] != "tool"]
    for start, stop in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], list(messages[start + 1 : stop])


def _each_call(messages: list[Message], change: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Message]:
    return [m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _appended(message: Message, text: str, gap: str) -> Message:
    return message | {"content": f"{message['content']}{gap}{text}" if message.get("content") else text}


def _joined(run: Sequence[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    return run[-1] | {"content": "\n\n".join(filter(None, (message.get("content") for message in run)))}
