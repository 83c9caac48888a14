import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill.serve.chat.tools.formats import GENERIC, TOOL_FORMATS, Syntax, detect_format
from ringmill.serve.chat.tools.tool import read_tools
from ringmill.serve.chat.tools.use import ToolUse

TYPES = {"q": {"type": "string"}, "a": {"type": "integer"}, "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = read_tools([{"function": {"name": name, "parameters": {"properties": TYPES}}} for name in ("weather", "add")])
TRICKY = {"q": 'a "}" \\', "more": [{"x": "</tool_call> 猫"}]}
A, B = ("weather", TRICKY), ("add", {})


def call(which, key="arguments"):
    return json.dumps({"name": which[0], key: which[1]}, ensure_ascii=False)


def xml(name, **texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<function={name}>\n{parameters}</function>"


def glm(name, gap="", **texts):
    pairs = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{text}</arg_value>{gap}" for key, text in texts.items())
    return f"<tool_call>{name}{gap}{pairs}</tool_call>"


def gemma(body):
    return "<|tool_call>call:" + body.replace("~", '<|"|>') + "<tool_call|>"


def listed(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def new_parser(form, parallel=True):
    """With no format, the calls are forced."""
    return ToolUse(TOOLS, "auto" if form else "required", parallel, TOOL_FORMATS.get(form, GENERIC)).parser()


def parse(form, pieces, parallel=True):
    parser, content, calls = new_parser(form, parallel), "", []
    for text, last in [*((piece, False) for piece in pieces), ("", True)]:
        more, deltas = parser.push(text, last)
        content += more
        for delta in deltas:
            if delta.name is not None:
                calls.append([delta.name, ""])
            assert delta.index == len(calls) - 1
            calls[-1][1] += delta.arguments
    return content, calls


CASES = [
    (None, f"[{call(A)}, {call(B)}]", "", [A, B]),
    (None, call(A), "", [A]),
    ("hermes", f"<tool_call>\n{call(A)}\n</tool_call>\n<tool_call>\n{call(B)}\n</tool_call>\n", "", [A, B]),
    ("hermes", f"Let me see.\n<tool_call>{call(A)}</tool_call>", "Let me see.", [A]),
    ("hermes", f"<tool_call>{call(B)}</tool_call>\n[1] is done; see", "\n[1] is done; see", [B]),
    ("hermes", f"<tool_call>{call(B)}</tool_call>{call(A)}", call(A), [B]),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", [("add", {"a": 1})]),
    ("hermes", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', "", [("add", {"a": 1})]),
    ("hermes", '<tool_call>{"name": "invented"}</tool_call>', "", [("invented", {})]),
    ("granite", f"<|tool_call|>[{call(A)}, {call(B)}]", "", [A, B]),
    ("granite", f"<|tool_call|>[\n  {call(B)}\n], and so on", ", and so on", [B]),
    ("granite", f"So <tool_call>[{call(A)}]<|tool_call|>[{call(B)}]", "So", [A, B]),
    ("mistral", f"[TOOL_CALLS] [{call(A)}, {call(B)}]", "", [A, B]),
    ("mistral", 'See [1][TOOL_CALLS][{"name": "add", "arguments": {}, "id": "a}"}]', "See [1]", [B]),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{json.dumps(TRICKY)}[TOOL_CALLS]add[CALL_ID]a1[ARGS]{{}}", "", [A, B]),
    ("llama3", f"<|python_tag|>{call(A, 'parameters')}; {call(B, 'parameters')}", "", [A, B]),
    ("llama3", f"\n{call(A, 'parameters')}", "", [A]),
    ("llama3", f"{call(B, 'parameters')} [done]", " [done]", [B]),
    ("llama3", '{"type": "function", "name": "add", "parameters": {}}', "", [B]),
    ("llama3", f"{call(B, 'parameters')}}}]", "", [B]),
    ("granite", f"<|tool_call|>[{call(B)}}}]}}]\n", "", [B]),
    ("granite", f"<|tool_call|>[{call(B)}]}}] Done", " Done", [B]),
    ("hermes", f"<tool_call>{call(B)}}}]\n</tool_call>}}</tool_call>\n<tool_call>{call(A)}", "", [B, A]),
    ("hermes", f"<tool_call>{call(B)[:-1]}\n</tool_call>So", "So", [B]),
    ("phi4", f"<|tool_call|>[{call(B)}]<|/tool_call|> functools[{call(A)}]", "", [B, A]),
    ("mistral3", '[TOOL_CALLS]invented[ARGS] {"a": 1}', "", [("invented", {"a": 1})]),
    ("functionary", '<function=add>{"a": 1}</function><function=add>{}</function>', "", [("add", {"a": 1}), B]),
    (
        "hermes",
        '<tool_call>{"name": "add", "arguments": {"q": "a\n\\d\\\'", "b": [True, None]}}',
        "",
        [("add", {"q": "a\n\\d'", "b": [True, None]})],
    ),
    (
        "hermes",
        '<tool_call>{"name": "add", "arguments": {"b": [{"a": 1e3\n</tool_call>',
        "",
        [("add", {"b": [{"a": 1000}]})],
    ),
    ("hermes", '<tool_call>{"arguments": {"b": [1}, "name": "add"</tool_call>', "", [("add", {"b": [1]})]),
    ("functionary_3.2", '>>>all\nSo >>> 1>>>add\n{"a": 1}>>>add\n{}', "So >>> 1", [("add", {"a": 1}), B]),
    ("generic", call(B), "", [B]),
    ("qwen3_coder", f"So\n<tool_call>\n{xml('add')}\n</tool_call>\n{xml('add')}\n</tool_call>", "So", [B, B]),
    ("qwen3_coder", xml("add", q=' 1 "<b>\\\n', a=2), "", [("add", {"q": ' 1 "<b>\\\n', "a": 2})]),
    ("qwen3_coder", xml("add", q="null", o="None", a="x"), "", [("add", {"q": "null", "o": None, "a": "x"})]),
    (
        "qwen3_coder",
        xml("add", o=5, b="True", c="[1]", d="NaN"),
        "",
        [("add", {"o": "5", "b": True, "c": [1], "d": "NaN"})],
    ),
    ("qwen3_coder", '<function=add>\n{"a": 1}</function>', "", [("add", {"a": 1})]),
    ("qwen3_coder", "<function=add><parameter=q>x</parameter></tool_call>", "", [("add", {"q": "x"})]),
    ("glm", "So\n" + glm("add", "\n", a=1) + "\n" + glm("add", "\n"), "So", [("add", {"a": 1}), B]),
    ("glm", glm("add", q='\n1 "<b>\n', o="null") + glm("add"), "", [("add", {"q": '\n1 "<b>\n', "o": None}), B]),
    ("glm", glm("add", q=5, o=5, b="true", c=""), "", [("add", {"q": "5", "o": "5", "b": True, "c": ""})]),
    ("glm", TOOL_FORMATS["glm"].write([A, B]), "", [A, B]),
    ("glm", glm("invented", a=1), "", [("invented", {"a": 1})]),
    ("glm", '<tool_call>add\n{"a": 1}</tool_call>', "", [("add", {"a": 1})]),
    *[(form, f"So{TOOL_FORMATS[form].write([A, B])}Wait", "SoWait", [A, B]) for form in ("kimi_k2", "deepseek_v31")],
    (
        "kimi_k2",
        "<|tool_calls_section_begin|> <|tool_call_begin|> functions.a.b:12 <|tool_call_argument_begin|> {} "
        "<|tool_call_end|><|tool_call_begin|>add<|tool_call_argument_begin|>{}<|tool_call_end|>",
        "",
        [("a.b", {}), B],
    ),
    ("gemma4", f"So{TOOL_FORMATS['gemma4'].write([A, B])}Wait", "SoWait", [A, B]),
    ("gemma4", gemma('a:b{q:~a "b",\n}\\n~,o:None}'), "", [("a:b", {"q": 'a "b",\n}\\n', "o": None})]),
    ("gemma4", gemma("add{q:~a ~ b~~}"), "", [("add", {"q": 'a <|"|> b<|"|>'})]),
    (
        "gemma4",
        gemma('add{ ~a:b~ : [ 1, {"c": "\\u732b"} ], q : ~~ }'),
        "",
        [("add", {"a:b": [1, {"c": "猫"}], "q": ""})],
    ),
    ("gemma4", gemma("add{q:New York,a:[[true") + gemma("add{}}"), "", [("add", {"q": "New York", "a": [[True]]}), B]),
    ("gemma4", "<|tool_call>call: me", "<|tool_call>call: me", []),
    ("lfm2", "So " + listed("add(), a.b-c(a = -1.5,)") + "Wait", "SoWait", [B, ("a.b-c", {"a": -1.5})]),
    ("lfm2", TOOL_FORMATS["lfm2"].write([A, B]), "", [A, B]),
    ("lfm2", TOOL_FORMATS["lfm2"].write([("add", {"a b": ")"}), B]), "", [("add", {"a b": ")"}), B]),
    ("lfm2", listed(call(A)), "", [A]),
    ("lfm2", listed("add(q='print('it's', 1)\n\\d', o='')"), "", [("add", {"q": "print('it's', 1)\n\\d", "o": ""})]),
    ("lfm2", listed('add(q="""a", b="c""")'), "", [("add", {"q": 'a", b="c'})]),
    (
        "lfm2",
        listed("add(a=({'k': true}, None,), q=New York)"),
        "",
        [("add", {"a": [{"k": True}, None], "q": "New York"})],
    ),
    ("lfm2", listed("add(1, 'x')"), "", [("add", {"0": 1, "1": "x"})]),
    ("lfm2", "<|tool_call_start|>add(a=1<|tool_call_end|>", "", [("add", {"a": 1})]),
    *[
        (form, text, text, [])
        for form, text in [
            ("hermes", "1 < 2 <tool_"),
            ("hermes", f"Write {call(A)} \n"),
            ("hermes", "Use <tool_call> and </tool_call> tags."),
            ("hermes", '<tool_call>{"name": 5}</tool_call>'),
            ("granite", '<|tool_call|>[{"nam'),
            ("mistral", "[TOOL_CALLS] [not json]"),
            ("llama3", ' {"name": "Bob", "parameters": {}} '),
            ("llama3", '{"name": "add"}'),
            ("llama3", "<|python_tag|>print({1: 2})"),
            ("lfm2", "[add(a=1)] <|tool_call_start|>print(1)"),
            ("phi4", "import functools\nfunctools[0]"),
            ("glm", "Use <tool_call> and </tool_call> tags, or add<arg_key>."),
            ("qwen3_coder", "Write <function= and then a name"),
        ]
    ],
]


@pytest.mark.parametrize(("form", "text", "content", "calls"), CASES, ids=range(len(CASES)))
def test_every_split_gives_the_same_calls_and_content(form, text, content, calls):
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        found_content, found = parse(form, pieces)
        assert (found_content, [(name, json.loads(arguments)) for name, arguments in found]) == (content, calls)


def soup(*more):
    marks = [part for form in TOOL_FORMATS.values() for part in (form.opener, form.opener[:4], form.closer)]
    return st.lists(st.sampled_from([*marks, *' \n[]{},;"\\', "text", "[ARGS]", *more]), max_size=12).map("".join)


def cut(text, random):
    cuts = sorted(random.choices(range(len(text) + 1), k=random.randint(0, len(text))))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("form", TOOL_FORMATS)
@settings(max_examples=100)
@given(
    text=soup(call(A), call(B), "add", "add>", "<parameter=q>", "</parameter>", '{"name": "add"', '{"a": 1}'),
    random=st.randoms(use_true_random=True),
)
def test_any_text_parses_alike_however_it_is_split(form, text, random):
    assert parse(form, cut(text, random)) == parse(form, list(text)) == parse(form, [text])


@pytest.mark.parametrize("form", TOOL_FORMATS)
@settings(max_examples=100)
@given(text=soup('{"a": 1}'), after_call=st.booleans(), random=st.randoms(use_true_random=True))
def test_nothing_that_is_not_a_call_is_lost(form, text, after_call, random):
    text = f" *{text}." if after_call else text
    after_call &= form != "gpt_oss"  # whose calls the parser gets from the reasoning splitter
    lead = TOOL_FORMATS[form].write([B]) if after_call else ""
    assert parse(form, cut(lead + text, random)) == (text, [["add", "{}"]] * after_call)


TEXTS = st.text(st.sampled_from("'\"\\\n\0\xa0é猫😀\U000e0001 ,)]=<axu1"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(
    arguments=st.dictionaries(st.sampled_from(["q", "a", "file-path"]), VALUES),
    spell=st.sampled_from([repr, ascii, json.dumps]),
    random=st.randoms(use_true_random=True),
)
def test_keyword_arguments_are_read_as_python_or_json_wrote_them(arguments, spell, random):
    text = listed("add(" + ", ".join(f"{key}={spell(value)}" for key, value in arguments.items()) + ")")
    content, [(name, found)] = parse("lfm2", cut(text, random))
    assert (content, name, json.loads(found)) == ("", "add", arguments)


@settings(max_examples=150)
@given(
    parts=st.lists(st.sampled_from([*"'\"\\()[]{}, =<ax1", "**", "q=", "\\u00", "add("]), max_size=14),
    random=st.randoms(use_true_random=True),
)
def test_broken_keyword_arguments_parse_alike_however_they_are_split(parts, random):
    text = listed(f"add({''.join(parts)})")
    assert parse("lfm2", cut(text, random)) == parse("lfm2", list(text)) == parse("lfm2", [text])


@settings(max_examples=150)
@given(
    parts=st.lists(st.sampled_from([*TOOL_FORMATS["glm"].inner_marks, *"q1<\n{", "</tool_call>", glm("add")])),
    random=st.randoms(use_true_random=True),
)
def test_broken_pairs_parse_alike_however_they_are_split(parts, random):
    text = "<tool_call>add" + "".join(parts)
    assert parse("glm", cut(text, random)) == parse("glm", list(text)) == parse("glm", [text])


@settings(max_examples=100)
@given(arguments=st.dictionaries(TEXTS, VALUES, max_size=3), random=st.randoms(use_true_random=True))
def test_gemmas_arguments_are_read_as_they_were_written(arguments, random):
    content, [(name, found)] = parse("gemma4", cut(TOOL_FORMATS["gemma4"].write([("add", arguments)]), random))
    assert (content, name, json.loads(found)) == ("", "add", arguments)


@settings(max_examples=150)
@given(parts=st.lists(st.sampled_from([*'~"\\[]{}, :<a1', "<|", "q:"]), max_size=14), random=st.randoms())
def test_gemmas_broken_arguments_parse_alike_however_they_are_split(parts, random):
    text = gemma("add{" + "".join(parts))
    assert parse("gemma4", cut(text, random)) == parse("gemma4", list(text)) == parse("gemma4", [text])


def test_gemmas_inner_strings_stream_before_they_end():
    _, deltas = new_parser("gemma4").push('<|tool_call>call:add{a:[{q:<|"|>one two')
    assert (deltas[0].name, "".join(delta.arguments for delta in deltas)) == ("add", '{"a": [{"q": "one two')


def test_a_pairs_string_streams_before_it_ends():
    _, deltas = new_parser("glm").push("<tool_call>add<arg_key>q</arg_key><arg_value>one two")
    assert (deltas[0].name, "".join(delta.arguments for delta in deltas)) == ("add", '{"q": "one two')


def test_a_keywords_string_streams_before_it_ends():
    _, deltas = new_parser("lfm2").push("<|tool_call_start|>[add(q='one two")
    assert (deltas[0].name, "".join(delta.arguments for delta in deltas)) == ("add", '{"q": "one two')


def test_arguments_stream_before_the_call_ends():
    _, deltas = new_parser("hermes").push('<tool_call>{"name": "add", "arguments": {"a": 1')
    assert (deltas[0].name, "".join(delta.arguments for delta in deltas)) == ("add", '{"a": 1')


def test_calls_past_the_most_are_dropped():
    assert parse("granite", f"<|tool_call|>[{call(B)}, {call(A)}]", parallel=False) == ("", [["add", "{}"]])


def test_the_format_is_read_from_the_template():
    assert detect_format("{% if tools %}Environment: ipython{% endif %}") is TOOL_FORMATS["llama3"]
    assert detect_format("{{ messages }}") is GENERIC
    assert detect_format("{{ call['type'] + '<\uff5ctool▁sep\uff5c>' + call['name'] }}") is GENERIC  # R1's
    assert detect_format("<tool_call><function={{ name }}><parameter={{ key }}>").syntax is Syntax.XML
