"""Grammars whose tool calls always name a real tool, and fit its schema if they have to."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...grammar.grammar import Grammar, literal
from ...grammar.json_schema import json_rule
from ...text.tokenizer import Tokenizer
from ..marks import ANY_TEXT, either, mark, nested, text_until
from .formats import CALL_HEAD, Syntax, ToolFormat, numbered_id
from .gemma_rules import argument_rules, shared_rules
from .pythonic import SHARED_RULES, keyword_rules
from .tool import Tool
from .xml_rules import function_rules, pair_rules

_SPACE = r"SPACE: /[ \n]/"


def arguments_rule(tool: Tool, held: bool) -> str:
    """A loose tool is `held` to as much of its schema as can be enforced, and otherwise takes any object."""
    if not (held or tool.strict):
        return json_rule({"type": "object"}, "tools")
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    return json_rule(schema, "tools", strict=tool.strict, closed=True, name=f"the tool {tool.name}")


@dataclass(frozen=True)
class CallGrammar:
    tools: Sequence[Tool]
    format: ToolFormat
    parallel: bool
    tokenizer: Tokenizer

    def forced(self) -> Grammar:
        """Calls and nothing else. Where they need no marks, they are plain JSON, which any model can write."""
        if self.format.bare:
            start = 'start: call | "[" call (", " call)* "]"' if self.parallel else "start: call"
        else:
            start = f"start: {self._mark(self.format.opener)} {self._after(self.format.opener)}"
        return Grammar("\n".join([start, *self._calls(held=True)]), "tools")

    def auto(self, answer: Grammar | None) -> Grammar:
        """Calls, or an answer: any text, or what `answer` allows."""
        openers, rules = self.format.openers, []
        if answer:
            rules.append(nested("answer", answer))
            starts = ["answer", *(f"{self._mark(opener)} {self._after(opener)}" for opener in openers)]
        else:
            rules.append("PROSE: " + (r"/\s*[^\s{](?s:.*)/" if self.format.bare else ANY_TEXT))
            starts = ["PROSE?", *[self._after(self.format.opener)] * self.format.bare]
            for index, opener in enumerate(openers):
                rules += text_until(self.tokenizer, f"lead_{index}", opener, "PROSE")
                starts.append(f"lead_{index} {self._after(opener)}")
            if self.format.text_head:
                starts.append(f"lead_0 {literal(self.format.text_head)} (PROSE? | lead_0 {self._after(openers[0])})")
        return Grammar("\n".join([*rules, f"start: {either(starts)}", *self._calls(held=bool(answer))]), "tools")

    def _mark(self, text: str) -> str:
        return mark(self.tokenizer, text)

    def _after(self, opener: str) -> str:
        """The calls that follow an opener."""
        form, closer = self.format, self._mark(self.format.closer) if self.format.closer else ""
        if form.listed:
            items = 'call (", " call)* "]"' if self.parallel else 'call "]"'
            return items if opener.endswith("[") else f'SPACE? "[" {items} {closer}'
        if form.syntax is Syntax.SECTION:
            return f"call{'+' * self.parallel} {closer}"
        if form.syntax is Syntax.XML:
            one = rf'"\n<function=" call "\n" {closer}'
            first = one if opener == form.opener else rf'call ("\n" {closer})?'
        elif form.syntax in (Syntax.NAMED, Syntax.PAIRS, Syntax.GEMMA):
            first = one = f"call {closer}"
        else:
            first = one = f"SPACE? call SPACE? {closer}" if closer else "SPACE? call"
        again = '";"' if form.syntax is Syntax.JSON and not closer else f"SPACE? {self._mark(form.opener)}"
        # Nemotron ends every call with a line break. If that could only lead to another call, it could never stop.
        return f"{first} ({again} {one})* {'SPACE?' if closer else ''}" if self.parallel else first

    def _calls(self, held: bool) -> list[str]:
        form, rules, calls = self.format, [_SPACE], []
        xml = pair_rules(self.tokenizer) if form.syntax is Syntax.PAIRS else function_rules()
        shared = {Syntax.XML: xml.shared, Syntax.PAIRS: xml.shared, Syntax.PYTHON: SHARED_RULES}
        shared[Syntax.GEMMA] = shared_rules(self.tokenizer)
        for index, tool in enumerate(self.tools):
            arguments = f"arguments_{index}"
            plain, own = [f"{arguments}: {arguments_rule(tool, held)}"], None
            if form.syntax is Syntax.XML:
                calls.append(f'{literal(tool.name + ">")} "\\n" {arguments} "</function>"')
                own = xml.parameters(arguments, tool, held)
            elif form.syntax is Syntax.PAIRS:
                calls.append(f'{literal(tool.name)} "\\n"? {arguments}')
                own = xml.parameters(arguments, tool, held)
            elif form.syntax is Syntax.PYTHON:
                own = keyword_rules(arguments, tool, held)
                calls.append(f'{literal(tool.name + ("(" if own else "(**"))} {arguments} ")"')
            elif form.syntax is Syntax.GEMMA:
                calls.append(f"{literal(CALL_HEAD + tool.name)} {arguments}")
                own = argument_rules(arguments, tool, held, self.tokenizer)
            elif form.syntax is Syntax.NAMED:
                *identified, last = map(self._mark, form.inner_marks)
                call_id = f"({identified[0]} /[a-zA-Z0-9]{{9}}/)?" if identified else ""
                calls.append(f"{literal(tool.name)} {call_id} {last} {arguments}")
            elif form.syntax is Syntax.SECTION:
                begin, middle, end = map(self._mark, form.inner_marks)
                name = f"{literal(numbered_id(tool.name, ''))} /[0-9]{{1,6}}/" if form.numbered else literal(tool.name)
                calls.append(f"{begin} {name} {middle} {arguments} {end}")
            else:
                head = f'{{"name": {literal(tool.name)}, "{form.arguments_key}": '
                calls.append(f'{literal(head)} {arguments} "}}"')
            rules += own or plain
        return ["call: " + " | ".join(calls), *rules, *shared.get(form.syntax, ())]
