"""GBNF, llama.cpp's notation for grammars, written as Lark.

llguidance's converter parses it, but its output is not used. It makes a lexeme of every rule that it can, and lexemes
are greedy, so that `root ::= word "s"` could never end. GBNF has no lexer. Here a grammar without recursion becomes
one lexeme, and in any other each character is a lexeme. Both keep the language as it is.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as converter

from ..errors import RequestError, quoted
from .json_schema import as_json

MAX_GBNF_CHARACTERS = 1 << 17  # less than for other grammars, because it is parsed in the server's own process

_QUOTED_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#[^\r\n]*', re.DOTALL)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def to_lark(gbnf: str, param: str) -> str:
    if len(gbnf) > MAX_GBNF_CHARACTERS:
        raise RequestError(f"{param} has {len(gbnf)} characters; the limit for GBNF is {MAX_GBNF_CHARACTERS}", param)
    try:
        return _write(converter.GrammarParser().parse(_QUOTED_OR_COMMENT.sub(_plainer, gbnf) + "\n"))
    except converter.GbnfToLarkError as error:
        problem = str(error)
        if error.pos.current() in ("<", "!"):
            problem = f"tokens such as <think> are not supported, so write their text in quotes: {error.pos}"
    except (ValueError, OverflowError) as error:
        problem = str(error)
    except RecursionError:
        problem = "its parentheses nest too deeply"
    raise RequestError(f"{param} is not usable GBNF: {problem[:300]}", param)


def _plainer(found: re.Match[str]) -> str:
    r"""Without comments, and without the escapes that the converter lacks (\-) or garbles (\u)."""

    def respell(escape: re.Match[str]) -> str:
        if not escape[0].startswith(("\\u", "\\U", "\\-")) or escape[0] in ("\\u", "\\U"):
            return escape[0]
        char = _meaning(escape[0])
        return f"\\x{ord(char):02x}" if char.isascii() else char

    return "" if found[0].startswith("#") else _CHARACTER.sub(respell, found[0])


def _meaning(spelling: str) -> str:
    if len(spelling) > 2:
        return chr(int(spelling[2:], 16))
    return _ESCAPES.get(spelling[1], spelling[1]) if len(spelling) == 2 else spelling


def _write(rules: Mapping[str, converter.RuleNode]) -> str:
    uses: dict[str, list[str]] = {}
    wanted = ["root"]
    while wanted:
        if (name := wanted.pop()) not in rules:
            raise ValueError(f"it has no rule {quoted(name)}; add one, as in {name:.60} ::= ...")
        if name not in uses:
            uses[name] = _references(rules[name])
            wanted += uses[name]
    try:
        TopologicalSorter(uses).prepare()
        regular = True
    except CycleError:
        regular = False
    names = {name: f"{'R' if regular else 'r'}{number}" for number, name in enumerate(uses)}
    lines = (f"{names[name]}: {_expression(rules[name].alternatives, names, regular)}" for name in uses)
    return "\n".join([f"start: {names['root']}", *lines])


def _references(rule: converter.ASTNode) -> list[str]:
    nodes = [rule]
    for node in nodes:
        nodes += node.children()
    return [node.name for node in nodes if isinstance(node, converter.RuleRefNode)]


def _expression(node: converter.ASTNode, names: Mapping[str, str], regular: bool) -> str:
    inner = [_expression(child, names, regular) for child in node.children()]
    match node:
        case converter.RuleRefNode(name):
            return names[name]
        case converter.RegexNode(pattern):
            return "/(?s:.)/" if pattern == "." else _character_class(pattern[1:-1])
        case converter.LiteralNode(value):
            text = "".join(map(_meaning, _CHARACTER.findall(value)))
            inner = [as_json(text)] if regular else [*map(as_json, text)]
        case converter.RepetitionNode(_, least, most):
            if most is not None and most < least:
                raise ValueError(f"the repetition {{{least},{most}}} has its larger number first")
            return '""' if most == 0 else f"({inner[0]}{{{least},{most or ''}}})"
        case converter.AlternativeNode() if len(inner) > 1:
            return f"({' | '.join(inner)})"
    return f"({' '.join(inner)})" if len(inner) > 1 else inner[0] if inner else '""'


def _character_class(inside: str) -> str:
    """Each character is given by its number, since && and -- mean more in a regex."""
    negated = "^" * inside.startswith("^")
    items = re.findall(f"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", inside[len(negated) :], re.DOTALL)
    ranges = ("-".join(f"\\x{{{ord(_meaning(end)):x}}}" for end in item if end) for item in items)
    return f"/[{negated}{''.join(ranges)}]/"
