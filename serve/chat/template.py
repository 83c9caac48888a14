"""Renders OpenAI-shaped messages with a model's chat template. Templates come with downloads, so they run sandboxed."""

import io
import json
import os
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ...device.errors import RingmillError
from ...models.sources.source import Source, open_source
from ..text.tokenizer import Tokenizer

MAX_PROMPT_CHARACTERS = 20 << 20
_WAY_OUT = "give a working one with --chat-template, or send a plain prompt to /v1/completions"


class TemplateFailed(RingmillError):
    """The template broke on its input, and did not reject it on purpose."""


class ChatTemplate:
    """A model's chat template, or else `override`: a file, or the template itself.

    The model's own never stops it loading, because completions work without one. `problem` says why chat will not.
    """

    def __init__(
        self, model: Path | Source, tokenizer: Tokenizer, override: str | os.PathLike[str] | None = None
    ) -> None:
        self.source: str | None = None
        self.tool_source = ""  # the one that renders a conversation with tools
        self.problem: str | None = None
        self._special_tokens = tokenizer.special_tokens
        self._templates: dict[str, jinja2.Template] = {}
        try:
            sources = (
                _find_sources(open_source(model)) if override is None else {"default": _given(os.fspath(override))}
            )
            self.source = sources.get("default")
            self.tool_source = sources.get("tool_use", self.source or "")
            if self.source is None:
                others = f", only {sorted(sources)}" if sources else " (base models have none)"
                self.problem = f"this model has no chat template to use by default{others}; {_WAY_OUT}"
            self._templates = {name: _compile(sources[name]) for name in ("default", "tool_use") if name in sources}
        except RingmillError as error:
            if override is not None:
                raise RingmillError(f"{str(error).removesuffix('; ' + _WAY_OUT)} (--chat-template)") from None
            self.problem = str(error)

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The prompt for `normalised` messages. It holds its own BOS, so encode it with `special=False`."""
        template = self._templates.get("tool_use" if tools and "tool_use" in self._templates else "default")
        if template is None:
            raise RingmillError(self.problem)
        context = {**self._special_tokens, "documents": None, **variables}
        context |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return _joined(template.generate(context, messages=messages))
        except _Rejected as error:
            raise RingmillError(f"the chat template rejects these messages: {_one_line(error)}") from None
        except SecurityError as error:
            raise RingmillError(f"the sandbox refused the chat template ({_one_line(error)}); {_WAY_OUT}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailed(
                f"the chat template failed ({type(error).__name__}: {_one_line(error)}); "
                "check that the model takes these roles and fields"
            ) from None


def _given(override: str) -> str:
    inline = ("{{" in override or "{%" in override) and not os.path.isfile(override)
    source = override if inline or not override else _read(Path(override).expanduser())
    if not source.strip() or re.match(r'\s*\{\s*"', source):
        raise RingmillError(f"{override!r:.80} is empty or JSON; give a Jinja template")
    return source


def _find_sources(model: Source) -> dict[str, str]:
    """Templates by name. Files of their own are the newer layout, and replace those in tokenizer_config.json."""
    paths = {"default": model.path / "chat_template.jinja"}
    paths |= {path.stem: path for path in (model.path / "additional_chat_templates").glob("*.jinja")}
    if sources := {name: _read(path) for name, path in paths.items() if path.exists()}:
        return sources

    settings = model.document("tokenizer_config.json")
    match settings.values.get("chat_template"):
        case None | "":
            return {}
        case str(source):
            return {"default": source}
        case dict(named) if all(isinstance(source, str) for source in named.values()):
            return named
        case list(entries) if all(_is_named_template(entry) for entry in entries):
            return {entry["name"]: entry["template"] for entry in entries}
        case other:
            raise RingmillError(
                f"{settings.where} has chat_template {other!r:.60}, which is not a template; {_WAY_OUT}"
            )


def _is_named_template(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise RingmillError(f"the chat template {path} cannot be read ({reason}); check the file") from None


def _one_line(error: Exception) -> str:
    # The text can quote a client's message, lone surrogates and all, and has to fit in a UTF-8 response.
    return " ".join(str(error).split()).encode(errors="backslashreplace").decode()


class _Rejected(Exception):
    """The template called raise_exception."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # jinja would print a forbidden attribute as nothing, and the model would get a prompt with a hole in it.
        raise SecurityError(f"it reads {attribute!r} of a {type(obj).__name__}")


class _Namespace(Namespace):
    def __getattribute__(self, name: str) -> Any:
        # Filters call hooks such as __html__ without asking the sandbox, so a template must not be able to plant one.
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> Node:
        line = parser.stream.expect("name:generation").lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _joined(parts: Iterable[str]) -> str:
    """A template can make far more text than it is given, as indented JSON does of deep lists."""
    text, length = io.StringIO(), 0
    for part in parts:
        if (length := length + len(part)) > MAX_PROMPT_CHARACTERS:
            raise _Rejected(f"they make a prompt of more than {MAX_PROMPT_CHARACTERS} characters")
        text.write(part)
    return text.getvalue()


def _reject(message: Any) -> NoReturn:
    raise _Rejected(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    # jinja's own filter sorts keys and escapes for HTML, which is not the text that models were trained on.
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _joined(encoder.iterencode(value))


def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_reject,
        strftime_now=lambda format: datetime.now().strftime(format),
        namespace=_Namespace,
        dict=lambda *args, **items: dict(*args, **items),  # the class would hand out dict.clear(x) and its like
    )
    try:
        return sandbox.from_string(source)
    except Exception as error:  # deep nesting gets past jinja and fails in Python's compiler
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise RingmillError(f"the chat template does not compile ({line}{_one_line(error)}); {_WAY_OUT}") from None
