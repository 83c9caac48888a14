import fcntl
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ringmill.serve import Engine
from support.batches import lasting, line, rows_of
from support.models import TINY_PAGE_BYTES, wait_until
from support.server import serving

HELLO = [{"role": "user", "content": "Grüß dich"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 5, "seed": 1, "n": 2, "guided_regex": "[a-z]+"},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 5, "seed": 1, "logprobs": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 5, "seed": 1, "store": False},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5, "seed": 1},
    "/v1/embeddings": {"input": ["a", "b"]},
}


@pytest.fixture
def run(command, tiny, tmp_path):
    def run(text, *flags, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(text if isinstance(text, bytes) else "\n".join(text).encode())
        return command("ringmill", "run-batch", tiny(), "-i", tmp_path / "in.jsonl", "-o", tmp_path / output, *flags)

    return run


def test_each_route_answers_as_the_server_does(run, tiny, tmp_path):
    done = run([line(url, url, **body, stream=True) for url, body in BODIES.items()])
    assert done.returncode == 0 and "5 rows in" in done.stderr and "time: device" in done.stderr
    rows = rows_of(tmp_path / "out.jsonl")
    assert [(row["custom_id"], row["error"], row["response"]["status_code"]) for row in rows] == [
        (url, None, 200) for url in BODIES
    ]
    with serving(tiny()) as server:
        expected = [server.post(url, **body).json() for url, body in BODIES.items()]
    assert [lasting(row["response"]["body"]) for row in rows] == lasting(expected)


def test_bare_bodies_are_answered_as_whole_lines_are(run, tmp_path):
    anthropic = {"messages": HELLO, "system": "Be brief.", "max_tokens": 5}
    cases = [*(case for case in BODIES.items() if case[0] != "/v1/messages"), ("/v1/messages", anthropic)]
    cases += [("/v1/chat/completions", {"messages": HELLO, "max_tokens": 9})]  # its seed comes from its id
    run(["", *(line(str(number), url, **body) for number, (url, body) in enumerate(cases, 2))], output="whole")
    assert run(["", *(json.dumps(body) for _, body in cases)]).returncode == 0
    bare, whole = (
        [(row["custom_id"], row["error"], lasting(row["response"])) for row in rows_of(tmp_path / name)]
        for name in ("out.jsonl", "whole")
    )
    assert bare == whole and [row[:2] for row in bare] == [(id, None) for id in "234567"]


def test_a_bare_body_whose_route_is_unclear(run, tmp_path):
    run(map(json.dumps, [{"input": "Hi"}, {"input": "Hi", "url": "/v1/embeddings", "custom_id": 7}, {"text": "Hi"}]))
    unclear, told, neither = rows_of(tmp_path / "out.jsonl")
    assert "/v1/embeddings or /v1/responses" in unclear["error"]["message"] and unclear["custom_id"] == "1"
    assert (told["custom_id"], told["response"]["body"]["data"][0]["object"]) == (7, "embedding")
    assert "needs messages" in neither["error"]["message"]


def test_bad_lines_get_error_rows_and_the_rest_go_on(run, tmp_path):
    cases = [
        (line("a"), None),
        ("{", "not valid JSON"),
        ("[1]", "not a JSON object"),
        ("[" * 9999, "nests deeper"),
        (line(None), "needs a custom_id"),
        (line("a"), "custom_id 'a' is also in line 1"),
        (line("b", "/v1/images"), "/v1/embeddings"),
        (line("c").replace("POST", "GET"), "must be POST"),
        (line("d", prompt="Hi", max_tokens="9"), "max_tokens"),
        (line("e", prompt="word " * 999), "maximum context length"),
        (line("f", prompt="Hi", model="gpt-4o"), "--served-model-name"),
        (line("g", prompt="Hi", guided_regex="("), "regex"),
        (line("h", prompt="Hi", temperature=float("nan")), "temperature"),
        (line("\N{LINE SEPARATOR}"), None),
    ]
    latin = line("i", prompt="ü").encode("latin-1")
    done = run("\n".join(text for text, _ in cases).encode() + b"\n" + latin)
    assert done.returncode == 0 and "13 of 15 rows are errors" in done.stderr
    problems = [*(problem for _, problem in cases), "not UTF-8"]
    for number, (row, problem) in enumerate(zip(rows_of(tmp_path / "out.jsonl"), problems, strict=True), 1):
        if problem:
            assert row["error"]["message"].startswith(f"line {number}: ") and problem in row["error"]["message"]
        else:
            assert (row["error"], row["response"]["status_code"]) == (None, 200)


def test_a_file_as_windows_saves_it(run, tmp_path):
    lines = [line(id, "/v1/chat/completions", messages=HELLO, max_tokens=9, ignore_eos=True) for id in "ab"]
    run(lines, output="clean")
    run(b"\xef\xbb\xbf" + "\r\n \r\n".join([*lines, ""]).encode(), output="saved")
    clean, saved = ([lasting(row["response"]) for row in rows_of(tmp_path / name)] for name in ("clean", "saved"))
    assert clean == saved and clean[0] != clean[1]  # each line has a seed of its own
    assert [row["line"] for row in rows_of(tmp_path / "saved")] == [1, 3]
    for text, words in (("\n".join(lines).encode("utf-16"), "not UTF-8"), (b"", "no requests"), (b"a,b\n", "line 1")):
        assert words in run(text, output="none").stderr and not (tmp_path / "none").exists()


def test_shared_prefixes_run_together(run, tmp_path):
    prompts = [f"{'shared ' * 12}{f'document {number % 6} ' * 12}{number}" for number in range(24)]
    lines = [line(str(number), prompt=prompt, max_tokens=1) for number, prompt in enumerate(prompts)]
    run(lines, "--kv-memory", 9 * TINY_PAGE_BYTES, "--max-users", 1)
    usages = [row["response"]["body"]["usage"] for row in rows_of(tmp_path / "out.jsonl")]
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] >= 192 for usage in usages) == 24 - 6


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_job_ends_with_the_same_rows(run, tiny, tmp_path, number):
    lines = [line(f"id {n}", prompt=f"Hello {n}", max_tokens=40, ignore_eos=True) for n in range(150)]
    run(lines := [*lines, "bad"], output="whole")
    out, ringmill = tmp_path / "out.jsonl", Path(sys.executable).with_name("ringmill")
    arguments = [ringmill, "run-batch", tiny(), "-i", tmp_path / "in.jsonl", "-o", out, "--max-users", "1"]
    with subprocess.Popen(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 3)
        process.send_signal(number)
    kept = out.read_bytes()
    assert process.returncode in (-signal.SIGKILL, 130) and kept.count(b"\n") < len(lines)
    out.write_bytes(kept + kept[:60])  # a row that the kill cut short
    assert "already" in run(lines).stderr and out.read_bytes().startswith(kept)
    assert lasting(rows_of(out)) == lasting(rows_of(tmp_path / "whole"))


def test_another_jobs_output_is_never_touched(run, tmp_path, monkeypatch):
    run([line("a")])
    (tmp_path / "notes").write_text("mine")
    before = {name: (tmp_path / name).read_bytes() for name in ("out.jsonl", "notes")}
    monkeypatch.setattr(Engine, "__init__", None)  # none of these loads the model
    assert "1 of 1 rows" in run([line("a")], "--threads", 1).stderr
    for done in (run([line("b")]), run([line("a")], "--weights", "q8"), run([line("a")], output="notes")):
        assert done.returncode == 1 and "not this job's output" in done.stderr
    assert run([line("a")], output="in.jsonl").returncode == 1 and (tmp_path / "in.jsonl").read_text() == line("a")
    with (tmp_path / "out.jsonl").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run" in run([line("a")]).stderr
    assert before == {name: (tmp_path / name).read_bytes() for name in before}


def test_an_output_that_was_edited(run, tmp_path):
    lines, out = [line(id) for id in "abc"], tmp_path / "out.jsonl"
    run(lines)
    whole = rows_of(out)
    out.write_text("\r\n".join(map(json.dumps, whole[1:])), "utf-8-sig")
    assert run(lines).returncode == 0
    out.write_text(out.read_text("utf-8-sig"))
    assert lasting(rows_of(out)) == lasting(whole)
    out.write_text("x" + out.read_text())
    assert "line 1 of" in run(lines).stderr


def test_a_template_is_known_by_its_text(run, tmp_path):
    for name, text in {"a": "{{ messages }}", "b": "{{ messages }}"}.items():
        (tmp_path / name).write_text(text)
        assert run([line("a")], "--chat-template", tmp_path / name).returncode == 0
    (tmp_path / "b").write_text("other")
    assert "not this job's" in run([line("a")], "--chat-template", tmp_path / "b").stderr
