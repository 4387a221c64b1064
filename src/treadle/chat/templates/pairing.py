"""Putting each tool result after its own call. Most templates print no ids, so order is all."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from treadle.chat.conversation import Message, ToolCall

NO_RESULT = "[This call has no result.]"


def pair_results(turns: list[Message]) -> list[Message]:
    """Every call gets an id of its own and one result, but for calls that end the conversation.

    A result that has no call, or that comes after the model's next reply, stays where it is, with
    a label and no id.
    """
    paired: list[Message] = []
    names: dict[str, str] = {}  # of the tools called so far, by id
    for replies, rest in _exchanges(turns):
        results = [turn for turn in rest if turn.role == "tool"]
        if results:  # some clients store each call of a turn as a message
            first = next((i for i, turn in enumerate(replies) if turn.tool_calls), len(replies))
            replies[first:] = [join_turns(replies[first:])] if replies[first:] else []
        places = _match(replies[-1].tool_calls if replies else [], results, names)
        answers = {place: results[index] for index, place in places.items()}
        for reply in replies:
            calls = [_with_own_id(call, names) for call in reply.tool_calls]
            paired.append(replace(reply, tool_calls=calls) if calls else reply)
            if rest or reply is not replies[-1]:
                for place, call in enumerate(calls):
                    result = answers.get(place) or Message("tool", NO_RESULT)
                    paired.append(replace(result, tool_call_id=call.id))
        indices = iter(range(len(results)))
        for turn in rest:
            if turn.role != "tool":
                paired.append(turn)
            elif next(indices) not in places:
                paired.append(_as_stray(turn, names))
    return paired


def join_turns(turns: list[Message]) -> Message:
    """One turn, in the first one's role."""
    if len(turns) == 1:
        return turns[0]
    return replace(
        turns[0],
        content=paragraphs(*(turn.content for turn in turns)),
        reasoning=paragraphs(*(turn.reasoning for turn in turns)),
        tool_calls=[call for turn in turns for call in turn.tool_calls],
    )


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def short_id(text: str) -> str:
    """Nine letters and digits, which every template takes."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _exchanges(turns: list[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each run of the assistant's turns, and all that follows it up to the next."""
    replies: list[Message] = []
    rest: list[Message] = []
    for turn in turns:
        if turn.role == "assistant" and rest:
            yield replies, rest
            replies, rest = [], []
        (replies if turn.role == "assistant" else rest).append(turn)
    yield replies, rest


def _match(
    calls: list[ToolCall], results: list[Message], earlier: dict[str, str]
) -> dict[int, int]:
    """The place of each result's call: by id, and where one has no id, by name and then in turn."""
    places: dict[int, int] = {}

    def match(
        of_call: Callable[[ToolCall], object], of_result: Callable[[Message], object]
    ) -> None:
        taken = set(places.values())
        waiting: defaultdict[object, deque[int]] = defaultdict(deque)
        for place, call in enumerate(calls):
            if place not in taken and (key := of_call(call)):
                waiting[key].append(place)
        for index, result in enumerate(results):
            if index not in places and (queue := waiting.get(of_result(result))):
                places[index] = queue.popleft()

    match(lambda call: call.id and (call.id, call.name), lambda it: (it.tool_call_id, it.name))
    match(lambda call: call.id, lambda result: result.tool_call_id)
    match(lambda call: call.name, lambda result: not result.tool_call_id and result.name)
    match(lambda call: not call.id, lambda result: result.tool_call_id not in earlier)
    match(lambda _: True, lambda result: not result.tool_call_id)
    return places


def _with_own_id(call: ToolCall, names: dict[str, str]) -> ToolCall:
    if not call.id or call.id in names:
        call = replace(call, id=short_id(f"{len(names)} {call.id}"))
    names[call.id] = call.name
    return call


def _as_stray(result: Message, names: dict[str, str]) -> Message:
    # Cut, because any number of results can point at one long name.
    name = names.get(result.tool_call_id, result.name or "")[:128]
    label = f"[From an earlier call of {name}]" if name else "[From an earlier call]"
    return Message("tool", f"{label}\n{result.content}")
