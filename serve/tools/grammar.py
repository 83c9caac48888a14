"""Grammars whose tool calls always name a real tool and fit its schema."""

from collections.abc import Sequence

from ..grammar import Grammar, json_rule, literal
from ..text import Tokenizer
from .formats import Tool, ToolFormat


def forced_grammar(tools: Sequence[Tool], form: ToolFormat | None, parallel: bool) -> Grammar:
    """Calls and nothing else, as plain JSON, which any model can write."""
    start = 'start: "[" call (", " call)* "]"' if parallel else "start: call"
    return Grammar("\n".join([start, *_call_rules(tools, form.arguments_key if form else "arguments")]), "tools")


def auto_grammar(
    tools: Sequence[Tool], form: ToolFormat, parallel: bool, tokenizer: Tokenizer, answer: Grammar | None
) -> Grammar:
    """Calls in the model's own format, or an answer: any text, or what `answer` allows."""

    def mark(text: str) -> str:
        token = tokenizer.token_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    opener, more = mark(form.opener), "*" if parallel else "{0,0}"
    if form.listed:
        calls = f'SPACE? "[" call (", " call){more} "]"'
    else:
        one = "SPACE? call" + (f" SPACE? {mark(form.closer)}" if form.closer else "")
        again = f"SPACE? {opener}" if form.closer else '";"'
        calls = f"{one} ({again} {one}){more}"
    rules = [f"calls: {calls}", r"SPACE: /[ \n]/", *_call_rules(tools, form.arguments_key)]
    if answer:
        rules += [f"start: answer | {opener} calls", answer.lark.replace("start:", "answer:", 1)]
    elif form.bare:
        rules += [f"start: PROSE | {opener}? calls", r"PROSE: /\s*[^\s{](?s:.*)/"]
    elif tokenizer.token_id(form.opener) is None:  # a lazy rule ends at the first opener, where PROSE would run past it
        rules += ["start: PROSE | lead calls", f"lead[lazy]: PROSE {opener}", "PROSE: /(?s:.*)/"]
    else:
        rules += [f"start: PROSE ({opener} calls)?", "PROSE: /(?s:.*)/"]
    return Grammar("\n".join(rules), "tools")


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
