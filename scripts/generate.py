"""ringmill generate"""

import sys
from pathlib import Path
from typing import Annotated, Any

from ..device import RingmillError
from ..serve.loading.settings import Settings
from .command import loads_model, only_adapter, open_engine
from .flags import Temperature, option, switch
from .tables import printable, split_line

_DEFAULT_MAX_TOKENS = 128


@loads_model
def generate(
    settings: Settings,
    prompt: Annotated[str, option("TEXT", "The text to continue.")],
    max_tokens: Annotated[
        int | None, option("TOKENS", "The longest answer.", f"the model's, or {_DEFAULT_MAX_TOKENS}", min=1)
    ] = None,
    temperature: Temperature = None,
    seed: Annotated[int | None, option("NUMBER", "The same seed gives the same text.", "random")] = None,
    chat: Annotated[bool, switch("--chat", "Send the prompt as a user's chat message.")] = False,
    image: Annotated[
        list[Path] | None, option("FILE", "A picture to put before the prompt, as a chat. Repeatable.", "none")
    ] = None,
) -> None:
    """Stream one answer to stdout, and its reasoning and time split to stderr."""
    for path in image or ():
        if not path.exists():  # before the model loads
            raise RingmillError(f"--image is {path}, which does not exist; give a picture's file")
    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "default_max_tokens": _DEFAULT_MAX_TOKENS,
        "temperature": temperature,
        "seed": seed,
    }
    with open_engine(settings, progress=True) as engine:
        content = [*({"type": "image", "image": path} for path in image), prompt] if image else prompt
        messages, sampling["model"] = [{"role": "user", "content": content}], only_adapter(engine)
        for delta in engine.stream_chat(messages, **sampling) if chat or image else engine.stream(prompt, **sampling):
            print(printable(delta.reasoning), end="", file=sys.stderr, flush=True)
            print(delta.text, end="\n" if delta.finish_reason else "", flush=True)
            if delta.timings:
                print(split_line(delta.timings), file=sys.stderr)
