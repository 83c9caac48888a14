"""The models of `serve` and `run-batch`, from the command line, the environment and --config."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ..device import RingmillError
from ..serve.chat.tools.formats import TOOL_FORMATS
from ..serve.loading.settings import DEFAULT_MODEL, Settings
from ..serve.registry.checks import Misconfigured
from .command import MODEL_FLAGS, declare, keyword, prepare
from .config import Config, read_config
from .flags import MODEL_HELP, option
from .keys import with_unnamed
from .server_flags import ServerFlags

_Models = Annotated[
    list[str],
    typer.Argument(metavar="MODEL...", help=f"{MODEL_HELP} The first is the default."),
]
_Names = Annotated[list[str] | None, option("NAME", "The model's name in requests; further ones are aliases.", "MODEL")]
_ConfigFile = Annotated[Path | None, option("FILE", "TOML: a table for each model, whose keys are its flags.", "none")]
_ToolFormat = Annotated[
    str | None, option("FORMAT", f"How the model calls tools: {', '.join(TOOL_FORMATS)}.", "the template's")
]
_MaxQueue = Annotated[int, option("ANSWERS", "How many may wait; past that, requests get a 429.", min=1)]
_MaxStepMs = Annotated[int, option("MS", "Feed prompts in chunks of about this long; 0 is off.", min=0)]

_SERVER = inspect.signature(ServerFlags).parameters
_OF_A_MODEL = {
    "served_model_name": keyword("served_model_name", _Names, None),
    "tool_format": keyword("tool_format", _ToolFormat, None),
    **{name: keyword(name, annotation, getattr(Settings, name)) for name, annotation in MODEL_FLAGS.items()},
}
_OF_A_SERVED_MODEL = {
    "max_queue": keyword("max_queue", _MaxQueue, 1024),
    "max_step_ms": keyword("max_step_ms", _MaxStepMs, 200),
    **_OF_A_MODEL,
}


class Chosen(NamedTuple):
    settings: Settings
    names: list[str]  # its table's, and --served-model-name; it may have neither
    in_file: bool


def loads_models(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command MODEL..., --config and the models' flags. Its first argument is a list of Chosen.

    If it has the arguments `flags` and `keys`, it gets the server's flags too. Otherwise a file's are only checked.
    """
    own = dict(list(inspect.signature(command).parameters.items())[1:])
    serves = bool(own.pop("flags", None) and own.pop("keys"))
    of_a_model = _OF_A_SERVED_MODEL if serves else _OF_A_MODEL

    @functools.wraps(command)
    def with_flags(context: typer.Context, config: Path | None, **arguments: Any) -> None:
        sources = {name: source.name for name in arguments if (source := context.get_parameter_source(name))}
        file = read_config(config, {**_SERVER, **_OF_A_SERVED_MODEL}) if config else Config()
        arguments |= {name: value for name, value in file.top.items() if sources.get(name) == "DEFAULT"}
        if config and not file.models and sources["model"] == "DEFAULT":
            raise RingmillError(f'{config} names no model; add a table such as [chat], with model = "owner/name"')
        if file.models and sources["model"] == "COMMANDLINE":
            raise RingmillError(f"{config} names the models, so give no MODEL; add a table for it there")
        models = _choose({name: arguments.pop(name) for name in of_a_model}, file.models)
        if serves:
            flags = ServerFlags(**{name: arguments.pop(name) for name in _SERVER})
            arguments |= {"flags": flags, "keys": with_unnamed(file.keys, flags.api_key or ())}
        for chosen in models:
            prepare(chosen.settings)
        try:
            command(models, **arguments)
        except Misconfigured as error:
            if error.entry.name in file.models:
                file.blame(error.entry.name, error)
            raise

    first = keyword("context", typer.Context), keyword("config", _ConfigFile, None)
    shared = of_a_model | {"model": keyword("model", _Models, [DEFAULT_MODEL])}
    return declare(with_flags, [*first, *own.values(), *(_SERVER.values() if serves else ()), *shared.values()])


def _choose(given: dict[str, Any], tables: Mapping[str, Mapping[str, Any]]) -> list[Chosen]:
    models = given["model"]
    if len(tables or models) > 1 and given["served_model_name"]:
        raise RingmillError("--served-model-name cannot name several models; give each a table in a --config file")
    if len(models) > 1 and _word_follows_a_key():  # it may be a key, which would be listed as a model
        raise RingmillError("put the models before --api-key, and give --api-key again for each key")
    chosen = []
    for title, table in tables.items() or [(None, {"model": model}) for model in models]:
        values = {name: table.get(name, value) for name, value in given.items()}
        names = values.pop("served_model_name") or []
        if not all(name.strip() for name in names):
            raise RingmillError("--served-model-name is empty; give a name, or leave the flag out")
        chosen.append(Chosen(Settings(**values), [title, *names] if title else names, bool(title)))
    return chosen


def _word_follows_a_key() -> bool:
    pairs = zip(sys.argv, sys.argv[2:], strict=False)
    return any(flag == "--api-key" and not word.startswith("-") for flag, word in pairs)
