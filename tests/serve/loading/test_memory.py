"""Settings, sizes, and how much KV cache and context they come to."""

import re

import numpy as np
import pytest

from ringmill.device import RingmillError, open_device
from ringmill.device.arrays import BFLOAT16
from ringmill.device.formats.exact import EXACT
from ringmill.models.loader import Loader
from ringmill.models.sources.config_json import read_config
from ringmill.models.sources.hub import resolve
from ringmill.serve import Engine
from ringmill.serve.loading.memory import Memory, plan_capacity
from ringmill.serve.loading.settings import Settings
from ringmill.serve.sizes import parse_size
from support.devices import ArrayMatrix
from support.models import SMOL_135M, TINY_PAGE_BYTES

MiB = 2**20


@pytest.fixture
def plan(tiny):
    def planned(free=110 * MiB, per_row=0, step_tokens=256, max_context=None, kv_memory=None):
        settings = Settings(max_step_tokens=step_tokens, max_context=max_context, kv_memory=kv_memory)
        return plan_capacity(settings, read_config(tiny()), Memory(free, 100 * MiB, TINY_PAGE_BYTES, per_row))

    return planned


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("100B", 100),
        ("512MiB", 512 * MiB),
        (" 512 mib ", 512 * MiB),
        ("8Ki", 8192),
        ("2G", 2**31),
        ("1.5GB", 1_500_000_000),
        ("1TiB", 2**40),
    ],
)
def test_sizes(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("size", ["", "lots", "MiB", "-1GiB", -1, "1e9", "1,5GB", "2PB", "nan", "9" * 400, True])
def test_bad_sizes(size):
    with pytest.raises(RingmillError, match=r"such as 512MiB.*--kv-memory"):
        parse_size(size)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights", "q2"),
        ("max_users", 0),
        ("max_users", "8"),
        ("max_context", 0),
        ("max_step_tokens", 1.5),
        ("max_step_tokens", 10**9),
        ("kv_memory", "lots"),
        ("threads", 0),
        ("max_queue", 0),
        ("tool_format", "morse"),
        ("device", "abacus"),
    ],
)
def test_a_bad_setting_names_its_value_and_flag(tiny, name, value):
    with pytest.raises(RingmillError, match=f"{value}.*--{name.replace('_', '-')}"):
        Engine(tiny(), **{name: value})


def test_by_default_the_cache_takes_half_of_what_the_weights_leave(plan):
    assert (plan().pages, plan().context) == (5 * MiB // TINY_PAGE_BYTES, 512)


def test_the_context_shrinks_to_a_small_cache(plan):
    capacity = plan(kv_memory=4 * TINY_PAGE_BYTES - 1)
    assert (capacity.pages, capacity.context) == (3, 96)
    assert plan(max_context=50).context == 50


def test_slots_of_a_huge_cache_fit_in_int32(plan):
    assert 2**30 < plan(free=2**50).pages * 32 < 2**31


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"free": 90 * MiB}, r"weights take 100.0 MiB and 90.0 MiB .* free"),
        ({"max_context": 513}, r"513.* 512 .*--max-context"),
    ],
)
def test_refusals_give_both_numbers(plan, settings, message):
    with pytest.raises(RingmillError, match=message):
        plan(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_memory": "20MiB"}, r"120.0 MiB and 110.0 MiB"),
        ({"kv_memory": "16KiB", "max_context": 500}, r"holds 64 tokens.* 500"),
        ({"kv_memory": 0}, r"holds 0 tokens"),
        ({"kv_memory": "1GiB", "max_context": 500, "free": 100 * MiB + 200 * 1024}, r"1.1 GiB and 100.2 MiB"),
        ({"max_context": 500, "free": 100 * MiB + 200 * 1024}, r"holds 384 tokens.* 500"),
        ({"max_context": 500, "free": 100 * MiB + 100 * 1024}, r"holds 192 tokens.* 500"),
    ],
)
def test_the_flag_that_a_refusal_offers_works(plan, settings, message):
    with pytest.raises(RingmillError, match=message) as refusal:
        plan(**settings)
    memory, context = re.search(r"--kv-memory (\w+)(?: --max-context (\d+))?", str(refusal.value)).groups()
    offered = {"kv_memory": memory} | ({"max_context": int(context)} if context else {})
    assert plan(**settings | offered).pages > 0


def test_a_devices_working_memory_is_set_aside_first(plan):
    def pages(step_tokens, row_bytes):
        return plan(500 * MiB, row_bytes, step_tokens).pages

    assert (pages(256, 0), pages(256, MiB)) == (200 * MiB // TINY_PAGE_BYTES, 40 * MiB // TINY_PAGE_BYTES)
    with pytest.raises(RingmillError, match=r"512 tokens take 576.0 MiB.* 400.0 MiB.*--max-step-tokens"):
        pages(512, MiB)


def test_a_model_too_large_is_refused_before_it_is_loaded(tiny, monkeypatch):
    monkeypatch.setattr("ringmill.device.host.memory.free_memory", lambda: 100 * 1024)
    monkeypatch.setattr(Loader, "matrices", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(RingmillError, match=r"weights take .* KiB and 100.0 KiB"):
        Engine(tiny())


def test_kv_memory_is_what_the_cache_takes(tiny):
    with Engine(tiny(), kv_memory="1MiB") as engine:
        cache = engine._stepper.runner.cache
        assert sum(pages.keys.storage.nbytes + pages.values.storage.nbytes for pages in cache) == MiB


@pytest.mark.parametrize(("spread", "share"), [(0, 0.76), (20, 1)])
def test_the_estimate_of_compressed_weights_is_what_they_take(spread, share):
    """Weights whose exponents are spread widely do not compress."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((1024, 256)) * 2.0 ** rng.integers(-spread, spread + 1, (1024, 256))
    matrix = ArrayMatrix(values.astype(BFLOAT16))
    with open_device("cpu") as device:
        estimate, taken = device.packed_bytes(matrix, EXACT[BFLOAT16]), device.weights(matrix).storage.nbytes
    assert estimate == pytest.approx(taken, rel=0.005) and estimate == pytest.approx(share * 2 * values.size, rel=0.01)


def test_a_trained_model_that_fits_only_compressed_loads(monkeypatch):
    stored = (resolve(SMOL_135M) / "model.safetensors").stat().st_size
    monkeypatch.setattr("ringmill.device.host.memory.free_memory", lambda: int(0.8 * stored))
    with Engine(SMOL_135M) as engine:
        assert engine.model.weight_bytes < 0.8 * stored
