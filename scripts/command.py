"""What the commands share: the flags that load a model, and one-line errors."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from ..device import RingmillError
from ..device.registry import NAMES, only_follows
from ..serve.core import Core
from ..serve.errors import EngineError
from ..serve.settings import DEFAULT_SPECULATE, Settings

_PANEL = "Model"


def _flag(kind: Any, text: str, **options: Any) -> Any:
    return Annotated[kind, typer.Option(help=text, rich_help_panel=_PANEL, **options)]


_MODEL_FLAGS = {
    "model": Annotated[str, typer.Argument(help="A Hugging Face hub id, or a folder of safetensors.")],
    "revision": _flag(str | None, "A branch, tag or commit of a hub model.", show_default="main"),
    "chat_template": _flag(str | None, "A Jinja file, or the template itself.", show_default="the model's"),
    "device": _flag(str, f"{NAMES}. A kernel set is avx512, avx2, neon or portable."),
    "threads": _flag(
        int | None, "Worker threads in this process; a mesh's members share them.", show_default="physical cores"
    ),
    "weights": _flag(str, "exact keeps the checkpoint's values; q8 and q4 quantise them as they load."),
    "max_users": _flag(int, "Answers in progress at once; more wait their turn."),
    "max_context": _flag(int | None, "Tokens in a prompt and its answer.", show_default="the model's"),
    "max_step_tokens": _flag(int, "Tokens in one step; longer prompts are fed in chunks."),
    "kv_memory": _flag(str | None, "Size of the KV cache, as 512MiB.", show_default="half the memory left"),
    "speculate": _flag(
        int | None,
        "Most tokens to draft by prompt lookup; 0 is off.",
        show_default=f"{DEFAULT_SPECULATE}; 0 in benchmarks",
    ),
}


def loads_model(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the model's flags. It receives them as its first argument, a Settings."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        settings = Settings(**{name: arguments.pop(name) for name in _MODEL_FLAGS})
        if only_follows(settings.device):
            Core(settings)  # loads this rank's shards, works for rank 0, and exits
        command(settings, **arguments)

    keyword = inspect.Parameter.KEYWORD_ONLY
    own = [parameter.replace(kind=keyword) for parameter in list(inspect.signature(command).parameters.values())[1:]]
    shared = [
        inspect.Parameter(name, keyword, default=getattr(Settings, name), annotation=annotation)
        for name, annotation in _MODEL_FLAGS.items()
    ]
    with_flags.__dict__["__signature__"] = inspect.Signature([*own, *shared])
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return with_flags


def run(app: typer.Typer, name: str) -> None:
    """Run a command. Whatever the user can put right is one line on stderr and a non-zero exit."""
    try:
        if sys.argv[1:] == ["--version"]:
            print(name, version("ringmill"))
            sys.exit(0)
        status = app(prog_name=name, standalone_mode=False, help_option_names=["-h", "--help"])
        sys.stdout.flush()
    except (RingmillError, EngineError) as error:
        sys.exit(f"{name}: {error}")
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except typer.TyperException as error:
        print(f"{name}: {' '.join(error.format_message().split())} (see --help)", file=sys.stderr)
        sys.exit(2)
    sys.exit(status)
