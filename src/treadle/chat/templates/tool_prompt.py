"""What a model is told of tools and their results when its template cannot print them.

Small models follow this wording closely: measure any change with `benchmarks/agents.py`.
"""

from collections.abc import Iterable, Mapping, Sequence

from treadle.chat.conversation import Message, Tool, ToolCall
from treadle.chat.parsers.notation import dump
from treadle.chat.parsers.tool_format import ToolFormat

_CALL_OR_ANSWER = (
    "Use this to continue: call the next tool if you need one, "
    "or tell me the answer in your own words."
)
_ANSWER = "Use this to tell me the answer in your own words."


def describe_tools(tools: Sequence[Tool], tool_format: ToolFormat) -> str:
    """The text that offers tools. It leans towards calling, or small models invent results."""
    listing = "\n".join(dump(tool.definition) for tool in tools)
    example = tool_format.write(ToolCall("", "tool_name", {"argument_name": "value"}))
    return (
        f"You can call these tools:\n<tools>\n{listing}\n</tools>\n\n"
        f"When you need a tool, call it in exactly this form:\n{example}\n"
        "If one call needs the result of another, make only the first and wait. "
        "If no tool fits, answer from your own knowledge."
    )


def describe_results(
    results: Iterable[Message], names_by_id: Mapping[str, str], *, may_call: bool
) -> str:
    """The user's turn that returns a run of results.

    Without its last sentence, a small model repeats its call for ever. Every run gets it, so that
    a turn's prompt stays a prefix of the next. There are no tags, which such a model would copy.
    """
    listing = "\n".join(
        f"Result of {names_by_id.get(result.tool_call_id, 'a tool')}: {result.content}"
        for result in results
    )
    return f"{listing}\n\n{_CALL_OR_ANSWER if may_call else _ANSWER}"
