"""JSON between tags: Hermes, Qwen2.5, Qwen3 and SmolLM3."""

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.formats import qwen_xml
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ToolFormat, json_call_rule, write_json_call
from treadle.grammar.lark import LarkBuilder


class Hermes(ToolFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)
    loose_openers = (qwen_xml.FUNCTION,)
    leftovers = qwen_xml.CLOSING_TAGS

    def read(self, reader: CallReader) -> Parse[bool]:
        return qwen_xml.read_either_body(reader)

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>\n{write_json_call(call, 'arguments')}\n</tool_call>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        body = json_call_rule(lark, tool, "arguments")
        return " ".join([lark.text("\n"), body, lark.text("\n</tool_call>")])
