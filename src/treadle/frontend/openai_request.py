"""The body of OpenAI's chat completions, which callers without a server take too."""

# ruff: noqa: RUF012 (msgspec copies empty defaults)

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from treadle.chat.conversation import Chat, Message, ToolCall, ToolChoice, read_arguments
from treadle.frontend.api_request import (
    ApiRequest,
    Content,
    Items,
    JsonSchema,
    NamedSchema,
    NonEmptyItems,
    ToolSpec,
    check_continuation,
    check_tools,
    set_schema,
    text_of,
)
from treadle.frontend.fields import Body, read
from treadle.frontend.inputs import GenerateInput, Name, TopLogprobs
from treadle.frontend.sampling_params import Count, NumReplies, Stops
from treadle.frontend.shapes import Deferred, Refused, Unsupported


class TextFormat(Body):
    type: Literal["text"]


class JsonObjectFormat(Body):
    type: Literal["json_object"]
    schema: Deferred[JsonSchema] = {}


class JsonSchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StructuralTagFormat(Body):
    type: Literal["structural_tag"]
    structures: Deferred[NonEmptyItems[dict[str, Any]]]
    triggers: Deferred[NonEmptyItems[str]]


class StreamOptions(Body):
    include_usage: bool = False


_Empty = Annotated[dict[str, Any], Meta(max_length=0)]
ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat | StructuralTagFormat | _Empty


class CompletionSettings(ApiRequest):
    """The fields that completions and chat share."""

    SAMPLING_ALIASES = {
        "max_tokens": "max_new_tokens",
        "max_completion_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "n": "n",
        "stop": "stop",
    }

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: NumReplies = 1
    stop: Stops = []
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = field(default_factory=StreamOptions)

    def to_input(self) -> GenerateInput:
        request = super().to_input()
        match self.response_format:
            case JsonObjectFormat(schema=schema):
                set_schema(request, "response_format", schema or {"type": "object"})
            case JsonSchemaFormat(json_schema=spec):
                set_schema(request, spec.path_of("schema"), spec.schema)
            case StructuralTagFormat(structures=structures, triggers=triggers):
                tags = {"structures": structures, "triggers": triggers}
                request.sampling_params["structural_tag"] = tags
                request.field_names["structural_tag"] = "response_format"
        return request


class TextPart(Body):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str
    annotations: Any = None
    logprobs: Any = None

    def as_text(self) -> str:
        return self.text


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str

    def as_text(self) -> str:
        return self.refusal


_ONLY_TEXT = Meta(description="text (this server reads no images, audio or files)")
TextContent = Content[Annotated[TextPart | RefusalPart, _ONLY_TEXT]]
Arguments = str | dict[str, Any]


class FunctionName(Body):
    name: str


class FunctionCall(FunctionName):
    arguments: Arguments = ""


def as_object(arguments: Arguments) -> dict[str, Any]:
    return read_arguments(arguments) if isinstance(arguments, str) else arguments


class ChatToolCall(Body):
    type: Literal["function"] = "function"
    id: str = ""
    index: Any = None
    function: FunctionCall


class _ChatMessage(Body):
    content: TextContent = ""
    name: str | None = None
    annotations: Any = None
    audio: Unsupported = None
    function_call: Unsupported = None


class PromptMessage(_ChatMessage):
    role: Literal["system", "developer", "user"]

    def to_message(self) -> Message:
        return Message(
            "user" if self.role == "user" else "system", text_of(self.content), self.name
        )


class AssistantMessage(_ChatMessage):
    role: Literal["assistant"]
    refusal: Deferred[str] = ""  # beside `content` it may hold anything
    reasoning_content: str = ""
    reasoning: Deferred[str] = ""  # beside `reasoning_content` it may hold anything
    tool_calls: Items[ChatToolCall] = []

    def to_message(self) -> Message:
        calls = [
            ToolCall(call.id, call.function.name, as_object(call.function.arguments))
            for call in self.tool_calls
        ]
        text = text_of(self.content) or read(str, self.refusal, self.path_of("refusal"))
        reasoning = self.reasoning_content or read(str, self.reasoning, self.path_of("reasoning"))
        return Message(self.role, text, self.name, reasoning, calls)


class ToolMessage(_ChatMessage):
    role: Literal["tool"]
    tool_call_id: str = ""

    def to_message(self) -> Message:
        return Message(self.role, text_of(self.content), self.name, tool_call_id=self.tool_call_id)


class Function(ToolSpec):
    parameters: dict[str, Any] = {}


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChosenFunction(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunction(ChosenFunction):
    type: Any = None


class AllowedFunctions(Body):
    mode: ToolChoice = "auto"
    tools: Items[AllowedFunction] = []


class AllowedFunctionsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions = field(default_factory=AllowedFunctions)


_Superseded = Annotated[Any, Refused("is not supported: use tools and tool_choice")]


class ChatCompletionRequest(CompletionSettings):
    PROMPT_NAME = "messages"

    messages: NonEmptyItems[PromptMessage | AssistantMessage | ToolMessage]
    rid: Name = ""
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[ChatTool] = []
    tool_choice: ToolChoice | ChosenFunction | AllowedFunctionsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    modalities: Deferred[Annotated[list[Literal["text"]], Meta(max_length=1)]] = []
    audio: Deferred[_Empty] = {}
    functions: _Superseded = None
    function_call: _Superseded = None

    def __post_init__(self) -> None:
        if self.audio or self.modalities not in ([], ["text"]):
            raise self.field_error("modalities", "may hold text only: this server makes no audio")

    def to_input(self) -> GenerateInput:
        request = super().to_input()
        request.rid = self.rid
        request.return_logprob, request.top_logprobs_num = self.logprobs, self.top_logprobs
        request.field_names |= {"return_logprob": "logprobs", "top_logprobs_num": "top_logprobs"}
        return request

    def to_chat(self) -> Chat:
        chat = Chat(
            messages=[message.to_message() for message in self.messages],
            tools=[tool.function.to_tool() for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
            separate_reasoning=self.separate_reasoning,
        )
        chat.hint_effort(self.reasoning_effort)
        check_continuation(chat)
        match self.tool_choice:
            case ChosenFunction(function=function):
                chat.force_call(function.name)
            case AllowedFunctionsChoice(allowed_tools=allowed):
                chat.tool_choice = allowed.mode
                chat.allowed_tools = [tool.function.name for tool in allowed.tools]
            case mode:
                chat.tool_choice = mode
        check_tools(chat)
        return chat
