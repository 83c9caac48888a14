import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save

from ringmill.device import RingmillError
from ringmill.device.store import folder as store_folder
from ringmill.device.store.weights import stored_models
from ringmill.serve import Engine
from ringmill.serve.loading import disk
from support.devices import NATIVE
from support.disk import DAMAGE, bits, count_packing, damage, entries, rewrite_in_place, stored_bytes

KILLED_IN_MID_WRITE = """
import os, signal, sys
from ringmill.serve import Engine
replace, calls = os.replace, []
def killed(source, target):
    calls.append(source)
    if len(calls) == int(sys.argv[3]):
        os.truncate(source, 5000)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = killed
Engine(sys.argv[1], cache=sys.argv[2], device="cpu")
"""


def test_each_format_and_device_has_its_own_entries(tiny, tmp_path, monkeypatch):
    cases = [{}, {"weights": "q8"}, {"weights": "q4"}, {"device": "mesh:2"}, {"device": "mesh:3"}]
    cases += [{"device": name} for name in NATIVE[1:]]
    expected = [bits(tiny(), **case) for case in cases]
    assert [bits(tiny(), cache=tmp_path, **case) for case in cases] == expected
    packed = count_packing(monkeypatch)
    assert [bits(tiny(), cache=tmp_path, threads=3, **case) for case in cases] == expected
    assert (packed, len(stored_models(tmp_path))) == ([], len(cases))


def test_a_checkpoint_saved_again_in_place(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    before, path = bits(model, cache=tmp_path), model / "model.safetensors"
    status, tensors = path.stat(), load_file(path)
    tensors = {name: each.clone() for name, each in tensors.items()}
    tensors["lm_head.weight"][7, 7] += 1
    path.write_bytes(save(tensors, {"format": "pt"}))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (status.st_size, status.st_ino)
    assert bits(model, cache=tmp_path) == bits(model) != before


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_entries_are_packed_again_with_one_warning(tiny, tmp_path, kind, caplog, monkeypatch):
    expected = bits(tiny(), cache=tmp_path)
    damage(entries(tmp_path)[:3], kind)
    packed = count_packing(monkeypatch)
    assert bits(tiny(), cache=tmp_path) == bits(tiny(), cache=tmp_path) == expected
    assert len(packed) == 3
    assert ["computed again" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing(tiny, tmp_path, number, caplog, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    assert bits(tiny(), cache=tmp_path) == bits(tiny())
    assert [os.strerror(number) in message for message in caplog.messages] == [True]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_last_of_a_disk_is_left_alone(tiny, tmp_path, caplog, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=100 << 30, free=1 << 30)
    monkeypatch.setattr(store_folder.shutil, "disk_usage", lambda _: usage)
    assert bits(tiny(), cache=tmp_path) == bits(tiny())
    assert not entries(tmp_path) and "nearly full" in caplog.text


def test_a_file_where_the_folder_should_be(tiny, tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    assert bits(tiny(), cache=tmp_path / "file") == bits(tiny())
    assert len(caplog.messages) == 1 and (tmp_path / "file").read_text() == "mine"


def test_a_kill_in_mid_write(tiny, tmp_path, caplog, monkeypatch):
    process = subprocess.run([sys.executable, "-c", KILLED_IN_MID_WRITE, tiny(), tmp_path, "5"], check=False)
    assert process.returncode == -signal.SIGKILL and len([*tmp_path.rglob("*-part")]) == 1
    packed = count_packing(monkeypatch)
    expected, whole = bits(tiny()), len(packed)
    assert bits(tiny(), cache=tmp_path) == expected
    assert len(packed) - whole == whole - 3  # the first of its four entries names the model
    assert not [*tmp_path.rglob("*-part")] and not caplog.messages


def test_loads_that_share_the_folder(tiny, tmp_path, caplog):
    model = tiny("mixtral")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: bits(model, cache=tmp_path), range(8))) == {bits(model)}
    assert not caplog.messages


def test_the_least_recently_used_model_goes_and_nothing_else(tiny, tmp_path, caplog):
    first, second, third = (shutil.copytree(tiny(), tmp_path / name) for name in "abc")
    rewrite_in_place(second / "model.safetensors")
    (third / "config.json").write_text((third / "config.json").read_text().replace("{", '{"note": 3, ', 1))
    bits(first, cache=(cache := tmp_path / "cache"))
    bound = stored_bytes(cache) * 5 // 2
    bits(second, cache=cache, cache_size=bound)
    theirs = [cache / "notes.txt", cache / "weights" / "notes.txt", stored_models(cache)[1].folder / "notes.txt"]
    for path in theirs:
        path.write_text("mine")
    os.utime(theirs[-1].parent, (1, 1))
    bits(first, cache=cache, cache_size=bound)
    bits(third, cache=cache, cache_size=bound)
    assert {model.about["model"] for model in stored_models(cache)} == {str(first), str(third)}
    assert stored_bytes(cache) <= bound and all(path.exists() for path in theirs) and not caplog.messages
    assert bits(second, cache=cache, cache_size="1KiB") == bits(second)
    assert not entries(cache) and "--cache-size" in caplog.text


def test_the_users_own_folders_keep_their_modes(tiny, tmp_path, caplog):
    for name in ("weights", "kv"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o775)
        (tmp_path / name / "mine").touch()
    bits(tiny(), cache=tmp_path, kv_disk="1MiB")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("weights", "kv")] == [0o775] * 2
    assert entries(tmp_path / "weights") and not entries(tmp_path / "kv") and "is shared" in caplog.text


def test_the_default_folder_takes_only_what_is_slow_to_pack(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("RINGMILL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bits(tiny(), weights="q8")
    bits(tiny(), weights="q4", cache="off")
    assert not [*tmp_path.iterdir()]
    bits(tiny(), weights="q4")  # it calibrates
    assert len(stored_models(tmp_path / "ringmill")) == 1
    monkeypatch.setattr(disk, "_WORTH_CACHING", 1000)
    bits(tiny(), weights="q8")
    assert len(stored_models(tmp_path / "ringmill")) == 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_disk": "lots"}, "--kv-disk"),
        ({"cache_size": -1}, "--cache-size"),
        ({"weight_memory": "1 parsec"}, "--weight-memory"),
        ({"cache": 7}, "cache is 7"),
        ({"kv_disk": "1GiB", "cache": "off"}, "both must be on"),
        ({"kv_disk": "1GiB", "prefix_cache": False}, "both must be on"),
        ({"kv_disk": 100}, "give at least"),
        ({"weight_memory": "1KiB"}, "only a mixture of experts"),
    ],
)
def test_bad_settings(tiny, tmp_path, settings, words):
    with pytest.raises(RingmillError, match=words):
        Engine(tiny(), **{"cache": tmp_path} | settings)
