"""The bodies of /api/chat and /api/generate, and the conversations that they stand for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from ....ops import MAX_LOGPROBS
from ...chat.conversation import THINKING_SWITCHES, Conversation
from ...errors import RequestError
from ...grammar.grammar import Grammar, only_one
from ..encoding import Json
from ..foreign_fields import CHATTING, SYNONYMS, Neutral
from ..generation import Ints, OneAnswer, Strings, example
from ..openai.messages import MAX_MESSAGES, MAX_TOOLS, Tool
from ..served import Served
from .body import ModelRequest
from .context import unpacked
from .messages import Message, translated

# These place a model in memory, or say how a prompt is cut. The server's flags do the first, and no prompt is cut.
_NO_EFFECT = (
    *("num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "draft_num_predict"),
    *("numa", "low_vram", "f16_kv", "use_mmap", "use_mlock"),
)


class Options(OneAnswer):
    """Ollama's names for sampling, and those of this server's other routes."""

    UNSUPPORTED: ClassVar[Neutral] = CHATTING | {"penalize_newline": (True,), "vocab_only": (False,)}
    OTHER_NAMES = (*SYNONYMS, *_NO_EFFECT)


_OPTION_NAMES = {*(field.alias or name for name, field in Options.model_fields.items()), *Options.OTHER_NAMES}


class GeneratingRequest(ModelRequest):
    UNSUPPORTED: ClassVar[Neutral] = CHATTING | {"_debug_render_only": (False,)}

    stream: bool | None = Field(None, description="The default is true.")
    options: Options = Field(default_factory=Options.model_construct)
    format: Literal["", "json"] | dict[str, Any] | None = Field(None, description='"json", or a JSON schema.')
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, given: Any) -> Any:
        """Some clients put an option at the top of the body. The one in `options` wins."""
        if not (isinstance(given, dict) and isinstance(options := given.get("options") or {}, dict)):
            return given
        strays = {name: given[name] for name in sorted(_OPTION_NAMES - cls.model_fields.keys()) if name in given}
        rest = {name: value for name, value in given.items() if name not in strays}
        return rest | {"options": strays | {name: value for name, value in options.items() if value is not None}}

    def sampling(self, served: Served) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self.options.sampling(served.adapter) | {"logprobs": logprobs}

    def grammar(self) -> Grammar | None:
        schema = {"type": "object"} if self.format == "json" else self.format
        asked = Grammar.of_schema(schema, "format") if isinstance(schema, dict) else None
        return only_one([each for each in (asked, self.options.grammar()) if each])

    def _conversation(self, served: Served, messages: Sequence[Message], tools: Sequence[Json] = ()) -> Conversation:
        """As in Ollama, an assistant's message at the end is continued."""
        if self.think and "think" not in served.engine.model.card.abilities:
            raise RequestError(f"{served.name} does not support thinking; leave think out", "think")
        turns, switches = translated(messages), dict.fromkeys(THINKING_SWITCHES if self.think is True else (), True)
        begun = turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
        if begun and not turns[-1]["content"]:  # a chat page's place for the answer
            turns, begun = turns[:-1], False
        return Conversation(
            turns,
            tools,
            continue_final_message=begun,
            reasoning_effort="none" if self.think is False else self.think if isinstance(self.think, str) else None,
            chat_template_kwargs=switches | (self.options.chat_template_kwargs or {}),
        )


class OllamaChatRequest(GeneratingRequest):
    model_config = example(messages=[{"role": "user", "content": "Why is the sky blue?"}], options={"num_predict": 64})

    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    system: str | None = Field(None, description="The system prompt, if `messages` have none.")

    def conversation(self, served: Served) -> Conversation:
        messages = self.messages or []
        if self.system and all(message.role != "system" for message in messages):
            messages = [Message(role="system", content=self.system), *messages]
        tools = [dict(tool) | {"function": dict(tool.function)} for tool in self.tools or ()]
        return self._conversation(served, messages, tools)


class OllamaGenerateRequest(GeneratingRequest):
    model_config = example(prompt="Why is the sky blue?", options={"num_predict": 64})

    prompt: str | None = None
    system: str | None = None
    suffix: str | None = Field(None, description="The text after the answer, for a model that fills in the middle.")
    raw: bool | None = Field(None, description="Continue the prompt as it is, with no chat template.")
    context: Ints | None = Field(None, description="That of an earlier reply, to go on with its conversation.")
    images: Strings | None = None

    def texts(self) -> list[str]:
        """The system prompt, and then the user's and the assistant's texts in turn."""
        system, *earlier = unpacked(self.context) if self.context else [""]
        return [self.system or system, *earlier, self.prompt or ""]

    def conversation(self, served: Served, texts: Sequence[str]) -> Conversation:
        messages = [Message(role="system", content=texts[0])] if texts[0] else []
        messages += [Message(role="assistant" if i % 2 else "user", content=text) for i, text in enumerate(texts[1:])]
        messages[-1].images = self.images
        return self._conversation(served, messages)

    def check_untemplated(self, why: str) -> None:
        for name in ("system", "context", "images", "think"):
            if getattr(self, name):
                raise RequestError(f"{name} needs the chat template, and {why}; leave {name} out", name)
