"""Gets a tool loop past two faults of Gemma 4's templates, by changing what they are given and then the prompt.

They take the text beside a call for the answer to its result: they print it last and end the turn, which leaves the
model no turn to write in. And the older ones leave out a parameter that has the name of a schema's keyword.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from ..text.chat_text import ChatText
from .controls import ControlTokens
from .history import Message
from .probes import Definitions
from .tools.formats import CALL_HEAD

_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def mended_prompt(
    render: Callable[[list[Message], Definitions], ChatText],
    messages: list[Message],
    tools: Definitions,
    opener: str,
    controls: ControlTokens,
) -> ChatText:
    """The template never gets the text beside calls. A secret in the first call's name shows where that belongs."""
    secret, changed = str(secrets.randbits(96)), []
    texts: list[str] = []
    for message in messages:
        if message.get("content") and "tool_calls" in message:
            first, *rest = message["tool_calls"]
            function = first["function"] | {"name": f"{secret}{len(texts)};{first['function']['name']}"}
            texts.append(message["content"])
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *rest]}
        changed.append(message)
    suffix = f" {secret}!"  # with a space first, a name keeps its place in the alphabet
    signed = controls.signed(render(changed, _disguised(tools, suffix))).replace(suffix, "")
    places = re.compile(rf"({re.escape(controls.sign(opener) + CALL_HEAD)})?{secret}(\d+);")  # a result repeats a name
    return controls.read(places.sub(lambda found: texts[int(found[2])] + found[1] if found[1] else "", signed))


def _disguised(value: Any, suffix: str, names: bool = False) -> Any:
    """`names` says that its keys name parameters. Those that look like keywords get the suffix."""
    if not isinstance(value, Mapping):
        return [_disguised(each, suffix) for each in value] if isinstance(value, list) else value
    return {
        key + suffix if names and key in _KEYWORDS else key: _disguised(each, suffix, key == "properties" and not names)
        for key, each in value.items()
    }
