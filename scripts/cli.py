"""The ringmill command."""

import math
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..device import RingmillError
from ..ops import PAGE
from ..serve import Engine
from ..serve.core import Core
from ..serve.errors import RequestError
from ..serve.loop import Loop
from ..serve.profile.comparison import compare, judged
from ..serve.profile.dump import read_dump
from ..serve.profile.profiler import Profiler, check_folder
from ..serve.settings import Settings, format_size
from ..serve.tools import FORMATS
from .chat import converse
from .command import loads_model, run
from .entry import exit_on_interrupt
from .report import print_comparison, print_report
from .tables import split_line

_DEFAULT_MAX_TOKENS = 128

Temperature = Annotated[
    float | None, typer.Option(min=0, help="0 always takes the likeliest token.", show_default="the model's, or 1")
]

app = typer.Typer(
    help="Serve Llama and Mixtral models, and see where each token's time goes.",
    epilog="--version prints the version.",
    add_completion=False,
)


@app.command()
@loads_model
def serve(
    settings: Settings,
    host: Annotated[str, typer.Option(help="Address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in the API; further ones are aliases.", show_default="MODEL"),
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="RINGMILL_API_KEY", help="Clients must send this key.")] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may call the API; repeatable.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Answers that may wait; past that, requests get a 429.")] = 1024,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long SIGTERM waits for open requests.")] = 120,
    profile: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Allow /start_profile and /stop_profile, which write here.")
    ] = None,
    tool_format: Annotated[
        str | None,
        typer.Option(help=f"How the model calls tools: {', '.join(FORMATS)}.", show_default="the template's"),
    ] = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    with exit_on_interrupt():  # other commands do not wait for the web framework to load
        from ..serve.http.app import Options, create_app
        from ..serve.http.server import Server, bind, url_of

    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip() != ""):
        raise RingmillError("--api-key must be printable ASCII, not empty, with no space at either end")
    if tool_format is not None and tool_format not in FORMATS:
        raise RingmillError(f"--tool-format is {tool_format!r}; choose one of {', '.join(FORMATS)}")
    name, *aliases = served_model_name or [str(settings.model)]
    if not all(each.strip() for each in served_model_name or ()):
        raise RingmillError("--served-model-name is empty; give a name, or leave the flag out")
    if profile:
        check_folder(profile)
    with bind(host, port) as listener:
        loop = Loop(Core(settings, progress=True, name=name), max_queue)
        try:
            profiler = Profiler(loop.core, profile) if profile else None
            options = Options(api_key, cors_origin or (), tool_format, aliases, profiler)
            server = Server(create_app(loop, options), loop, drain_seconds)
            signal.signal(signal.SIGTERM, server.handle_exit)  # for good: under MPI another rank may pass one on late
            _summarise(loop.core, url_of(listener))
            server.run([listener])
            if profiler and (recorder := profiler.stop()) and profiler.write(recorder):
                print(f"wrote the open recording to {profile}", file=sys.stderr)
        finally:
            loop.close()


@app.command()
@loads_model
def generate(
    settings: Settings,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest answer.", show_default=f"the model's, or {_DEFAULT_MAX_TOKENS}"),
    ] = None,
    temperature: Temperature = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's chat message.")] = False,
) -> None:
    """Stream one answer to stdout, and its time split to stderr."""
    with Engine(**vars(settings), progress=True) as engine:
        given = engine.chat_prompt([{"role": "user", "content": prompt}]) if chat else prompt
        stream = partial(engine.stream, given, temperature=temperature, seed=seed)
        try:
            pieces = stream(max_tokens=max_tokens or (None if engine._core.default_length else _DEFAULT_MAX_TOKENS))
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            pieces = stream()  # to the end of the context; this raises if the prompt alone is too long
            if max_tokens:
                raise RingmillError(f"{error}; lower --max-tokens") from None
        for piece in pieces:
            print(piece.text, end="\n" if piece.finish_reason else "", flush=True)
            if piece.timings:
                print(split_line(piece.timings), file=sys.stderr)


@app.command()
@loads_model
def chat(
    settings: Settings,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Temperature = None,
) -> None:
    """Chat in the terminal. Each answer is followed by its time split."""
    with Engine(**vars(settings), progress=True) as engine:
        converse(engine, system, max_tokens=max_tokens, temperature=temperature)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that --profile wrote.")],
    against: Annotated[Path | None, typer.Option(metavar="DIR", help="An earlier profile to compare with.")] = None,
    fail_over: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Exit with 3 if a decode case got slower by more than this.")
    ] = None,
) -> None:
    """Say where a profile's time went, or what changed since an earlier one."""
    if fail_over is not None and (against is None or not 0 <= fail_over < math.inf):
        raise RingmillError("--fail-over takes a percentage of 0 or more, and needs --against")
    dump = read_dump(folder)
    if against is None:
        return print_report(dump)
    earlier = read_dump(against)
    comparisons = compare(earlier, dump)
    print_comparison(earlier, dump, comparisons)
    worst = max(judged(comparisons), key=lambda comparison: comparison.percent)
    if fail_over is not None and worst.percent > fail_over:
        print(
            f"ringmill: {worst.after.title} is {worst.percent:.1f}% slower (--fail-over {fail_over:g})", file=sys.stderr
        )
        raise typer.Exit(3)


def _summarise(core: Core, url: str) -> None:
    capacity = core.capacity
    limited = capacity.context < core.config.max_positions and core.settings.max_context is None
    context = f"{capacity.context:,}" + (
        f" of {core.config.max_positions:,}; raise --kv-memory for more" if limited else ""
    )
    defaults = core.defaults | {"max_tokens": core.default_length}
    lines = {
        "model": core.name if core.name == core.settings.model else f"{core.settings.model} as {core.name}",
        "device": str(core.device),
        "weights": f"{format_size(core.weight_bytes)}, {core.settings.weights}",
        "KV cache": f"{capacity.pages * PAGE:,} tokens; context {context}",
        "defaults": ", ".join(f"{name} {value}" for name, value in defaults.items() if value is not None),
        "chat": core.template.problem,
        "serving": url,
    }
    print("\n".join(f"{name:9}{value}" for name, value in lines.items() if value), file=sys.stderr, flush=True)


def _one_name_per_flag(words: list[str]) -> list[str]:
    """vLLM's `serve MODEL --served-model-name A B`, in the form that the parser takes."""
    flag, spelled = "--served-model-name", words[:3]
    for word in words[3:]:
        another = spelled[-2] == flag and not word.startswith("-") and not words[2].startswith("-")
        spelled += [flag, word] if another else [word]
    return spelled


def main() -> None:
    sys.argv = _one_name_per_flag(sys.argv)
    run(app, "ringmill")
