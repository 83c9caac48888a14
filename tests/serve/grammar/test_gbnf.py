"""GBNF keeps its language on the way to llguidance. Python's re says what that language is."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from ringmill.serve.errors import RequestError
from ringmill.serve.grammar.gbnf import MAX_GBNF_CHARACTERS
from ringmill.serve.grammar.grammar import Grammar

BYTES = LLTokenizer("byte")
LANGUAGES = [
    ('root ::= word "b"\nword ::= [ab]+', "[ab]+b", "abc"),  # a greedy lexeme would swallow the last b
    ('root ::= ("a" | "ab") "bc"', "ab?bc", "abc"),
    ('root ::= "a"{2} "b"{1,} "c"{0,1} "a"{0} | ', "(aab+c?)?", "abc"),
    (
        r'root ::= "\u00e9a" [\u0061-\u0062] | "\x41\U0001F600" | "\u0022\\\[" | "\t"',
        'éa[ab]|A😀|"\\\\\\[|\t',
        'éabA😀"\\[\t',
    ),
    (r"root ::= [a&&b] [+\-/] [~^-]", "[a&b][-+/][~^-]", "a&+-,/^"),
    (r'root ::= [^\]"\\a] .', r'(?s)[^\]"\\a].', 'ab]"\\\n'),
    ('# a "comment\r\nroot ::= (\n  "#" | # ::= [\n  [#a]\n)+ # last', "[#a]+", "#ab"),
    ('root ::= start a-b a_b aB\nstart ::= "a"\na-b ::= "b"\na_b ::= "c"\naB ::= "a"?', "abca?", "abc"),
]


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return all(map(matcher.consume_token, text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize(("gbnf", "regex", "alphabet"), LANGUAGES)
def test_the_language_is_kept(gbnf, regex, alphabet, recursive):
    if recursive:
        gbnf = gbnf.replace("root ::=", 'root ::= inner | "@" root\ninner ::=') + ('""' if gbnf.endswith("| ") else "")
    matcher = LLMatcher(BYTES, Grammar.of_text(gbnf, "grammar").lark, log_level=0)
    assert not matcher.get_error()
    lengths = range(5 if len(alphabet) < 4 else 4)
    texts = ["".join(each) for length in lengths for each in itertools.product(alphabet, repeat=length)]
    wanted = [text for text in texts if re.fullmatch(regex, text)]
    assert wanted and [text for text in texts if accepts(matcher, text)] == wanted
    assert accepts(matcher, "@@" + wanted[-1]) == recursive


@pytest.mark.parametrize(
    ("gbnf", "reason"),
    [
        ('start ::= "a"', "no rule 'root'"),
        ("root ::= missing", "no rule 'missing'"),
        ('root ::= "a"\nb = "c"', "Expected ::= at line 2"),
        ('root ::= "a\\', "escape"),
        ("root ::= " + "[" * 50_000, "end of input"),
        ("root ::= " + "(" * 50_000, "nest too deeply"),
        ('root ::= "a"{3,2}', "larger number first"),
        (r'root ::= "\UFFFFFFFF"', "not usable GBNF"),
        ("root ::= <think>", "tokens such as <think>"),
        ("root ::= " + "." * MAX_GBNF_CHARACTERS, "the limit for GBNF"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_grammar_is_refused_with_the_reason(gbnf, reason):
    with pytest.raises(RequestError, match=reason):
        Grammar.of_gbnf(gbnf, "grammar")


def test_lark_that_mentions_gbnf_stays_lark():
    lark = 'start: "a"\n// root ::= "b"'
    assert Grammar.of_text(lark, "grammar").lark == lark
