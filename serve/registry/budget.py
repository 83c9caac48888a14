"""How several models share one amount of memory: the size of each KV pool, and who leaves to make room."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..loading.card import Card
from .entry import Entry

_LEAST_CONTEXT = 16384  # tokens that a default pool holds, even if other models must then leave for it


def kv_share(cards: Sequence[Card], budget: int) -> int:
    """Half of what all the weights leave, in equal parts."""
    left = budget - sum(card.nbytes - card.kv_bytes for card in cards)
    return max(left, 0) // 2 // max(sum(card.kv is not None for card in cards), 1)


def size(entry: Entry, alone: Card, budget: int, share: int) -> None:
    """Fix a model's pool, so that its context, and with it its answers, never depend on which others are loaded."""
    settings, card = replace(entry.spec.settings, memory=budget), alone
    if alone.kv and settings.kv_memory is None:
        least = alone.kv.bytes_for(settings.max_context or min(alone.context, _LEAST_CONTEXT))
        nbytes = min(max(share, least), alone.kv_bytes)
        settings = replace(settings, kv_memory=nbytes)
        card = replace(alone, kv_bytes=nbytes, context=min(alone.context, alone.kv.longest(nbytes)))
    entry.settings, entry.card = settings, card


def spare(entries: Sequence[Entry], budget: int) -> int:
    return budget - sum(entry.claimed for entry in entries)


def make_room(
    entries: Sequence[Entry], needs: Mapping[Entry, int], budget: int
) -> tuple[list[Entry], dict[Entry, Entry]]:
    """Which of the models in `needs` can load now, and which others must leave, each for whom.

    The first that has to wait is promised its memory. Later ones get only what it leaves, so they cannot starve it.
    """
    loads, leavers = [], dict[Entry, Entry]()
    now = later = spare(entries, budget)  # `later` is once the leavers have gone, and the promises have been kept
    for entry, need in needs.items():
        if (lacking := need - min(now, later)) <= 0:
            loads.append(entry)
            now, later = now - need, later - need
            continue
        promised = bool(leavers)
        chosen = _victims([each for each in entries if each not in leavers and not (promised and _busy(each))], lacking)
        if (freed := sum(each.claimed for each in chosen)) >= lacking or not promised:
            leavers |= dict.fromkeys(chosen, entry)
            later += freed - need
    return loads, leavers


def _victims(entries: Sequence[Entry], lacking: int) -> list[Entry]:
    """The models whose memory makes up what is lacking: idle ones before busy ones, the least recently used first."""
    holders = (entry for entry in entries if entry.claimed)
    chosen: list[Entry] = []
    for entry in sorted(holders, key=lambda each: (_busy(each), not each.leaving, each.used)):
        if lacking > 0:
            chosen.append(entry)
            lacking -= entry.claimed
    for entry in chosen[::-1]:  # a large one may have made a small one's leaving needless
        if lacking + entry.claimed <= 0:
            chosen.remove(entry)
            lacking += entry.claimed
    return chosen


def _busy(entry: Entry) -> bool:
    loading = not (entry.engine or entry.leaving)
    return loading or bool(entry.open)
