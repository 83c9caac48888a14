"""The real Codex and Claude Code finish a tool loop. The model is scripted, and the tools that it calls are theirs."""

import base64
import time

import pytest

from support.coding_agents import claude_code, codex
from support.scripted import call, scripted, write_chatty
from support.server import each_step, serving
from support.templates import THINKER, THINKER_MARKS

pytestmark = pytest.mark.full

KNOWN_TO_CODEX = "gpt-5.5"  # for which it offers a custom tool, and a search for the other tools
PNG = "iVBORw0KGgoAAAANSUhEUgAAABAAAAAQAQAAAAA3iMLMAAAADElEQVR42mNgIA0AAAAwAAEodEl9AAAAAElFTkSuQmCC"
FACT, ANSWER = "The heron is grey.", "All done."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A token is a byte, so prompts have 40,000 of them. A narrow window makes that quick."""
    shape = {"model_type": "mistral", "sliding_window": 32, "num_hidden_layers": 1, "context": 1 << 17}
    model = write_chatty(tmp_path_factory.mktemp("agent"), THINKER, THINKER_MARKS, **shape)
    with serving(model, names=["tiny", KNOWN_TO_CODEX], speculate=0, kv_memory="64MiB") as client:
        client.model = "tiny"
        yield client


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "fact.txt").write_text(FACT)
    (folder / "heron.png").write_bytes(base64.b64decode(PNG))
    return folder


def calling(*calls):
    """Thinks and makes the next call, until the prompt has a result for each."""
    return lambda prompt: "<think>\nHm.\n</think>\n\n" + [*calls, ANSWER][prompt.count("<|im_start|>tool")]


def results(script):
    return [turn.partition("<|im_end|>")[0] for turn in script.prompts[-1].split("<|im_start|>tool")[1:]]


def test_codex(server, work):
    calls = call("exec_command", cmd="cat fact.txt"), call("goals.get_goal"), call("view_image", path="heron.png")
    with scripted(server, calling(*calls)) as script:
        *_, last, end = codex(server, work.parent, "Look around.")
    read, goal, picture = results(script)
    assert FACT in read and '"goal":null' in goal and "an image" in picture
    assert last["item"]["text"] == ANSWER and script.prompts[-1].count("Hm.") == 3
    assert end["usage"]["cached_input_tokens"] > 0.7 * end["usage"]["input_tokens"]


def test_codex_patches_a_file_and_searches_for_a_tool(server, work, monkeypatch):
    monkeypatch.setattr(server, "model", KNOWN_TO_CODEX)
    patch = '*** Begin Patch\n*** Add File: new.txt\n+say "é\\"\n*** End Patch\n'
    calls = call("apply_patch", input=patch), call("tool_search", query="goal"), call("goals.get_goal")
    with scripted(server, calling(*calls)) as script:
        *_, last, _ = codex(server, work.parent, "Write a file.", "--sandbox", "workspace-write")
    assert (work / "new.txt").read_text() == 'say "é\\"\n' and '"goal":null' in results(script)[2]
    assert last["item"]["text"] == ANSWER and script.constrained and not script.refused


def test_codex_waits_for_a_slow_prompt(server, work, monkeypatch):
    monkeypatch.setattr("ringmill.serve.http.transport.KEEP_ALIVE_SECONDS", 0.1)
    delays = iter([4])
    with scripted(server, ANSWER), each_step(server, lambda: time.sleep(next(delays, 0))):
        *_, last, _ = codex(server, work.parent, "Hello", provider="stream_idle_timeout_ms = 2000")
    assert last["item"]["text"] == ANSWER


def test_claude_code(server, work):
    calls = [call("Read", file_path=str(work / name)) for name in ("fact.txt", "heron.png")]
    calls.append(call("Write", file_path=str(work / "new.txt"), content="Seen."))
    with scripted(server, calling(*calls)) as script:
        *_, end = claude_code(server, work.parent, "Look around.", "--permission-mode", "acceptEdits")
    read, picture, _ = results(script)
    assert FACT in read and "an image" in picture and (work / "new.txt").read_text() == "Seen."
    assert end["result"] == ANSWER and script.prompts[-1].count("Hm.") == 3
    assert end["usage"]["cache_read_input_tokens"] > 2 * end["usage"]["input_tokens"]


@pytest.mark.long
def test_claude_code_waits_for_a_slow_prompt(server, work):
    """It gives up after 600 s of pings."""
    delays = iter([660])
    with scripted(server, ANSWER), each_step(server, lambda: time.sleep(next(delays, 0))):
        *_, end = claude_code(server, work.parent, "Hello", timeout=720)
    assert end["result"] == ANSWER
