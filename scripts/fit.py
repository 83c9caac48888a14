"""ringmill fit"""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from ..device import Device, RingmillError, open_device
from ..models.encoder_config import EncoderConfig
from ..models.sources.hub import resolve_header
from ..models.sources.outline import Outline, outline_of
from ..models.sources.source import open_source
from ..serve.loading.fit import PREDICTED_TOKENS, Choice, Speeds, choices, in_each_precision
from ..serve.loading.memory import free_memory
from ..serve.loading.settings import Settings
from ..serve.sizes import format_size
from .downloads import Revision
from .flags import Model, option
from .tables import figures_table, plain_console, printable


def fit(
    model: Model,
    revision: Revision = None,
    memory: Annotated[str | None, option("SIZE", "The memory to plan for, as in 16GiB.", "what is free")] = None,
    kv_memory: Annotated[str | None, option("SIZE", "The KV cache, as in 512MiB.", "half the memory left")] = None,
    threads: Annotated[int | None, option("COUNT", "Worker threads.", "physical cores")] = None,
) -> None:
    """Say which weights and context fit, and how fast they should run. No weights are downloaded."""
    settings = Settings(model, revision, device="cpu", threads=threads, kv_memory=kv_memory, memory=memory)
    with ExitStack() as files:
        scratch = files.enter_context(TemporaryDirectory(prefix="ringmill-"))
        device = files.enter_context(open_device(settings.device, threads))
        try:
            source = open_source(resolve_header(model, revision, Path(scratch)))
            _print(settings, outline_of(source, source.config(), files), device)
        except RingmillError as error:
            raise RingmillError(str(error).replace(f"{scratch}/", f"{model.partition(':')[0]}:")) from None


def _print(settings: Settings, outline: Outline, device: Device) -> None:
    config, (free, _) = outline.config, free_memory(settings, device, settings.size("memory"))
    formats = f" in {', '.join(outline.file_formats)}" * bool(outline.file_formats)
    size = f"{outline.weights_by_format().total() / 1e6:,.0f}M weights{formats}"
    print(printable(f"{settings.model}: {config.model_type}, {size}, {config.max_positions:,} positions"))
    print(f"With {format_size(free)} of memory:", flush=True)
    if isinstance(config, EncoderConfig):
        _print_encoder(settings, outline, device, free)
    else:
        _print_decoder(settings, outline, device)


def _print_encoder(settings: Settings, outline: Outline, device: Device, free: int) -> None:
    sizes = {model.precision.weights: model.packed_bytes for model in in_each_precision(settings, outline, device)}
    rows = [(weights, format_size(nbytes), "yes" if nbytes < free else "no") for weights, nbytes in sizes.items()]
    plain_console().print(figures_table(("--weights", "size", "fits"), rows))
    if (least := min(sizes.values())) >= free:
        raise RingmillError(f"{settings.model} does not fit: weights take {format_size(least)}; use a smaller model")
    print("It is an encoder, which embeds or reranks. It has no KV cache, and writes no tokens, so it has no t/s/u.")


def _print_decoder(settings: Settings, outline: Outline, device: Device) -> None:
    found, config, speeds = [*choices(settings, outline, device)], outline.config, Speeds(outline)
    headings = "--weights", "--kv-cache", "size", "on disk", "context", "full KV", "t/s/u"
    rows = [_row(each, outline, speeds) for each in found]
    plain_console().print(figures_table(headings, rows, names=2, no_wrap=True, collapse_padding=True))
    plans = [each.plan for each in found if each.plan]
    if not plans:
        raise RingmillError(f"{settings.model} does not fit: {found[-1].refusal}")
    if any(plan.capacity.context < config.max_positions for plan in plans):
        print('For the whole context, --kv-memory must be at least "full KV", and fit beside the weights.')
    if any(plan.expert_memory for plan in plans):
        print("Experts on disk are read when a token needs them, so t/s/u depends on the disk too.")
    if refused := next((each for each in reversed(found) if not each.plan), None):
        print(f"--weights {refused.settings.weights} --kv-cache {refused.settings.kv_cache}: {refused.refusal}")
    rate = f"{(speeds.bandwidth or 0) / 1e9:.1f} GB/s"
    print(f"t/s/u is a prediction for one user at up to {PREDICTED_TOKENS:,} tokens, from the {rate} measured here.")


def _row(choice: Choice, outline: Outline, speeds: Speeds) -> list[str]:
    settings, plan = choice.settings, choice.plan
    row = [settings.weights, settings.kv_cache, format_size(choice.weight_bytes)]
    if not plan:
        return [*row, "", "no fit", "", ""]
    on_disk, context = choice.weight_bytes - plan.memory.weights, plan.capacity.context
    return [
        *row,
        format_size(on_disk) if on_disk > 0 else "",
        f"{context:,}",
        format_size(plan.kv.bytes_for(outline.config.max_positions), up=True),
        f"{'<' * bool(plan.expert_memory)}{speeds.tokens_per_second(settings, context):.1f}",
    ]
