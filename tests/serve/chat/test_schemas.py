"""Schemas as libraries write them. A random model's forced calls are checked by jsonschema and by pydantic."""

import datetime
import enum
import json
import pathlib
import re
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from ringmill.serve.grammar.schemas.strings import regular
from support.scripted import write_chatty
from support.server import HELLO
from support.tiny import CHAT_TEMPLATE

CLOSERS = {3 + ord(char) - ord("!"): 10 for char in '"}],)'}  # random weights would ramble to the token limit
FLAG, SMALL = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
LOOKAHEAD = {"type": "string", "pattern": "^(?!x)[a-z]{2}$", "maxLength": 2}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # pydantic 2.12 and 2.13 write these by default


def having(*required, **properties):
    return {"properties": properties, "required": list(required)}


def kind(name, **more):
    return having("kind", *more, kind={"const": name}, **more)


SHARED = having("id", id=SMALL)
KINDS = having("kind", kind={"enum": ["x", "y"]})
COMBINED = {  # each with the keys that some answer must have
    "oneOf": (SHARED | {"oneOf": [kind("x", a=FLAG), kind("y", b=SMALL)]}, "ab"),
    "oneOf by what is required": (SHARED | {"oneOf": [having("a", a=FLAG), having("b", b=SMALL)]}, "ab"),
    "oneOf of shared properties": (
        having(a=FLAG, b=FLAG) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        "ab",
    ),
    "oneOf inside another": (having(a=FLAG, b=FLAG) | {"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}, "a"),
    "anyOf": (SHARED | {"anyOf": [having(a=FLAG), having("b", b=SMALL)]}, "ab"),
    "allOf": (SHARED | {"allOf": [having(a=FLAG), having("b", b=SMALL)]}, "ab"),
    "$ref": (SHARED | {"$ref": "#/$defs/more", "$defs": {"more": having("a", a=FLAG)}}, "a"),
    "two unions": (
        SHARED | {"anyOf": [having("a", a=FLAG)], "allOf": [{"oneOf": [kind("x", b=FLAG), kind("y", c=FLAG)]}]},
        "abc",
    ),
    "if": (KINDS | {"if": having(kind={"const": "x"}), "then": having("a", a=FLAG), "else": having("b", b=FLAG)}, "ab"),
    "not": (having(a=FLAG, b=FLAG) | {"not": {"required": ["a", "b"]}}, "ab"),
    "dependentRequired": (having(a=FLAG, b=FLAG) | {"dependentRequired": {"a": ["b"]}}, "ab"),
    "unevaluatedProperties": (SHARED | {"allOf": [having("a", a=FLAG)], "unevaluatedProperties": False}, "a"),
    "a bracket in a class": (having("a", a={"type": "string", "pattern": "^[a[]{2}$"}), "a"),
    "zod's email": (having("a", a={"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{1,5}a@b$"}), "a"),
    "some are optional": (having("b", a=FLAG, b={"enum": ["it's", None]}, c={"type": ["integer", "null"]}), "abc"),
    "required alone": (having("a", "b", a=FLAG) | {"allOf": [having(b=FLAG)]}, "ab"),
    **{
        f"record {index}": (
            having("a", a={"type": "object", "propertyNames": names, "additionalProperties": FLAG, "minProperties": 1}),
            "a",
        )
        for index, names in enumerate([{"type": "string"}, {"pattern": "^[a-c]$"}, {"type": "string", "maxLength": 2}])
    },
}


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(1, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Order(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    price: Annotated[Decimal, pydantic.WithJsonSchema({"type": "string", "pattern": DECIMAL + r"\d*\.?\d{0,2}0*$"})]
    stock: dict[Colour, bool]
    path: Annotated[pathlib.Path, pydantic.WithJsonSchema({"type": "string", "format": "path", "maxLength": 3})]
    id: pydantic.UUID4
    time: datetime.time | None
    pair: tuple[bool, Colour]


class Tree(BaseModel):
    colour: Colour
    child: "Tree | None"


class Flat(BaseModel):
    colour: Colour | None
    pet: Cat
    count: int = Field(0, ge=0, le=9)


@pytest.fixture(
    scope="module",
    params=[
        "generic",
        "qwen3_coder",
        "lfm2",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("glm", "gemma4")),
    ],
)
def engine(request, tmp_path_factory):
    marks = ['<|"|>'] * (request.param == "gemma4")
    folder = write_chatty(tmp_path_factory.mktemp("schemas"), CHAT_TEMPLATE, marks)
    with Engine(folder, threads=1, kv_memory="8MiB", tool_format=request.param) as engine:
        yield engine


def tool(name, parameters, strict=False):
    return {"function": {"name": name, "parameters": parameters, "strict": strict}}


def forced(engine, schema, strict=True, n=16):
    quote = engine.model.tokenizer.token_id('<|"|>')
    biases = CLOSERS | ({quote: 30} if quote else {})
    keywords = {"n": n, "seed": 1, "temperature": 8, "logit_bias": biases, "parallel_tool_calls": False}
    texts, deltas = (
        [""] * n,
        engine.stream_chat(HELLO, tools=[tool("f", schema, strict)], tool_choice="required", **keywords),
    )
    for delta in deltas:
        assert delta.finish_reason in (None, "tool_calls") and not delta.text
        texts[delta.index] += "".join(call.arguments for call in delta.tool_calls)
    return texts


@pytest.mark.parametrize("name", COMBINED)
def test_arguments_fit_the_whole_schema(engine, name):
    schema, keys = COMBINED[name]
    found = list(map(json.loads, forced(engine, schema)))
    for arguments in found:
        jsonschema.validate(arguments, schema)
    assert set(keys) <= {key for arguments in found for key in arguments} <= {*"abc", "id", "kind"}


@pytest.mark.parametrize("model", [Order, Tree, Flat])
def test_pydantics_models(engine, model):
    for text in forced(engine, model.model_json_schema(), n=8):
        jsonschema.validate(json.loads(text), model.model_json_schema())
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("ending", "limits"),
    [
        (r"\d*\.?\d*$", {}),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}),
        (r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", {"max_digits": 3}),
        (r"(?:\d{0,1}|(?=[\d.]{1,4}0*$)\d{0,1}\.\d{0,2}0*$)", {"max_digits": 3, "decimal_places": 2}),
    ],
)
def test_a_decimals_pattern_takes_what_pydantic_does(ending, limits):
    adapter = pydantic.TypeAdapter(Annotated[Decimal, Field(**limits)])
    for text in [
        "",
        "-",
        ".",
        *(f"-{'7' * whole}.{'7' * after}".rstrip(".") for whole in range(1, 5) for after in range(5)),
    ]:
        try:
            valid = adapter.validate_python(text) is not None
        except pydantic.ValidationError:
            valid = False
        assert bool(re.search(regular(DECIMAL + ending), text)) == valid, text


UNENFORCEABLE = {
    "pattern": LOOKAHEAD,
    "uniqueItems": {"type": "array", "items": FLAG, "uniqueItems": True, "maxItems": 2},
    "not": SMALL | {"not": {"const": 3}},
    "oneOf": {"oneOf": [SMALL, SMALL | {"minimum": 5}]},
    "if": SMALL | {"if": {"minimum": 5}, "then": {"multipleOf": 2}},
    "unevaluatedProperties": KINDS
    | {"allOf": [{"anyOf": [having(a=FLAG)]}], "unevaluatedProperties": False, "type": "object"},
    "propertyNames": {"type": "object", "propertyNames": LOOKAHEAD, "maxProperties": 0},
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(engine, keyword):
    schema = having("a", a=UNENFORCEABLE[keyword])
    with pytest.raises(RequestError, match=rf"\b{keyword}\b"):
        forced(engine, schema)
    assert all(json.loads(text).keys() == {"a"} for text in forced(engine, schema, strict=False, n=2))
    assert engine.chat(HELLO, tools=[tool("f", schema), tool("g", SHARED, strict=True)], max_tokens=1).token_ids


@pytest.mark.parametrize(("schema", "named"), [(UNENFORCEABLE["oneOf"], "oneOf"), ({"const": 2**53 + 1}, "const")])
def test_a_schema_outside_the_definitions_is_checked_too(engine, schema, named):
    with pytest.raises(RequestError, match=named):
        forced(engine, having("a", a={"$ref": "#/components/schemas/A"}) | {"components": {"schemas": {"A": schema}}})


def test_a_pattern_that_only_looks_irregular_is_kept():
    assert all(regular(pattern) == pattern for pattern in (r"\(?=", r"[(?=]", r"\\1", r"(?:a)(?<name>b)"))


def test_references_cannot_make_the_rewriting_endless(engine):
    definitions = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{(i + j) % 40}"} for j in range(1, 30)]} for i in range(40)}
    with pytest.raises(RequestError, match="too many to work through"):
        forced(engine, {"oneOf": [{"$ref": "#/$defs/d0"}, {"$ref": "#/$defs/d1"}], "$defs": definitions})
