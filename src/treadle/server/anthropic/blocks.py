"""The turns, blocks and tools of Anthropic's Messages API."""

# ruff: noqa: RUF012 (msgspec copies empty defaults)

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import field

from treadle.chat.conversation import unread_note
from treadle.frontend.api_request import Content, Items, ToolSpec, text_of
from treadle.frontend.fields import Body, Skipped


class ClientTool(ToolSpec):
    """Any other type is one of Anthropic's own tools, which come without a schema."""

    type: Literal["custom"] = "custom"
    input_schema: dict[str, Any] = {}
    defer_loading: bool = False
    cache_control: Any = None


class _Block(Body):
    cache_control: Any = None  # every prefix is cached
    signature: Any = None

    def as_text(self) -> str:
        """What it adds to the text of its turn."""
        return ""


class OtherBlock(Skipped):
    """An image, the work of one of Anthropic's own tools, or a type that is newer than this."""

    def as_text(self) -> str:
        text = self.raw.get("text")
        return text if isinstance(text, str) else unread_note(self.type)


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
    source: TextSource | ContentSource | Skipped
    title: str = ""
    context: str = ""

    def as_text(self) -> str:
        source = self.source
        if isinstance(source, Skipped):
            text = unread_note("document")
        else:
            text = source.data if isinstance(source, TextSource) else text_of(source.content)
        return "\n".join(filter(None, (self.title, self.context, text)))


_Text = TextBlock | ToolReference | SearchResult | Document | OtherBlock
TextBlocks = Content[_Text]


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


class NamedToolReference(Body):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Body):
    type: Literal["tool_definition"]
    definition: ClientTool | Skipped


class ToolChange(_Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: NamedToolReference | ToolDefinition | Skipped


class Compaction(_Block):
    """A summary that stands for all before it. One with no content has failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolChange | Skipped] = []


Block = _Text | Thinking | RedactedThinking | ToolUse | ToolResult | ToolChange | Compaction


class Effort(Body):
    effort: str | None = None


class Turn(Body):
    role: Literal["user", "assistant"]
    content: Content[Block]


class SystemTurn(Body):
    role: Literal["system"]
    content: Content[Block] = ""
    clear_at: str = "never"
    output_config: Effort = field(default_factory=Effort)


def blocks_of(content: str | Sequence[Block]) -> Sequence[Block]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content
