import json
import shutil

import pytest
from transformers import AutoTokenizer

from support.server import HELLO, events, refusal, serving

FIELDS = {"seed": 5, "max_completion_tokens": 40, "ignore_eos": True}


def test_chat_is_a_completion_of_the_template(server, tiny):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    ids = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    response = server.chat(messages, **FIELDS)
    assert (response.object, response.usage.prompt_tokens) == ("chat.completion", len(ids))
    assert response.choices[0].message.role == "assistant"
    assert response.choices[0].message.content == server.complete(ids, **FIELDS).choices[0].text
    other_spelling = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    assert server.chat(other_spelling, **FIELDS).choices == response.choices


def test_the_sdk_rebuilds_the_whole_answer_from_a_stream(server):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 3, **FIELDS}
    whole = server.chat(**fields)
    parts = [chunk.choices[0] for chunk in server.chat(stream=True, **fields)]
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [entry for part in own for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.delta.role for part in own] == ["assistant"] + [None] * 39
        assert [len(part.logprobs.content) for part in own] == [1] * 40  # so no event holds only a role


def test_logprobs_spell_the_answer_in_bytes(server):
    [choice] = server.chat(logprobs=True, top_logprobs=20, skip_special_tokens=False, **FIELDS).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
    for entry in entries:
        top = [candidate.logprob for candidate in entry.top_logprobs]
        assert len(top) == 20 and top == sorted(top, reverse=True) and entry.logprob <= top[0]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("include", [False, True])
def test_usage_and_timings_in_a_stream(server, include, continuous):
    options = {"include_usage": include, "continuous_usage_stats": continuous}
    response = server.post("/v1/chat/completions", messages=HELLO, stream=True, stream_options=options, **FIELDS)
    assert response.headers["content-type"] == "text/event-stream"
    chunks = events(response.text)
    counts = [chunk["usage"]["completion_tokens"] if chunk.get("usage") else None for chunk in chunks]
    assert counts == (list(range(1, 41)) if continuous else [None] * 40) + [40] * include
    assert [len(chunk["choices"]) for chunk in chunks] == [1] * 40 + [0] * include
    assert [chunk for chunk in chunks if "timings" in chunk] == chunks[-1:]
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_an_answer_may_fill_the_context(server):
    assert server.chat(ignore_eos=True).usage.total_tokens == 512


@pytest.mark.parametrize(
    ("template", "words"), [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")]
)
def test_a_template_that_cannot_chat_is_a_400(tiny, tmp_path, template, words):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with serving(folder) as server:
        assert words in refusal(server.post("/v1/chat/completions", messages=HELLO))["message"]
        assert server.complete(ignore_eos=True).usage.completion_tokens == 16
