"""The body of `/v1/responses`."""

# ruff: noqa: RUF012 (msgspec copies empty defaults)

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from treadle.chat.conversation import ToolChoice
from treadle.frontend.api_request import (
    ApiRequest,
    Content,
    Items,
    NamedSchema,
    NonEmptyItems,
    set_schema,
)
from treadle.frontend.fields import Body, Skipped
from treadle.frontend.inputs import GenerateInput, Name, TopLogprobs
from treadle.frontend.openai_request import Arguments, Function, TextContent
from treadle.frontend.sampling_params import Stops, TokenLimit
from treadle.frontend.shapes import Refused
from treadle.server.openai.common import new_id

_STATELESS = "is not supported: this server stores nothing, so send the whole conversation as input"
_NeedsState = Annotated[Any, Refused(_STATELESS)]


class FunctionTool(Function):
    type: Literal["function"] = "function"


class FreeText(Body):
    type: Literal["text"] = "text"


class GrammarFormat(Body):
    type: Literal["grammar"]
    syntax: str
    definition: str


class CustomTool(Function):
    type: Literal["custom"]
    format: FreeText | GrammarFormat | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[FunctionTool | CustomTool | Skipped] = []


AnyTool = FunctionTool | CustomTool | Namespace | Skipped  # the last are run by a server


class _Item(Body):
    id: Any = None
    status: Any = None
    phase: Any = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextContent = ""


class ReasoningPart(Body):
    type: Any = None
    text: str

    def as_text(self) -> str:
        return self.text


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Content[ReasoningPart] = ""
    summary: Content[ReasoningPart] = ""


class _CallItem(_Item):
    call_id: str = ""
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: Arguments = ""


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: TextContent = ""


class AdditionalTools(_Item):
    type: Literal["additional_tools"]
    tools: Items[AnyTool] = []


class HostedItem(Skipped):
    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
    ]


class ItemReference(Body):
    type: Annotated[Literal["item_reference"], Refused(f"item_reference {_STATELESS}")]


InputItem = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | AdditionalTools
    | HostedItem
    | ItemReference
)


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTool(ChosenTool):
    type: Literal["function", "custom"] = "function"


class AllowedNamespace(Body):
    type: Literal["namespace"]
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: ToolChoice = "auto"
    tools: Items[AllowedTool | AllowedNamespace | Skipped] = []


class PlainFormat(Body):
    type: Literal["text", "json_object"] = "text"


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextConfig(Body):
    format: PlainFormat | SchemaFormat = field(default_factory=PlainFormat)


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesRequest(ApiRequest):
    PROMPT_NAME = "input"
    SAMPLING_ALIASES = {"max_output_tokens": "max_new_tokens", "stop": "stop"}

    input: str | NonEmptyItems[InputItem]
    instructions: str = ""
    rid: Name = ""
    max_output_tokens: TokenLimit | None = None
    stop: Stops = []
    tools: Items[AnyTool] = []
    tool_choice: ToolChoice | ChosenTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include: Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=64)] = []
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    metadata: Any = None  # echoed in the response
    store: Any = None  # nothing is stored
    previous_response_id: _NeedsState = None
    conversation: _NeedsState = None
    prompt: _NeedsState = None
    background: _NeedsState = None

    def to_input(self) -> GenerateInput:
        request, form = super().to_input(), self.text.format
        request.rid = self.rid or new_id("resp_")
        request.top_logprobs_num = self.top_logprobs
        request.return_logprob = bool(
            self.top_logprobs or "message.output_text.logprobs" in self.include
        )
        request.field_names["top_logprobs_num"] = "top_logprobs"
        if isinstance(form, SchemaFormat):
            set_schema(request, form.path_of("schema"), form.schema)
        elif form.type == "json_object":
            set_schema(request, form.json_path, {"type": "object"})
        return request
