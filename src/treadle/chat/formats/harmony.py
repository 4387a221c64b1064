"""gpt-oss's harmony: messages whose headers name a channel and, in a call, a recipient."""

import re

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import arguments_schema, dump
from treadle.chat.parsers.pieces import Prose
from treadle.chat.parsers.scanner import Emit, Parse, Scanner, discard
from treadle.chat.parsers.syntax import MessageFormat, ReasoningTags, ReplySyntax
from treadle.grammar.lark import ANY_TEXT, LarkBuilder

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = _END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_CHANNELS = _ANALYSIS, _COMMENTARY, _FINAL = tuple(
    _CHANNEL + name for name in ("analysis", "commentary", "final")
)
_TO = "to="
_ASSISTANT = f"{_START}assistant"  # the prompt ends with it, so the first header lacks it
_HEADER_STARTS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _TO)
_BODY_ENDS = (*_ENDS, _ASSISTANT, *_CHANNELS)
_HEADER_FIELDS = re.compile(r"(\s*(<\|\w+\|>(assistant|analysis|commentary|final|json)?|to=\S*))*")
_CONTENT_TYPES = ("", " json", f" {_CONSTRAIN}json", f"{_CONSTRAIN}json")


class Harmony(MessageFormat):
    opener = f" {_TO}"
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
    cues = (_FINAL,)
    separator = _ASSISTANT
    reasoning_tags = ReasoningTags(_ANALYSIS + _MESSAGE, _END)
    efforts = ("low", "medium", "high")
    end_tokens = (_CALL, _RETURN)
    stop_tags = (_END, *(word + _MESSAGE for word in ("final", "commentary", "json")))

    def read_reply(self, reader: CallReader, syntax: ReplySyntax) -> Parse[None]:
        scanner, messages = reader.scanner, _Messages(self, reader, syntax)
        if syntax.starts_in_answer:
            yield from messages.body(_FINAL)
        elif not (yield from _sees_header(scanner)):
            yield from messages.body("")
        while (yield from _sees_header(scanner)):
            yield from messages.message()

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner = reader.scanner
        recipient = yield from reader.name()
        if recipient == "assistant":
            return False
        if (yield from scanner.until((_MESSAGE, "{", *_ENDS), discard)) == _MESSAGE:
            scanner.take(len(_MESSAGE))
        name = recipient.removeprefix("functions.")
        return (yield from (reader.call if reader.knows(name) else reader.call_if_bracketed)(name))

    def write(self, call: ToolCall) -> str:
        header = f"{_COMMENTARY} {_TO}functions.{call.name} {_CONSTRAIN}json"
        return f"{header}{_MESSAGE}{dump(call.arguments)}{_CALL}"

    def write_preamble(self, text: str) -> str:
        return f"{_COMMENTARY}{_MESSAGE}{text}{_END}{_ASSISTANT}"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        recipient = f" {_TO}functions.{tool.name}"
        header = f"({lark.text(_COMMENTARY + recipient)} | {lark.text(recipient + _COMMENTARY)})"
        return f"{header} {_header_end(lark)} {lark.arguments(arguments_schema(tool), tool.strict)}"

    def reply_rule(self, lark: LarkBuilder, syntax: ReplySyntax, call: str, answer: str) -> str:
        if syntax.starts_in_answer:
            return answer or f"{lark.text(_END + _ASSISTANT)} {call}"
        rest = f"{lark.anything_through(_END)} {lark.text(_ASSISTANT)}"
        analysis, commentary = (lark.text(it + _MESSAGE) for it in (_ANALYSIS, _COMMENTARY))
        final = answer and f"{lark.text(_FINAL)} {_header_end(lark)} {answer}"
        last = lark.one_of([rule for rule in (call, final) if rule])
        if answer == ANY_TEXT:
            return f"(({analysis} | {commentary}) {rest})* {last}"
        # A preamble would be content outside the format, and more analysis a way never to comply.
        return f"({analysis} {rest})? {last}"


class _Messages:
    """Reads those of one reply. Models garble headers, so only their telling parts count."""

    def __init__(self, harmony: Harmony, reader: CallReader, syntax: ReplySyntax) -> None:
        self._harmony, self._reader, self._syntax = harmony, reader, syntax
        self._scanner, self._writer = reader.scanner, reader.writer
        self._begun: set[Prose] = set()
        reader.prepare(_BODY_ENDS, has_opener=True)

    def message(self) -> Parse[None]:
        scanner, parts = self._scanner, list[str]()
        while (marker := (yield from scanner.until((_MESSAGE, _TO, *_ENDS), parts.append))) == _TO:
            parts.append(scanner.take(len(_TO)))
            if self._syntax.tool_format and (yield from self._call()):
                return
        header, text = "".join(parts), ""
        if marker != _MESSAGE:  # the model left the header open, so the text may be in it
            text = _HEADER_FIELDS.sub("", header, count=1).lstrip()
        if not text:
            scanner.take(len(marker))
        yield from self.body(header.removesuffix(text), text)

    def body(self, header: str, text: str = "") -> Parse[None]:
        syntax, writer = self._syntax, self._writer
        is_call = _TO in header and f"{_TO}assistant" not in header
        is_reasoning = _ANALYSIS in header
        # What the request does not want parsed stays in the content, as in other formats.
        is_raw = (is_call and not syntax.tool_format) or (is_reasoning and not syntax.reasoning)
        kind: Prose = "reasoning" if is_reasoning and not is_raw else "content"
        emit = writer.reasoning if kind == "reasoning" else writer.content
        if kind in self._begun:
            emit("\n\n")
            writer.markup()
        self._begun.add(kind)
        emit(header.removeprefix(_ASSISTANT).lstrip() + _MESSAGE + text if is_raw else text)
        if syntax.is_exact and _FINAL in header:
            yield from self._scanner.until((), emit)
        end = yield from self._through_end(emit)
        emit(end if is_raw else "")

    def _call(self) -> Parse[bool]:
        scanner, start = self._scanner, self._scanner.position
        if not (scanner.may_backtrack and (yield from self._harmony.read(self._reader))):
            scanner.rewind(start)
            return False
        yield from self._through_end(discard)
        return True

    def _through_end(self, emit: Emit) -> Parse[str]:
        """Emit the rest of a message, and take its end. One with more text after it is quoted."""
        scanner = self._scanner
        while (marker := (yield from scanner.until(_BODY_ENDS, emit))) in _ENDS:
            scanner.take(len(marker))
            if (yield from scanner.lookahead(_is_at_edge(scanner), if_cut=True)):
                return marker
            emit(marker)
        return ""


def _sees_header(scanner: Scanner) -> Parse[str]:
    return scanner.lookahead(scanner.token(*_HEADER_STARTS, *_ENDS))


def _is_at_edge(scanner: Scanner) -> Parse[bool]:
    yield from scanner.space()
    return not (yield from scanner.peek()) or bool((yield from _sees_header(scanner)))


def _header_end(lark: LarkBuilder) -> str:
    return f"({' | '.join(lark.text(kind + _MESSAGE) for kind in _CONTENT_TYPES)})"
