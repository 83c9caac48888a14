"""The decode-bench command."""

import json
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich.console import Console

from ..device import RingmillError
from ..models.config import read_config
from ..models.hub import resolve
from ..serve import Engine
from ..serve.bench import check_case, measure
from ..serve.core import Core
from ..serve.settings import Settings, format_size
from ..serve.text import Tokenizer
from .accuracy import agreement, sample_text
from .command import loads_model, run
from .tables import split_table

FORMAT_VERSION = 1

app = typer.Typer(add_completion=False)


@app.command()
@loads_model
def decode_bench(
    settings: Settings,
    users: Annotated[str, typer.Option(help="A case for each of these batch sizes.")] = "1,8,32",
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 128,
    new_tokens: Annotated[int, typer.Option(min=2)] = 64,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per case.")] = False,
    no_trace: Annotated[bool, typer.Option("--no-trace", help="Launch the kernels one by one.")] = False,
    accuracy: Annotated[bool, typer.Option("--accuracy", help="Compare logits with the numpy device's.")] = False,
) -> None:
    """Measure decode, and split each token's time into device, dispatch, readback and host."""
    counts = _counts(users)
    settings = replace(settings, trace=not no_trace, prefix_cache=False, speculate=settings.speculate or 0)
    if accuracy:
        _compare(settings, as_json)
    else:
        _time(settings, counts, prompt_tokens, new_tokens, as_json)


def _time(settings: Settings, counts: list[int], prompt_tokens: int, new_tokens: int, as_json: bool) -> None:
    console, core = Console(markup=False, highlight=False), Core(settings, progress=True)
    try:
        check_case(core, max(counts), prompt_tokens, new_tokens)
        device = core.device
        if not as_json:
            weights = f"{format_size(core.weight_bytes)} of {settings.weights} weights"
            console.print(f"{core.name} on {device.name}, {device.threads} threads, {weights}\n", soft_wrap=True)
        measure(core, 1, min(prompt_tokens, settings.max_step_tokens), 2)  # touches the buffers for the first time
        for users in counts:
            t = measure(core, users, prompt_tokens, new_tokens)
            if as_json:
                case = {
                    "users": users,
                    "prompt_tokens": prompt_tokens,
                    "new_tokens": new_tokens,
                    "traced": settings.trace,
                    "speculate": settings.speculate,
                }
                machine = {"device": device.name, "threads": device.threads, "weight_bytes": core.weight_bytes}
                _print_json(settings, machine | case | vars(t))
                continue
            who = "1 user" if users == 1 else f"{users} users"
            console.print(split_table(t, f"{who}: {t.device_tsu:.2f} t/s/u on the device, {t.e2e_tsu:.2f} end to end"))
            console.print(
                f"  decode {users * (t.e2e_tsu or 0):.1f} tokens/s in all; prefill {t.prefill_tps:.0f} tokens/s; "
                f"{t.zero_dispatch_speedup:.3f}x with no dispatch\n"
            )
    finally:
        core.close()


def _compare(settings: Settings, as_json: bool) -> None:
    folder = resolve(settings.model, revision=settings.revision, progress=True)
    context = settings.max_context or read_config(folder).max_positions
    tokens = Tokenizer(folder).encode(sample_text())[:context]
    logits = []
    for each in (settings, replace(settings, device="numpy", weights="exact")):
        with Engine(**vars(each), progress=True) as engine:
            logits.append(engine.logits(tokens))
    result = agreement(reference=logits[1], logits=logits[0])
    if as_json:
        _print_json(settings, {"device": settings.device, "reference": "numpy", "tokens": len(tokens)} | vars(result))
    else:
        print(f"{settings.device} against numpy, teacher-forced on {len(tokens)} tokens of text")
        print(f"mean KL {result.mean_kl:.2e}, largest {result.max_kl:.2e}, top-1 agreement {result.top1:.1%}")


def _print_json(settings: Settings, fields: dict[str, Any]) -> None:
    head = {"format_version": FORMAT_VERSION, "model": settings.model, "weights": settings.weights}
    print(json.dumps(head | fields), flush=True)


def _counts(users: str) -> list[int]:
    parts = [part.strip() for part in users.split(",")]
    if not all(part.isascii() and part.isdigit() and 0 < len(part.lstrip("0")) < 9 for part in parts):
        raise RingmillError(f"--users is {users!r}; give whole numbers above 0, such as 1,8,32")
    return [int(part) for part in parts]


def main() -> None:
    run(app, "decode-bench")
