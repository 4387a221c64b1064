"""Splitting a reply, as it is generated, into reasoning, content and tool calls."""

import re

from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.pieces import Piece, PieceWriter
from treadle.chat.parsers.scanner import CutOffError, Parse, Scanner, discard
from treadle.chat.parsers.syntax import ReasoningTags, ReplySyntax
from treadle.chat.parsers.tool_format import ToolFormat

_MENTION = re.compile(r"([^\s.!?] |[\"'(*])\Z")  # what comes before a tag that a sentence mentions
_LONGEST_COMMON_START = len("<th")  # of a tag, which ordinary text may also end with


class ReplyParser:
    """Parses one reply. The pieces, joined, do not depend on how the text was split."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        self._is_plain = not syntax.markers
        self._scanner = Scanner()
        self._writer = PieceWriter(syntax.max_calls)
        self._reader = CallReader(self._scanner, self._writer, syntax.tools, syntax.is_exact)
        self._tags = syntax.reasoning
        self._answer_ends: tuple[str, ...] = ()
        self._has_content = False
        self._tail = ""  # the end of the content since the last markup
        self._is_in_code = False
        self._quoted: set[str] = set()  # closing tags whose opening tags were shown as text
        self._parse = self._reply()

    def feed(self, text: str) -> list[Piece]:
        if self._is_plain:
            return [Piece("content", text)] if text else []
        self._scanner.feed(text)
        next(self._parse, None)
        return self._writer.take()

    def finish(self, *, cut: bool) -> list[Piece]:
        """Release what was held back. `cut` says that the model did not end the reply itself."""
        if self._is_plain:
            return []
        self._scanner.end(cut=cut)
        next(self._parse, None)
        return self._writer.take()

    def _reply(self) -> Parse[None]:
        try:
            if message_format := self._syntax.message_format:
                yield from message_format.read_reply(self._reader, self._syntax)
            else:
                yield from self._prose()
        except CutOffError:
            self._writer.markup()
        self._writer.close()

    def _prose(self) -> Parse[None]:
        if self._tags and not (yield from self._leading_reasoning(self._tags)):
            self._tags = None
        if self._tags or self._syntax.tool_format:
            yield from self._content()
        else:
            self._writer.content(self._scanner.take())
            self._is_plain = True

    def _leading_reasoning(self, tags: ReasoningTags) -> Parse[bool]:
        """Read the block that opens the reply, if one does. False if `tags` mean nothing in it."""
        scanner = self._scanner
        if not self._syntax.starts_in_reasoning:
            try:
                is_open = yield from scanner.lookahead(scanner.token(tags.open))
            except CutOffError:
                scanner.rewind(0)
                self._show_cut_tag()
                return False
            if not is_open:
                return not tags.is_assumed
        yield from self._reasoning(tags)
        if tags.answer and (yield from scanner.token(tags.answer[0])):
            self._answer_ends = tags.answer[1:]
        return True

    def _reasoning(self, tags: ReasoningTags) -> Parse[None]:
        scanner, writer = self._scanner, self._writer
        tool_format = self._syntax.tool_format if self._syntax.calls_in_reasoning else None
        markers = (tags.close, *([tags.open] if _is_control(tags.open) else []))
        markers += (tool_format.opener,) if tool_format else ()
        writer.markup()
        while (yield from scanner.token(tags.open)):
            yield from scanner.accept(tags.label)
        while marker := scanner.take(len((yield from scanner.until(markers, writer.reasoning)))):
            if marker == tags.close:
                break
            if marker == tags.open:
                yield from scanner.accept(tags.label)
            elif tool_format and not (yield from self._call(tool_format, has_opener=True)):
                writer.reasoning("" if _is_control(marker) else marker)
        self._markup()

    def _content(self) -> Parse[None]:
        scanner, tool_format = self._scanner, self._syntax.tool_format
        markers = [self._tags.open, self._tags.close, *self._answer_ends] if self._tags else []
        if tool_format:
            markers += [*tool_format.markers, *tool_format.leftovers, "\n"]
            markers += tool_format.loose_openers
        while True:
            if tool_format and self._tail[-1:] in ("", "\n"):
                while (yield from self._call_at_line_start(tool_format)):
                    pass
            try:
                marker = yield from scanner.until(tuple(markers), self._show)
            except CutOffError:
                return self._show_cut_tag()
            if not marker:
                return
            if marker == "\n" or not (yield from self._take_markup(marker)):
                self._show(scanner.take(len(marker)))

    def _take_markup(self, marker: str) -> Parse[bool]:
        """Take the marker that comes next and all that it begins, unless it is only text."""
        scanner, tags, tool_format = self._scanner, self._tags, self._syntax.tool_format
        start, is_control = scanner.position, _is_control(marker)
        if self._syntax.is_exact and self._has_content:
            return False
        if marker in self._answer_ends:
            return (yield from self._take_if_last(marker))
        if tags and marker == tags.open:
            if is_control or not self._tail:
                yield from self._reasoning(tags)
                return True
            self._quoted.add(tags.close)
            return False
        if tool_format and marker in tool_format.loose_openers:
            if not self._is_in_code and (yield from self._call(tool_format, has_opener=False)):
                return True
            self._quoted.update([*tool_format.leftovers, tool_format.closer])
            return False
        scanner.take(len(marker))
        if tool_format and marker == tool_format.opener:
            if (yield from self._call(tool_format, has_opener=True)):
                return True
            is_empty = yield from scanner.lookahead(self._sees_edge(tool_format))
            if not is_control and not is_empty:
                self._quoted.update([*tool_format.leftovers, *tool_format.markers[1:]])
                scanner.rewind(start)
                return False
        is_text = self._is_in_code or marker in self._quoted
        if not is_text and _MENTION.search(self._tail):
            is_text = not (yield from scanner.lookahead(scanner.sees("\n"), if_cut=""))
        if is_text and not is_control:
            scanner.rewind(start)
            return False
        self._markup()
        return True

    def _take_if_last(self, marker: str) -> Parse[bool]:
        scanner, start = self._scanner, self._scanner.position
        scanner.take(len(marker))
        yield from scanner.space()
        if (yield from scanner.peek()):
            scanner.rewind(start)
            return False
        self._markup()
        return True

    def _sees_edge(self, tool_format: ToolFormat) -> Parse[bool]:
        yield from self._scanner.space()
        is_marker = yield from self._scanner.sees(*tool_format.markers)
        return bool(is_marker) or not (yield from self._scanner.peek())

    def _call_at_line_start(self, tool_format: ToolFormat) -> Parse[bool]:
        """Take a call that lacks its opener, or a code fence or the like around calls."""
        scanner, reader, start = self._scanner, self._reader, self._scanner.position
        # Where the format itself has no opener, the first thing in a reply is taken for markup.
        is_usual = tool_format.opener_is_optional and not self._has_content
        try:
            self._show((yield from scanner.space()))
            start = scanner.position
            if (yield from reader.close_wrapper()):
                return True
            if is_usual and (yield from scanner.sees("{", "[{")):
                return (yield from self._call(tool_format, has_opener=True))
            if self._is_in_code:
                return False
            wrapper = yield from reader.open_wrapper()
            has_opener = bool(wrapper and (yield from scanner.accept(tool_format.opener)))
            # After prose, a fenced call is more likely an example than meant to be run.
            is_example = wrapper == "```" and self._has_content and not has_opener
            if not is_example and (yield from self._call(tool_format, has_opener=has_opener)):
                return True
        except CutOffError:
            if reader.is_begun_after(start) or (is_usual and self._starts_json(start)):
                raise
        reader.forget_wrapper()
        scanner.rewind(start)
        return False

    def _starts_json(self, start: int) -> bool:
        self._scanner.rewind(start)
        return self._scanner.take(1) in ("{", "[")

    def _call(self, tool_format: ToolFormat, *, has_opener: bool) -> Parse[bool]:
        """Read a call with what closes it, or else take nothing."""
        scanner, start = self._scanner, self._scanner.position
        if not scanner.may_backtrack:
            return False
        edges = tuple(filter(None, (tool_format.opener, tool_format.closer)))
        self._reader.prepare(edges, has_opener=has_opener)
        is_quoted = self._is_in_code or self._reader.is_wrapped or _MENTION.search(self._tail)
        if is_quoted and not _is_control(tool_format.opener):
            self._reader.require_known_name()
        if has_opener:
            yield from self._reader.open_wrapper()
        yield from scanner.space()
        if not (yield from tool_format.read(self._reader)):
            self._reader.forget_wrapper()
            scanner.rewind(start)
            return False
        self._markup()
        while (yield from scanner.token(*"})];,")):
            pass
        if has_opener and tool_format.closer:
            yield from self._close_call(tool_format)
        return True

    def _close_call(self, tool_format: ToolFormat) -> Parse[None]:
        """What stands between a call and its closer is debris. With no closer, it is prose."""
        scanner, start = self._scanner, self._scanner.position
        stops = (tool_format.closer, tool_format.opener, *tool_format.loose_openers)
        if (yield from scanner.until(stops, discard)) == tool_format.closer:
            scanner.take(len(tool_format.closer))
        else:
            scanner.rewind(start)

    def _markup(self) -> None:
        self._writer.markup()
        self._tail = ""

    def _show(self, text: str) -> None:
        self._writer.content(text)
        self._is_in_code ^= text.count("`") % 2 == 1
        if text.strip():
            self._has_content = True
            self._reader.forget_wrapper()
        self._tail = (self._tail + text if self._tail else text.lstrip())[-2:]

    def _show_cut_tag(self) -> None:
        """A reply was cut off in what may be half a tag, which is left out if it likely is one."""
        rest = self._scanner.take()
        is_common = not self._syntax.tool_format and len(rest.strip()) <= _LONGEST_COMMON_START
        if is_common or not rest.lstrip().startswith(("<", "[")):
            self._show(rest)


def _is_control(marker: str) -> bool:
    """Tags with a bar are control tokens. Prose may mention the others."""
    return "|" in marker
