"""The memory plan: which weights stay in memory, and the size of each KV pool. It refuses what would not fit."""

import math
from bisect import bisect
from collections.abc import Callable
from typing import NamedTuple

from ...device import Device, RingmillError
from ...device.arrays import ceil_div
from ...device.formats import KV_F16, KV_FORMATS, KvFormat
from ...device.store.folder import cache_folder
from ...models.config import Config
from ...models.kv_layout import KvLayout, pages_for
from ...ops import PAGE
from ..cache.capacity import Capacity
from ..drafting.policy import MOST_FIRST_ROWS, MOST_SEQUENCES
from ..scheduling.scheduler import DRAFTING_ROWS
from ..sizes import format_size
from .opened import Opened
from .settings import Settings

_MOST_PAGES = (2**31 - 1) // PAGE  # a slot is an int32
_DRAFT_STEP_TOKENS = MOST_FIRST_ROWS + DRAFTING_ROWS  # how far a replay reaches beyond what was computed
_LEAST_STATES = 2  # that a pool has room for: a sequence's own, and a snapshot to start from
_SHORT_LENGTH = 1024


class NoRoom(RingmillError):
    """The model needs more memory than there is."""


class Memory(NamedTuple):
    """What a device has and needs, in bytes. Under MPI these are the figures of the fullest rank."""

    free: int
    weights: int
    per_page: int
    per_row: int = 0  # working memory for each row and each output of a step
    name: str = "memory"


class KvSizes(NamedTuple):
    needs: Callable[[int], int]  # the pages that a pool must have for a context
    per_page: int

    def bytes_for(self, context: int) -> int:
        return self.needs(context) * self.per_page

    def longest(self, nbytes: int) -> int:
        return _longest(self.needs, nbytes // self.per_page)


class Plan(NamedTuple):
    capacity: Capacity
    expert_memory: int | None  # if only this many bytes of experts are in memory
    memory: Memory
    kv: KvSizes
    draft: Capacity | None = None  # if a draft model has a pool of its own


def free_memory(settings: Settings, device: Device, budget: int | None = None) -> tuple[int, str]:
    """What a model may use, and what to call that. A `budget` counts as free, since other models can leave."""
    free, limit = budget or device.free_memory(), settings.size("memory")
    return (free, device.memory_name) if limit is None or limit > free else (limit, "--memory")


def plan_memory(
    settings: Settings, model: Opened, draft: Opened | None, mapped: int = 0, budget: int | None = None
) -> Plan:
    """`mapped` bytes of the weights are tables that stay in the cache's files."""
    device, config, kv_format = model.device, model.config, KV_FORMATS[settings.kv_cache]
    layout = KvLayout.of(config)
    for heads in layout.heads.values():
        device.require_kv(kv_format, math.gcd(heads.dim, heads.value_dim))
    weights = model.packed_bytes + sum(adapter.nbytes for adapter in model.adapters.values())
    weights += draft.packed_bytes if draft else 0
    weights -= mapped
    free, name = free_memory(settings, device, budget)
    resident, expert_memory = _plan_experts(settings, model, draft, weights, free)
    per_page = bytes_per_page(config, kv_format, device.largest_share(layout.page.count))
    memory = Memory(free, resident, per_page, device.row_bytes, name)
    needs = _needs(config, kv_format, settings.max_step_tokens + model.span_tokens)
    if draft is None or settings.drafts_itself:
        capacity = plan_capacity(settings, config, memory, model.span_tokens)
        return Plan(capacity, expert_memory, memory, KvSizes(needs, per_page))

    # The draft's pool grows with the model's, so that both hold as many of the longest answers that get drafts.
    # A state is as large for a short answer as for a long one, so with states, the same goes for short answers.
    own, layout = draft.config, KvLayout.of(draft.config)
    length = min(settings.max_context or config.max_positions, own.max_positions)
    state_pages = layout.state_pages(KV_F16)
    lengths = (length, min(length, _SHORT_LENGTH)) if state_pages else (length,)
    own_needs = _needs(own, KV_F16, _DRAFT_STEP_TOKENS)
    ratio = max(own_needs(each) / needs(each) for each in lengths)
    per_page += math.ceil(ratio * bytes_per_page(own, KV_F16, device.largest_share(layout.page.count)))
    capacity = plan_capacity(settings, config, memory._replace(per_page=per_page), model.span_tokens)
    pages, context = max(int(capacity.pages * ratio), 1), min(capacity.context, own.max_positions)
    steps = MOST_SEQUENCES, _DRAFT_STEP_TOKENS, MOST_SEQUENCES
    own_capacity = Capacity(pages, context, *steps, layout.windows, KV_F16, own.short_context(), state_pages)
    return Plan(capacity, expert_memory, memory, KvSizes(needs, per_page), own_capacity)


def plan_capacity(settings: Settings, config: Config, memory: Memory, span_tokens: int = 0) -> Capacity:
    """By default the KV pool takes half of what the weights leave, and the context is as long as the pool allows."""
    step_tokens, layout, kv_format = settings.max_step_tokens, KvLayout.of(config), KV_FORMATS[settings.kv_cache]
    needs, state_pages = _needs(config, kv_format, step_tokens + span_tokens), layout.state_pages(kv_format)
    state_bytes = _LEAST_STATES * state_pages * memory.per_page
    states = f"{_LEAST_STATES} states, which take {format_size(state_bytes, up=True)}"
    left, least = memory.free - memory.weights, 2 * needs(1) * memory.per_page - state_bytes
    if left < least:
        beside = f", the cache needs {states}," if state_pages else ""
        raise NoRoom(
            f"weights take {format_size(memory.weights)}{beside} and {format_size(memory.free)} of {memory.name} "
            "is free; use a smaller model"
        )
    outputs = min(max(settings.max_users, 64), step_tokens)
    working = (step_tokens + outputs) * memory.per_row
    if left - working < least:
        raise NoRoom(
            f"steps of {step_tokens} tokens take {format_size(working)}, and the weights leave "
            f"{format_size(left)} of {memory.name}; lower --max-step-tokens"
        )
    left -= working
    kv_bytes = _default_bytes(needs, memory.per_page, left) if (given := settings.size("kv_memory")) is None else given
    if kv_bytes > left:
        raise NoRoom(
            f"weights and KV cache take {format_size(memory.weights + kv_bytes)} and "
            f"{format_size(memory.free - working)} of {memory.name} is free; "
            f"{_way_out(settings.max_context, needs, memory.per_page, left)}"
        )
    pages = min(kv_bytes // memory.per_page, _MOST_PAGES)
    context = settings.max_context or min(config.max_positions, max(_longest(needs, pages), PAGE))
    if context > config.max_positions:
        raise RingmillError(
            f"max_context is {context}; this model has {config.max_positions} positions (--max-context)"
        )
    if needs(context) > pages:
        beside = f" beside {states}" if state_pages else ""
        raise NoRoom(
            f"a KV cache of {format_size(kv_bytes)} holds {_longest(needs, pages)} tokens{beside}, "
            f"less than a context of {context}; {_way_out(context, needs, memory.per_page, left)}"
        )
    steps = settings.max_users, step_tokens, outputs
    return Capacity(pages, context, *steps, layout.windows, kv_format, config.short_context(), state_pages, span_tokens)


def bytes_per_page(config: Config, format: KvFormat, share: float) -> int:
    """For that share of the KV heads."""
    return KvLayout.of(config).page_bytes(format, share)


def _needs(config: Config, format: KvFormat, step_tokens: int) -> Callable[[int], int]:
    """The pages that a pool must have for a context."""
    layout = KvLayout.of(config)
    states = _LEAST_STATES * layout.state_pages(format)
    return lambda tokens: pages_for(layout.windows, tokens, step_tokens) + states


def _default_bytes(needs: Callable[[int], int], page_bytes: int, left: int) -> int:
    """The states that it must have, and half of the rest."""
    return (left + needs(0) * page_bytes) // 2


def _longest(needs: Callable[[int], int], pages: int) -> int:
    """The context that this many pages hold."""
    return PAGE * bisect(range(PAGE, 2**31, PAGE), pages, key=needs)


def _way_out(context: int | None, needs: Callable[[int], int], page_bytes: int, left: int) -> str:
    """Flags that would be accepted: the cache must hold the context, and fit in the memory that is left."""
    spare = _default_bytes(needs, page_bytes, left) // page_bytes
    needed = needs(context) if context else spare
    pages = needed if needed * page_bytes <= left else spare
    kib = ceil_div(pages * page_bytes, 1024)
    memory = f"--kv-memory {kib}KiB" if kib % 1024 else f"--kv-memory {kib // 1024}MiB"
    return f"{memory} would fit" if pages == needed else f"{memory} --max-context {_longest(needs, pages)} would fit"


def _plan_experts(
    settings: Settings, model: Opened, draft: Opened | None, weights: int, free: int
) -> tuple[int, int | None]:
    """The bytes of `weights` that stay in memory, and the experts' part of that if some of them stay on disk."""
    budget = settings.size("weight_memory")
    if weights <= (free * 31 // 32 if budget is None else budget):
        return weights, None
    layers = model.precision.expert_bytes(model.checkpoint, model.device)
    if obstacle := _why_no_experts_on_disk(settings, model, layers):
        if budget is None:
            return weights, None  # `plan_capacity` refuses it
        raise RingmillError(
            f"weights take {format_size(weights)}, more than --weight-memory {settings.weight_memory}, and {obstacle}"
        )
    dense = weights - sum(layers)
    least = dense + max(layers)
    if budget is None:  # the KV cache takes half of what is left, unless its size is given
        budget = max(free - max(free // 8, (settings.size("kv_memory") or 0) + free // 16), least)
    elif budget > free:
        raise NoRoom(f"--weight-memory is {settings.weight_memory}, and {format_size(free)} is free")
    elif any(each.awaits_calibration for each in (model, draft) if each):
        budget = max(budget, least)  # only calibration will tell how the bits are shared out, and so what is the least
    elif budget < least:
        raise RingmillError(
            f"--weight-memory is {settings.weight_memory}; the dense weights and one layer's experts, which a "
            f"step may need at once, take {format_size(least, up=True)}"
        )
    return budget, budget - dense


def _why_no_experts_on_disk(settings: Settings, model: Opened, layers: list[int]) -> str | None:
    if not layers:
        return "only a mixture of experts can leave some on disk; use fewer bits (--weights) or a smaller model"
    if not model.device.caches_weights:
        return f"{model.device.name} cannot read experts from disk; use cpu (--device)"
    if settings.drafts_itself and settings.most_drafted:
        return "a model cannot be its own draft while its experts are on disk (--draft)"
    return None if cache_folder(settings.cache) else "experts are read from the cache, which is off (--cache)"
