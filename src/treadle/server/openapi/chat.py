"""The request bodies of the OpenAI and Anthropic routes."""

from functools import partial

from treadle.server.chat_body import MAX_ITEMS
from treadle.server.openai.chat_request import ROLES
from treadle.server.openai.responses_request import HOSTED_ITEMS
from treadle.server.openapi import shapes as s
from treadle.server.openapi.shapes import BOOLEAN, OBJECT, STRING, Schema, either, fields, one_of

_items = partial(s.list_of, most=MAX_ITEMS)


def _kind(name: str, required: dict[str, Schema] | None = None, /, **optional: Schema) -> Schema:
    return fields({"type": one_of(name), **(required or {})}, **optional)


def _content(*parts: Schema) -> Schema:
    return either(STRING, _items(either(*parts)))


_SHARED = s.SAMPLING | {
    "stream": BOOLEAN,
    "rid": s.NAME,
    "priority": s.PRIORITY,
    "cache_salt": s.NAME,
    "extra_key": s.NAME,
}
_NAMED = {"name": STRING}
_TOOL_NAME = {"name": s.text(256, 1)}
_ABOUT_TOOL = {"description": STRING, "strict": BOOLEAN}
_CALL_MODE = one_of("auto", "none", "required")
_ARGUMENTS = either(STRING, OBJECT)
_ROLE = {"role": one_of(*ROLES)}
_TEXT = _content(
    fields({"text": STRING}, type=one_of("text", "input_text", "output_text")),
    _kind("refusal", {"refusal": STRING}),
)
# A tool or an item that this server cannot run is skipped, whatever else it holds.
_OTHER_TOOL = fields({"type": STRING | {"not": {"enum": ["function", "custom", "namespace"]}}})

_STRUCTURE = OBJECT | {"examples": [{"begin": "a", "schema": {}, "end": "b"}]}
_COMPLETION = _SHARED | {
    "max_tokens": s.COUNT,
    "max_completion_tokens": s.COUNT,
    "min_tokens": s.COUNT,
    "n": s.N,
    "stop": s.STOP,
    "stream_options": fields(include_usage=BOOLEAN),
    "response_format": either(
        _kind("text"),
        _kind("json_object", schema=OBJECT),
        _kind("json_schema", {"json_schema": fields({"schema": OBJECT})}),
        _kind(
            "structural_tag",
            {"structures": s.list_of(_STRUCTURE, least=1), "triggers": s.list_of(STRING, least=1)},
        ),
    ),
}
_COMPLETIONS = fields(
    {"prompt": s.one_or_list(either(s.PROMPT_TEXT, s.PROMPT_IDS))},
    **_COMPLETION | {"rid": s.one_or_list(s.NAME)},
    echo=BOOLEAN,
    logprobs=s.TOP_LOGPROBS,
    best_of=s.integer(1),
)

_FUNCTION = one_of("function")
_CHOSEN = {"function": fields(_NAMED)}
_CHAT_MESSAGE = either(
    fields({"role": one_of("user", "system", "developer")}, content=_TEXT, name=STRING),
    fields({"role": one_of("tool")}, content=_TEXT, name=STRING, tool_call_id=STRING),
    fields(
        {"role": one_of("assistant")},
        content=_TEXT,
        **dict.fromkeys(("name", "refusal", "reasoning", "reasoning_content"), STRING),
        tool_calls=_items(
            fields({"function": fields(_NAMED, arguments=_ARGUMENTS)}, type=_FUNCTION, id=STRING)
        ),
    ),
)
_CHAT_TOOL = {"function": fields(_TOOL_NAME, parameters=OBJECT, **_ABOUT_TOOL)}
_CHAT = fields(
    {"messages": _items(_CHAT_MESSAGE, least=1)},
    **_COMPLETION,
    logprobs=BOOLEAN,
    top_logprobs=s.TOP_LOGPROBS,
    tools=_items(fields(_CHAT_TOOL, type=_FUNCTION)),
    tool_choice=either(
        _CALL_MODE,
        fields(_CHOSEN, type=_FUNCTION),
        _kind(
            "allowed_tools",
            {"allowed_tools": fields(mode=_CALL_MODE, tools=_items(fields(_CHOSEN)))},
        ),
    ),
    parallel_tool_calls=BOOLEAN,
    reasoning_effort=STRING,
    separate_reasoning=BOOLEAN,
    stream_reasoning=BOOLEAN,
    chat_template_kwargs=OBJECT,
    continue_final_message=BOOLEAN,
)

_FREE_TEXT = either(
    fields(type=one_of("text")), _kind("grammar", {"syntax": STRING, "definition": STRING})
)
_PLAIN_TOOL = either(
    fields(_TOOL_NAME, type=_FUNCTION, parameters=OBJECT, **_ABOUT_TOOL),
    _kind("custom", _TOOL_NAME, format=_FREE_TEXT, parameters=OBJECT, **_ABOUT_TOOL),
    _OTHER_TOOL,
)
_RESPONSES_TOOLS = _items(
    either(
        _PLAIN_TOOL,
        _kind("namespace", _NAMED | {"tools": _items(_PLAIN_TOOL, least=1)}, description=STRING),
    )
)
_CALL = {"call_id": STRING, "namespace": STRING}
_THOUGHTS = _content(fields({"text": STRING}))
_INPUT_ITEM = either(
    fields(_ROLE, type=one_of("message"), content=_TEXT),
    _kind("reasoning", content=_THOUGHTS, summary=_THOUGHTS),
    _kind("function_call", _NAMED, arguments=_ARGUMENTS, **_CALL),
    _kind("custom_tool_call", _NAMED | {"input": STRING}, **_CALL),
    fields(
        {"type": one_of("function_call_output", "custom_tool_call_output"), "call_id": STRING},
        output=_TEXT,
    ),
    _kind("additional_tools", tools=_RESPONSES_TOOLS),
    fields({"type": one_of(*HOSTED_ITEMS)}),
)
_CALLED = fields({"type": one_of("function", "custom"), **_NAMED}, namespace=STRING)
_ALLOWED = _items(either(_CALLED, _kind("namespace", _NAMED), _OTHER_TOOL))
_RESPONSES = fields(
    {"input": either(STRING, _items(_INPUT_ITEM, least=1))},
    **_SHARED,
    instructions=STRING,
    max_output_tokens=s.COUNT,
    stop=s.STOP,
    tools=_RESPONSES_TOOLS,
    tool_choice=either(
        _CALL_MODE, _CALLED, _kind("allowed_tools", mode=_CALL_MODE, tools=_ALLOWED)
    ),
    parallel_tool_calls=BOOLEAN,
    text=fields(
        format=either(
            fields(type=one_of("text", "json_object")), _kind("json_schema", {"schema": OBJECT})
        )
    ),
    reasoning=fields(effort=STRING),
    include=s.one_or_list(s.text(256), 64, 0),
    top_logprobs=s.TOP_LOGPROBS,
    chat_template_kwargs=OBJECT,
    metadata={"description": "Echoed in the response"},
    store={"description": "Nothing is stored"},
)

_TEXT_BLOCK = _kind("text", {"text": STRING})
_SOURCE = either(_kind("text", {"data": STRING}), _kind("content", content=_content(_TEXT_BLOCK)))
_TEXT_BLOCKS = (
    _TEXT_BLOCK,
    _kind("tool_reference", {"tool_name": STRING}),
    _kind("search_result", {"title": STRING, "source": STRING}, content=_content(_TEXT_BLOCK)),
    _kind("document", {"source": _SOURCE}, title=STRING, context=STRING),
)
_TOOL_RESULT = _kind(
    "tool_result", {"tool_use_id": STRING}, content=_content(*_TEXT_BLOCKS), is_error=BOOLEAN
)
_ASSISTANT_BLOCKS = (
    _kind("tool_use", {"id": STRING, **_NAMED}, input=OBJECT),
    _kind("thinking", {"thinking": STRING}),
    _kind("redacted_thinking"),
)
_TURN = either(
    *(
        fields({"role": one_of(role), "content": _content(*_TEXT_BLOCKS, *blocks)})
        for role, blocks in (
            ("user", (_TOOL_RESULT,)),
            ("assistant", _ASSISTANT_BLOCKS),
            ("system", ()),
        )
    )
)
_MESSAGES = fields(
    {"messages": _items(_TURN, least=1)},
    **_SHARED,
    system=_content(*_TEXT_BLOCKS),
    max_tokens=s.COUNT,
    stop_sequences=s.STOP,
    tools=_items(
        either(
            fields(_TOOL_NAME, type=one_of("custom"), input_schema=OBJECT, **_ABOUT_TOOL),
            _OTHER_TOOL,
        )
    ),
    tool_choice=either(
        fields(type=one_of("auto", "any", "none"), disable_parallel_tool_use=BOOLEAN),
        _kind("tool", _NAMED, disable_parallel_tool_use=BOOLEAN),
    ),
    thinking=fields(type=STRING),
    output_config=fields(effort=STRING, format=_kind("json_schema", {"schema": OBJECT})),
    chat_template_kwargs=OBJECT,
)

BODIES = {
    "/v1/completions": _COMPLETIONS,
    "/v1/chat/completions": _CHAT,
    "/v1/responses": _RESPONSES,
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), _MESSAGES),
}
