"""Bare JSON at the start of the reply, or after a tag: Llama 3.1 to 3.3."""

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.formats import qwen_xml
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ToolFormat, json_call_rule, write_json_call
from treadle.grammar.lark import LarkBuilder


class Llama3(ToolFormat):
    opener = "<|python_tag|>"
    markers = ("<|python_tag|>",)
    loose_openers = (qwen_xml.FUNCTION,)
    opener_is_optional = True
    separator = "; "

    def read(self, reader: CallReader) -> Parse[bool]:
        # The opener also comes before code, so only a tool's name tells a call.
        reader.require_known_name()
        if (yield from reader.scanner.sees(qwen_xml.FUNCTION)):
            return (yield from qwen_xml.read_function(reader))  # Llama 3.1's other documented form
        return (yield from reader.calls())

    def write(self, call: ToolCall) -> str:
        return write_json_call(call, "parameters")

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        return json_call_rule(lark, tool, "parameters")
