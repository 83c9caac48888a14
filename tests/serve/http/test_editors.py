"""Fill in the middle over HTTP, with the bodies that editors' plugins send."""

import json

import pytest
from transformers import AutoTokenizer

from support.scripted import scripted, write_chatty
from support.server import refusal, serving
from support.tiny import CHAT_TEMPLATE

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"]
GAP = {"input_prefix": "def f():\n", "prompt": "    x", "input_suffix": "\nf()\n"}
EXTRA = [{"text": "import os\n" * 10, "time": [1, 2], "filename": "a.py"}]
PLUGIN = {"id_slot": 0, "input_extra": EXTRA, "cache_prompt": True, "stream": False, "t_max_prompt_ms": 500}
SUGGEST = PLUGIN | {"n_predict": 64, "stop": [], "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
WARM = PLUGIN | dict.fromkeys(GAP, "") | {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    with serving(write_chatty(tmp_path_factory.mktemp("coder"), CHAT_TEMPLATE, MARKS, False), speculate=0) as client:
        yield client


def infill(server, **fields):
    response = server.post("/infill", **GAP | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_both_routes_answer_the_prompt_that_transformers_tokenises(coder):
    text = "<|fim_prefix|>def f():\n    x<|fim_suffix|>\nf()\n<|fim_middle|>"
    fields = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    wanted = coder.complete(AutoTokenizer.from_pretrained(coder.model).encode(text), **fields).choices[0].text
    assert coder.complete("def f():\n    x", suffix="\nf()\n", **fields).choices[0].text == wanted
    assert infill(coder, **fields)["content"] == wanted
    stream = coder.post("/infill", **GAP, **fields, stream=True).text
    *parts, last = (json.loads(line.removeprefix("data: ")) for line in stream.split("\n\n")[:-1])
    assert "".join(part["content"] for part in parts) == wanted and not any(part["stop"] for part in parts)
    assert (last["stop"], last["stop_type"], last["tokens_predicted"]) == (True, "limit", 12)


@pytest.mark.parametrize(
    ("said", "fields", "content", "stop_type"),
    [
        ("a<|fim_pad|>b", {}, "a", "eos"),
        ("a<|file_sep|>b", {}, "a", "eos"),
        ("a;b", {"stop": [";"]}, "a", "word"),
        ("a\n    b\n\t\t\t\t\tc\n  d", {"n_indent": 4, "stop": ["d!"]}, "a\n    b\n\t\t\t\t\tc\n  ", "limit"),
        ("abc\nd", {"t_max_predict_ms": 0.001}, "abc", "limit"),
        ("abc\nd", {"t_max_predict_ms": 60_000}, "abc\nd", "eos"),
    ],
)
def test_where_a_suggestion_ends(coder, said, fields, content, stop_type):
    with scripted(coder, said):
        reply = infill(coder, **SUGGEST | fields)
    assert (reply["content"], reply["stop_type"]) == (content, stop_type)


def test_warming_and_typing_reuse_the_cache(coder):
    warmed = infill(coder, **WARM, cache_salt="typing")
    assert (warmed["content"], warmed["timings"]["cache_n"]) == ("", 0)
    fields = SUGGEST | {"input_prefix": "y = 1\n" * 20, "n_predict": 2, "cache_salt": "typing"}
    assert infill(coder, **fields)["timings"]["cache_n"] > warmed["tokens_evaluated"] - 20
    reply = coder.post(
        "/infill", **GAP | fields | {"prompt": "    xy"}, response_fields=["content", "timings/prompt_n", ""]
    )
    assert reply.json().keys() == {"content", "timings/prompt_n"} and reply.json()["timings/prompt_n"] < 32
    assert '"content":"' in reply.text  # llama.vim looks for exactly that


def test_too_much_code_is_cut_for_plugins_and_refused_for_completions(coder):
    assert infill(coder, input_extra=EXTRA * 500, n_predict=1)["truncated"]
    assert refusal(coder.post(prompt="a", suffix="x " * 5000))["code"] == "context_length_exceeded"


def test_refusals_name_the_field(coder, server):
    assert "cannot fill in the middle" in refusal(server.post("/infill", **GAP))["message"]
    for name, value in [
        *[("samplers", ["xtc"]), ("lora", [{"id": 0}]), ("n", 2), ("n_indent", -1), ("input_suffix", None)],
        *[("input_extra", [{}]), ("input_extra", [{"text": "\ud800"}]), ("input_prefix", "\ud800")],
    ]:
        assert refusal(coder.post("/infill", **GAP | {name: value}))["param"] == name
    for fields in {"prompt": [5]}, {"prompt": ["a", "b"]}, {"prompt": "a", "echo": True}:
        assert "suffix" in refusal(coder.post(**fields, suffix="b"))["message"]


@pytest.mark.long
def test_granite_reads_the_suffix_and_other_files_and_keeps_them_cached():
    prefix = "def mean(values):\n    total = sum(values)\n    "
    suffix = "\n    return total / how_many\n\n\n" + "".join(f"print(mean([{n}, 2, 3]))\n" for n in range(8))
    with serving("ibm-granite/granite-4.0-350m", kv_memory="64MiB", max_context=1024) as granite:
        [choice] = granite.complete(prefix, suffix=suffix, temperature=0, stop="\n").choices
        assert choice.text == "how_many = len(values)"
        typed = infill(granite, input_prefix=prefix, prompt="h", input_suffix=suffix, n_predict=1)
        assert typed["timings"]["prompt_n"] <= 18 < typed["timings"]["cache_n"]
        other = [{"filename": "shapes.py", "text": "def area_of_ring(outer, inner):\n    return outer - inner\n"}]
        gap = {"input_prefix": "", "prompt": "from shapes import", "input_suffix": "\n"}
        assert "area_of_ring" in infill(granite, **SUGGEST | gap | {"input_extra": other, "n_predict": 8})["content"]
