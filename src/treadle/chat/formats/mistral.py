"""Mistral's two ways to write calls after `[TOOL_CALLS]`."""

import re

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import (
    arguments_schema,
    dump,
)
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ListFormat, ToolFormat, json_call_rule, write_json_call
from treadle.grammar.lark import LarkBuilder

_CALL_ID = re.compile(r"\w*")


class Mistral(ToolFormat):
    """`[TOOL_CALLS]name[ARGS]{...}`, once per call: Mistral's models since Small 3.2."""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
    separator = ""

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner = reader.scanner
        if (yield from scanner.sees("[", "{")):
            return (yield from reader.calls())
        name = yield from reader.name()
        if (yield from scanner.token("[CALL_ID]")):
            yield from scanner.span(_CALL_ID)
        if (yield from scanner.token("[ARGS]")):
            return (yield from reader.call(name))
        return reader.has_opener and (yield from reader.call_if_bracketed(name))

    def write(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS]{call.name}[ARGS]{dump(call.arguments)}"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        arguments = lark.arguments(arguments_schema(tool), tool.strict)
        call_id = f"({lark.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"  # as Small 3.2 writes
        return f"{lark.text(tool.name)} {call_id} {lark.text('[ARGS]')} {arguments}"


class MistralList(ListFormat, Mistral):
    """One JSON list of all the calls: Mistral's earlier models."""

    def write_item(self, call: ToolCall) -> str:
        return write_json_call(call, "arguments")

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        return json_call_rule(lark, tool, "arguments")
