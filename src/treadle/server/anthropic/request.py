"""The body of `/v1/messages`, and from it to a `Chat`."""

# ruff: noqa: RUF012 (msgspec copies empty defaults)

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from treadle.chat.conversation import Chat, Message, ToolCall
from treadle.frontend.api_request import (
    ApiRequest,
    Content,
    Items,
    JsonSchema,
    NonEmptyItems,
    ToolSpec,
    check_tools,
    set_schema,
    text_of,
)
from treadle.frontend.fields import Body, Skipped
from treadle.frontend.inputs import GenerateInput, Name
from treadle.frontend.sampling_params import Stops, TokenLimit

# Claude Code's first system block. It differs in each request, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_FITS_HERE = Meta(description="a kind of text that fits here (this server reads no images)")


class _Block(Body):
    cache_control: Any = None  # every prefix is cached
    signature: Any = None

    def as_text(self) -> str:
        """What it adds to the text of its turn."""
        return ""


class TextBlock(_Block):
    type: Literal["text"]
    text: str

    def as_text(self) -> str:
        return self.text


class ToolReference(_Block):
    type: Literal["tool_reference"]
    tool_name: str

    def as_text(self) -> str:
        return self.tool_name


class SearchResult(_Block):
    type: Literal["search_result"]
    title: str
    source: str
    content: "TextBlocks" = ""

    def as_text(self) -> str:
        return "\n".join(filter(None, (self.title, self.source, text_of(self.content))))


class TextSource(Body):
    type: Literal["text"]
    data: str
    media_type: Any = None


class ContentSource(Body):
    type: Literal["content"]
    content: "TextBlocks" = ""


class Document(_Block):
    type: Literal["document"]
    source: TextSource | ContentSource
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        source = self.source
        text = source.data if isinstance(source, TextSource) else text_of(source.content)
        return "\n".join(filter(None, (self.title, self.context, text)))


_Text = TextBlock | ToolReference | SearchResult | Document
TextBlocks = Content[Annotated[_Text, _FITS_HERE]]


class Thinking(_Block):
    type: Literal["thinking"]
    thinking: str


class RedactedThinking(_Block):
    type: Literal["redacted_thinking"]


class ToolUse(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks = ""
    is_error: bool = False


class UserTurn(Body):
    role: Literal["user"]
    content: Content[Annotated[_Text | Thinking | RedactedThinking | ToolResult, _FITS_HERE]]


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: Content[Annotated[_Text | Thinking | RedactedThinking | ToolUse, _FITS_HERE]]


class SystemTurn(Body):
    role: Literal["system"]
    content: Content[Annotated[_Text | Thinking | RedactedThinking, _FITS_HERE]]


class ClientTool(ToolSpec):
    """Any other type is one of Anthropic's own tools, which come without a schema."""

    type: Literal["custom"] = "custom"
    input_schema: dict[str, Any] = {}
    cache_control: Any = None


class ToolMode(Body):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class NamedTool(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: str = ""


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema: JsonSchema


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ApiRequest):
    # Clients know when to shorten their history by the words "prompt is too long".
    PROMPT_NAME = "prompt"
    SAMPLING_ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop"}

    messages: NonEmptyItems[UserTurn | AssistantTurn | SystemTurn]
    system: TextBlocks = ""
    rid: Name = ""
    max_tokens: TokenLimit | None = None
    stop_sequences: Stops = []
    tools: Items[ClientTool | Skipped] = []
    tool_choice: ToolMode | NamedTool = field(default_factory=ToolMode)
    thinking: ThinkingConfig = field(default_factory=ThinkingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = {}

    def to_input(self) -> GenerateInput:
        request = super().to_input()
        request.rid = self.rid or f"msg_{secrets.token_hex(12)}"
        if form := self.output_config.format:
            set_schema(request, form.path_of("schema"), form.schema)
        return request

    def to_chat(self) -> Chat:
        system, choice = self._system_text(), self.tool_choice
        messages = [Message("system", system)] if system else []
        messages += (message for turn in self.messages for message in _messages(turn))
        chat = Chat(
            messages=messages,
            tools=[it.to_tool("input_schema") for it in self.tools if isinstance(it, ClientTool)],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            template_kwargs=self.chat_template_kwargs,
        )
        chat.hint_effort(self.output_config.effort)
        if self.thinking.type:
            chat.template_hints["enable_thinking"] = self.thinking.type != "disabled"
        if isinstance(choice, NamedTool):
            chat.force_call(choice.name)
        else:
            chat.tool_choice = "required" if choice.type == "any" else choice.type
        check_tools(chat)
        return chat

    def _system_text(self) -> str:
        system = self.system
        texts = [system] if isinstance(system, str) else [block.as_text() for block in system]
        kept = (it.partition("\n")[2] if it.startswith(_BILLING_HEADER) else it for it in texts)
        return "\n".join(filter(None, kept))


def _messages(turn: UserTurn | AssistantTurn | SystemTurn) -> list[Message]:
    """A user's tool results become turns of their own, ahead of the text beside them."""
    message, results = Message(turn.role, text_of(turn.content)), []
    for block in () if isinstance(turn.content, str) else turn.content:
        if isinstance(block, ToolResult):
            text = ("Error: " if block.is_error else "") + text_of(block.content)
            results.append(Message("tool", text, tool_call_id=block.tool_use_id))
        elif isinstance(block, ToolUse):
            message.tool_calls.append(ToolCall(block.id, block.name, block.input))
        elif isinstance(block, Thinking):
            message.reasoning += block.thinking
    return results if results and not message.content else [*results, message]
