"""Measures each matrix's harm: how much KL a given rounding error in it adds to the model's answers.

A probe runs a short text with an imitation of that error in one kind of matrix, over a band of layers. The KL that it
causes is shared among the band's matrices by how far each one's own result moved.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from ...device.arrays import FLOAT32, Array
from ...device.formats.hadamard import BLOCK, HADAMARD
from ...device.op import Op
from ...models.bits import Key, Unit
from .sizes import experts_of, inputs_of, watched_unit
from .trial import Trial

_ERROR = 0.3  # of a weight's size. It must stand out from the rounding of the activations
# A probe is short, so it is noisy, and it misses what a layer does for a long text. Too few bits cost more than too
# many gain, so a harm is only this much its own, and otherwise its kind's mean. That cuts Granite's KL by a quarter.
_TRUST = 0.4


def bands(units: Collection[Key], layers: int, about: int) -> list[list[Key]]:
    """About that many. The first layers differ most from each other, so the bands grow with depth."""
    count = max(about // max(len({name for name, layer in units if layer is not None}), 1), 1)
    found = defaultdict[tuple[str, int | None], list[Key]](list)
    for name, layer in units:
        found[name, None if layer is None else int(count * (layer / layers) ** 0.7)].append((name, layer))
    return [*found.values()]


def measure_harms(
    trial: Trial,
    texts: list[list[int]],
    probes: list[list[Key]],
    units: Mapping[Key, Unit],
    scales: Mapping[Key, Array],
    on_step: Callable[[int], None],
) -> dict[Key, float]:
    def logprobs(probe: _Probe | None) -> Array:
        logits = trial.logits(texts, 0, len(texts[0]), probe).numpy()
        on_step(len(logits))
        logits -= logits.max(axis=1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))

    def kl(probe: _Probe) -> float:
        return float(np.nan_to_num((shares * (clean - logprobs(probe))).sum(axis=1).mean()))

    shares, harms = np.exp(clean := logprobs(None)), dict[Key, float]()
    # Any change at all makes the later activations round differently, and that KL is no part of a matrix's harm.
    floor = kl(_Probe([("embedding", None)], units, scales, _ERROR / 100))
    for band in probes:
        probe = _Probe(band, units, scales, _ERROR)
        total = max(kl(probe) - floor, floor / 4, 1e-9)
        harms |= {key: total * moved / sum(probe.moved.values()) for key, moved in probe.moved.items()}
    means = {
        name: np.mean([harm for key, harm in harms.items() if key[0] == name]) for name in {key[0] for key in harms}
    }
    return {key: float(_TRUST * harm + (1 - _TRUST) * means[key[0]]) for key, harm in harms.items()}


class _Probe:
    """A watcher. Rounded weights add a fixed, random matrix times the inputs to a result. This gets the same effect
    from the weights that are loaded: it adds a scrambled copy of the inputs to them, and scrambles what that changes.
    """

    def __init__(self, band: list[Key], units: Mapping[Key, Unit], scales: Mapping[Key, Array], error: float) -> None:
        self._units, self._scales, self._error = units, scales, error
        self.moved = dict.fromkeys(band, 1e-12)

    def __call__(self, op: Op) -> None:
        if (
            not (key := watched_unit(op))
            or not ({key, ("v", key[1])} if key[0] == "qkv" else {key}) & self.moved.keys()
        ):
            return
        out, scales = op.tensors["out"], self._scales.get(key, np.ones((1, 1), FLOAT32))
        clean = out.numpy()
        if op.kind.name == "embedding":
            change = self._error * _scrambled(clean / scales) * scales
        else:
            change = (self._disturbed(op, scales) - clean) * _signs(clean.shape[1])
        own = slice(None)
        if key[0] == "qkv":
            values = self._units["v", key[1]].weights // op.tensors["w"].shape[1]
            key, own = (key, slice(-values)) if key in self.moved else (("v", key[1]), slice(-values, None))
        sizes = np.square(change[:, own]).sum(axis=1) / (np.square(clean[:, own]).sum(axis=1) + 1e-30)
        self.moved[key] += float(np.nan_to_num(np.median(sizes)))  # a text's first token would swamp a mean
        clean[:, own] += change[:, own]
        out.device.write(out, clean)

    def _disturbed(self, op: Op, scales: Array) -> Array:
        x, bounds, out = inputs_of(op), experts_of(op), op.tensors["out"]
        scales = scales if bounds is None else np.repeat(scales, np.diff(bounds), axis=0)[:, None]
        x += self._error * _scrambled(x * scales) / scales
        new = {"x": out.device.empty(op.tensors["x"].shape), "out": out.device.empty(out.shape)}
        out.device.write(new["x"], x.reshape(len(x), -1))
        tensors = {name: tensor for name, tensor in op.tensors.items() if name != "gain"}
        out.device.submit(replace(op, tensors=tensors | new))
        return new["out"].numpy()


def _scrambled(x: Array) -> Array:
    """Each block keeps its length, and turns as the quantiser's rotation turns it."""
    width = x.shape[-1]
    blocks = np.pad(x * _signs(width), [(0, 0)] * (x.ndim - 1) + [(0, -width % BLOCK)]).reshape(-1, BLOCK)
    # Unlike BLAS, einsum adds in one order on any number of threads.
    return np.asarray(np.einsum("ij,jk", blocks, HADAMARD / 8).reshape(*x.shape[:-1], -1)[..., :width])


@cache
def _signs(count: int) -> Array:
    return np.random.default_rng(count).choice(np.array([-1, 1], FLOAT32), count)
