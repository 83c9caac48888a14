"""The paged KV cache and attention over it."""

import math
from dataclasses import dataclass

from ..device import Device, RingmillError, Tensor
from ..device.arrays import FLOAT32, INT32, TILE
from ..device.features import Feature
from ..device.formats import KV_F16, KV_Q8, KvFormat
from ..device.kinds.attention import ATTENTION
from .launch import expect, launch, like
from .reshuffle import scatter

PAGE = TILE  # tokens to a page


@dataclass(frozen=True)
class Heads:
    """What a token leaves in one layer's cache."""

    count: int
    dim: int  # of a key
    value_dim: int

    @property
    def width(self) -> int:
        return self.count * (self.dim + self.value_dim)


@dataclass(frozen=True)
class Pages:
    """One layer's cache. Keys are stored transposed, so that both of attention's products read rows."""

    keys: Tensor  # float16 or int8 [pages, kv_heads, dim, PAGE]
    values: Tensor  # the same, [pages, kv_heads, PAGE, value_dim]
    key_scales: Tensor | None = None  # with int8: [pages, kv_heads, PAGE]
    value_scales: Tensor | None = None

    @classmethod
    def allocate(
        cls,
        device: Device,
        pages: int,
        kv_heads: int,
        dim: int,
        format: KvFormat = KV_F16,
        value_dim: int | None = None,  # if it is not `dim`
        parts: int = 1,  # the most narrower heads that `part` will cut a head into
    ) -> "Pages":
        device.require_kv(format, dim)
        shapes = (dim, PAGE), (PAGE, value_dim or dim)
        halves = (device.cache((pages, kv_heads, *shape), format.dtype) for shape in shapes)
        scales = (device.cache((pages, kv_heads, parts * PAGE), FLOAT32) for _ in range(2 * format.scaled))
        return cls(*halves, *scales)

    def part(self, heads: Heads, number: int) -> "Pages":
        """The same memory as a cache of more heads, or narrower ones. If several such caches fit, they are numbered."""
        self.keys.device.require(Feature.MIXED_HEADS)

        def view(whole: Tensor, *shape: int) -> Tensor:
            flat, size = whole.flatten(1, whole.ndim), math.prod(shape)
            by_head = flat.unflatten(1, heads.count, flat.shape[1] // heads.count)
            return by_head[:, :, number * size : (number + 1) * size].unflatten(2, *shape)

        scales = (view(each, PAGE) for each in (self.key_scales, self.value_scales) if each)
        return Pages(view(self.keys, heads.dim, PAGE), view(self.values, PAGE, heads.value_dim), *scales)


def update_cache(cache: Pages, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Write each token's [kv_heads * dim] keys and values to slot `page * PAGE + offset`. A slot of -1 is masked.

    A number beyond the cache's range is stored as NaN, so that whatever attends to it fails instead of being wrong.
    """
    _check_cache("update_cache", cache)
    halves = (keys, cache.keys.permute(0, 3, 1, 2)), (values, cache.values.permute(0, 2, 1, 3))
    for (source, into), scales in zip(halves, (cache.key_scales, cache.value_scales), strict=True):
        scales = scales and scales.permute(0, 2, 1)
        scatter("UpdateCache", source, slots, into, "replace", saturate=False, into_scales=scales)


def attention(
    q: Tensor,
    cache: Pages,
    positions: Tensor,
    users: Tensor,
    page_table: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    latent_q: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """Causal grouped-query attention for q [tokens, heads * dim].

    Row i sees the last `window` positions up to `positions[i]`, in the pages that `page_table[users[i]]` lists.
    `sinks` gives each head one more score, which takes its share of the softmax and has no value.
    `latent_q` [tokens, heads * value_dim] meets the values, and adds to the scores. Only with it may the dims differ.
    With `ends`, row i also sees the positions after its own, up to and including `ends[i]`, which must be in the cache.
    """
    _check_cache("attention", cache)
    _, kv_heads, dim, _ = cache.keys.shape
    expect("attention: q", q, [None, None])
    expect("attention: positions", positions, q.shape[:1], [INT32])
    expect("attention: users", users, q.shape[:1], [INT32])
    expect("attention: page_table", page_table, [None, None], [INT32])
    if 0 in (*cache.keys.shape, *page_table.shape, q.shape[1]) or q.shape[1] % (kv_heads * dim):
        raise RingmillError(f"attention: q {q.shape} is not whole groups of heads for a cache of {cache.keys.shape}")
    expect("attention: sinks", sinks, [q.shape[1] // dim], optional=True)
    if sinks:
        q.device.require(Feature.SINKS)
    width = q.shape[1] // dim * cache.values.shape[3]
    expect("attention: latent_q", latent_q, [q.shape[0], width], optional=width == q.shape[1])
    if latent_q:
        q.device.require(Feature.LATENT_ATTENTION)
    expect("attention: ends", ends, q.shape[:1], [INT32], optional=True)
    if ends:
        q.device.require(Feature.TWO_WAY_SPANS)
    out = like(latent_q or q).with_live(q.live)
    rows = {"positions": positions, "users": users, "page_table": page_table, "ends": ends}
    more = {"sinks": sinks, "latent_q": latent_q, "scale": scale, "window": window or 0}
    launch(ATTENTION, "Attention", q, q=q, **vars(cache), out=out, **rows, **more)
    return out


def _check_cache(op: str, cache: Pages) -> None:
    format = KV_Q8 if cache.key_scales or cache.value_scales else KV_F16
    expect(f"{op}: keys", cache.keys, [None, None, None, PAGE], [format.dtype])
    pages, kv_heads, dim, _ = cache.keys.shape
    expect(f"{op}: values", cache.values, [pages, kv_heads, PAGE, None], [format.dtype])
    format.check(dim)
    format.check(cache.values.shape[3])
    for name in ("key_scales", "value_scales") if format.scaled else ():
        expect(f"{op}: {name}", getattr(cache, name), [pages, kv_heads, PAGE])
