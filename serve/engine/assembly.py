"""Puts a loaded model's step together: its scheduler, its proposers, and what has to be done after each step."""

from functools import partial

from ..cache.kv_disk import KvDisk
from ..cache.page_tables import PageTables
from ..cache.states import StateTables
from ..drafting.draft_model import DraftModel
from ..drafting.draft_pages import DraftPages, OwnPages
from ..drafting.prompt_lookup import PromptLookup
from ..drafting.proposer import Proposer
from ..loading.model import LoadedEncoder, LoadedModel, Runners
from ..runner.encoder_runner import EncoderRunner
from ..scheduling.pacing import Pacer
from ..scheduling.scheduler import Scheduler
from ..telemetry.events import StepEvent
from .encoder_stepper import EncoderStepper
from .packing import Packer
from .stepper import Stepper


def assemble(model: LoadedModel | LoadedEncoder, runners: Runners | EncoderRunner) -> Stepper | EncoderStepper:
    if isinstance(runners, EncoderRunner):
        return EncoderStepper(model.device, runners, Packer(model.settings.max_step_tokens), model.settings.max_step_ms)
    assert isinstance(model, LoadedModel)
    settings, prefix_cache, (runner, draft, disk, pictures) = model.settings, model.settings.prefix_cache, runners
    pacer = Pacer(settings.max_step_ms) if settings.max_step_ms else None
    scheduler = Scheduler(model.capacity, prefix_cache, disk, pacer)
    proposers: list[Proposer] = [PromptLookup(settings.most_drafted)] if settings.most_drafted else []
    if draft:
        pages = DraftPages(scheduler.tables) if settings.drafts_itself else OwnPages(draft.capacity, prefix_cache)
        proposers.append(DraftModel(draft, pages))
    stepper = Stepper(model.device, runner, scheduler, proposers, pictures)
    if pacer:
        stepper.duties.append(lambda step: pacer.record(step.rows, step.time.device))
    if disk:
        stepper.duties.append(partial(_save_pages, disk, scheduler.tables))
        model.device.resources.callback(disk.close)
    if isinstance(tables := scheduler.tables, StateTables):
        stepper.duties.append(partial(_settle_states, tables))
        if disk:
            tables.on_kept = partial(disk.save_snapshot, tables)
    return stepper


def _settle_states(tables: StateTables, step: StepEvent) -> None:
    for answer in step.answers:
        tables.settle(answer.sequence)


def _save_pages(disk: KvDisk, tables: PageTables, step: StepEvent) -> None:
    for answer in step.answers:
        if not answer.error:
            disk.save(tables, answer.sequence)
