"""Grammars whose tool calls always name a real tool and fit its schema."""

from collections.abc import Iterable, Sequence

from ...decoding.grammar import Grammar, literal
from ...decoding.json_schema import json_rule
from ...text.tokenizer import Tokenizer
from .formats import ToolFormat
from .tool import Tool

_LIST = '"[" call (", " call)* "]"'


def forced_grammar(tools: Sequence[Tool], call_format: ToolFormat | None, parallel: bool) -> Grammar:
    """Calls and nothing else, as plain JSON, which any model can write."""
    start = f"start: {_LIST}" if parallel else "start: call"
    return Grammar(
        "\n".join([start, *_call_rules(tools, call_format.arguments_key if call_format else "arguments")]), "tools"
    )


def auto_grammar(
    tools: Sequence[Tool], call_format: ToolFormat, parallel: bool, tokenizer: Tokenizer, answer: Grammar | None
) -> Grammar:
    """Calls in the model's own format, or an answer: any text, or what `answer` allows."""

    def mark(text: str) -> str:
        token = tokenizer.token_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    opener = _either(map(mark, call_format.openers))
    one = "SPACE? call" + (f" SPACE? {mark(call_format.closer)}" if call_format.closer else "")
    if call_format.listed:
        calls = f"SPACE? {_LIST}" if parallel else 'SPACE? "[" call "]"'
    else:
        again = f"SPACE? {opener}" if call_format.closer else '";"'
        calls = f"{one} ({again} {one})*" if parallel else one
    rules = [f"calls: {calls}", r"SPACE: /[ \n]/", *_call_rules(tools, call_format.arguments_key)]
    if answer:  # a grammar of its own, so that its rules' names cannot clash with these
        rules += [f"start: answer | {opener} calls", f"answer: %lark {{\n{answer.lark}\n}}"]
    else:
        # The parser reads text, so an opener written in ordinary tokens opens a call too. `lead` is a lazy rule,
        # which stops at the first such opener. PROSE is greedy, and would run past it.
        starts = ["PROSE?", "lead calls"]
        starts += [f"PROSE? {mark(text)} calls" for text in call_format.openers if tokenizer.token_id(text) is not None]
        if call_format.bare:
            starts.append("calls")
        prose = r"/\s*[^\s{](?s:.*)/" if call_format.bare else "/(?s:.+)/"
        spelled = _either(map(literal, call_format.openers))
        rules += [f"start: {_either(starts)}", f"lead[lazy]: PROSE? {spelled}", f"PROSE: {prose}"]
    return Grammar("\n".join(rules), "tools")


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _call_rules(tools: Sequence[Tool], arguments_key: str) -> list[str]:
    rules, calls = [], []
    for index, tool in enumerate(tools):
        schema = {"type": "object", **(tool.parameters or {"properties": {}})}
        if "properties" in schema:  # a function takes no arguments but its own, unless its schema says so
            schema.setdefault("additionalProperties", False)
        rules.append(f"arguments_{index}: {json_rule(schema, 'tools')}")
        head = f'{{"name": {literal(tool.name)}, "{arguments_key}": '
        calls.append(f'{literal(head)} arguments_{index} "}}"')
    return ["call: " + " | ".join(calls), *rules]
