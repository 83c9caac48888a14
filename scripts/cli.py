"""The ringmill command. Each of its subcommands has a module of its own."""

import sys

from .cache import cache
from .chat import chat
from .command import run
from .downloads import list_models, pull, rm
from .fit import fit
from .generate import generate
from .report import report
from .run_batch import run_batch
from .serve import one_name_per_flag, serve

COMMANDS = serve, generate, chat, run_batch, pull, list_models, rm, fit, report, cache
_ABOUT = "Serve Llama and Mixtral models, and see where each token's time goes."


def main() -> None:
    sys.argv = one_name_per_flag(sys.argv)
    run("ringmill", *COMMANDS, help=_ABOUT, epilog="--version prints the version.")
