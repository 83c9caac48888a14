"""RINGMILL_<FLAG> sets each flag that the command line does not, and RINGMILL_MODEL the model."""

import os
import re
from collections.abc import Iterator
from typing import Any

from ..device import RingmillError
from ..serve.spelling import near_miss

# Kubernetes puts such a value in <SERVICE>_PORT, in every pod that can see the service. Its other variables, such as
# RINGMILL_SERVICE_HOST, are not close to any flag.
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://")
_PREFIX = re.compile("^RING[_-]?MILL[_-]?", re.IGNORECASE)  # with a separator too many or too few


def read_environment(command: Any) -> None:
    """Give each flag of the command and its subcommands its variable, and refuse a variable that is misspelt."""
    flags = list(_flags(command))
    known = [name for name, _ in flags]
    for name, parameter in flags:
        if not _is_service(variable := f"RINGMILL_{name}"):
            parameter.envvar, parameter.show_envvar = variable, True
        if name in ("API_KEY", "MODEL"):  # one value, spaces and all: no variable can hold this separator
            parameter.envvar_list_splitter = "\0"
    for variable in sorted(os.environ):
        prefix, _, name = _PREFIX.sub("RINGMILL_", variable).partition("_")
        meant = near_miss(prefix, ["RINGMILL"]) and near_miss(name, known)
        if meant and variable != f"RINGMILL_{meant}" and not _is_service(variable):
            raise RingmillError(f"{variable} is not a setting; did you mean RINGMILL_{meant}? Rename it, or unset it")


def _flags(command: Any) -> Iterator[tuple[str, Any]]:
    for parameter in command.params:
        if (flag := parameter.opts[0]).startswith("--") or flag == "model":
            yield flag.lstrip("-").replace("-", "_").upper(), parameter
    for inner in getattr(command, "commands", {}).values():
        yield from _flags(inner)


def _is_service(variable: str) -> bool:
    return variable.endswith("_PORT") and bool(_SERVICE_ADDRESS.match(os.environ.get(variable, "")))
