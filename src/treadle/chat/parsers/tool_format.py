"""What a tool-call format is: it is read, written into a prompt, and enforced by a grammar."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import (
    arguments_schema,
    dump,
)
from treadle.chat.parsers.scanner import Parse
from treadle.grammar.lark import LarkBuilder


class ToolFormat(ABC):
    opener: str  # the marker that announces a call
    markers: tuple[str, ...]  # all that a tokenizer may hold as single tokens
    cues: tuple[str, ...] = ()  # text by which a template shows that it has this format
    closer = ""  # the marker that ends a call, if there is one
    loose_openers: tuple[str, ...] = ()  # with which a call may begin in the middle of a line
    leftovers: tuple[str, ...] = ()  # tags that may be left over from a call, besides `markers`
    opener_is_optional = False  # a reply may also start with the call itself
    separator = "\n"  # between parallel calls

    @abstractmethod
    def read(self, reader: CallReader) -> Parse[bool]:
        """Read what follows the opener, or should have, and say whether it was a call."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """One call, as the model should write it."""

    def write_all(self, calls: Sequence[ToolCall]) -> str:
        return self.separator.join(map(self.write, calls))

    def write_preamble(self, text: str) -> str:
        """What stands before the opener when the model says `text` and then calls."""
        return text + self.separator

    @abstractmethod
    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        """The grammar of a call of `tool`, without the opener."""

    def calls_rule(self, lark: LarkBuilder, call: str, parallel: bool) -> str:
        """The grammar of all that follows the first opener, given that of any one call."""
        opener = "" if self.opener_is_optional else self.opener
        return f"{call} ({lark.text(self.separator + opener)} {call})*" if parallel else call


class ListFormat(ToolFormat):
    """All of a turn's calls stand in one list."""

    separator = ""

    @abstractmethod
    def write_item(self, call: ToolCall) -> str:
        """One call, as it stands in the list."""

    def write(self, call: ToolCall) -> str:
        return self.write_all([call])

    def write_all(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.opener}[{', '.join(map(self.write_item, calls))}]{self.closer}"

    def calls_rule(self, lark: LarkBuilder, call: str, parallel: bool) -> str:
        more = f'(", " {call})*' if parallel else ""
        return f'" "? "[" {call} {more} {lark.text(f"]{self.closer}")}'


def write_json_call(call: ToolCall, key: str) -> str:
    return dump({"name": call.name, key: call.arguments})


def json_call_rule(lark: LarkBuilder, tool: Tool, key: str) -> str:
    head = lark.text(f'{{"name": {dump(tool.name)}, "{key}": ')
    return f'{head} {lark.arguments(arguments_schema(tool), tool.strict)} "}}"'
