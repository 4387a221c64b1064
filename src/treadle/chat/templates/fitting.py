"""Reshaping a conversation into one that a given template can print.

No text is dropped, and nothing moves to before a reply: a new turn must leave the prompt of the
earlier ones as it was, or the prefix cache would be lost.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from treadle.chat.conversation import Chat, Message, ToolCall
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.chat.templates.pairing import join_turns, pair_results, paragraphs, short_id
from treadle.chat.templates.tool_prompt import describe_results, describe_tools
from treadle.chat.templates.traits import Traits

MAX_CALLS_IN_TURN = 64  # some templates search a turn's calls for each of its results


def fit_messages(
    chat: Chat,
    tool_format: ToolFormat,
    traits: Traits,
    write_calls: Callable[[list[ToolCall]], str],
) -> list[dict[str, Any]]:
    """`write_calls` gives the text for calls that the template cannot print."""
    messages = list(_with_loaded_tools(chat, tool_format))
    leading = list(takewhile(lambda message: message.role == "system", messages))
    turns = messages[len(leading) :]
    if chat.offered_tools and not traits.lists_tools:
        leading.append(Message("system", describe_tools(chat.offered_tools, tool_format)))
    if not traits.empty_reply:  # which is what a reply that was cut off in its reasoning may be
        turns = [turn for turn in turns if _says_something(turn)]
    turns = pair_results(turns)
    if traits.shows_calls:
        turns = list(_split_calls(turns, MAX_CALLS_IN_TURN if traits.parallel_calls else 1))
    else:
        if not traits.shows_results:
            turns = list(_results_as_text(turns, may_call=bool(chat.offered_tools)))
        turns = [
            _calls_as_text(it, write_calls, "" if traits.shows_results else "\n") for it in turns
        ]
    turns = _join_neighbours(turns, traits)
    if _needs_opening(turns, traits):
        turns.insert(0, Message("user"))
    if traits.text_beside_calls == "own turn":
        turns = list(_text_before_calls(turns))
    if leading:
        turns = _with_system(join_turns(leading), turns, traits)
    return [_as_dict(turn, traits) for turn in turns]


def _with_loaded_tools(chat: Chat, tool_format: ToolFormat) -> Iterator[Message]:
    """A deferred tool is described once, where it is first loaded."""
    described = {tool.name for tool in chat.tools}
    for message in chat.messages:
        new = {tool.name: tool for tool in message.loaded_tools if tool.name not in described}
        if new and chat.tool_choice != "none":
            described.update(new)
            text = describe_tools(list(new.values()), tool_format)
            message = replace(message, content=paragraphs(message.content, text))
        yield message


def _says_something(turn: Message) -> bool:
    return turn.role != "assistant" or bool(turn.content.strip() or turn.tool_calls)


def _calls_as_text(turn: Message, write: Callable[[list[ToolCall]], str], gap: str) -> Message:
    if not turn.tool_calls:
        return turn
    text = turn.content and turn.content + gap
    return replace(turn, content=text + write(turn.tool_calls), tool_calls=[])


def _results_as_text(turns: list[Message], *, may_call: bool) -> Iterator[Message]:
    """Each run of results becomes one user turn."""
    names_by_id: dict[str, str] = {}
    for role, run in groupby(turns, key=lambda turn: turn.role):
        if role == "tool":
            yield Message("user", describe_results(run, names_by_id, may_call=may_call))
            continue
        for turn in run:
            names_by_id |= {call.id: call.name for call in turn.tool_calls}
            yield turn


def _split_calls(turns: list[Message], most: int) -> Iterator[Message]:
    """Of a turn with more calls, each gets a turn of its own, and its result right after it."""
    waiting: dict[str, Message] = {}
    for turn in turns:
        if turn.role == "tool" and turn.tool_call_id in waiting:
            yield waiting.pop(turn.tool_call_id)
        if len(turn.tool_calls) > most:
            waiting = {it.id: Message("assistant", tool_calls=[it]) for it in turn.tool_calls[1:]}
            turn = replace(turn, tool_calls=turn.tool_calls[:1])
        yield turn
    yield from waiting.values()


def _needs_opening(turns: list[Message], traits: Traits) -> bool:
    if turns and turns[0].role == "assistant" and not traits.reply_first:
        return True
    return not traits.no_user and all(turn.role != "user" for turn in turns)


def _join_neighbours(turns: list[Message], traits: Traits) -> list[Message]:
    """Make user text of what has no role where it stands. Join what may not be side by side."""
    groups: list[list[Message]] = []
    for turn in turns:
        previous = groups[-1][0].role if groups else None
        is_stray = turn.role == "tool" and not turn.tool_call_id
        is_demoted = is_stray or (turn.role == "system" and not traits.late_system)
        if is_stray:  # Qwen's templates know the tags, and then leave earlier turns as they were
            turn = Message("user", f"<tool_response>\n{turn.content}\n</tool_response>")
        elif is_demoted:
            turn = Message("user", turn.content)
        match previous, turn.role:
            case "user", "user":
                joins = not traits.user_after_user
            case "assistant", "assistant":
                joins = not traits.reply_after_reply and not groups[-1][-1].tool_calls
            case "tool", "user":
                joins = not traits.user_after_result or (is_demoted and traits.user_ends_loop)
            case _:
                joins = False
        if joins:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [join_turns(group) for group in groups]


def _text_before_calls(turns: list[Message]) -> Iterator[Message]:
    for turn in turns:
        if turn.content and turn.tool_calls:
            yield replace(turn, tool_calls=[])
            turn = Message("assistant", tool_calls=turn.tool_calls)
        yield turn


def _with_system(system: Message, turns: list[Message], traits: Traits) -> list[Message]:
    """Where the template would not print it, it opens a user's turn."""
    users = [place for place, turn in enumerate(turns) if turn.role == "user"]
    if not traits.system:
        place = 0
    elif traits.system_in_last_turn and users and users[-1] != len(turns) - 1:
        place = users[-1]  # where the template had it while that turn was the last
    else:
        return [system, *turns]
    opening = replace(system, role="user")
    if place not in users:
        return [opening, *turns]
    return [*turns[:place], join_turns([opening, turns[place]]), *turns[place + 1 :]]


def _as_dict(message: Message, traits: Traits) -> dict[str, Any]:
    """Keys with no value are left out, since templates test for their presence."""

    def call_id(given: str) -> str:
        return given if traits.any_call_id or len(given) == 9 else short_id(given)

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
    if traits.needs_reasoning and message.role == "assistant":
        present["reasoning_content"] = message.reasoning
    return {"role": message.role, "content": message.content, **present}
