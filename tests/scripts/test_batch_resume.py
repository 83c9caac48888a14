"""Which rows of an earlier run stand, and which outputs belong to another job."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from ringmill.serve import Engine
from ringmill.serve.batch.job import Job
from ringmill.serve.errors import EngineError
from ringmill.serve.loading.settings import Settings
from support.batches import lasting, line, rows_of
from support.disk import rewrite_in_place

RELEASED = Path(__file__).with_name("batch_f31edaa")  # that release wrote out.jsonl, with these flags
RELEASED_FLAGS = "--weights", "q8", "--served-model-name", "small", "--chat-template", "{{ messages[0].content }}"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(command, model, out, tmp_path):
    def run(lines, *flags, model=model):
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        return command("ringmill", "run-batch", model, "-i", tmp_path / "in.jsonl", "-o", out, *flags)

    return run


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


CHANGES = {
    "weights": lambda model: rewrite_in_place(model / "model.safetensors"),
    "config": lambda model: edit(model / "config.json", rms_norm_eps=0.1),
    "defaults": lambda model: edit(model / "generation_config.json", temperature=0.1),
    "no defaults": lambda model: (model / "generation_config.json").unlink(),
    "tokenizer": lambda model: edit(model / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "special tokens": lambda model: edit(model / "tokenizer_config.json", eos_token="<|endoftext|>"),
    "template": lambda model: (model / "chat_template.jinja").write_text("{{ messages }}"),
    "template in JSON": lambda model: (model / "chat_template.json").write_text('{"chat_template": "{{ 1 }}"}'),
    "pooling": lambda model: (model / "modules.json").write_text("[]"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_another_job(run, model, out, change):
    run([line("a")])
    before = out.read_bytes()
    CHANGES[change](model)
    done = run([line("a"), line("b")])
    assert (done.returncode, out.read_bytes()) == (1, before) and "the model's files" in done.stderr


def test_a_model_that_has_moved_is_the_same_job(run, model, out):
    run([line("a")])
    moved = shutil.copytree(model, model.with_name("moved"), copy_function=shutil.copy)
    (moved / "README.md").write_text("news")
    done = run([line("a"), line("b")], "--threads", 1, "--max-users", 2, "--speculate", 0, model=moved)
    assert done.returncode == 0 and "1 of 2 rows" in done.stderr and len(rows_of(out)) == 2


def test_a_model_that_changes_as_it_loads(run, model, out, monkeypatch):
    def open_another(**settings):
        rewrite_in_place(model / "model.safetensors")
        return Engine(**settings)

    monkeypatch.setattr("ringmill.serve.registry.registry.Engine", open_another)
    assert "changed as it loaded" in run([line("a")]).stderr and out.read_text() == ""


def test_each_file_and_setting_is_part_of_a_jobs_id(tmp_path):
    index = json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}})
    files = {"model/model.safetensors.index.json": index}
    names = ["model/a.safetensors", "model/b.safetensors", "model/config.json", "model/tokenizer.model"]
    names += ["model/1_Pooling/config.json", "model/additional_chat_templates/tool_use.jinja"]
    names += ["lora/adapter_config.json", "lora/adapter_model.safetensors", "template"]
    names += [f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
    for name, text in (files | {name: name for name in names}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def ids(**changes):
        settings = {"lora": {"a": tmp_path / "lora"}, "chat_template": tmp_path / "template"} | changes
        return tuple(Job(Settings(tmp_path / model, **settings)).id for model in ("model", names[-2]))

    assert ids() == ("7d68048f44293d6b", "036ea0884213c3bb")  # if these change, no results file that users have resumes
    seen = [ids(), ids(weights="q8"), ids(kv_cache="q8"), ids(max_context=64), ids(lora={"b": tmp_path / "lora"})]
    for name in names:
        (tmp_path / name).write_text("other")
        seen.append(ids())
    assert len(set(seen)) == len(seen)


def test_only_appended_lines_are_answered(run, out):
    run([line("a"), line("b")])
    before = out.read_bytes()
    done = run([line("a"), line("b"), "", line("c"), line("a")])
    assert done.returncode == 0 and "2 rows in" in done.stderr and out.read_bytes().startswith(before)
    rows = [(row["line"], row["custom_id"], row["error"] and row["error"]["code"]) for row in rows_of(out)]
    assert rows == [(1, "a", None), (2, "b", None), (4, "c", None), (5, "a", "duplicate_custom_id")]


@pytest.mark.parametrize("lines", [[line("a"), line("b", prompt="Other")], [line("a")], [line("a"), "", line("b")]])
def test_an_answered_line_may_not_change(run, out, lines):
    run([line("a"), line("b")])
    before = out.read_bytes()
    done = run(lines)
    assert (done.returncode, out.read_bytes()) == (1, before) and "line 2 of the input" in done.stderr


def test_a_bad_line_that_was_mended_is_answered(run, out):
    assert run([line("a", prompt=7.5), line("b")[:20]]).returncode == 4
    assert run([line("a", prompt=7.5), line("b")[:20]]).returncode == 4  # with nothing left to do, too
    assert run([line("a"), line("b")]).returncode == 0
    assert [(row["custom_id"], row["error"]) for row in rows_of(out)] == [("a", None), ("b", None)]


@pytest.mark.parametrize("fault", [EngineError("no memory"), KeyError("a bug")])
def test_a_line_that_failed_with_a_500_is_tried_again(run, out, monkeypatch, fault):
    lines = [line("a"), line("b", prompt="Unlucky", max_tokens=3), line("c", prompt=7.5)]
    assert run(lines).returncode == 0
    whole, prepare = rows_of(out), Engine.prepare
    out.unlink()
    out.symlink_to(target := out.with_name("target"))

    def unlucky(self, prompts, *others, **keywords):
        if prompts == ["Unlucky"]:
            raise fault
        return prepare(self, prompts, *others, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "prepare", unlucky)
        for _ in range(2):
            assert run(lines).returncode == 3
            assert [row["response"]["status_code"] for row in rows_of(out)] == [200, 500, 400]
    target.chmod(0o640)
    before = rows_of(out)
    assert run(lines).returncode == 0 and lasting(rows_of(out)) == lasting(whole)
    assert rows_of(out)[::2] == before[::2]
    assert out.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(out.parent)) == ["in.jsonl", "model", "out.jsonl", "target"]


def test_a_file_that_f31edaa_began(run, model, out, tmp_path, monkeypatch):
    repo = tmp_path / "hub" / "models--owner--tiny"
    snapshot = shutil.copytree(model, repo / "snapshots" / ("0" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    lines, written = ((RELEASED / name).read_text().splitlines(keepends=True) for name in ("in.jsonl", "out.jsonl"))
    lines = [text.strip() for text in lines]
    out.write_text(begun := "".join(written)[:-100])

    def resume(lines, *flags):
        return run(lines, *RELEASED_FLAGS, *flags, model="owner/tiny")

    for done in (resume(lines, "--kv-cache", "q8"), resume([*lines[:-1], line("other")])):
        assert "not this job's" in done.stderr and out.read_text() == begun
    lines.append(line("d"))
    assert resume(lines).returncode == 0
    assert out.read_text().startswith("".join(written[1:-1]))  # it took the first line for a bad one
    statuses = [(row["custom_id"], row["response"]["status_code"]) for row in rows_of(out)]
    assert statuses == [("1", 200), ("bad", 400), ("a", 200), ("b", 200), ("c", 200), ("d", 200)]
    assert "6 of 6 rows" in resume(lines).stderr
    rewrite_in_place(snapshot / "model.safetensors")
    assert "the model's files" in resume([*lines, line("e")]).stderr
