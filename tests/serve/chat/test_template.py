import copy
import json

import pytest
from transformers import AutoTokenizer

from ringmill.device.errors import RingmillError
from ringmill.serve.chat.messages import normalised
from ringmill.serve.chat.pictures import Album, PictureStyle
from ringmill.serve.chat.template import ChatTemplate
from ringmill.serve.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello world"}]
CHAT = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": " 世界 <b>"}, *HELLO]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "°C <now> & 'here'", "parameters": {}}}]
TURNS = """{{ bos_token }}
{%- for message in messages %}
    {% if 'tool_calls' in message %}
        {{- message.tool_calls[0].function.arguments | tojson }}
    {% endif %}
    {% if message.content is defined %}
[{{ message.role }}] {{ message.content + eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""


def rendered(folder, messages):
    template = template_in(folder)
    return template.render(normalised(messages, Album(PictureStyle(template, None), "")))


def template_in(folder, override=None):
    return ChatTemplate(folder, Tokenizer(folder), override)


def theirs(folder, messages, **options):
    options = {"tokenize": False, "add_generation_prompt": True, "return_dict": False} | options
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, **options)


def calling(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "9"}]


@pytest.mark.parametrize("name", ["smollm", "granite"])
@pytest.mark.parametrize("messages", [HELLO, CHAT], ids=["one turn", "several"])
@pytest.mark.parametrize(
    "options",
    [{}, {"add_generation_prompt": False}, {"tools": TOOLS}, {"documents": [{"text": "a"}], "controls": {"b": 1}}],
    ids=lambda options: ",".join(options),
)
def test_real_templates_match_transformers(load, name, messages, options):
    folder, tokenizer, oracle = load(name)
    text = ChatTemplate(folder, tokenizer).render(messages, **options)
    options = {"add_generation_prompt": True} | options
    assert text == oracle.apply_chat_template(messages, tokenize=False, **options)
    assert tokenizer.encode(text, special=False) == oracle.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("layout", ["string", "list", "dict", "files"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["chat", "tools"])
def test_each_layout_gives_the_same_ids_and_one_bos(make_folder, layout, tools):
    named = {"tool_use": TURNS + "{{ tools | tojson }}", "default": TURNS}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    stored = {"string": TURNS, "list": listed, "dict": named, "files": "stale"}[layout]
    folder = make_folder(chat_template=stored, bos_token={"__type": "AddedToken", "content": "<s>"})
    if layout == "files":
        (folder / "chat_template.jinja").write_text(TURNS)
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    template = template_in(folder)
    ids = Tokenizer(folder).encode(template.render(CHAT, tools=tools), special=False)
    assert ids == theirs(folder, CHAT, tools=tools, tokenize=True)
    assert ids.count(1) == 1
    assert (template.source, template.problem) == (TURNS, None)


def test_a_template_in_chat_template_json_is_used_if_the_tokenizer_has_none(make_folder):
    folder = make_folder()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TURNS}))
    assert template_in(folder).render(CHAT) == theirs(folder, CHAT, chat_template=TURNS)
    (folder / "chat_template.json").write_text('{"chat_template": ')
    assert "chat_template.json is not valid JSON" in template_in(folder).problem
    assert template_in(make_folder(chat_template="its own")).render(CHAT) == theirs(folder, CHAT) == "its own"


@pytest.mark.parametrize(
    "source",
    [
        "{{ strftime_now('%Y') }} {{ strftime_now is defined }}",
        "{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }}",
        "{{ tools | tojson(ensure_ascii=true, separators=(',', ':')) }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{% set x = 1 %}\n  {% generation %}\n{% set x = 2 %}{{ x }}\n  {% endgeneration %}\n{{ x }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ dict(n=ns.n) }}",
        "{{ documents is none }} {{ pad_token is defined }} {{ mood }} {{ eos_token }}",
    ],
)
def test_template_features_match_transformers(make_folder, source):
    folder = make_folder(chat_template=source)
    options = {"tools": TOOLS, "mood": "calm", "eos_token": "END"}
    assert template_in(folder).render(CHAT, **options) == theirs(folder, CHAT, **options)


def test_an_override_replaces_every_template(make_folder):
    folder = make_folder(chat_template={"default": "a", "tool_use": "b"})
    (folder / "mine.jinja").write_text("c")
    assert template_in(folder, folder / "mine.jinja").render(HELLO, tools=TOOLS) == "c"
    with pytest.raises(RingmillError, match=r"absent\.jinja cannot be read"):
        template_in(folder, folder / "absent.jinja")


@pytest.mark.parametrize("arguments", [{"city": "Zürich", "days": [1, 2]}, {}])
def test_tool_call_arguments_are_encoded_once(make_folder, arguments):
    folder = make_folder(chat_template=TURNS)
    messages = calling(json.dumps(arguments) if arguments else "")
    sent = copy.deepcopy(messages)
    text = rendered(folder, messages)
    assert text == theirs(folder, calling(arguments))
    assert json.dumps(arguments, ensure_ascii=False) in text
    assert messages == sent


def test_text_parts_are_joined_and_empty_fields_dropped(make_folder):
    folder = make_folder(chat_template=TURNS + "{{ tools is none }}")
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "world"}]
    text = rendered(folder, [{"role": "user", "content": parts, "tool_calls": []}])
    assert text == theirs(folder, [{"role": "user", "content": "Hello\nworld"}])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages is empty"),
        ([{"role": "user", "content": 3}], r"messages\[0\].content is 3"),
        (
            [{"role": "user", "content": [{"type": "image_url"}]}],
            "there is a picture, but this is a text model",
        ),
        ([{"role": "assistant", "tool_calls": 3}], r"messages\[0\].tool_calls is 3"),
        ([{"role": "assistant", "tool_calls": [{}]}], r"messages\[0\].tool_calls\[0\] is .*needs a function"),
    ],
)
def test_bad_messages_are_named(make_folder, messages, message):
    with pytest.raises(RingmillError, match=message):
        rendered(make_folder(chat_template=TURNS), messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template.*/v1/completions"),
        ([{"name": "rag", "template": "a"}], r"no chat template.*only \['rag'\]"),
        ([{"name": "default"}], "is not a template"),
        ("\n{% if %}", r"does not compile \(line 2"),
        ("{{ raise_exception('Roles must\\nalternate') }}", "rejects these messages: Roles must alternate"),
        ("{{ 1 // 0 }}", "ZeroDivisionError"),
        ("{{ messages[5].content }}", "UndefinedError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ ''.__class__ }}", "sandbox refused.*__class__"),
        ("{{ raise_exception.__globals__ }}", "sandbox refused.*__globals__"),
        ("{{ messages | attr('__class__') }}", "sandbox refused.*__class__"),
        ("{{ '{0.__class__}'.format(messages) }}", "sandbox refused.*__class__"),
        ("{{ messages.pop() }}", "sandbox refused.*pop"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
    ],
)
def test_a_bad_template_loads_and_fails_in_one_line_when_used(make_folder, source, message):
    template = template_in(make_folder(chat_template=source))
    with pytest.raises(RingmillError, match=message) as caught:
        template.render(HELLO)
    assert "\n" not in str(caught.value)


def test_a_template_cannot_plant_a_hook(make_folder):
    source = "{% macro hook() %}{{ 6 * 7 }}{% endmacro %}{{ namespace(__html__=hook) | escape }}"
    assert "42" not in template_in(make_folder(chat_template=source)).render(HELLO)
