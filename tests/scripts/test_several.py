"""`serve` and `run-batch` with several models."""

import json
import os
import shutil
import signal
import subprocess
import sys

import httpx
import pytest

from ringmill.serve.registry.registry import Registry
from support.batches import lasting, line, rows_of
from support.encoders import tiny_encoder

# A server whose loads never end.
SLOW_LOADS = """
import threading, time
from ringmill.scripts import cli
from ringmill.serve.registry.registry import Registry

def load(*_):
    print("loading", flush=True)
    threading.Thread(target=time.sleep, args=[60], daemon=False).start()
    time.sleep(60)

start = Registry.start
Registry._load, Registry.start = load, lambda self, progress: start(self, preload=False)
cli.main()
"""


@pytest.fixture
def config(tiny, tmp_path):
    tables = f'[one]\nmodel = "{tiny()}"\nserved-model-name = "uno"\n[two]\nmodel = "{tiny("mixtral")}"\n'
    (path := tmp_path / "models.toml").write_text(f'port = 0\nthreads = 1\nkv-memory = "4MiB"\n{tables}')
    return path


@pytest.mark.parametrize(("flags", "way_out"), [(["b"], "serve only"), (["--idle-seconds", 0], "leave out --idle")])
def test_a_profile_needs_one_model_that_stays(command, tmp_path, flags, way_out):
    said = command("ringmill", "serve", tmp_path, *flags, "--profile", tmp_path / "dump").stderr
    assert "--profile" in said and way_out in said


@pytest.mark.full
def test_the_summary_and_a_shutdown_during_a_load(config):
    config.write_text(config.read_text() + '[gone]\nmodel = "gone"')
    arguments = [sys.executable, "-c", SLOW_LOADS, "serve", "--config", config, "--memory", "1GiB", "--drain-seconds=0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            memory, one, two, gone, serving = (process.stdout.readline() for _ in range(5))
            assert memory == "memory   1.0 GiB for all models\n" and gone.startswith("model    gone cannot be loaded")
            assert one.startswith("model    one (also uno): chat, generate") and two.endswith("loads when asked for\n")
            with pytest.raises(httpx.ReadTimeout):
                httpx.post(f"{serving.split()[1]}/v1/completions", json={"prompt": "a"}, timeout=0.5, trust_env=False)
            assert any(said == "loading\n" for said in process.stdout)
            process.send_signal(signal.SIGTERM)
            assert process.wait(15) == 0
        finally:
            process.kill()


def test_a_batch_loads_each_model_once_and_answers_as_each_does_alone(command, tiny, config, tmp_path, monkeypatch):
    def run(output, lines, *flags):
        (tmp_path / "in").write_text("\n".join(lines))
        return command("ringmill", "run-batch", *flags, "-i", tmp_path / "in", "-o", tmp_path / output)

    def answers(output):
        rows = rows_of(tmp_path / output)
        return {row["custom_id"]: lasting(row["response"]["body"].get("choices")) for row in rows}

    loaded, note = [], Registry._loaded
    monkeypatch.setattr(Registry, "_loaded", lambda *given: (loaded.append(given[1].name), note(*given))[1])
    models = ["two", None, "uno", "two", "three", "one", ["two"], "two"]
    lines = [line(str(n), "/v1/completions", model=m, prompt=f"{n}" * 99, max_tokens=4) for n, m in enumerate(models)]
    assert run("out", lines[:1], "--config", config).returncode == 0 and loaded == ["two"]
    done = run("out", lines, "--config", config)
    assert done.returncode == 0 and "1 of 8 rows are in" in done.stderr and loaded == ["two", "one", "two"]
    rows = [json.loads(text) for text in (tmp_path / "out").read_text().splitlines()]
    assert [row["response"]["body"].get("model") for row in rows] == ["two", None, None, *["one"] * 3, "two", "two"]
    run("one", lines, tiny(), "--served-model-name", "one", "--served-model-name", "uno")
    run("two", lines, tiny("mixtral"), "--served-model-name", "two")
    assert answers("out") == {id: answers("two" if models[int(id)] == "two" else "one")[id] for id in "01234567"}
    config.write_text(config.read_text() + 'weights = "q8"')
    assert "is not this job's output" in run("out", lines, "--config", config).stderr


def test_a_batch_reranks(command, tmp_path):
    body = {"query": "a", "documents": ["b", "c"]}
    (tmp_path / "in").write_text("\n".join([line("whole", "/v1/rerank", **body), json.dumps(body)]))
    model = tiny_encoder(tmp_path / "model", head=True)
    assert command("ringmill", "run-batch", model, "-i", tmp_path / "in", "-o", tmp_path / "out").returncode == 0
    whole, bare = (row["response"]["body"]["results"] for row in rows_of(tmp_path / "out"))
    assert whole == bare and len(whole) == 2


def test_a_broken_model_stops_a_job_before_any_row_names_its_files(command, config, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "three")
    os.truncate(folder / "model.safetensors", 1000)
    config.write_text(config.read_text() + "[three]")
    lines = [line(model, "/v1/completions", model=model, prompt="a", max_tokens=1) for model in ("one", "three")]
    (tmp_path / "in").write_text("\n".join(lines))
    job = "ringmill", "run-batch", "--config", config, "-i", tmp_path / "in", "-o", tmp_path / "out"
    assert "three cannot be loaded" in command(*job).stderr and not rows_of(tmp_path / "out")
    shutil.copy(tiny() / "model.safetensors", folder)
    assert command(*job).returncode == 0 and len(rows_of(tmp_path / "out")) == 2


def test_a_flag_that_a_model_cannot_take_is_refused_by_its_line(command, config):
    config.write_text(config.read_text() + "max-context = 9999")
    assert (
        "models.toml, line 9: two cannot be loaded: max_context"
        in command("ringmill", "serve", "--config", config).stderr
    )
