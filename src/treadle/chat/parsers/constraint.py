"""The grammar that holds a reply to its tool choice, and leaves its reasoning free."""

from collections.abc import Mapping

from treadle.chat.parsers.syntax import ReplySyntax
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.grammar.lark import ANY_TEXT, LarkBuilder

_ANSWER = "@answer"  # the request's own grammar
_LINE_BREAKS = r"/\n{0,2}/"


def grammar_frame(
    syntax: ReplySyntax, added_tokens: Mapping[str, int], *, must_call: bool, has_answer: bool
) -> str | None:
    """What `GenerateInput.grammar_frame` takes, or None if the reply needs no frame."""
    if not must_call and not (syntax.markers if has_answer else _has_strict_tool(syntax)):
        return None
    lark = LarkBuilder({m: added_tokens[m] for m in syntax.markers if m in added_tokens})
    body, call = _ANSWER, ""
    if tool_format := syntax.tool_format:
        call = lark.one_of([tool_format.call_rule(lark, tool) for tool in syntax.tools])
    if syntax.message_format:
        answer = "" if must_call else _ANSWER if has_answer else ANY_TEXT
        return lark.grammar(syntax.message_format.reply_rule(lark, syntax, call, answer))
    if tool_format:
        rest = lark.rule(tool_format.calls_rule(lark, call, parallel=syntax.max_calls != 1))
        opener = lark.text(tool_format.opener)
        body = f"({opener})? {rest}" if tool_format.opener_is_optional else f"{opener} {rest}"
        if not must_call and has_answer:
            body = lark.one_of([body, _ANSWER])
        elif not must_call:
            return lark.grammar(_prose_or_calls(lark, syntax, tool_format, body, rest))
    return lark.grammar(f"{_reasoning(lark, syntax)} {body}")


def _has_strict_tool(syntax: ReplySyntax) -> bool:
    return bool(syntax.tool_format) and any(tool.strict for tool in syntax.tools)


def _reasoning(lark: LarkBuilder, syntax: ReplySyntax) -> str:
    if not syntax.reasoning:
        return ""
    rest = f"{lark.anything_through(syntax.reasoning.close)} {_LINE_BREAKS}"
    return rest if syntax.starts_in_reasoning else f"({lark.text(syntax.reasoning.open)} {rest})?"


def _prose_or_calls(
    lark: LarkBuilder, syntax: ReplySyntax, tool_format: ToolFormat, calls: str, rest: str
) -> str:
    """The model chooses whether to call, and a call that it begins must be valid."""
    tags = [syntax.reasoning.open, syntax.reasoning.close] if syntax.reasoning else []
    if tool_format.opener_is_optional:
        prose = lark.anything_not_starting_with(["{", "[{", tool_format.opener, *tags])
        return f"{_reasoning(lark, syntax)} ({calls} | {prose})"
    # Reasoning is prose here too, but for those of its tags that no text rule can match.
    tagged = [f"({lark.anything_through(tag)})?" for tag in tags if lark.is_token(tag)]
    return f"{' '.join(tagged)} ({ANY_TEXT} | {lark.anything_through(tool_format.opener)} {rest})"
