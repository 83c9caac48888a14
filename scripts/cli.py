"""The ringmill command. Each of its subcommands has a module of its own."""

import sys

import typer

from .cache import cache
from .chat import chat
from .command import run
from .generate import generate
from .report import report
from .run_batch import run_batch
from .serve import one_name_per_flag, serve

app = typer.Typer(
    help="Serve Llama and Mixtral models, and see where each token's time goes.",
    epilog="--version prints the version.",
    add_completion=False,
)
for command in (serve, generate, chat, run_batch, report, cache):
    app.command()(command)


def main() -> None:
    sys.argv = one_name_per_flag(sys.argv)
    run(app, "ringmill")
