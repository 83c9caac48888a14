"""A table that only `ops.embedding` reads stays in its file in the cache."""

import errno
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.arrays import BFLOAT16, FLOAT16
from ringmill.device.cpu import CpuDevice, cached
from ringmill.device.formats import Q6, Q8
from ringmill.device.mesh.local import LocalMesh
from ringmill.device.store import entry
from ringmill.device.store.folder import Store
from ringmill.device.store.weights import CachedMatrix, PackedModel, stored_models
from ringmill.serve import Engine
from ringmill.serve.loading import disk
from support.devices import NATIVE, ArrayMatrix
from support.disk import DAMAGE, TOKENS, count_packing, damage, entries
from support.tiny import write_tiny

TABLE = np.random.default_rng(0).normal(size=(288, 1000)).astype(BFLOAT16)  # [width, vocab]
TABLE[:, 100:140] *= (2.0 ** np.arange(-60, 60, 3)).astype(BFLOAT16)  # some panels do not compress


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cached, "_PIECE_BYTES", 60_000)
    monkeypatch.setattr(entry, "BLOCK", 1 << 16)


def load(device, root, table=TABLE, format=None, check=lambda: None):
    with PackedModel(Store(root), bytes(16), check, {}, table.nbytes, None) as model:
        return device.weights(CachedMatrix(ArrayMatrix(table), model, ("table",)), format, resident=False)


def rows(table):
    return table.device.read(ops.embedding(table.device.tensor(np.arange(TABLE.shape[1])), table))


def is_mapped(root):
    return str(root) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(("dtype", "format"), [(BFLOAT16, None), (FLOAT16, None), (BFLOAT16, Q8), (BFLOAT16, Q6)])
def test_it_is_packed_in_pieces_once_and_has_the_same_bits(tmp_path, name, dtype, format, monkeypatch):
    table = TABLE if format is None and dtype == BFLOAT16 else TABLE.astype(np.float32).clip(-9, 9).astype(dtype)
    with open_device(name, 2) as device:
        expected = rows(device.weights(ArrayMatrix(table), format))
        packed = count_packing(monkeypatch)
        first, again = load(device, tmp_path, table, format), load(device, tmp_path, table, format)
        assert rows(first).tobytes() == rows(again).tobytes() == expected.tobytes() and is_mapped(tmp_path)
    assert sum(each.outputs for each in packed) == 1000 and max(each.outputs for each in packed) <= 256


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_table_is_packed_again(tmp_path, kind, caplog):
    with open_device("cpu", 1) as device:
        load(device, tmp_path)
        damage(entries(tmp_path), kind)
        assert np.array_equal(rows(table := load(device, tmp_path)), TABLE.T) and is_mapped(tmp_path), table
    assert ["computed again" in message for message in caplog.messages] == [True]


def test_its_last_byte_is_checked_too(tmp_path, caplog):
    with open_device("cpu", 1) as device:
        last = entry.DISK_PAGE + load(device, tmp_path).storage.nbytes - 1
        data = bytearray((path := entries(tmp_path)[0]).read_bytes())
        data[last] ^= 1
        path.write_bytes(data)
        assert np.array_equal(rows(load(device, tmp_path)), TABLE.T) and "computed again" in caplog.text


def test_it_outlives_a_cleared_cache_and_another_writer(tmp_path):
    with open_device("cpu", 1) as device:
        table = load(device, tmp_path)
        assert all(model.delete() for model in stored_models(tmp_path)) and not entries(tmp_path)
        other = load(device, tmp_path, -TABLE)
        assert np.array_equal(rows(table), TABLE.T) and np.array_equal(rows(other), -TABLE.T)


def test_a_checkpoint_that_changes_meanwhile_leaves_no_entry(tmp_path, monkeypatch):
    packed = count_packing(monkeypatch)

    def check():
        if packed:
            raise RingmillError("it has changed")

    with open_device("cpu", 1) as device, pytest.raises(RingmillError, match="has changed"):
        load(device, tmp_path, check=check)
    assert len([*tmp_path.glob("weights/*/*")]) == 1  # which names the model


@pytest.mark.parametrize("name", ["cpu", "mesh:2", "numpy"])
def test_otherwise_it_is_resident(tmp_path, name, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if name == "cpu":
        monkeypatch.setattr(os, "replace", refuse)
    with open_device(name, 2) as device:
        assert np.array_equal(rows(table := load(device, tmp_path)), TABLE.T) and not is_mapped(tmp_path), table


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("gemma"), "gemma4_text", hidden_size_per_layer_input=128)


@pytest.fixture
def serve(gemma, tmp_path, monkeypatch):
    """Returns the logits, the KV pages that the plan found room for, and whether a file of the cache is mapped."""
    for kind in (CpuDevice, LocalMesh):
        monkeypatch.setattr(kind, "free_memory", lambda _: 16 << 20)

    def served(**settings):
        if is_mapped(tmp_path):  # by an earlier engine
            gc.collect()
        usual = {"device": "cpu", "threads": 1, "cache": tmp_path, "max_step_tokens": 16, "max_users": 1}
        with Engine(gemma, **usual | settings) as engine:
            return engine.logits(TOKENS).tobytes(), engine.model.capacity.pages, is_mapped(tmp_path)

    return served


def fill_the_disk(monkeypatch, folder):
    usage = shutil.disk_usage(folder)._replace(total=100 << 30, free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize("weights", ["exact", "q4"])
def test_the_plan_gives_a_mapped_tables_memory_to_the_kv_cache(serve, weights, tmp_path, monkeypatch):
    (logits, pages, _), cached = serve(weights=weights, cache="off"), serve(weights=weights)
    assert cached[0] == logits and cached[1] > pages and cached[2]
    fill_the_disk(monkeypatch, tmp_path)
    assert serve(weights=weights) == cached


@pytest.mark.full
def test_the_plan_counts_a_table_that_the_cache_cannot_take(serve, tmp_path, monkeypatch):
    resident = serve(cache="off")
    (tmp_path / "file").touch()
    assert serve(cache=tmp_path / "file") == serve(cache_size="1KiB") == resident
    assert serve(device="mesh:2", threads=2) == serve(device="mesh:2", threads=2, cache="off")
    fill_the_disk(monkeypatch, tmp_path)
    assert serve() == resident


@pytest.mark.full
def test_the_default_folder_takes_an_exact_model_for_a_large_table(serve, tmp_path, monkeypatch):
    monkeypatch.delenv("RINGMILL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert serve(cache=None) == serve(cache="off")
    monkeypatch.setattr(disk, "_WORTH_CACHING", 1000)
    assert serve(cache=None)[2]
