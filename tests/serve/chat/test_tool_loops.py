"""Loops that need more than a format: Gemma 4's, inside one turn, and Kimi's, with ids. Also on real templates."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest

from ringmill.serve.chat.conversation import Chat, Conversation
from ringmill.serve.chat.template import ChatTemplate
from ringmill.serve.chat.tools.formats import TOOL_FORMATS
from ringmill.serve.text.tokenizer import Tokenizer
from support import responses, templates
from support.scripted import answer_when_saying, scripted, write_chatty
from support.server import HELLO, serving

QUOTE, TEXT = '<|"|>', {"type": "string"}
STOP = {"properties": {"at": TEXT, "next": {"anyOf": [{"$ref": "#/$defs/stop"}, {"type": "null"}]}}, "type": "object"}
PROPERTIES = {
    "unit": {"enum": ["C", "F", ""]},
    "city": TEXT,
    "Days": {"type": "array", "items": {"type": "integer", "maximum": 9}, "minItems": 1, "maxItems": 2},
    "code": {"type": ["string", "null"], "minLength": 2, "maxLength": 3},
    "id": {"type": "string", "pattern": "^(?:a+)$"},
    "on": {"type": "string", "format": "date"},
    "route": {"$ref": "#/$defs/stop"},
    "x:y": {"type": "object", "additionalProperties": {"type": "boolean"}},
    "y": {"type": "array", "items": TEXT | {"maxLength": 2}, "minItems": 0},
    "z": {},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"], "$defs": {"stop": STOP}}
FUNCTION = {"name": "weather", "description": "Finds it", "parameters": SCHEMA}
TOOLS, STRICT = ([{"type": "function", "function": FUNCTION | {"strict": strict}}] for strict in (False, True))
ON = {"chat_template_kwargs": {"enable_thinking": True}}


def call(members):
    return "<|tool_call>call:weather{" + members.replace("~", QUOTE) + "}<tool_call|>"


def result(text):
    return f"<|tool_response>response:weather{{value:{QUOTE}{text}{QUOTE}}}<tool_response|>"


THOUGHT = "<|channel>thought\nHm\n<channel|>"
SAID = call("city:~São Paulo~,Days:[1,2]") + call("city:~Oslo~")
CALLS = [("weather", {"city": "São Paulo", "Days": [1, 2]}), ("weather", {"city": "Oslo"})]


def real(name, *more):
    """One of llama.cpp's templates, as a parameter."""
    needs = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to a checkout of llama.cpp")
    path = Path(os.environ.get("LLAMA_CPP", ""), f"models/templates/{name}.jinja")
    return pytest.param(path, *more, marks=[pytest.mark.long, needs], id=name)


def folder_with(folder, template, marks):
    return write_chatty(folder, template.read_text() if isinstance(template, Path) else template, marks)


@pytest.fixture(scope="module", params=[pytest.param(templates.GEMMA, id="stand-in"), real("google-gemma-4-31B-it")])
def gemma(request, tmp_path_factory):
    with serving(
        folder_with(tmp_path_factory.mktemp("g"), request.param, templates.GEMMA_MARKS), speculate=0
    ) as server:
        yield server


def test_the_thought_the_text_and_the_calls_are_read(gemma):
    for fields in {"tools": TOOLS}, {"tools": STRICT}:
        found = answer_when_saying(gemma, [f"{THOUGHT}So{SAID}<|tool_response>More"], HELLO, **fields, **ON)
        assert found == ("Hm", "So", CALLS, "tool_calls")
    for thought, fields in (THOUGHT, ON), ("", {}):
        found = answer_when_saying(gemma, [thought + SAID], HELLO, tools=TOOLS, tool_choice="required", **fields)
        assert found == ("Hm" if thought else None, None, CALLS, "tool_calls")


def test_an_empty_thought_is_dropped_even_after_the_prompts_own(gemma):
    assert answer_when_saying(gemma, ["<|channel>thought\n<channel|>So<turn|>More"], HELLO) == (None, "So", [], "stop")


def test_a_budget_closes_the_channel(gemma):
    with scripted(gemma, "<|channel>thought", "\nHm", "So"):
        message = gemma.chat(HELLO, thinking_token_budget=3, **ON).choices[0].message
    assert (message.reasoning, message.content) == ("Hm", "So")


@pytest.mark.parametrize("gemma", [templates.GEMMA], indirect=True, ids=["stand-in"])
def test_a_thought_that_the_prompt_opens_after_a_result(gemma):
    made = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "Snow"}]
    for tools in TOOLS, STRICT:
        fields = {"tools": tools, "chat_template_kwargs": {"reopened": True}}
        assert answer_when_saying(gemma, ["Hm\n<channel|>So"], messages, **fields) == ("Hm", "So", [], "stop")


def test_a_strict_call_is_in_gemmas_syntax_and_fits_its_schema(gemma):
    for members, arguments in {
        "city:~~,code:~ab~,Days:[9],id:~aa~,unit:~~": {"city": "", "code": "ab", "Days": [9], "id": "aa", "unit": ""},
        'city:~"a",\n~,code:null,on:"2024-02-29"': {"city": '"a",\n', "code": None, "on": "2024-02-29"},
        "city:~a~,route:{next:{at:~b~,next:null}}": {"city": "a", "route": {"next": {"at": "b", "next": None}}},
        "city:~a~,~x:y~:{k:true},z:[1.5,{k:~b~}]": {"city": "a", "x:y": {"k": True}, "z": [1.5, {"k": "b"}]},
        "city:~a~,y:[~~,~ab~,~c~]": {"city": "a", "y": ["", "ab", "c"]},
    }.items():
        jsonschema.validate(arguments, SCHEMA)
        assert answer_when_saying(gemma, [call(members)], HELLO, tools=STRICT)[2] == [("weather", arguments)]
    wrong = (
        "code:~a~ code:~abcd~ Days:[] Days:[10] Days:[1,2,3] id:~b~ id:~~ on:~a~ route:{at:1} ~x:y~:{k:1} unit:~K~ u:1"
    )
    for members in ["", "city:1", *(f"city:~a~,{each}" for each in wrong.split())]:
        assert answer_when_saying(gemma, [call(members)], HELLO, tools=STRICT) is None, members


def test_a_string_may_spell_its_own_mark(gemma):
    head, tail = call("city:~a <|@|> b~").split("@")
    for tools in TOOLS, STRICT:
        found = answer_when_saying(gemma, [head, '"', tail], HELLO, tools=tools)
        assert found[2] == [("weather", {"city": f"a {QUOTE} b"})]


def test_a_clients_text_that_spells_a_mark_stays_text(gemma):
    def marks_in(text):
        made = {"id": "a", "function": {"name": "weather", "arguments": json.dumps({"city": text, text: [text]})}}
        messages = [{"role": role, "content": text} for role in ("system", "user")]
        said = "So" + "".join(re.findall(r"<\|t(?:urn|hink\||ool_response)>", text))
        messages += [{"role": "assistant", "content": said, "tool_calls": [made]}, {"role": "tool", "content": text}]
        tools = [{"type": "function", "function": FUNCTION | {"description": text}}]
        tokens = gemma.post("/tokenize", messages=messages, tools=tools).json()["tokens"]
        return [token for token in tokens if token in gemma.engine.model.tokenizer.added]

    assert marks_in("".join(templates.GEMMA_MARKS)) == marks_in("text")


def test_a_parameter_may_have_a_keywords_name(gemma):
    inner = {"type": "object", "properties": {"description": TEXT | {"description": "Inner"}}}
    schema = {"type": "object", "properties": {"type": inner, "description": TEXT | {"description": "Outer"}}}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": schema}}]
    prompt = gemma.engine.model.tokenizer.decode(gemma.post("/tokenize", messages=HELLO, tools=tools).json()["tokens"])
    assert re.search("{description:{description:Outer.*,type:{properties:{description:{description:Inner", prompt)


def prompts_of_a_loop(server, said):
    """Three rounds, in each of which the model says that. They are the same on every protocol."""
    import anthropic

    def chat(messages):
        message = server.chat(messages, tools=TOOLS, reasoning_effort="low").choices[0].message.to_dict()
        return [message, *({"role": "tool", "tool_call_id": c["id"], "content": "Snow"} for c in message["tool_calls"])]

    def respond(items):
        tools = [{"type": "function", **FUNCTION}]
        output = responses.stream(server, input=items, tools=tools, reasoning={"effort": "low"})[-1].response.output
        ids = [item.call_id for item in output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": id, "output": "Snow"} for id in ids]
        return [*(item.to_dict() for item in output), *results]

    def message(turns):
        tools = [{"name": "weather", "description": "Finds it", "input_schema": SCHEMA}]
        fields = {"model": server.model, "tools": tools, "max_tokens": 500, "output_config": {"effort": "low"}}
        with sdk.messages.stream(messages=turns, **fields) as stream:
            blocks = stream.get_final_message().content
        ids = [block.id for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "Snow"} for id in ids]
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]

    loops, transport = [], anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    with anthropic.Anthropic(base_url=server.url, api_key="none", http_client=transport) as sdk:
        for ask in chat, respond, message:
            history = list(HELLO)
            with scripted(server, said) as script:
                for _ in range(3):
                    history += ask(history)
            loops.append(script.prompts)
    assert loops[0] == loops[1] == loops[2]
    return loops[0]


@pytest.mark.full
def test_a_loop_stays_in_the_models_turn(gemma):
    """Each prompt is the last one, the answer and the results. So its pages are found, and the model can go on."""
    prompts = prompts_of_a_loop(gemma, said := f"{THOUGHT}So{SAID}")
    assert prompts == [prompts[0] + (said + result("Snow") * 2) * turn for turn in range(3)]


@pytest.mark.parametrize(
    ("template", "form", "thought"),
    [
        real("GLM-4.7-Flash", "glm", "Hm</think>"),
        real("Kimi-K2-Thinking", "kimi_k2", "<think>Hm</think>"),
        real("Kimi-K2-Instruct", "kimi_k2", ""),
        real("deepseek-ai-DeepSeek-V3.1", "deepseek_v31", "Hm</think>"),
        real("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "generic", "Hm\n</think>\n\n"),
    ],
)
def test_a_loop_on_a_real_template(tmp_path, template, form, thought):
    form = TOOL_FORMATS[form]
    marks, calls = ["<think>", "</think>", *form.marks, *form.inner_marks], form.write(CALLS)
    with serving(folder_with(tmp_path, template, marks), speculate=0) as server:
        flat = {"parameters": {"properties": {key: PROPERTIES[key] for key in ("city", "Days")}}, "strict": True}
        for tools in TOOLS, [{"type": "function", "function": FUNCTION | flat}]:
            found = answer_when_saying(server, [f"{thought}So{calls}"], HELLO, tools=tools, reasoning_effort="low")
            assert found == ("Hm" if thought else None, "So", CALLS, "tool_calls")
        # After a result, DeepSeek V3.1 answers with no thought.
        prompts = prompts_of_a_loop(server, lambda prompt: thought * ("output" not in prompt[-20:]) + "So" + calls)
    assert [(each.count("São Paulo"), each.count("Snow")) for each in prompts] == [(0, 0), (1, 2), (2, 4)]


def prompt_after_two_rounds(folder):
    messages = list(HELLO)
    for ids in "ab", "c":
        calls = [{"id": id, "function": {"name": "weather", "arguments": {"city": id}}} for id in ids]
        messages += [{"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": id, "content": f"Snow in {id}"} for id in ids]
    tokenizer = Tokenizer(folder)
    return Chat(ChatTemplate(folder, tokenizer), tokenizer, None).render(Conversation(messages, TOOLS))


def test_gemmas_first_templates_get_results_in_the_assistants_message(tmp_path):
    prompt = prompt_after_two_rounds(folder_with(tmp_path, templates.FIRST_GEMMA, templates.GEMMA_MARKS))
    assert prompt.endswith(f"{result('Snow in b')}{THOUGHT}So{call('city:~c~')}{result('Snow in c')}")


@pytest.mark.parametrize(
    "template",
    [
        *(pytest.param(getattr(templates, name), id=name) for name in ("NUMBERED", "QUEUED", "RESTARTING")),
        *map(real, ["Kimi-K2-Instruct", "Kimi-K2-Thinking", "moonshotai-Kimi-K2"]),
    ],
)
def test_kimis_results_have_their_calls_ids(tmp_path, template):
    prompt = prompt_after_two_rounds(folder_with(tmp_path, template, templates.NUMBERED_MARKS))
    a, b, of_a, of_b, c, of_c = re.findall(r"functions\.\w+:\d", prompt)
    assert (of_a, of_b, of_c) == (a, b, c) and (a, b) == ("functions.weather:0", "functions.weather:1")
    assert "<think></think>" not in prompt
