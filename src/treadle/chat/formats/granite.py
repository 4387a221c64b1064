"""One JSON list after a marker: Granite 3.3. Granite 4 has the Hermes format."""

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ListFormat, json_call_rule, write_json_call
from treadle.grammar.lark import LarkBuilder


class Granite(ListFormat):
    opener = "<|tool_call|>"
    markers = cues = (opener,)

    def read(self, reader: CallReader) -> Parse[bool]:
        return reader.calls()

    def write_item(self, call: ToolCall) -> str:
        return write_json_call(call, "arguments")

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        return json_call_rule(lark, tool, "arguments")
