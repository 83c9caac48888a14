"""What a model's folder and the flags that name it decide."""

import json
import shutil

import pytest

from ringmill.device import RingmillError
from ringmill.serve import Engine
from support.models import random_tokens
from support.server import HELLO

PROMPT = random_tokens(10)


@pytest.fixture
def recommending(tiny, tmp_path):
    def folder(**values):
        shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(values))
        return tmp_path

    return folder


def tokens(model, **sampling):
    with Engine(model) as engine:
        return engine.generate(PROMPT, seed=3, ignore_eos=True, **sampling)[0].token_ids


@pytest.mark.parametrize(
    "values", [{"temperature": 0.2}, {"top_p": 0.3}, {"top_k": 2}, {"min_p": 0.5}, {"repetition_penalty": 0.2}], ids=str
)
def test_recommended_values_apply_unless_the_request_has_its_own(tiny, recommending, values):
    folder, plain = recommending(do_sample=True, **values), tokens(tiny(), max_tokens=30)
    assert tokens(folder, max_tokens=30) == tokens(tiny(), max_tokens=30, **values) != plain
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert tokens(folder, max_tokens=30, **neutral) == plain


def test_do_sample_false_is_greedy(tiny, recommending):
    folder = recommending(do_sample=False, temperature=0.9, top_k=50.0, max_new_tokens=12.0)
    assert tokens(folder) == tokens(tiny(), temperature=0, max_tokens=12)


def test_a_recommended_length_gives_way(recommending):
    assert len(tokens(recommending(max_new_tokens=10**6))) == 512 - len(PROMPT)
    assert len(tokens(recommending(max_new_tokens=3), min_tokens=5)) == 5
    assert len(tokens(recommending(max_new_tokens=3), max_tokens=7)) == 7


@pytest.mark.parametrize(
    "values", [{"temperature": "hot"}, {"top_p": 7}, {"max_new_tokens": 0}, {"do_sample": "false"}], ids=str
)
def test_a_bad_recommendation_names_its_file_and_key(recommending, values):
    with pytest.raises(RingmillError, match=rf"generation_config\.json: {next(iter(values))} is .*must be"):
        Engine(recommending(**values))


def test_a_chat_template_from_a_file_or_inline(tiny, tmp_path):
    source = "{{ messages[0].content }}!"
    (tmp_path / "own.jinja").write_text(source, "utf-8-sig")
    for given in (tmp_path / "own.jinja", source):
        with Engine(tiny(), chat_template=given) as engine:
            assert engine.chat_prompt(HELLO) == engine.model.tokenizer.encode("Hello!", special=False)


@pytest.mark.parametrize(
    ("given", "mention"),
    [("no-such.jinja", "no-such.jinja"), ("{% if %}", "line 1"), ('{"a": "{{ x }}"}', "JSON"), ("", "empty")],
)
def test_a_bad_chat_template_stops_the_start(tiny, given, mention):
    with pytest.raises(RingmillError, match=rf"{mention}.*--chat-template"):
        Engine(tiny(), chat_template=given)


def test_a_folder_has_no_revision(tiny):
    with pytest.raises(RingmillError, match="no revision 'v2'"):
        Engine(tiny(), revision="v2")
