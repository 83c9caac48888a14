"""Loads a model: opens the device and the files, checks that everything fits, packs the weights and records traces."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from ...device import Device, RingmillError, open_device
from ...models.decoder import Decoder
from ...models.encoder_config import EncoderConfig
from ...models.loader import Loader
from ...models.precision import DECODER_WEIGHTS, WEIGHTS
from ...models.sources.hub import resolve
from ...models.sources.source import Source, open_source
from ..chat.conversation import Chat
from ..chat.template import ChatTemplate
from ..decoding.defaults import read_defaults
from ..runner.encoder_runner import EncoderRunner
from ..runner.runner import Runner
from .calibrate import calibrated
from .card import Card, decoder_card
from .disk import Disk
from .draft import load_draft, open_draft
from .encoder import load_encoder, survey_encoder
from .memory import Plan, plan_memory
from .model import LoadedEncoder, LoadedModel, Runners
from .opened import Opened, open_model
from .progress import progress_bars
from .settings import Settings
from .sight import open_vision, picture_bytes, pictures_for, sight_of


def survey_model(settings: Settings, budget: int | None, progress: bool) -> Card:
    """Downloads and checks the files, and plans the memory, but reads no weights."""
    with open_device(settings.device, settings.threads) as device, ExitStack() as files:
        _check_device(device, settings.weights)
        disk = Disk(settings, device)
        source = open_source(resolve(settings.model, revision=settings.revision, progress=progress))
        if isinstance(source.config(), EncoderConfig):
            return survey_encoder(settings, source, device, budget)
        model = _open(settings, source, device, files)
        plan = _plan(settings, model, open_draft(settings, model, files, progress), disk, budget)
        chat, seeing = _chat(settings, source, model), picture_bytes(settings, model)
        return decoder_card(model, source.path, plan, chat, read_defaults(source), source.pooling(), seeing)


def load_model(settings: Settings, progress: bool) -> tuple[LoadedModel, Runners] | tuple[LoadedEncoder, EncoderRunner]:
    """Whatever can be refused is refused before the weights are read. Under MPI, only rank 0 returns."""
    with ExitStack() as on_failure:
        device = on_failure.enter_context(open_device(settings.device, settings.threads))
        _check_device(device, settings.weights)
        disk = Disk(settings, device)
        source = open_source(resolve(settings.model, revision=settings.revision, progress=progress))
        if isinstance(source.config(), EncoderConfig):
            encoder = load_encoder(settings, source, device, disk, progress)
            device.lead()
            on_failure.pop_all()
            return encoder
        with ExitStack() as files, ExitStack() as draft_files:
            model = _open(settings, source, device, files)
            draft = open_draft(settings, model, draft_files, progress)
            plan = _plan(settings, model, draft, disk)
            defaults, tokenizer, checkpoint = read_defaults(source), model.tokenizer, model.checkpoint
            chat = _chat(settings, source, model)
            pooling, embedding = source.pooling(), (checkpoint.vector("final_norm"), checkpoint.headless)
            with progress_bars(progress) as bars:
                before = model, draft
                model = calibrated(settings, model, chat, disk, bars)
                draft = draft and calibrated(settings, draft, chat, disk, bars)
                plan = plan if before == (model, draft) else _plan(settings, model, draft, disk)  # with the true sizes
                on_read = bars.weights([model, draft] if draft else [model])
                runners, weight_bytes, draft_bytes = _load(settings, model, draft, plan, disk, on_read)
            card = decoder_card(model, source.path, plan, chat, defaults, pooling, picture_bytes(settings, model))
            if plan.expert_memory:  # an expert that the cache cannot supply is packed again from the checkpoint
                device.resources.enter_context(files.pop_all())
        device.lead()
        on_failure.pop_all()
    common = settings, model.config, device, weight_bytes, tokenizer, checkpoint.file_formats, pooling, card
    own = plan.capacity, chat, defaults, tuple(model.adapters), *embedding, draft_bytes, plan.expert_memory
    return LoadedModel(*common, *own, sight_of(model, disk)), runners


def _open(settings: Settings, source: Source, device: Device, files: ExitStack) -> Opened:
    model = open_model(settings.model, source, device, files, settings.weights, settings.adapters())
    return replace(model, vision=open_vision(source, device))


def _chat(settings: Settings, source: Source, model: Opened) -> Chat:
    template = ChatTemplate(source, model.tokenizer, settings.chat_template)
    return Chat(template, model.tokenizer, settings.tool_format, model.vision)


def _plan(settings: Settings, model: Opened, draft: Opened | None, disk: Disk, budget: int | None = None) -> Plan:
    mapped = sum(disk.mapped_bytes(each) for each in (model, draft) if each)
    return plan_memory(settings, model, draft, mapped, budget)


def _load(
    settings: Settings, model: Opened, draft: Opened | None, plan: Plan, disk: Disk, on_read: Callable[[int], None]
) -> tuple[Runners, int, int]:
    """Packs the weights and records the traces. Also returns the bytes of the model's weights and of the draft's."""
    adapters, packed = [*model.adapters.values()], disk.weights(model, for_experts=bool(plan.expert_memory))
    loader = Loader(model.device, model.checkpoint, model.precision, adapters, on_read, packed, plan.expert_memory)
    decoder = Decoder(model.config, loader)
    runner = Runner(model.device, decoder, plan.capacity, settings.trace, bool(adapters), model.sees)
    draft_runner, draft_bytes = None, 0
    if draft:
        own = Loader(draft.device, draft.checkpoint, draft.precision, (), on_read, disk.weights(draft))
        draft_runner, draft_bytes = load_draft(settings, draft, own, plan, decoder, runner.cache), own.weight_bytes
    model.checkpoint.origin.check()
    kv_disk = disk.kv_pages(model, runner.cache, plan.capacity.state_pages)
    pictures = pictures_for(settings, model, plan.capacity.most_rows, kv_disk)
    return Runners(runner, draft_runner, kv_disk, pictures), loader.weight_bytes, draft_bytes


def _check_device(device: Device, weights: str) -> None:
    if not device.computes:
        raise RingmillError(f"{device.name} makes no tokens; decode-bench prints its prediction (--device)")
    offered = [name for name, formats in WEIGHTS.items() if set(formats) <= set(device.formats)]
    if weights not in offered:
        choices = " or ".join(name for name in offered if name in DECODER_WEIGHTS)
        raise RingmillError(f"{device.name} has no {weights} weights; choose {choices} (--weights)")
