"""Tool calls through the server. Where a test needs the model to say something, it puts the words in its mouth."""

import json

import jsonschema_rs
import pytest

from support import scripted
from support.server import HELLO, refusal, serving
from support.templates import GEMMA_MARKS, NUMBERED_MARKS, PAIR_MARKS
from support.tiny import CHAT_TEMPLATE, write_tiny

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
        "$defs": {"city": {"enum": ["Paris", "東京"]}},
    },
    "clock": None,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
ANSWER = {"type": "json_schema", "json_schema": {"schema": {"properties": {"name": {"type": "string"}}}}}
CALLS = [("weather", {"city": "Paris"}), ("clock", {})]
A, B = '{"name": "weather", "arguments": {"city": "Paris"}}', '{"name": "clock", "arguments": {}}'
LLAMA_A, LLAMA_B = (text.replace("arguments", "parameters") for text in (A, B))
HERMES = f"<tool_call>\n{A}\n</tool_call>", f"<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>"
XML_A = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
XML_B = "<tool_call>\n<function=clock>\n</function>\n</tool_call>"
NAMED_A, FUNCTION_A = '[TOOL_CALLS]weather[ARGS]{"city": "Paris"}', '<function=weather>{"city": "Paris"}</function>'
GLM_A = "<tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>"
GLM, GLM_MARKS = (GLM_A, GLM_A + "<tool_call>clock</tool_call>"), ["<tool_call>", "</tool_call>", *PAIR_MARKS]
GEMMA_A = '<|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>'
DEEPSEEK_MARKS = [
    f"<\uff5ctool▁{words}\uff5c>" for words in ("calls▁begin", "calls▁end", "call▁begin", "sep", "call▁end")
]


def sections(marks, *names):
    opener, closer, begin, middle, end = marks
    a, b = (f"{begin}{name}{middle}{json.dumps(call[1])}{end}" for name, call in zip(names, CALLS, strict=True))
    return opener + a + closer, opener + a + b + closer


SIGNS = {
    "deepseek_v31": f"['name'] + '{DEEPSEEK_MARKS[3]}'",
    "qwen3_coder": "<function= <parameter=",
    "phi4": "<|/tool|>",
    "generic": "",
    "functionary_3.2": ">>>all",
}  # where they are not the marks

# marks, whether they are special tokens (None: not tokens at all), one call, two calls
FAMILIES = {
    "llama3": (["<|python_tag|>"], True, f"<|python_tag|>{LLAMA_A}", f"<|python_tag|>{LLAMA_A}; {LLAMA_B}"),
    "mistral": (["[TOOL_CALLS]"], True, f"[TOOL_CALLS] [{A}]", f"[TOOL_CALLS] [{A}, {B}]"),
    "granite": (["<|tool_call|>"], True, f"<|tool_call|>[{A}]", f"<|tool_call|>[{A}, {B}]"),
    "hermes": (["<tool_call>", "</tool_call>"], False, *HERMES),
    "hermes, special": (["<tool_call>", "</tool_call>"], True, *HERMES),
    "hermes, plain text": (["<tool_call>", "</tool_call>"], None, *HERMES),
    "mistral, ordinary": (["[TOOL_CALLS]"], False, f"[TOOL_CALLS] [{A}]", f"[TOOL_CALLS] [{A}, {B}]"),
    "qwen3_coder": (["<tool_call>", "</tool_call>"], False, XML_A, f"{XML_A}\n{XML_B}"),
    "glm": (GLM_MARKS, False, *GLM),
    "glm, special": (GLM_MARKS, True, *GLM),
    "kimi_k2": (NUMBERED_MARKS, True, *sections(NUMBERED_MARKS, "functions.weather:0", "functions.clock:1")),
    "deepseek_v31": (DEEPSEEK_MARKS, False, *sections(DEEPSEEK_MARKS, "weather", "clock")),
    "gemma4": (GEMMA_MARKS, False, GEMMA_A, GEMMA_A + "<|tool_call>call:clock{}<tool_call|>"),
    "mistral3": (
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        True,
        NAMED_A,
        NAMED_A + "[TOOL_CALLS]clock[CALL_ID]abc123xyz[ARGS]{}",
    ),
    "phi4": (
        ["<|tool_call|>", "<|/tool_call|>"],
        True,
        *(f"<|tool_call|>[{each}]<|/tool_call|>" for each in (A, f"{A}, {B}")),
    ),
    "functionary": (["<function=", "</function>"], None, FUNCTION_A, FUNCTION_A + "<function=clock>{}</function>"),
    "functionary_3.2": ([">>>"], None, '>>>weather\n{"city": "Paris"}', '>>>weather\n{"city": "Paris"}>>>clock\n{}'),
    "firefunction": (["functools["], None, f"functools[{A}]", f"functools[{A}, {B}]"),
    "lfm2": (
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        True,
        *(f"<|tool_call_start|>[weather(city='Paris'){more}]<|tool_call_end|>" for more in ("", ", clock()")),
    ),
    "generic": (["<tool_call>"], None, *HERMES),
    "llama3, plain text": (["<|python_tag|>"], None, f"<|python_tag|>{LLAMA_A}", f"<|python_tag|>{LLAMA_A}; {LLAMA_B}"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    marks, special, one, two = FAMILIES[request.param]
    template = f"{CHAT_TEMPLATE}{{# {SIGNS.get(request.param, ' '.join(marks))} #}}"
    folder = scripted.write_chatty(tmp_path_factory.mktemp("family"), template, marks, special)
    with serving(folder, speculate=0) as server:
        server.opener, server.one, server.two = marks[0], one, two
        yield server


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with serving(write_tiny(tmp_path_factory.mktemp("plain"), max_position_embeddings=2048)) as server:
        yield server


def answers(server, messages=HELLO, tools=TOOLS, **fields):
    return [answer[1:] for answer in scripted.answers(server, messages, tools=tools, **fields)]


def saying(server, *texts, tools=TOOLS, **fields):
    answer = scripted.answer_when_saying(server, texts, HELLO, tools=tools, **fields)
    return answer and answer[1:]


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["loose", "strict"])
def test_auto(family, tools):
    assert saying(family, family.two, tools=tools) == (None, CALLS, "tool_calls")
    assert saying(family, f"Let me see. {family.one}", tools=tools) == ("Let me see.", CALLS[:1], "tool_calls")
    assert saying(family, "No [need] <now>.\n", tools=tools) == ("No [need] <now>.\n", [], "stop")


def test_only_strict_holds_auto_calls_to_their_schema(family):
    wrong = family.one.replace("Paris", "Rome")
    spelled_out = wrong[:3], wrong[3:]  # the mark in ordinary tokens
    assert saying(family, wrong)[1] == [("weather", {"city": "Rome"})]
    for texts in [wrong], ["So: " + wrong], spelled_out, [family.one.replace("weather", "climate")]:
        assert saying(family, *texts, tools=STRICT) is None


def test_strictness_is_per_tool(family):
    wrong = family.one.replace("Paris", "Rome")
    assert saying(family, wrong, tools=[TOOLS[0], STRICT[1]])[1] == [("weather", {"city": "Rome"})]


@pytest.mark.parametrize("family", ["hermes"], indirect=True)
def test_allowed_tools(family):
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    assert saying(family, family.one, tool_choice=some)[1] == CALLS[:1]
    assert saying(family, "No", tool_choice=some)[0] == "No"
    assert saying(family, family.two, tool_choice=some) is None
    some = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}
    tools = [{"type": "function", "name": name} for name in SCHEMAS]
    output = family.sdk.responses.create(model=family.model, input="Hi", tools=tools, tool_choice=some).output
    assert {item.name for item in output} == {"clock"}


@pytest.mark.parametrize("family", ["functionary_3.2"], indirect=True)
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["loose", "strict"])
def test_functionary_addresses_its_text_to_all(family, tools):
    assert saying(family, f">>>all\nSo{family.one}", tools=tools) == ("So", CALLS[:1], "tool_calls")
    assert saying(family, ">>>all\nSo", tools=tools) == ("So", [], "stop")


def test_auto_without_parallel_calls(family):
    assert saying(family, family.two, parallel_tool_calls=False)[1] == CALLS[:1]
    assert saying(family, family.one, parallel_tool_calls=False, tools=STRICT)[1] == CALLS[:1]
    assert saying(family, family.two, parallel_tool_calls=False, tools=STRICT) is None


def test_auto_with_a_response_format(family):
    assert saying(family, family.two, response_format=ANSWER) == (None, CALLS, "tool_calls")
    assert saying(family, '{"name": "Bob"}', response_format=ANSWER) == ('{"name": "Bob"}', [], "stop")
    assert saying(family, '{"name": 5}', response_format=ANSWER) is None
    assert saying(family, "yes", guided_regex="yes|no") == ("yes", [], "stop")
    recursive = {"grammar": 'start: "(" start? ")" | call\ncall: "x"'}
    assert saying(family, "((x))", structured_outputs=recursive) == ("((x))", [], "stop")
    assert saying(family, family.one, guided_choice=["yes", "no"])[1] == CALLS[:1]


@pytest.mark.parametrize("family", ["llama3"], indirect=True)
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["loose", "strict"])
def test_llama_may_leave_its_opener_out(family, tools):
    assert saying(family, LLAMA_A, tools=tools) == (None, CALLS[:1], "tool_calls")


@pytest.mark.parametrize("family", ["granite"], indirect=True)
def test_granite_has_a_second_opener(family):
    for fields in {}, {"tools": STRICT}, {"response_format": ANSWER}:
        assert saying(family, f"<tool_call>[{A}]", **fields) == (None, CALLS[:1], "tool_calls")
    assert saying(family, f"<tool_call>[{A}]".replace("Paris", "Rome"), tools=STRICT) is None


@pytest.mark.parametrize("family", ["lfm2"], indirect=True)
def test_strict_keywords_may_be_spelled_as_in_python_or_json(family):
    properties = {"days": {"type": ["integer", "null"]}, "city": {"type": "string"}, "unit": {"enum": ["C", "F"]}}
    parameters = {"properties": properties, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    for keywords, arguments in {
        "days=None, city='it\\'s', unit='C'": {"days": None, "city": "it's", "unit": "C"},
        'city="a", unit="F"': {"city": "a", "unit": "F"},
        "days=1": None,
        "city=None": None,
        "city='a', unit='K'": None,
    }.items():
        found = saying(family, f"<|tool_call_start|>[f({keywords})]<|tool_call_end|>", tools=tools)
        assert found == (arguments and (None, [("f", arguments)], "tool_calls"))


@pytest.mark.parametrize("family", ["glm", "glm, special"], indirect=True)
def test_strict_pairs_keep_their_types(family):
    properties = {"n": {"type": "number"}, "text": {"type": "string"}, "id": {"type": "string", "pattern": "^(?:a+)$"}}
    parameters = {"properties": properties, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    for texts, arguments in [
        ({"n": "12", "text": "12", "id": "aa"}, {"n": 12, "text": "12", "id": "aa"}),
        ({"n": "-0.5", "text": "\n<b></b>\n"}, {"n": -0.5, "text": "\n<b></b>\n"}),
        ({"n": "1", "text": ""}, {"n": 1, "text": ""}),
        ({"n": "one"}, None),
        ({"text": "a"}, None),
        ({"n": "1", "id": ""}, None),
        ({"n": "1", "text": "a", "other": "b"}, None),
    ]:
        pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts.items())
        found = saying(family, f"<tool_call>f{pairs}</tool_call>", tools=tools)
        assert found == (arguments and (None, [("f", arguments)], "tool_calls"))


def check_forced(server, names, most, **fields):
    found = answers(server, n=12, temperature=5, **fields)
    assert {(content, reason) for content, _, reason in found} == {(None, "tool_calls")}
    assert {name for _, calls, _ in found for name, _ in calls} == names
    assert min(max(len(calls) for _, calls, _ in found), 2) == most
    for name, arguments in (call for _, calls, _ in found for call in calls):
        jsonschema_rs.validate((SCHEMAS[name] or {}) | {"additionalProperties": False}, arguments)


def test_required_and_named_calls_on_a_model_that_knows_no_tools(plain):
    check_forced(plain, {"weather", "clock"}, 2, tool_choice="required")
    check_forced(plain, {"weather", "clock"}, 1, tool_choice="required", parallel_tool_calls=False)
    check_forced(plain, {"weather"}, 1, tool_choice={"type": "function", "function": {"name": "weather"}})


def test_a_named_call_in_every_family(family):
    check_forced(family, {"weather"}, 1, tool_choice={"type": "function", "function": {"name": "weather"}})


def test_a_call_cut_short_is_not_reported_as_done(plain):
    assert plain.chat(tools=TOOLS, tool_choice="required", max_tokens=9).choices[0].finish_reason == "length"


@pytest.mark.parametrize("stop", [{"stop": "city"}, {"stop": "name"}, {"stop_token_ids": [3 + ord("y") - ord("!")]}])
def test_a_call_cut_by_a_stop_is_not_reported_as_done(plain, stop):
    fields = {"tools": TOOLS[:1], "tool_choice": "required", **stop}
    assert plain.chat(**fields).choices[0].finish_reason == "length"
    assert list(plain.chat(stream=True, **fields))[-1].choices[0].finish_reason == "length"


def test_none_is_plain_chat(plain):
    fields = {"seed": 1, "max_tokens": 20}
    assert plain.chat(tools=TOOLS, tool_choice="none", **fields).choices == plain.chat(**fields).choices


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tool_choice": "required", "tools": TOOLS * 2}, "tools"),
        (
            {"tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": {"$ref": "#/none"}}}]},
            "tools",
        ),
    ],
)
def test_refusals(plain, fields, param):
    assert refusal(plain.post("/v1/chat/completions", **{"messages": HELLO, "tools": TOOLS} | fields))["param"] == param


def test_tools_and_earlier_calls_reach_a_template_that_would_drop_them(family):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
    ]
    tokens = family.post("/tokenize", messages=messages, tools=TOOLS).json()["tokens"]
    system, _, assistant, result, *_ = family.post("/detokenize", tokens=tokens).json()["prompt"].split("<|im_end|>")
    assert json.dumps(SCHEMAS["weather"], ensure_ascii=False) in system and "Snow" in result
    assert "".join(assistant.split()).endswith("".join(family.one.replace("'", '"').split()))
    assert family.chat(messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(tokens)


@pytest.mark.full
@pytest.mark.parametrize(
    "model", [pytest.param("granite-3.1-1b-a400m-instruct", marks=pytest.mark.long), "granite-4.0-350m"]
)
def test_granite_calls_a_tool_and_uses_its_result(long, model):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": parameters}
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    fields = {"temperature": 0, "max_tokens": 80}
    with serving(f"ibm-granite/{model}", threads=None, kv_memory="128MiB") as server:
        for strict in (False, True) if long else (False,):
            tools = [{"type": "function", "function": function | {"strict": strict}}]
            found = answers(server, messages, tools, **fields)
            assert found == [(None, [("get_weather", {"city": "Paris"})], "tool_calls")]
        asked = server.chat(messages, tools=tools, **fields).choices[0].message
        messages += [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": '{"celsius": 17}'}]
        assert "17" in server.chat(messages, tools=tools, **fields).choices[0].message.content
