"""Compiles chat templates, in the dialect of transformers. They come with downloads, so they run sandboxed."""

import io
import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ...device.errors import RingmillError
from ..text.tokenizer import Tokenizer
from .controls import ControlTokens

MAX_PROMPT_CHARACTERS = 20 << 20
WAY_OUT = "give a working one with --chat-template, or send a plain prompt to /v1/completions"


def one_line(error: Exception) -> str:
    # The text can quote a client's message, lone surrogates and all, and has to fit in a UTF-8 response.
    return " ".join(str(error).split()).encode(errors="backslashreplace").decode()


class Rejected(Exception):
    """The template called raise_exception."""


class _OwnList(list[Any]):
    """A copy that a template keeps in a namespace, and may change. llama.cpp's Kimi templates queue ids in one."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return own or super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # jinja would print a forbidden attribute as nothing, and the model would get a prompt with a hole in it.
        raise SecurityError(f"it reads {attribute!r} of a {type(obj).__name__}")


class _Namespace(Namespace):
    def __getattribute__(self, name: str) -> Any:
        # Filters call hooks such as __html__ without asking the sandbox, so a template must not be able to plant one.
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


def _namespace(*args: Any, **items: Any) -> _Namespace:
    return _Namespace(
        {key: _OwnList(each) if type(each) is list else each for key, each in dict(*args, **items).items()}
    )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def joined(parts: Iterable[str]) -> str:
    """A template can make far more text than it is given, as indented JSON does of deep lists."""
    text, length = io.StringIO(), 0
    for part in parts:
        if (length := length + len(part)) > MAX_PROMPT_CHARACTERS:
            raise Rejected(f"they make a prompt of more than {MAX_PROMPT_CHARACTERS} characters")
        text.write(part)
    return text.getvalue()


def _reject(message: Any) -> NoReturn:
    raise Rejected(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # jinja's own filter sorts keys and escapes for HTML, which is not the text that models were trained on.
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return joined(encoder.iterencode(value))


class _JoinStrings(NodeTransformer):
    """Some templates write '</' + 'think>' for a token."""

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        match self.generic_visit(node):
            case nodes.Add(left=nodes.Const(value=str(left)), right=nodes.Const(value=str(right))):
                return nodes.Const(left + right, lineno=node.lineno, environment=node.environment)
        return node


class _CountWithoutSignatures(NodeTransformer):
    """LFM2.5 takes '<think>' off a text with [7:]. A bound that comes from `length` counts signatures, and is right."""

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        match self.generic_visit(node):
            case nodes.Getitem(arg=nodes.Slice(start=start, stop=stop, step=None)):
                place: dict[str, Any] = {"lineno": node.lineno, "environment": node.environment}
                bounds = [bound or nodes.Const(None, **place) for bound in (start, stop)]
                if all(isinstance(each.node if isinstance(each, nodes.Neg) else each, nodes.Const) for each in bounds):
                    return nodes.Filter(node.node, "cut", bounds, [], None, None, **place)
        return node


def _literals(trees: Iterable[nodes.Node]) -> Iterator[tuple[nodes.Node, str]]:
    """Each node that holds a string of the template's own, and the name of that field."""
    for tree in trees:
        yield from ((node, "data") for node in tree.find_all(nodes.TemplateData))
        yield from ((node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def compile_templates(
    sources: dict[str, str], tokenizer: Tokenizer
) -> tuple[dict[str, jinja2.Template], ControlTokens]:
    """The templates, with the control tokens in them signed."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_reject,
        strftime_now=lambda format: datetime.now().strftime(format),
        namespace=_namespace,
        dict=lambda *args, **items: dict(*args, **items),  # the class would hand out dict.clear(x) and its like
    )
    try:
        trees = {name: _JoinStrings().visit(sandbox.parse(source)) for name, source in sources.items()}
        controls = ControlTokens(tokenizer, {getattr(*literal) for literal in _literals(trees.values())})
        for node, field in _literals(trees.values()):
            setattr(node, field, controls.sign_literal(getattr(node, field)))
        sandbox.filters["cut"] = controls.cut
        trees = {name: _CountWithoutSignatures().visit(tree) for name, tree in trees.items()}
        return {name: sandbox.from_string(tree) for name, tree in trees.items()}, controls
    except Exception as error:  # deep nesting gets past jinja and fails in Python's compiler
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise RingmillError(f"the chat template does not compile ({line}{one_line(error)}); {WAY_OUT}") from None
