"""Reshaping a conversation into one that a given template can print.

No text is dropped, and nothing moves towards the start: a new turn must leave the prompt of the
earlier ones as it was, or the prefix cache would be lost.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from treadle.chat.conversation import Message, Tool, ToolCall
from treadle.chat.parsers.notation import dump
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.chat.templates.traits import Traits


def fit_messages(
    messages: list[Message], tools: list[Tool], traits: Traits
) -> list[dict[str, Any]]:
    leading = list(takewhile(lambda message: message.role == "system", messages))
    turns = messages[len(leading) :]
    if tools and not traits.lists_tools:
        leading.append(Message("system", describe_tools(tools, traits.tool_format)))
    if not traits.empty_reply:  # which is what a reply that was cut off in its reasoning may be
        turns = [*filter(_says_something, turns[:-1]), *turns[-1:]]
    if not traits.shows_calls:
        turns = _calls_as_text(turns, traits.tool_format)
    else:
        turns = turns if traits.parallel_calls else list(_one_call_per_turn(turns))
        turns = turns if traits.text_beside_calls else list(_text_before_calls(turns, traits))
    if not traits.late_system:
        turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns]
    if leading:
        text = _paragraphs([message.content for message in leading])
        turns = [
            replace(leading[0], role="system" if traits.system else "user", content=text),
            *turns,
        ]
    merges_first = bool(leading) and not traits.system
    return [_as_dict(turn, traits) for turn in _merge_neighbours(turns, traits, merges_first)]


def _says_something(turn: Message) -> bool:
    return turn.role != "assistant" or bool(turn.content or turn.tool_calls)


def _calls_as_text(turns: list[Message], tool_format: ToolFormat) -> list[Message]:
    """Calls go into the assistant's text, and each run of results into one user turn."""
    fitted = []
    for run in _runs_of_results(turns):
        turn = run[0]
        if turn.role == "tool":
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            turn = Message("user", "\n".join(results))
        elif turn.tool_calls:
            calls = tool_format.separator.join(map(tool_format.write, turn.tool_calls))
            text = f"{turn.content}\n{calls}" if turn.content else calls
            turn = replace(turn, content=text, tool_calls=[])
        fitted.append(turn)
    return fitted


def _runs_of_results(turns: list[Message]) -> list[list[Message]]:
    runs: list[list[Message]] = []
    for turn in turns:
        if turn.role == "tool" and runs and runs[-1][0].role == "tool":
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return runs


def _one_call_per_turn(turns: list[Message]) -> Iterator[Message]:
    """Split parallel calls, and put each call's result right after it."""
    waiting: dict[int, Message] = {}
    places: dict[str, int] = {}
    for turn in turns:
        if turn.role != "tool":
            yield from waiting.values()
            waiting, places = {}, {}
        elif (call := waiting.pop(places.get(turn.tool_call_id, -1), None)) is not None:
            yield call
        for place, later in enumerate(turn.tool_calls[1:]):
            waiting[place], places[later.id] = Message("assistant", tool_calls=[later]), place
        yield replace(turn, tool_calls=turn.tool_calls[:1])
    yield from waiting.values()


def _text_before_calls(turns: list[Message], traits: Traits) -> Iterator[Message]:
    """Give the text a turn of its own, unless the template wants turns to alternate."""
    for turn in turns:
        if turn.content and turn.tool_calls and traits.user_after_user:
            yield replace(turn, tool_calls=[])
            turn = Message("assistant", tool_calls=turn.tool_calls)
        yield turn


def _merge_neighbours(turns: list[Message], traits: Traits, merges_first: bool) -> list[Message]:
    """Join the turns that may not stand side by side."""
    groups: list[list[Message]] = []
    for place, turn in enumerate(turns):
        previous = groups[-1][0] if groups else None
        pair = (previous and previous.role, turn.role)
        if pair == ("user", "user"):
            joins = not traits.user_after_user or (merges_first and place == 1)
        elif pair == ("assistant", "assistant"):
            joins = not traits.user_after_user and not turn.tool_calls + groups[-1][0].tool_calls
        else:
            joins = pair == ("tool", "user") and not traits.user_after_result
        if joins:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [
        replace(group[0], content=_paragraphs([turn.content for turn in group])) for group in groups
    ]


def _as_dict(message: Message, traits: Traits) -> dict[str, Any]:
    """Keys with no value are left out, since templates test for their presence."""

    def call_id(given: str) -> str:
        if traits.any_call_id or len(given) == 9:
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    calls = [
        {
            "id": call_id(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": call_id(message.tool_call_id) if message.role == "tool" else None,
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def describe_tools(tools: Sequence[Tool], tool_format: ToolFormat) -> str:
    """The system text that offers tools to a model whose template does not."""
    listing = "\n".join(dump(tool.definition) for tool in tools)
    example = tool_format.write(ToolCall("", "tool_name", {"argument_name": "value"}))
    return (
        f"You can call these tools:\n<tools>\n{listing}\n</tools>\n\n"
        f"To call one, reply in exactly this form:\n{example}"
    )
