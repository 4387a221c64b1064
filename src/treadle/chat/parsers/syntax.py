"""The markup that a reply may hold."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.chat.conversation import Tool
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ToolFormat
from treadle.grammar.lark import LarkBuilder


@dataclass(frozen=True)
class ReasoningTags:
    open: str
    close: str
    label: str = ""  # plain text that follows `open`
    is_assumed: bool = False  # the template is silent, so only a reply's first word can show them
    answer: tuple[str, ...] = ()  # the two tags around the answer that follows the block


REASONING_TAGS = {
    "qwen3": ReasoningTags("<think>", "</think>"),
    "deepseek-r1": ReasoningTags("<think>", "</think>"),
    "gemma4": ReasoningTags("<|channel>", "<channel|>", "thought"),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
}
ASSUMED_TAGS = ReasoningTags("<think>", "</think>", is_assumed=True)
WRAPPED_ANSWER_TAGS = ReasoningTags("<think>", "</think>", answer=("<response>", "</response>"))


class MessageFormat(ToolFormat):
    """A format for all of a reply, which is then a run of messages and not prose with tags."""

    reasoning_tags: ReasoningTags
    efforts: tuple[str, ...]  # the levels that the model knows
    end_tokens: tuple[str, ...]  # they end a reply, whatever the model's files declare
    # Stops do not apply from the reply's start, or the first of these, to any of the others.
    stop_tags: tuple[str, ...]

    @abstractmethod
    def read_reply(self, reader: CallReader, syntax: "ReplySyntax") -> Parse[None]:
        """Read every message."""

    @abstractmethod
    def reply_rule(self, lark: LarkBuilder, syntax: "ReplySyntax", call: str, answer: str) -> str:
        """The grammar of a reply that ends in `call` or `answer`. One of them may be empty."""


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    message_format: MessageFormat | None = None
    starts_in_answer: bool = False  # the prompt has begun that message
    reasoning: ReasoningTags | None = None
    starts_in_reasoning: bool = False  # the prompt has opened the block
    tool_format: ToolFormat | None = None
    tools: Sequence[Tool] = ()
    max_calls: int | None = None
    # A grammar leaves reasoning free, so a call written there would escape it.
    calls_in_reasoning: bool = True
    # A grammar allows only well-formed calls or JSON, so what looks like a slip is data.
    is_exact: bool = False

    @property
    def markers(self) -> list[str]:
        if self.message_format:
            return list(self.message_format.markers)
        tags = [self.reasoning.open, self.reasoning.close] if self.reasoning else []
        return [*tags, *(self.tool_format.markers if self.tool_format else ())]
