"""The paged KV cache and attention over it."""

from dataclasses import dataclass

from ..device import Device, RingmillError, Tensor
from ..device.arrays import FLOAT16, INT32, TILE
from ..device.features import Feature
from .launch import expect, launch, like
from .reshuffle import scatter

PAGE = TILE  # tokens to a page


@dataclass(frozen=True)
class Pages:
    """One layer's cache. Keys are stored transposed, so that both of attention's products read rows."""

    keys: Tensor  # float16 [pages, kv_heads, dim, PAGE]
    values: Tensor  # float16 [pages, kv_heads, PAGE, dim]

    @classmethod
    def allocate(cls, device: Device, pages: int, kv_heads: int, dim: int) -> "Pages":
        return cls(device.cache((pages, kv_heads, dim, PAGE)), device.cache((pages, kv_heads, PAGE, dim)))


def update_cache(cache: Pages, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Write each token's [kv_heads * dim] keys and values to slot `page * PAGE + offset`. A slot of -1 is masked.

    A number beyond float16's range is stored as NaN, so that whatever attends to it fails instead of being wrong.
    """
    scatter("UpdateCache", keys, slots, cache.keys.permute(0, 3, 1, 2), "replace", saturate=False)
    scatter("UpdateCache", values, slots, cache.values.permute(0, 2, 1, 3), "replace", saturate=False)


def attention(
    q: Tensor,
    cache: Pages,
    positions: Tensor,
    users: Tensor,
    page_table: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal grouped-query attention for q [tokens, heads * dim].

    Row i sees the last `window` positions up to `positions[i]`, in the pages that `page_table[users[i]]` lists.
    `sinks` gives each head one more score, which takes its share of the softmax and has no value.
    """
    expect("attention: keys", cache.keys, [None, None, None, PAGE], [FLOAT16])
    pages, kv_heads, dim, _ = cache.keys.shape
    expect("attention: values", cache.values, [pages, kv_heads, PAGE, dim], [FLOAT16])
    expect("attention: q", q, [None, None])
    expect("attention: positions", positions, q.shape[:1], [INT32])
    expect("attention: users", users, q.shape[:1], [INT32])
    expect("attention: page_table", page_table, [None, None], [INT32])
    if 0 in (*cache.keys.shape, *page_table.shape, q.shape[1]) or q.shape[1] % (kv_heads * dim):
        raise RingmillError(f"attention: q {q.shape} is not whole groups of heads for a cache of {cache.keys.shape}")
    expect("attention: sinks", sinks, [q.shape[1] // dim], optional=True)
    if sinks:
        q.device.require(Feature.SINKS)
    out = like(q)
    tensors: dict[str, Tensor | None] = {"q": q, "keys": cache.keys, "values": cache.values, "out": out}
    tensors |= {"positions": positions, "users": users, "page_table": page_table, "sinks": sinks}
    launch("attention", "Attention", q, tensors, scale=scale, window=window or 0)
    return out
