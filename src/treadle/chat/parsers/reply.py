"""Splitting a reply, as it is generated, into reasoning, content and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.chat.conversation import Tool
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.pieces import Piece, PieceWriter
from treadle.chat.parsers.scanner import Emit, Parse, Scanner
from treadle.chat.parsers.tool_format import ToolFormat


@dataclass(frozen=True)
class ReasoningTags:
    open: str
    close: str
    label: str = ""  # plain text that follows `open`


REASONING_TAGS = {
    "qwen3": ReasoningTags("<think>", "</think>"),
    "deepseek-r1": ReasoningTags("<think>", "</think>"),
    "gemma4": ReasoningTags("<|channel>", "<channel|>", "thought"),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
}


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """The markup that one reply may hold."""

    reasoning: ReasoningTags | None = None
    starts_in_reasoning: bool = False  # the prompt has opened the block
    tool_format: ToolFormat | None = None
    tools: Sequence[Tool] = ()
    max_calls: int | None = None
    # A grammar leaves reasoning free, so a call written there would escape it.
    calls_in_reasoning: bool = True

    @property
    def markers(self) -> list[str]:
        tags = [self.reasoning.open, self.reasoning.close] if self.reasoning else []
        return [*tags, *(self.tool_format.markers if self.tool_format else ())]


class ReplyParser:
    """Parses one reply. The pieces, joined, do not depend on how the text was split."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._is_plain = not syntax.markers
        self._scanner = Scanner()
        self._writer = PieceWriter(syntax.max_calls)
        tools = {tool.name: tool for tool in syntax.tools}
        self._reader = CallReader(self._scanner, self._writer, tools)
        self._parse = self._reply()

    def feed(self, text: str) -> list[Piece]:
        if self._is_plain:
            return [Piece("content", text)] if text else []
        self._scanner.feed(text)
        next(self._parse, None)
        return self._writer.take()

    def finish(self, *, cut: bool) -> list[Piece]:
        """Release what was held back. `cut` says that the model did not end the reply itself."""
        self._scanner.end(cut=cut)
        next(self._parse, None)
        return self._writer.take()

    def _reply(self) -> Parse[None]:
        syntax, writer = self._syntax, self._writer
        if syntax.reasoning and (yield from self._opens_reasoning(syntax.reasoning)):
            tool_format = syntax.tool_format if syntax.calls_in_reasoning else None
            writer.markup()
            yield from self._prose(writer.reasoning, tool_format, [syntax.reasoning.close])
            writer.markup()
        if syntax.tool_format and syntax.tool_format.opener_is_optional:
            yield from self._call(syntax.tool_format)
        yield from self._prose(writer.content, syntax.tool_format, [])
        writer.close()

    def _opens_reasoning(self, tags: ReasoningTags) -> Parse[bool]:
        space = yield from self._scanner.space()
        opened = yield from self._scanner.accept(tags.open)
        if opened:
            yield from self._scanner.accept(tags.label)
        if not opened and not self._syntax.starts_in_reasoning:
            self._writer.content(space)
        return opened or self._syntax.starts_in_reasoning

    def _prose(self, emit: Emit, tool_format: ToolFormat | None, ends: list[str]) -> Parse[None]:
        markers = [*ends, tool_format.opener] if tool_format else ends
        while marker := (yield from self._scanner.until(markers, emit)):
            if tool_format is None or marker in ends:
                return
            if not (yield from self._call(tool_format)) and not tool_format.opener_is_optional:
                emit(marker)

    def _call(self, tool_format: ToolFormat) -> Parse[bool]:
        """Read a call, or what there is of one that was cut off. Otherwise take nothing."""
        self._scanner.mark()
        if (yield from tool_format.read(self._reader)):
            return True
        if not (yield from self._scanner.peek()) and self._scanner.was_cut_here:
            self._scanner.commit()
            self._writer.markup()
            return True
        self._scanner.rewind()
        return False
