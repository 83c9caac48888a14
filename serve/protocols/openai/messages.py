"""The messages and tools in an OpenAI chat request, and the Conversation that they stand for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ...chat.conversation import Conversation
from ...chat.picture_parts import is_picture
from ...chat.tools.results import with_notes
from ...chat.tools.tool import TOOL_NAME
from ...errors import RequestError
from ..body import Body
from ..foreign_fields import Neutral

MAX_MESSAGES = 16_384
MAX_TOOLS = 256


class ContentPart(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Any = Field(None, description='A data: URL, or {"url": ...} with one. `detail` has no effect.')

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs its text")
        return self


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(Body):
    UNSUPPORTED: ClassVar[Neutral] = {
        "images": ([],),  # Ollama's pictures
        "prefix": (False,),  # Mistral's way to continue a message
    }

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning: Any = Field(None, description="The assistant's earlier reasoning. `reasoning_content` is read too.")

    @model_validator(mode="before")
    @classmethod
    def _readable_results(cls, given: Any) -> Any:
        """Agents pass a tool's parts on as they got them, in any protocol's shape."""
        match given:
            case {"role": "tool" | "ipython", "content": list(parts)}:
                parts = [{"type": "image_url", "image_url": p.get("image_url")} if is_picture(p) else p for p in parts]
                return given | {"content": with_notes(parts, keep_pictures=True)}
        return given


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Function(Body):
    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Hold this tool's calls to its schema under tool_choice auto too.")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: dict[str, Any]


class Templating(Body):
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = Field(None, description="Go on with the assistant's last message.")
    reasoning_effort: str | None = Field(None, description='For the chat template. "none" switches thinking off.')
    add_special_tokens: bool | None = Field(None, description="By default only for a plain prompt: templates add BOS.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the chat template.")

    def conversation(self, messages: list[Message], **more: Any) -> Conversation:
        for index, message in enumerate(messages):
            if message.content is None and message.role != "assistant":
                raise RequestError(f"messages[{index}] has no content", "messages")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false", "add_generation_prompt"
            )
        # Not dumped, which would copy the largest schema while it holds the GIL.
        given = {name: value for name in Templating.model_fields if (value := getattr(self, name)) is not None}
        given["tools"] = [dict(tool) | {"function": dict(tool.function)} for tool in self.tools or ()]
        return Conversation([message.model_dump(exclude_none=True) for message in messages], **given, **more)
