"""pull, list and rm, against a hub on this machine. The library's own scan says what the cache holds."""

import os
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from ringmill.device.store.weights import stored_models
from ringmill.models.sources.hub import resolve
from ringmill.serve import Engine
from ringmill.serve.sizes import format_size
from support.gguf_files import WIDTHS, write_gguf
from support.hub import COMMIT, REPO, files_of, local_hub
from support.tiny import write_tiny

Q8, Q4 = f"{REPO}:Q8_0", f"{REPO}:Q4_0"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Safetensors, a GGUF file, and a split one."""
    folder = write_tiny(tmp_path_factory.mktemp("llama"), **WIDTHS)
    write_gguf(folder, folder / "m-Q8_0.gguf", lambda name: "Q8_0")
    write_gguf(folder, folder / "m-Q4_0.gguf", lambda name: "Q4_0", split_max_tensors=12)
    return files_of(folder) | {"onnx/model.onnx": b"onnx"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, files):
    with local_hub(tmp_path, monkeypatch, dict(files)) as server:
        yield server


@pytest.fixture
def ringmill(command):
    def run(*arguments, status=0):
        done = command("ringmill", *arguments)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def listed(ringmill):
    """Each model's other columns, by name."""
    return dict(line.split("  ", 1) for line in ringmill("list").splitlines()[1:])


def on_disk():
    return sum(path.stat().st_size for path in Path(constants.HF_HUB_CACHE).glob("models*/blobs/*"))


def test_what_was_pulled_is_listed_by_names_that_need_no_network(ringmill, hub, files):
    assert "holds no model" in ringmill("list")
    size = format_size(len(files["m-Q8_0.gguf"]))
    assert f"{Q8}: {size}, {size} downloaded" in ringmill("pull", REPO, Q8, Q4)
    assert set(files) - set(hub.sent) == {"onnx/model.onnx"}
    assert "up to date" in ringmill("pull", Q8)
    hub.requests.clear()
    rows = listed(ringmill)
    assert [*rows] == [REPO, Q4, Q8] and size in rows[Q8] and "unfinished" not in str(rows)
    assert all(resolve(name).exists() for name in rows) and not hub.requests


def test_serving_is_a_use_and_listing_is_not(ringmill):
    ringmill("pull", Q8, Q4)
    for path in Path(constants.HF_HUB_CACHE).rglob("*"):
        os.utime(path, (1e9, 1e9))
    listed(ringmill)
    resolve(Q8)
    assert [name for name, rest in listed(ringmill).items() if "2001-" in rest] == [Q4]


@pytest.mark.parametrize(("model", "last"), [(REPO, "model.safetensors"), (Q4, "m-Q4_0-00002-of-00002.gguf")])
def test_an_unfinished_download_is_shown_and_removed(ringmill, hub, model, last):
    hub.failures[last] = 403, ""
    assert "403" in ringmill("pull", model, status=1)
    assert "unfinished" in listed(ringmill)[model]
    ringmill("rm", model)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).repos


def test_a_killed_download_is_removed_and_a_running_one_is_not(ringmill):
    ringmill("pull", Q8)
    [repo] = scan_cache_dir(constants.HF_HUB_CACHE).repos
    (fragment := repo.repo_path / "blobs/abc.1234.incomplete").write_bytes(bytes(2048))
    with FileLock(repo.repo_path.parent / ".locks" / repo.repo_path.name / "abc.lock"):
        assert "downloading" in listed(ringmill)[REPO]
        assert "is being downloaded" in ringmill("rm", REPO, status=1)
    assert "unfinished" in listed(ringmill)[REPO]
    assert "freed 2.0 KiB" in ringmill("rm", REPO)
    assert not fragment.exists() and [*listed(ringmill)] == [Q8]


def test_rm_takes_one_model_and_says_what_it_freed(ringmill):
    ringmill("pull", REPO, Q8, Q4)
    for model, left in (Q4.lower(), [REPO, Q8]), (REPO, [Q8]), (Q8, []):
        before, said = on_disk(), ringmill("rm", model)
        assert f"freed {format_size(before - on_disk())}\n" in said
        assert [*listed(ringmill)] == left and not scan_cache_dir(constants.HF_HUB_CACHE).warnings
        assert "is not in the hub's cache" in ringmill("rm", model, status=1)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).repos


def test_pull_updates_and_rm_keeps_what_another_revision_has(ringmill, hub, files):
    ringmill("pull", REPO)
    hub.history[COMMIT], hub.commit = hub.files, "beef" * 10
    hub.files = files | {"config.json": files["config.json"] + b" "}
    assert f"ringmill rm {REPO} --revision {COMMIT}" in ringmill("pull", REPO)
    assert [*listed(ringmill)] == [REPO, f"{REPO} --revision {COMMIT}"]
    assert f"freed {format_size(len(files['config.json']))}" in ringmill("rm", REPO, "--revision", COMMIT)
    hub.requests.clear()
    assert (resolve(REPO) / "model.safetensors").read_bytes() == files["model.safetensors"] and not hub.requests
    assert [*listed(ringmill)] == [REPO]


def test_pull_without_a_network_says_that_the_copy_stays(ringmill, monkeypatch):
    ringmill("pull", Q8)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "can still be served" in ringmill("pull", Q8, status=1)


def test_what_cannot_be_served_is_not_listed(ringmill, hub):
    hub.files["config.json"] = '{"model_type": "gpt2"}'
    for name in "config.json", "tokenizer.json", "model.safetensors":
        hf_hub_download(REPO, name)
    assert "holds no model" in ringmill("list")


def test_rm_never_touches_local_files(ringmill, files, tmp_path):
    link = resolve(Q8)
    (own := tmp_path / "own.gguf").write_bytes(files[link.name])
    link.unlink()
    link.symlink_to(own)
    for local in own, tmp_path:
        assert "is a folder or a file here" in ringmill("rm", local, status=1)
    assert "freed 0.0 KiB" in ringmill("rm", Q8)
    assert own.exists()


def test_rm_clears_the_models_own_packed_weights(ringmill, tmp_path):
    for model in Q8, Q4:
        Engine(model, cache=tmp_path / "packed", threads=1, kv_memory="1MiB").close()
    assert "of packed weights" in ringmill("rm", Q8, "--cache", tmp_path / "packed")
    assert [each.about["model"] for each in stored_models(tmp_path / "packed")] == [Q4]
