"""--config: a table of flags for each model, a table of keys, and above them the flags for the whole server."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from inspect import Parameter
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from ..device import RingmillError
from ..device.registry import NAMES, check_threads
from ..serve.loading.settings import Settings
from ..serve.spelling import near_miss
from .keys import add_key, with_unnamed
from .server_flags import ServerFlags
from .toml_file import TomlFile

_SERVER = {each.name for each in fields(ServerFlags)}
_OF_ONE_MODEL = ("model", "served_model_name")
_DEVICES = {name.partition(":")[0] for name in re.split(", | or ", NAMES)}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:.+)?")
_WINDOWS_PATH = re.compile(r"^[A-Za-z]:/|[\\\x00-\x1f]")  # between double quotes, \n and \t became control characters
_KINDS = {bool: "true or false", int: "a whole number, with no quotes", str: "text in quotes"}


@dataclass
class Config:
    top: dict[str, Any] = field(default_factory=dict)  # by the flags' names in Python, as are a model's
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    file: TomlFile | None = None

    def blame(self, table: str, error: RingmillError) -> NoReturn:
        """For what shows only once a model's files are read: the line of the flag that it names, or of the table."""
        assert self.file
        named = (key for key in self.file.values[table] if f"--{key.replace('_', '-')}" in str(error))
        with self.file.at(table, *islice(named, 1)):
            raise error


def read_config(path: Path, flags: Mapping[str, Parameter]) -> Config:
    """Every value is checked here, so that an error has its line and comes before anything is fetched."""
    return _Reader(TomlFile(path.expanduser()), flags).read()


class _Reader:
    def __init__(self, file: TomlFile, flags: Mapping[str, Parameter]) -> None:
        self._file, self._flags, self._folder = file, flags, file.path.absolute().parent
        self._config, self._names = Config(file=file), set[str]()

    def read(self) -> Config:
        for name, value in self._file.values.items():
            if not isinstance(value, dict):
                with self._file.at(name):
                    self._set(self._config.top, name, value, None)
            elif _python(name) == "api_key":
                self._keys(name, value)
            else:
                self._model(name, value)
        return self._config

    def _keys(self, title: str, table: dict[str, Any]) -> None:
        with self._file.at(title):
            if not table:
                raise RingmillError(f'[{title}] has no keys; add a line such as ada = "her key", or remove the table')
        for name, key in table.items():
            with self._file.at(title, name):
                if _python(name) in self._flags:  # or its value would open the server
                    raise RingmillError(f"{name} is a flag, and not a person; move it above the first table")
                if isinstance(key, dict):
                    raise RingmillError(f'a name with a dot needs quotes, as in "{name}.x" = "the key"')
                if not (name.strip() and name.isprintable()):
                    raise RingmillError("a key needs a name, for the log and the metrics")
                add_key(self._config.keys, name, key, f"the key of {name}")

    def _model(self, name: str, table: dict[str, Any]) -> None:
        with self._file.at(name):
            if near_miss(name, ["api-key"]) or name == "keys":
                raise RingmillError(f"[{name}] would be a model; did you mean [api-key]?")
        values: dict[str, Any] = {}
        for key, value in table.items():
            with self._file.at(name, key):
                self._set(values, key, value, name)
        with self._file.at(name):
            if "model" not in values:
                values["model"] = self._source(name)
                if not (_HUB_ID.fullmatch(name) or os.path.exists(values["model"])):
                    raise RingmillError(f'[{name}] names no model; add model = "a folder, a GGUF file or a hub id"')
            adapters = Settings(values["model"], lora=values.get("lora")).adapters()
            for each in (*dict.fromkeys([name, *values.get("served_model_name", ())]), *adapters):
                if each in self._names or not each.strip():
                    raise RingmillError(f"each model and adapter needs a name of its own, and {each!r} is not one")
                self._names.add(each)
        self._config.models[name] = values

    def _set(self, values: dict[str, Any], key: str, value: Any, table: str | None) -> None:
        flag = _python(key)
        if isinstance(value, dict) and flag == "lora":
            value = [f"{name}={folder}" for name, folder in value.items()]
        if flag not in self._flags:
            raise RingmillError(self._unknown(key, value, table))
        if flag in values:
            raise RingmillError(f"{key} is given twice, with dashes and with underscores; remove one")
        if table is None and flag in _OF_ONE_MODEL:
            raise RingmillError(f"{key} belongs to one model; put it under a table that names it, such as [chat]")
        if table is not None and (flag in _SERVER or flag == "memory"):
            raise RingmillError(f"{key} is for the whole server, and not for [{table}]; move it above the first table")
        if flag == "api_key":
            values[flag] = [*with_unnamed({}, value if isinstance(value, list) else [value]).values()]
            return
        values[flag] = value = self._located(flag, _typed(key, value, self._flags[flag]))
        if flag == "threads":
            check_threads(value)
        elif flag == "device" and value.partition(":")[0] not in _DEVICES:
            raise RingmillError(f"there is no device {value!r:.80}; choose {NAMES}")
        elif flag != "served_model_name":
            (ServerFlags if flag in _SERVER else Settings)(**{flag: value})

    def _unknown(self, key: str, value: Any, table: str | None) -> str:
        if isinstance(value, dict):
            name = f"{table}.{key}"
            while len(value) == 1 and isinstance(inner := next(iter(value.values())), dict):
                name, value = f"{name}.{next(iter(value))}", inner
            return f'a dot in a name makes a table inside a table; write ["{name}"]'
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f"[[{key}]] is a list of tables; give each model a table with its own name, such as [chat]"
        meant = near_miss(key, self._flags)
        way_out = f"did you mean {meant.replace('_', '-')}?" if meant else "ringmill serve --help lists them"
        return f"{key!r:.80} is not a flag; {way_out}"

    def _located(self, flag: str, value: Any) -> Any:
        """With its paths made to start from the file's folder."""
        if (flag, value) in (("cache", "off"), ("draft", "self")) or (flag == "chat_template" and "{" in value):
            return value
        if flag == "lora":
            pairs = (each.partition("=") for each in value)
            return [f"{name}={folder and self._path(folder)}" for name, _, folder in pairs]
        if flag in ("model", "draft"):
            return self._source(value)
        if flag in ("cache", "chat_template"):
            return self._path(value)
        return Path(self._path(value)) if flag == "profile" else value

    def _source(self, text: str) -> str:
        path = self._path(text)
        return text if _HUB_ID.fullmatch(text) and not (os.path.exists(path) or os.path.exists(text)) else path

    def _path(self, text: str) -> str:
        if not text.strip():
            raise RingmillError("the path is empty; give one, or remove the line")
        if _WINDOWS_PATH.search(text):
            raise RingmillError(f"{text!r:.200} is a Windows path; give one of this machine, with / between folders")
        return str(self._folder / os.path.expanduser(text))


def _python(key: str) -> str:
    return key.replace("-", "_")


def _typed(key: str, value: Any, flag: Parameter) -> Any:
    """The value as the command line would give it. A repeatable flag takes one text, or a list of them."""
    annotation, option = get_args(flag.annotation)
    kind = (get_args(annotation) or [annotation])[0]
    if get_origin(kind) is list:
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in values):
            raise RingmillError(f"{key} is {value!r:.80}; it must be text in quotes, or a list of texts")
        return values
    if option.metavar == "SIZE" and type(value) is int:
        return str(value)
    if type(value) is not (kind := kind if kind in _KINDS else str):
        shown = "a table" if isinstance(value, dict) else f"{value!r:.80}"
        raise RingmillError(f"{key} is {shown}; it must be {_KINDS[kind]}")
    if option.min is not None and value < option.min:
        raise RingmillError(f"{key} is {value}; it must be at least {option.min}")
    if option.max is not None and value > option.max:
        raise RingmillError(f"{key} is {value}; it must be at most {option.max}")
    return value
