import json
import re
from typing import Literal

import jsonschema_rs
import pydantic
import pytest

from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from support.server import HELLO, refusal

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 3},
        "code": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[A-Z]{2}$"}]},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["猫", "dog", 3]}},
}
REGEX = r'\d{3}/"[a-cé]+"\n(yes|no)'
CHOICES = ["yes", "yes, 😀", 'a "/\\\n', "<|im_end|>"]
CLOSERS = {str(3 + ord(char) - ord("!")): 5 for char in '"}]'}  # random weights would ramble to the token limit


def fits_schema(text):
    return jsonschema_rs.is_valid(SCHEMA, json.loads(text))


def fits_regex(text):
    return re.fullmatch(REGEX, text)


FORMS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, fits_schema),
    ({"response_format": {"type": "json_object"}}, lambda text: isinstance(json.loads(text), dict)),
    ({"structured_outputs": {"json_object": True}}, lambda text: isinstance(json.loads(text), dict)),
    ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, fits_schema),
    ({"structured_outputs": {"regex": REGEX}}, fits_regex),
    ({"structured_outputs": {"choice": CHOICES}}, CHOICES.__contains__),
    ({"structured_outputs": {"grammar": 'start: "(" start? ")"'}}, lambda t: t == "(" * (n := len(t) // 2) + ")" * n),
    ({"grammar": 'root ::= "(" root? ")"'}, lambda t: t == "(" * (n := len(t) // 2) + ")" * n),
    ({"structured_outputs": {"grammar": 'root ::= word "b"\nword ::= [ab]{2}'}}, re.compile("[ab]{2}b").fullmatch),
    ({"guided_json": SCHEMA}, fits_schema),
    ({"json_schema": SCHEMA}, fits_schema),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, fits_schema),
    ({"guided_regex": REGEX}, fits_regex),
    ({"guided_choice": CHOICES}, CHOICES.__contains__),
]


@pytest.mark.parametrize(("fields", "fits"), FORMS)
def test_every_answer_has_the_form(server, fields, fits):
    fields = {"n": 12, "seed": 1, "max_tokens": 400, "logit_bias": CLOSERS, **fields}
    streamed = [""] * 12
    for chunk in server.complete(stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    choices = server.chat(**fields).choices
    answers = streamed + [choice.message.content for choice in choices]
    assert [answer for answer in answers if not fits(answer)] == [] and len(set(answers)) > 1
    assert {choice.finish_reason for choice in choices} == {"stop"}


def test_every_choice_can_be_chosen(server):
    choices = [*CHOICES, ""]
    response = server.complete(guided_choice=choices, n=128, seed=0, temperature=100, max_tokens=20)
    assert {choice.text for choice in response.choices} == set(choices)


def test_the_sdk_parses_into_a_pydantic_model(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        court: Literal["high", "low"]

    response = server.sdk.chat.completions.parse(model=server.model, messages=HELLO, response_format=Verdict)
    assert isinstance(response.choices[0].message.parsed, Verdict)


def test_a_cut_answer_says_so(server):
    assert server.complete(guided_json=SCHEMA, max_tokens=3).choices[0].finish_reason == "length"


def test_a_form_decides_the_end_so_min_tokens_is_refused(server):
    assert refusal(server.post(prompt="Hello", guided_regex="a+", min_tokens=3))["param"] == "min_tokens"


def test_a_form_decides_the_end_so_ignore_eos_is_refused(server):
    for route, fields in ("/v1/completions", {"prompt": "Hello"}), ("/v1/chat/completions", {"messages": HELLO}):
        assert refusal(server.post(route, guided_regex="a+", ignore_eos=True, **fields))["param"] == "ignore_eos"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("guided_json", {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}),
        ("structured_outputs", {"grammar": 'start: "a" start'}),
    ],
)
def test_a_form_that_fails_in_mid_answer_is_the_requests_fault(server, caplog, field, value):
    error = refusal(server.post(prompt="Hello", **{field: value}))
    assert error["param"] == field and "endless" in error["message"]
    last = server.post(prompt="Hello", stream=True, **{field: value}).text.split("data: ")[-1]
    assert json.loads(last) == {"error": error}
    server.wait_until_idle()
    assert not [record for record in caplog.records if record.name == "ringmill"]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"guided_json": {"$ref": "#"}}, "no text matches it"),
        ({"guided_regex": r"[^\s\S]"}, "no text matches it"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "GBNF: it has no rule 'missing'.*"),
        ({"structured_outputs": {"grammar": "start: missing"}}, r'at 1\(8\): unknown name: "missing"'),
        ({"guided_json": {"const": 2**53 + 1}}, "const holds 9007199254740993.*"),
        ({"guided_json": {"properties": {"default": {"enum": [1, {"a": [-(2**60)]}]}}}}, "enum holds -1152.*"),
        ({"guided_json": {"type": "integer", "minimum": 2**70}}, "no 64-bit integer"),
        (
            {
                "tool_choice": "required",
                "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "colour"}}}}}],
            },
            "enforced: failed to compile JSON schema: .*colour.*",
        ),
    ],
)
def test_a_refused_form_says_why(server, fields, ending):
    assert re.search(f"{ending}$", refusal(server.post("/v1/chat/completions", messages=HELLO, **fields))["message"])


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": -(2**63), "maximum": 2**63 - 1},
        {"minimum": 0, "maximum": 2**64 - 1},
        {"minimum": 2**53 + 1, "maximum": 2**53 + 7},
        {"exclusiveMinimum": 2**53, "exclusiveMaximum": 2**53 + 8},
    ],
)
def test_large_bounds_are_obeyed(server, bounds):
    schema = {"properties": {"const": {"type": "integer", **bounds}}, "required": ["const"]}
    schema |= {"type": "object", "additionalProperties": False}
    for choice in server.complete(guided_json=schema, n=16, seed=0, max_tokens=40).choices:
        assert jsonschema_rs.is_valid(schema, json.loads(choice.text))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}),
        ("guided_json", {"type": "array", "uniqueItems": True}),
        ("guided_json", {"type": "string", "pattern": "(?=a)"}),
        ("guided_json", {"type": "wombat"}),
        ("guided_json", {"type": "integer", "minimum": 5, "maximum": 4}),
        ("guided_json", {"$ref": "#/$defs/missing"}),
        ("guided_json", {"$ref": "#"}),
        ("guided_json", {"const": "\ud800"}),
        ("guided_json", {"const": "a" * (1 << 20)}),
        ("guided_json", nested(57)),
        *[("guided_json", text) for text in ("{", "[]", "[" * 5000)],
        *[("guided_regex", regex) for regex in ("(", r"(a)\1", "(?=a)", "\ud800", "(" * 5000 + ")" * 5000)],
        *[("guided_choice", choices) for choices in ([], ["\ud800"])],
        *[("structured_outputs", {"grammar": grammar}) for grammar in ("", "start: missing", "\ud800")],
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("structured_outputs", {"whitespace_pattern": " "}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_cannot_be_enforced_is_a_400(server, field, value):
    assert refusal(server.post(prompt="Hello", **{field: value}))["param"] == field


def test_a_schema_may_nest_up_to_the_limit(server):
    assert server.complete(guided_json=nested(55)).choices[0].text.startswith("[")


def test_engine_keywords(tiny):
    forms = [("json_schema", SCHEMA, fits_schema), ("regex", REGEX, fits_regex), ("choice", CHOICES, CHOICES.count)]
    with Engine(tiny(), threads=1, kv_memory="4MiB") as engine:
        for name, value, fits in forms:
            assert all(fits(result.text) for result in engine.generate("Hello", n=8, seed=2, **{name: value}))
        with pytest.raises(RequestError, match="json_schema cannot be enforced"):
            engine.generate("Hello", json_schema={"type": "wombat"})
        with pytest.raises(RequestError, match="regex and choice"):
            engine.generate("Hello", regex="a", choice=["a"])
