"""Whether a chat, a tool call and a JSON schema work, by the road that a server's requests take."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from treadle.cli.checks.finding import NO_ROOM, Finding, Verdict, refused
from treadle.errors import RequestError
from treadle.launch.engine import Engine

_ANSWER_TOKENS = 96
_REASONING_TOKENS = 1024  # for a model that reasons even when told not to
# Few values fit, so that even random weights must end such a reply.
_CITIES = ["Lisbon", "Oslo", "Paris"]
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": _CITIES, "description": "The city's name"}},
    "required": ["city"],
    "additionalProperties": False,
}
_FUNCTION = {"name": "get_weather", "description": "Get a city's weather", "parameters": _SCHEMA}
_TOOL = {"type": "function", "function": _FUNCTION}
_CAPITAL = "What is the capital of France?"
_WEATHER = "What is the weather in Paris right now?"


class _Reply(NamedTuple):
    content: str
    calls: list[dict[str, str]]
    is_cut: bool
    is_reasoning: bool  # it was cut before it began to answer
    fills_context: bool

    @property
    def said(self) -> str:
        return " ".join(f"{it['name']}({it['arguments']})" for it in self.calls) or self.content


_Judge = Callable[[_Reply], tuple[Verdict, str]]


def check_replies(engine: Engine) -> Iterator[Finding]:
    checks: list[tuple[str, _Judge, str, dict[str, Any]]] = [
        ("chat", _judge_chat, f"{_CAPITAL} Answer in one sentence.", {}),
        ("tool call", _judge_free_call, _WEATHER, {"tools": [_TOOL]}),
        ("forced call", _judge_forced_call, _WEATHER, {"tools": [_TOOL], "tool_choice": _TOOL}),
        ("JSON schema", _judge_json, f"{_CAPITAL} Answer in JSON.", {"json_schema": _SCHEMA}),
    ]
    for check, judge, question, fields in checks:
        if not engine.template_manager.has_template:
            yield Finding(check, "skipped", "the model has no chat template; see --chat-template")
        elif "tools" in fields and engine.server_args.tool_call_parser == "none":
            yield Finding(check, "skipped", "--tool-call-parser is none")
        else:
            yield _run(engine, check, judge, question, fields)


def _run(
    engine: Engine, check: str, judge: _Judge, question: str, fields: dict[str, Any]
) -> Finding:
    try:
        reply = _ask(engine, question, fields, _ANSWER_TOKENS)
    except RequestError as error:
        return refused(check, error)
    verdict, summary = judge(reply)
    if verdict != "ok" and reply.fills_context:
        verdict, summary = "skipped", NO_ROOM
    elif reply.is_reasoning:
        verdict, summary = "note", f"no answer yet after {_REASONING_TOKENS} tokens of reasoning"
    return Finding(check, verdict, summary, reply.said)


def _ask(engine: Engine, question: str, fields: dict[str, Any], limit: int) -> _Reply:
    messages = [{"role": "user", "content": question}]
    completion = engine.chat(
        messages, temperature=0, reasoning_effort="none", max_tokens=limit, **fields
    )
    [choice] = completion["choices"]
    message, is_cut = choice["message"], choice["finish_reason"] == "length"
    fills_context = is_cut and completion["usage"]["completion_tokens"] < limit
    has_reasoned = bool(message.get("reasoning_content"))
    if is_cut and has_reasoned and not fills_context and limit < _REASONING_TOKENS:
        return _ask(engine, question, fields, _REASONING_TOKENS)
    content, calls = message["content"] or "", message.get("tool_calls") or []
    is_reasoning = is_cut and has_reasoned and not (content or calls)
    return _Reply(content, [it["function"] for it in calls], is_cut, is_reasoning, fills_context)


def _judge_chat(reply: _Reply) -> tuple[Verdict, str]:
    if not reply.content.strip():
        return "failed", "it ends without an answer"
    if "paris" not in reply.content.lower():
        return "failed", "it does not name the capital of France"
    if reply.is_cut:
        return "note", "it answers but does not stop, as if it were not tuned for this template"
    return "ok", "it answers and stops"


def _judge_free_call(reply: _Reply) -> tuple[Verdict, str]:
    if not reply.calls:
        return "note", "it did not choose to call the tool, as small models often do not"
    if not _is_valid_call(reply):
        return "note", "it chose to call, but not as the tool's schema asks"
    return "ok", "it chose to call the tool"


def _judge_forced_call(reply: _Reply) -> tuple[Verdict, str]:
    if _is_valid_call(reply) and len(reply.calls) == 1 and not reply.is_cut:
        return "ok", "the call parses and fits its schema"
    return "failed", "the reply is not one whole call that fits its schema"


def _judge_json(reply: _Reply) -> tuple[Verdict, str]:
    if _fits_schema(reply.content) and not reply.is_cut:
        return "ok", "the reply fits the schema"
    return "failed", "the reply is not whole JSON that fits the schema"


def _is_valid_call(reply: _Reply) -> bool:
    return any(
        call["name"] == _FUNCTION["name"] and _fits_schema(call["arguments"])
        for call in reply.calls
    )


def _fits_schema(text: str) -> bool:
    try:
        return json.loads(text) in [{"city": city} for city in _CITIES]
    except ValueError:
        return False
