"""From the body of `/v1/chat/completions` to a `Chat`."""

from typing import cast, get_args

from treadle.chat.conversation import (
    Chat,
    Message,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
    read_arguments,
)
from treadle.server.chat_body import Body, check_tools, read_tool

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_chat(body: Body) -> Chat:
    body.refuse("functions", "function_call", reason="is not supported: use tools and tool_choice")
    if body.get("audio") or body.get("modalities") not in (None, [], ["text"]):
        raise body.error("modalities", "may hold text only: this server makes no audio")
    chat = Chat(
        messages=[_message(item) for item in body.children("messages", required=True)],
        tools=[_tool(item) for item in body.children("tools")],
        parallel_tool_calls=body.boolean("parallel_tool_calls", True),
        continue_final_message=body.boolean("continue_final_message"),
        template_kwargs=body.mapping("chat_template_kwargs"),
        separate_reasoning=body.boolean("separate_reasoning", True),
    )
    chat.hint_effort(body.string("reasoning_effort", None))
    last = chat.messages[-1]
    if chat.continue_final_message and (last.role != "assistant" or last.tool_calls):
        problem = "needs the last message to be the assistant's, with no tool calls"
        raise body.error("continue_final_message", problem)
    _read_tool_choice(body, chat)
    check_tools(body, chat)
    return chat


def read_part(part: Body) -> str:
    kind = part.string("type", "text")
    part.skip("annotations", "logprobs")
    if kind not in (*_TEXT_PARTS, "refusal"):
        raise part.must_be("type", "text (this server reads no images, audio or files)")
    return part.text("refusal" if kind == "refusal" else "text")


def read_call_mode(body: Body, key: str) -> ToolChoice:
    return cast("ToolChoice", body.choice(key, get_args(ToolChoice), "auto"))


def read_call_arguments(call: Body) -> dict[str, object]:
    arguments = call.get("arguments")
    return (
        arguments if isinstance(arguments, dict) else read_arguments(call.string("arguments", ""))
    )


def _message(body: Body) -> Message:
    role = ROLES[body.choice("role", ROLES)]
    body.refuse("audio", "function_call")
    body.skip("annotations", "reasoning")
    message = Message(role, body.content("content", read_part), name=body.string("name", None))
    if role == "assistant":
        message.content = message.content or body.string("refusal", "")
        message.reasoning = body.string("reasoning_content", "") or body.string("reasoning", "")
        message.tool_calls = [_tool_call(item) for item in body.children("tool_calls")]
    elif role == "tool":
        message.tool_call_id = body.string("tool_call_id", "")
    return message


def _tool_call(body: Body) -> ToolCall:
    body.choice("type", ["function"], "function")
    body.skip("index")
    function = body.child("function")
    return ToolCall(body.string("id", ""), function.text("name"), read_call_arguments(function))


def _tool(body: Body) -> Tool:
    body.choice("type", ["function"], "function")
    return read_tool(body.child("function"))


def _read_tool_choice(body: Body, chat: Chat) -> None:
    if not isinstance(body.get("tool_choice"), dict):
        chat.tool_choice = read_call_mode(body, "tool_choice")
        return
    choice = body.child("tool_choice")
    if choice.choice("type", ("function", "allowed_tools"), "function") == "function":
        chat.force_call(_chosen_name(choice))
    else:
        allowed = choice.child("allowed_tools")
        chat.tool_choice = read_call_mode(allowed, "mode")
        chat.allowed_tools = [_chosen_name(item) for item in allowed.children("tools")]


def _chosen_name(body: Body) -> str:
    body.skip("type")
    return body.child("function").text("name")
