"""Bare JSON at the start of the reply, or after a tag: Llama 3.1 to 3.3."""

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ToolFormat, json_call_rule, write_json_call
from treadle.grammar.lark import LarkBuilder


class Llama3(ToolFormat):
    opener = "<|python_tag|>"
    markers = ("<|python_tag|>",)
    opener_is_optional = True
    separator = "; "

    def read(self, reader: CallReader) -> Parse[bool]:
        # With no marker to go by, only a tool's name tells a call from an answer in JSON.
        if not (yield from reader.json_calls(known_only=True)):
            return False
        while True:
            reader.scanner.mark()
            yield from reader.scanner.token(";")
            if not (yield from reader.json_calls(known_only=True)):
                break
        if (yield from reader.scanner.peek()):
            reader.scanner.rewind()
        reader.scanner.commit()
        return True

    def write(self, call: ToolCall) -> str:
        return write_json_call(call, "parameters")

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        return json_call_rule(lark, tool, "parameters")
