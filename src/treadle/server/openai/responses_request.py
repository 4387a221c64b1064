"""The body of `/v1/responses`."""

# ruff: noqa: RUF012 (msgspec copies empty defaults)

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from treadle.chat.conversation import ToolChoice
from treadle.frontend.api_request import ApiRequest, Items
from treadle.frontend.extra_fields import format_is
from treadle.frontend.fields import Body
from treadle.frontend.inputs import GenerateInput, Name, TopLogprobs
from treadle.frontend.openai_reply import new_id
from treadle.frontend.shapes import Refused, Unsupported
from treadle.server.openai.responses_items import (
    AnyTool,
    InputItem,
    ReasoningConfig,
    TextConfig,
    ToolByName,
    ToolPointer,
)


class ChosenTool(ToolByName):
    type: Literal["function", "custom"]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: ToolChoice = "auto"
    tools: Items[ToolPointer] = []


class ResponsesRequest(ApiRequest):
    PROMPT_NAME = "input"
    SAMPLING_ALIASES = {"max_output_tokens": "max_new_tokens", "stop": "stop"}

    input: str | Items[InputItem] = []  # empty only after `previous_response_id`
    instructions: str = ""
    rid: Name = ""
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
    store: bool = True
    previous_response_id: Name = ""
    conversation: Annotated[Any, Refused("is not supported: use previous_response_id")] = None
    response_format: Annotated[Any, format_is("text.format")] = None
    prompt: Unsupported = None
    background: Unsupported = None

    def to_input(self) -> GenerateInput:
        """All but the prompt and the text format, which the input may change."""
        request = super().to_input()
        request.rid = self.rid or new_id("resp_")
        request.top_logprobs_num = self.top_logprobs
        request.return_logprob = bool(
            self.top_logprobs or "message.output_text.logprobs" in self.include
        )
        request.field_names["top_logprobs_num"] = "top_logprobs"
        return request
