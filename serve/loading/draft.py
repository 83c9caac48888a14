"""Opens and loads a draft model that suits its target: another checkpoint, or the target's own at `q4`."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest

from ... import ops
from ...device import RingmillError
from ...device.features import Feature
from ...models.decoder import Decoder
from ...models.encoder_config import EncoderConfig
from ...models.loader import Loader
from ...models.precision import Precision
from ...models.sources.hub import resolve
from ...models.sources.source import open_source
from ..drafting.draft_runner import DraftRunner
from ..scheduling.scheduler import DRAFTING_ROWS
from ..text.tokenizer import Tokenizer
from .memory import Plan
from .opened import Opened, open_model
from .settings import Settings

_MOST_SHARE = 0.9  # of a model's bytes that its own draft may have
_GGUF_PADDING = re.compile(rb"\[PAD\d+\]")


def open_draft(settings: Settings, target: Opened, files: ExitStack, progress: bool) -> Opened | None:
    if not (settings.draft and settings.most_drafted):
        return None
    target.device.require(Feature.DRAFT)
    if settings.drafts_itself:
        draft = replace(target, files=files, precision=Precision("q4", target.config), adapters={})
        if draft.packed_bytes > _MOST_SHARE * target.packed_bytes:
            raise RingmillError(
                "this model's weights are already as small as its own draft's would be, so that could not be faster; "
                "name a smaller model, or serve an unquantised one as exact or q8 (--draft, --weights)"
            )
        return draft
    try:
        source = open_source(resolve(settings.draft, progress=progress))
        if isinstance(source.config(), EncoderConfig):
            raise RingmillError(f"{settings.draft} is an encoder, which generates no text")
        draft = open_model(settings.draft, source, target.device, files, "q4", {})
    except RingmillError as error:
        raise RingmillError(f"the draft model cannot be loaded (--draft): {error}") from None
    if draft.checkpoint.headless:
        raise RingmillError(f"the draft model {settings.draft} has no output head, so it can only embed (--draft)")
    _check_vocabulary(os.fspath(settings.draft), draft.tokenizer, target.tokenizer)
    return draft


def load_draft(
    settings: Settings, draft: Opened, loader: Loader, plan: Plan, target: Decoder, pool: Sequence[ops.Pages]
) -> DraftRunner:
    """A model that drafts for itself shares the target's KV `pool`, and its embedding unless that is the head too."""
    decoder = Decoder(draft.config, loader, None if plan.draft or draft.checkpoint.tied else target.embedding)
    if plan.draft:
        pool = decoder.allocate_cache(plan.draft.pages, plan.draft.kv_format)
    passes = min(settings.most_drafted, DRAFTING_ROWS - 1, max(plan.capacity.outputs - 1, 1))
    capacity = plan.draft or plan.capacity
    shifts = bool(draft.sees and draft.sees.axes)  # it is the model itself, and reads keys that were shifted
    return DraftRunner(draft.device, decoder, pool, capacity, passes, target.config.vocab, settings.trace, shifts)


def _check_vocabulary(name: str, draft: Tokenizer, target: Tokenizer) -> None:
    """The longer one may go on with padding, and with tokens that were added to it, such as a chat format's."""
    ours, theirs = _spellings(draft), _spellings(target)
    for token, (own, other) in enumerate(zip_longest(ours, theirs)):
        longer = draft if other is None else target if own is None else None
        if own != other and not (longer and token in longer.added):
            own_text, other_text = (
                "nothing" if each is None else repr(each.decode(errors="replace")[:40]) for each in (own, other)
            )
            raise RingmillError(
                f"the draft model {name} has another vocabulary: its token {token} is {own_text}, and the served "
                f"model's is {other_text}; choose a smaller model of the same family, or self (--draft)"
            )


def _spellings(tokenizer: Tokenizer) -> list[bytes]:
    spellings = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
    while spellings and (not spellings[-1] or _GGUF_PADDING.fullmatch(spellings[-1])):
        spellings.pop()
    return spellings
