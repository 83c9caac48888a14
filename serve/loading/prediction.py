"""Predicts decode from a config: the real decoder is recorded on the mock device, which prices its ops."""

import statistics
from dataclasses import dataclass

import numpy as np

from ... import ops
from ...device import RingmillError, open_device
from ...device.arrays import ceil_div
from ...device.formats import KV_FORMATS, Format
from ...device.perf.limits import Limits
from ...device.perf.mock import Forecast, Hardware, MockMesh
from ...models.decoder import Decoder
from ...models.kv_layout import pages_for
from ...models.loader import Loader
from ...models.precision import Precision, main_format
from ...models.sources.outline import Outline
from ...models.sources.shapes import WeightShapes
from ...models.step import Step
from ...ops import PAGE
from ..results import Timings
from .settings import Settings

NETWORK_LATENCY = 30e-6  # of TCP between neighbouring hosts
_MEMORY_LATENCY = 1e-6
_HOST_SECONDS, _HOST_SECONDS_PER_USER = 400e-6, 40e-6  # Python's work in a step


@dataclass(frozen=True)
class Prediction:
    """One decode step, halfway through the answers. The lists have an entry for each member."""

    timings: Timings
    weight_bytes: list[int]
    kv_bytes: list[int]  # once every answer is complete
    step: Forecast


def hardware_for(
    settings: Settings,
    members: int,
    bandwidth: float | None = None,
    multiply_rate: float | None = None,
    link: float | None = None,
    link_latency: float | None = None,
    format: Format | None = None,  # of most weights, if a file has chosen it
) -> Hardware:
    """The rates are one host's, and this machine's if not given. With no link, the members share one host.

    `threads` are one host's too. Without them, rates that are given are taken to be shared out perfectly.
    """
    threads = settings.threads or 1
    if bandwidth is None or multiply_rate is None:
        with open_device("cpu", settings.threads) as device:
            limits, threads = Limits(device), device.threads
            format = format or main_format(settings.weights)
            readings = [
                (bandwidth or limits.bandwidth(), multiply_rate or limits.sustained_flops(format)) for _ in range(15)
            ]
        bandwidth, multiply_rate = (statistics.median(column) for column in zip(*readings, strict=True))
    if link is None:
        share, latency = bandwidth / members, _MEMORY_LATENCY if link_latency is None else link_latency
        return Hardware(share, multiply_rate / members, share, latency, max(threads // members, 1))
    return Hardware(bandwidth, multiply_rate, link, NETWORK_LATENCY if link_latency is None else link_latency, threads)


def predict(
    shapes: WeightShapes | Outline,
    weights: str,
    members: int,
    hardware: Hardware,
    users: int,
    prompt_tokens: int,
    new_tokens: int,
    kv_cache: str = "f16",
) -> Prediction:
    config, length = shapes.config, prompt_tokens + new_tokens
    if length > config.max_positions:
        raise RingmillError(f"a user needs {length} tokens; this model has {config.max_positions} positions")
    with MockMesh(members) as device:
        loader = Loader(device, shapes, Precision(weights, config))
        decoder, pages = Decoder(config, loader), ceil_div(length, PAGE)
        format = KV_FORMATS[kv_cache]
        state_pages = decoder.kv.state_pages(format)
        cache = decoder.allocate_cache(users * (pages_for(decoder.kv.windows, length, 1) + state_pages), format)
        tokens = np.random.default_rng(0).integers(0, config.vocab, users)
        rows, positions = device.tensor(np.arange(users)), device.tensor([prompt_tokens + new_tokens // 2] * users)
        table = device.empty((users, pages), rows.dtype)
        slots, tables = [rows] * len(decoder.kv.windows), [table] * len(decoder.kv.windows)
        states = ops.StateRows(device.empty((users, state_pages), rows.dtype), rows, rows) if state_pages else None
        count = device.tensor([users])
        step = Step(device.tensor(tokens), positions, rows, slots, tables, rows, count, users, states=states)
        sampler = ops.SamplingTensors.allocate(device, users, config.vocab, 1, 1)
        forecast = device.forecast(device.capture(lambda: ops.sample(decoder(step, cache), sampler)), hardware)
    vectors = loader.weight_bytes - device.weight_bytes.sum()  # every member has them
    device_ms, host_ms = 1e3 * forecast.seconds, 1e3 * (_HOST_SECONDS + users * _HOST_SECONDS_PER_USER)
    timings = Timings(
        e2e_ms=device_ms + host_ms,
        e2e_tsu=1000 / (device_ms + host_ms),
        device_ms=device_ms,
        device_tsu=1000 / device_ms,
        host_ms=host_ms,
        collective_ms=1e3 * forecast.collective_seconds,
    )
    return Prediction(timings, (device.weight_bytes + vectors).tolist(), device.cache_bytes.tolist(), forecast)
