"""What the commands share: the flags that load a model, and one-line errors."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer

from ..device import RingmillError
from ..device.registry import NAMES, only_follows
from ..serve import Engine
from ..serve.errors import EngineError
from ..serve.loading.settings import DEFAULT_SPECULATE, Settings
from .environment import read_environment
from .flags import Model, option


def _flag(kind: Any, placeholder: str, text: str, default: str | None = None) -> Any:
    return Annotated[kind, option(placeholder, text, default, rich_help_panel="Model")]


MODEL_FLAGS = {
    "model": Model,
    "revision": _flag(str | None, "REF", "A branch, tag or commit of a hub model.", "main"),
    "chat_template": _flag(str | None, "FILE", "A Jinja file, or the template itself.", "the model's"),
    "device": _flag(
        str, "DEVICE", f"{NAMES}. A kernel set is avx512, avxvnni, avx2, neoni8mm, neondot, neon or portable."
    ),
    "threads": _flag(
        int | None,
        "COUNT",
        "Worker threads. A mesh's members share them, and on the mock they share its rates.",
        "physical cores",
    ),
    "weights": _flag(
        str,
        "FORMAT",
        "exact keeps the checkpoint's values; q8, q5, q4 and q3 quantise them, unless the file has. "
        "Below q8, the first load calibrates, which takes longer. bf16, for encoders only, rounds their layers.",
    ),
    "lora": _flag(
        list[str] | None, "NAME=FOLDER", "A PEFT adapter, which a request picks by its `model`; repeatable.", "none"
    ),
    "max_users": _flag(int, "ANSWERS", "How many are in progress at once; more wait their turn."),
    "max_context": _flag(int | None, "TOKENS", "The length of a prompt and its answer together.", "the model's"),
    "max_step_tokens": _flag(int, "TOKENS", "How many run in one step; longer prompts are fed in chunks."),
    "kv_cache": _flag(str, "FORMAT", "f16, or q8, which holds nearly twice the tokens and reads half the bytes."),
    "kv_memory": _flag(str | None, "SIZE", "The KV cache, as in 512MiB.", "half the memory left"),
    "draft": _flag(
        str | None,
        "MODEL",
        "A small model with the same vocabulary, or self, to guess tokens ahead. It is loaded as q4, and calibrated.",
        "none",
    ),
    "speculate": _flag(
        int | None,
        "TOKENS",
        "The most to draft, by prompt lookup or by --draft; 0 turns both off.",
        f"{DEFAULT_SPECULATE}; 0 in benchmarks without --draft",
    ),
    "cache": _flag(
        str | None, "FOLDER", "Where packed weights and KV pages are kept, or off.", "ringmill under XDG_CACHE_HOME"
    ),
    "cache_size": _flag(str | None, "SIZE", "The most that packed weights take there.", "a quarter of the disk"),
    "kv_disk": _flag(str, "SIZE", "Keep this much of the KV pages there, across restarts. They reveal prompts."),
    "weight_memory": _flag(
        str | None, "SIZE", "Memory for weights; experts beyond it are read from the cache as needed.", "what fits"
    ),
    "memory": _flag(str | None, "SIZE", "For the weights and KV caches of all models together.", "what is free"),
}
_SWEPT_WEIGHTS = _flag(str, "FORMAT,...", "exact, q8, q5, q4 or q3. With several, every case is run for each.")


def open_engine(settings: Settings, progress: bool = False, **changes: Any) -> Engine:
    return Engine(**vars(settings) | changes, progress=progress)


def only_adapter(engine: Engine) -> str | None:
    if len(engine.model.adapters) > 1:
        raise RingmillError("this command answers with one adapter; give --lora once")
    return next(iter(engine.model.adapters), None)


def loads_model(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the model's flags. It receives them as its first argument, a Settings.

    If it has an argument `formats`, --weights may be a list, and that argument gets a Settings for each.
    """
    parameters = dict(list(inspect.signature(command).parameters.items())[1:])
    sweeps = parameters.pop("formats", None) is not None
    flags = MODEL_FLAGS | ({"weights": _SWEPT_WEIGHTS} if sweeps else {})

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in flags}
        if sweeps:
            names = dict.fromkeys(name.strip() for name in given["weights"].split(","))
            arguments["formats"] = [Settings(**given | {"weights": name}) for name in names]
            if len(names) > 1 and given["device"] == "mpi":
                raise RingmillError("an MPI job loads one model, so give it one format (--weights)")
        settings = arguments["formats"][0] if sweeps else Settings(**given)
        prepare(settings)
        command(settings, **arguments)

    shared = [keyword(name, annotation, getattr(Settings, name)) for name, annotation in flags.items()]
    return declare(with_flags, [*parameters.values(), *shared])


def prepare(settings: Settings) -> None:
    if settings.draft and settings.speculate == 0:
        print("--speculate 0 turns drafting off, so --draft is not loaded", file=sys.stderr)
    if only_follows(settings.device):
        open_engine(settings)  # loads this rank's shards, works for rank 0, and exits


def keyword(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def declare(command: Callable[..., None], flags: Sequence[inspect.Parameter]) -> Callable[..., None]:
    """Make the parser see these as the function's parameters."""
    command.__dict__["__signature__"] = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return command


def parser(*commands: Callable[..., None], **about: Any) -> Any:
    """Each function's parameters are its flags. Several functions become subcommands."""
    app = typer.Typer(add_completion=False, **about)
    for command in commands:
        app.command()(command)
    return typer.main.get_command(app)


def run(name: str, *commands: Callable[..., None], **about: Any) -> None:
    """Run a command. Whatever the user can put right is one line on stderr and a non-zero exit."""
    try:
        if sys.argv[1:] == ["--version"]:
            print(name, version("ringmill"))
            sys.exit(0)
        read_environment(command := parser(*commands, **about))
        status = command(prog_name=name, standalone_mode=False, help_option_names=["-h", "--help"])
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
