"""The decode-bench command."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.live import Live

from ..device import RingmillError
from ..device.host.contention import Contention
from ..models.encoder_config import EncoderConfig
from ..models.sources.config_json import read_config
from ..models.sources.hub import resolve, resolve_config
from ..models.sources.source import open_source
from ..serve import Engine, Timings
from ..serve.engine.batch import check_case
from ..serve.loading.settings import Settings
from ..serve.sizes import format_size
from ..serve.telemetry.profile.profiler import Profiler, check_folder
from ..serve.text.tokenizer import Tokenizer
from .accuracy import agreement, sample_text
from .command import loads_model, open_engine, run
from .flags import NewTokens, Users, counts, option, switch
from .prediction import Bandwidth, HardwareFlags, Link, LinkLatency, MultiplyRate, is_mock, predictions
from .tables import case_name, draft_line, expert_note, kv_note, plain_console, split_table

FORMAT_VERSION = 1
_MOST_KERNELS = 1_000_000


@loads_model
def decode_bench(
    settings: Settings,
    formats: list[Settings],
    users: Users = "1,8,32",
    prompt_tokens: Annotated[str, option("N,N,...", "And for each of these context lengths.")] = "128",
    new_tokens: NewTokens = 64,
    as_json: Annotated[bool, switch("--json", "Print one JSON object per case.")] = False,
    profile: Annotated[Path | None, option("DIR", "Write per-op dumps and a report here.", "off")] = None,
    no_trace: Annotated[bool, switch("--no-trace", "Launch the kernels one by one.")] = False,
    accuracy: Annotated[bool, switch("--accuracy", "Compare logits with the numpy device's.")] = False,
    bandwidth: Bandwidth = None,
    multiply_rate: MultiplyRate = None,
    link: Link = None,
    link_latency: LinkLatency = None,
) -> None:
    """Measure decode, and split each token's time into device, dispatch, readback, host and drafting."""
    cases = list(product(counts("--prompt-tokens", prompt_tokens), counts("--users", users)))
    speculate = settings.most_drafted if settings.draft else settings.speculate or 0
    caches = bool(settings.size("kv_disk"))
    formats = [replace(each, trace=not no_trace, prefix_cache=caches, speculate=speculate) for each in formats]
    hardware_flags = HardwareFlags(bandwidth, multiply_rate, link, link_latency)
    hardware_flags.check(settings.device)
    if is_mock(settings.device):
        if accuracy or profile or no_trace:
            raise RingmillError("the mock runs no kernels, so it takes none of --accuracy, --profile and --no-trace")
        if settings.draft:
            raise RingmillError("the mock makes no tokens, so it cannot predict what a draft would gain (--draft)")
        if isinstance(read_config(resolve_config(settings.model, revision=settings.revision)), EncoderConfig):
            raise RingmillError("this model is an encoder, which generates no text, so it has no decode to predict")
        for each in formats:
            for fields in predictions(each, hardware_flags, cases, new_tokens, as_json):
                _print_json(each, fields)
        return
    if accuracy and profile:
        raise RingmillError("--accuracy times nothing, so it cannot be combined with --profile")
    for each in formats:
        if accuracy:
            _compare(each, as_json)
            continue
        if folder := profile / each.weights if profile and len(formats) > 1 else profile:
            check_folder(folder)
        with open_engine(each, progress=True) as engine:
            _time(engine, cases, new_tokens, as_json, folder)


def _time(engine: Engine, cases: list[tuple[int, int]], new_tokens: int, as_json: bool, profile: Path | None) -> None:
    model = engine.decoder
    settings, device = model.settings, model.device
    for prompt_tokens, users in cases:
        check_case(model.capacity, users, prompt_tokens, new_tokens)
    if not as_json:
        weights = f"{format_size(model.weight_bytes)} of {model.weights} weights{kv_note(settings)}"
        weights += expert_note(model.expert_memory)
        weights += f", drafted by {model.draft}" if model.draft else ""
        print(f"{model.name} on {device}, {weights}\n")
    profiler = engine.profiler(profile) if profile else None
    engine.batch(1, min(cases[0][0], settings.max_step_tokens), 2).run()  # touches the buffers for the first time
    with _recording(profiler) if profiler else nullcontext():
        for number, (prompt_tokens, users) in enumerate(cases, 1):
            name = case_name(users, prompt_tokens)
            if profiler and profiler.recorder:
                profiler.recorder.case = name
            with _status(f"case {number} of {len(cases)}: {name}..."):
                batch = engine.batch(users, prompt_tokens, new_tokens)
                contention = Contention(device.threads)
                batch.run()
                seconds, lost = contention.seconds, contention.take()
            if warning := lost.warning(seconds):
                print(f"decode-bench: warning for {name}: {warning}", file=sys.stderr)
            timings, spread = batch.watch.timings(), np.percentile(batch.gaps_ms, [10, 50, 90]).tolist()
            if as_json:
                machine = {
                    "device": device.name,
                    "members": device.members,
                    "threads": device.threads,
                    "weight_bytes": model.weight_bytes,
                }
                case = {"users": users, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
                modes = {"traced": settings.trace, "speculate": settings.speculate, "draft": model.draft}
                percentiles = dict(zip(("e2e_p10_ms", "e2e_median_ms", "e2e_p90_ms"), spread, strict=True))
                _print_json(
                    settings, machine | case | modes | vars(timings) | percentiles | {"cpu_lost": lost._asdict()}
                )
            else:
                _print_case(name, users, timings, spread)


@contextmanager
def _recording(profiler: Profiler) -> Iterator[None]:
    """An interrupted sweep still writes what it has."""
    recorder = profiler.start(_MOST_KERNELS)
    try:
        yield
    except BaseException:
        recorder.truncated = True
        raise
    finally:
        if steps := profiler.write(recorder):
            which = f"only the first {steps} steps" if recorder.truncated else "the profile"
            print(f"wrote {which} to {profiler.folder}; open report.html, or run ringmill report", file=sys.stderr)


def _status(text: str) -> AbstractContextManager[object]:
    """Drawn once: a spinner's thread would take the GIL, and show up in the figures."""
    console = plain_console(stderr=True)
    return Live(text, console=console, auto_refresh=False, transient=True) if console.is_terminal else nullcontext()


def _print_case(name: str, users: int, t: Timings, spread: list[float]) -> None:
    title = f"{name}: {t.device_tsu:.2f} t/s/u on the device, {t.e2e_tsu:.2f} end to end"
    plain_console().print(split_table(t, title))
    if t.draft_tokens:
        print(f"  {draft_line(t)}")
    print("  a token takes {1:.3f} ms at the median; 80% take {0:.3f} to {2:.3f}".format(*spread))
    print(
        f"  decode {users * (t.e2e_tsu or 0):.1f} tokens/s in all; prefill {t.prefill_tps:.0f} tokens/s; "
        f"{t.zero_dispatch_speedup:.3f}x with no dispatch\n",
        flush=True,
    )


def _compare(settings: Settings, as_json: bool) -> None:
    source = open_source(resolve(settings.model, revision=settings.revision, progress=True))
    context = settings.max_context or source.config().max_positions
    tokens = Tokenizer(source).encode(sample_text())[:context]
    logits, names = [], []
    settings = replace(settings, draft=None, kv_disk=0)
    for each in (settings, replace(settings, device="numpy", weights="exact", kv_cache="f16", weight_memory=None)):
        with open_engine(each, progress=True) as engine:
            logits.append(engine.logits(tokens))
            names.append(engine.model.device.name)
    result = agreement(reference=logits[1], logits=logits[0])
    if as_json:
        _print_json(settings, {"device": names[0], "reference": "numpy", "tokens": len(tokens)} | vars(result))
    else:
        tested = f"{names[0]}, {settings.weights} weights{kv_note(settings)}"
        print(f"{tested} against numpy, teacher-forced on {len(tokens)} tokens of text")
        print(f"mean KL {result.mean_kl:.2e}, largest {result.max_kl:.2e}, top-1 agreement {result.top1:.1%}")


def _print_json(settings: Settings, fields: dict[str, Any]) -> None:
    head = {"format_version": FORMAT_VERSION, "model": settings.model, "weights": settings.weights}
    print(json.dumps(head | {"kv_cache": settings.kv_cache} | fields), flush=True)


def main() -> None:
    run("decode-bench", decode_bench)
