"""Turning a value, as a model writes it, into valid JSON of the type that its schema gives.

One reader takes JSON, Python's literals, Gemma's notation, and any mixture of them. It never
fails: what is left open is closed. Strings, which may be whole files, are streamed.
"""

import math
import re
from dataclasses import dataclass
from itertools import count

from treadle.chat.parsers.notation import dump
from treadle.chat.parsers.scanner import Emit, Parse, Scanner, discard, run_on
from treadle.chat.parsers.schema import Schema
from treadle.chat.parsers.strings import CLOSING_QUOTES, RAW_QUOTE, read_quoted, read_until

_MAX_DEPTH = 100  # deeper brackets are text
_QUOTING = 25  # the depth that a value inside a string counts as, since it is read once more
_LONGEST_SCALAR = 64
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CLOSING = re.compile(r"[\s)\]}]*")
_SEPARATORS = re.compile(r"[\s,;]*")
_BARE_KEY = re.compile(r"[^:=,<(){}\[\]\n\"]*")
_BARE_TEXT = re.compile(r"[^\s,<(){}\[\]]*")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"\+?(-?)0*([1-9][0-9]*|0)(\.0*)?")


@dataclass
class _Container:
    closer: str
    schema: Schema | None  # an object's, and None for an array
    has_bare_keys: bool = False


class ValueReader:
    def __init__(self, scanner: Scanner, terminators: tuple[str, ...] = (), depth: int = 0) -> None:
        """`terminators` are the markers that end a call, whatever is still open in it."""
        self._scanner = scanner
        self._terminators = terminators
        self._outer_depth = depth
        self._open: list[_Container] = []
        self._has_guessed = False  # that words were a string, or that a bracket was forgotten

    def arguments(self, schema: Schema, emit: Emit) -> Parse[None]:
        """Emit an object, even if the model quotes it, wraps it, or writes null."""
        scanner = self._scanner
        yield from scanner.space()
        is_unescaped = yield from scanner.sees('"{"')
        bracket = scanner.take(1) if is_unescaped else (yield from scanner.accept("(", "["))
        yield from scanner.space()
        if (yield from scanner.sees("{")):
            yield from self._object(_CLOSERS[scanner.take(1)], schema, emit)
        elif bracket == "(":
            return (yield from self._object(")", schema, emit))
        elif self._depth < _MAX_DEPTH and (text := (yield from self.text())):
            run_on(
                text, lambda it: ValueReader(it, (), self._depth + _QUOTING).arguments(schema, emit)
            )
        else:
            yield from self.value(Schema(), discard)
            emit("{}")
        if bracket:
            yield from scanner.token(_CLOSERS.get(bracket, bracket))

    def value(self, schema: Schema, emit: Emit) -> Parse[None]:
        scanner, types = self._scanner, schema.types
        yield from scanner.space()
        if (yield from self._is_at_end()):
            emit("null")
        elif self._depth < _MAX_DEPTH and (yield from scanner.sees(*_CLOSERS)):
            yield from self._container(schema, emit)
        elif not (quote := (yield from scanner.accept(*CLOSING_QUOTES))):
            word = yield from self._bare_text()
            is_null = word in ("", "null", "None") and word not in schema.listed_strings
            self._has_guessed |= not is_null and _scalar(word, Schema()) is None
            emit("null" if is_null else _convert(word, schema, self._depth))
        elif not types or "string" in types:
            emit('"')
            yield from self._string(quote, lambda text: emit(dump(text)[1:-1]))
            emit('"')
        else:
            parts: list[str] = []
            yield from self._string(quote, parts.append)
            emit(_convert("".join(parts), schema, self._depth))

    def text(self) -> Parse[str | None]:
        """A whole string, if one comes next."""
        if not (quote := (yield from self._scanner.token(*CLOSING_QUOTES))):
            return None
        parts: list[str] = []
        yield from self._string(quote, parts.append)
        return "".join(parts)

    def begin_object(self, closer: str, schema: Schema) -> Parse[None]:
        self._open.append(_Container(closer, schema))
        yield from self._scanner.token("{")  # Qwen2.5's first template taught doubled braces

    def next_key(self, positional: str | None = None) -> Parse[str | None]:
        """The next member's key, or else `positional`. None closes the object."""
        if (yield from self._closes()):
            return None
        start = self._scanner.position
        self._open[-1].has_bare_keys = not (yield from self._scanner.sees(*CLOSING_QUOTES))
        if (key := (yield from self._key())) is not None:
            return key
        self._scanner.rewind(start)
        if positional is None:
            self._has_guessed = True
            self._open.pop()
        return positional

    def whole_value(self, schema: Schema) -> Parse[str | None]:
        """The value that is all of the text, unless that could as well be the string it is."""
        parts: list[str] = []
        yield from self.value(schema, parts.append)
        yield from self._scanner.span(_CLOSING)
        may_be_text = not schema.types or "string" in schema.types
        is_text = (yield from self._scanner.peek()) or (may_be_text and self._has_guessed)
        return None if is_text else "".join(parts)

    @property
    def _depth(self) -> int:
        return self._outer_depth + len(self._open)

    def _container(self, schema: Schema, emit: Emit) -> Parse[None]:
        opener, types = self._scanner.take(1), schema.types
        kind, parts = "object" if opener == "{" else "array", list[str]()
        fits = not types or kind in types or not types & {"array", "string"}
        if not fits:
            schema = schema.item(0) if "array" in types else Schema()
        read = self._object if kind == "object" else self._array
        yield from read(_CLOSERS[opener], schema, emit if fits else parts.append)
        if not fits:
            emit(f"[{''.join(parts)}]" if "array" in types else dump("".join(parts)))

    def _object(self, closer: str, schema: Schema, emit: Emit) -> Parse[None]:
        emit("{")
        yield from self.begin_object(closer, schema)
        separator, positions = "", iter(schema.properties if closer == ")" else ())
        while (key := (yield from self.next_key(next(positions, None)))) is not None:
            emit(f"{separator}{dump(key)}: ")
            yield from self.value(schema.member(key), emit)
            separator = ", "
        emit("}")

    def _array(self, closer: str, schema: Schema, emit: Emit) -> Parse[None]:
        emit("[")
        self._open.append(_Container(closer, None))
        for index in count():
            if (yield from self._closes()):
                break
            emit(", " if index else "")
            yield from self.value(schema.item(index), emit)
        emit("]")

    def _closes(self) -> Parse[bool]:
        """Move to the next member, or close the container if there is none."""
        scanner = self._scanner
        yield from scanner.span(_SEPARATORS)
        while (yield from scanner.accept("//", "# ")):
            yield from scanner.until(("\n", *self._terminators), discard)
            yield from scanner.span(_SEPARATORS)
        closer = yield from scanner.sees(*_CLOSERS.values())
        if not closer and not (yield from self._is_at_end()):
            return False
        is_own = closer == self._open.pop().closer
        self._has_guessed |= not is_own
        if is_own or all(closer != outer.closer for outer in self._open):
            scanner.take(len(closer))
        return True

    def _key(self) -> Parse[str | None]:
        scanner = self._scanner
        if (key := (yield from read_quoted(scanner))) is None:
            key = (yield from scanner.span(_BARE_KEY)).strip()
            yield from scanner.accept(RAW_QUOTE, '"')
        return key if (yield from scanner.token(":", "=")) else None

    def _bare_text(self) -> Parse[str]:
        """A number, a word, or a string that lacks its opening quote."""
        scanner, parts, brackets = self._scanner, [], 0
        while True:
            parts.append((yield from scanner.span(_BARE_TEXT)))
            if (yield from scanner.accept(RAW_QUOTE)) or (yield from self._is_at_end()):
                break
            if brackets <= 0 and (yield from scanner.lookahead(self._value_ends())):
                break
            parts.append((yield from scanner.span(_CLOSING)) or scanner.take(1))
            brackets += (parts[-1] in _CLOSERS) - sum(map(parts[-1].count, ")]}"))
        return "".join(parts).strip()

    def _string(self, quote: str, emit: Emit) -> Parse[None]:
        """What follows `quote`. Quotes inside may lack their escapes, and the last be missing."""
        scanner, closing = self._scanner, CLOSING_QUOTES[quote]
        # Where the string may end though no closing quote has come.
        stops = (
            *self._terminators,
            "}",
            *((")", '"}', ",") if quote == RAW_QUOTE else [RAW_QUOTE]),
        )
        while stop := (yield from read_until(scanner, quote, stops, emit)):
            start = scanner.position
            if stop == closing:
                scanner.take(len(stop))
                if quote == RAW_QUOTE:
                    return
                if (yield from scanner.lookahead(self._value_ends(), if_cut=True)):
                    yield from scanner.accept(RAW_QUOTE)
                    return
                emit(stop)
            elif stop == ",":
                if (yield from scanner.lookahead(self._raw_member_follows(), if_cut=False)):
                    return
                emit(scanner.take(1))
            else:
                wrong_quote = yield from scanner.accept(RAW_QUOTE, '"')
                text = wrong_quote + (yield from scanner.span(_CLOSING))
                if stop == RAW_QUOTE or (yield from scanner.sees(*self._terminators)):
                    if (yield from scanner.lookahead(self._is_unclosed(quote))):
                        return scanner.rewind(start + len(wrong_quote))
                    stops = ()
                emit(text)

    def _is_unclosed(self, quote: str) -> Parse[bool]:
        """Whether no quote follows, or only one that begins a later string."""
        if not self._scanner.may_look_far:
            return False
        closing = yield from read_until(self._scanner, quote, (), discard)
        return not self._scanner.take(len(closing)) or not (yield from self._value_ends())

    def _raw_member_follows(self) -> Parse[bool]:
        """Whether a comma in a raw string leads to `key:` and a quote that opens another."""
        self._scanner.take(1)
        schema = self._open[-1].schema if self._open else None
        key = (yield from self._scanner.span(_BARE_KEY)).strip()
        if not schema or key not in schema.properties:
            return False
        is_quoted = yield from self._scanner.accept(f":{RAW_QUOTE}")
        return bool(is_quoted) and not (yield from self._value_ends())

    def _value_ends(self) -> Parse[bool]:
        """Whether what comes next can follow a value. In valid JSON it always can."""
        scanner = self._scanner
        yield from scanner.accept(RAW_QUOTE)
        gap = yield from scanner.span(_CLOSING)
        if (yield from self._is_at_end()):
            return True
        if not self._open:
            return "\n" in gap
        if closers := "".join(gap.split()):
            if all(closers[0] != container.closer for container in self._open):
                return False
            is_last = len(closers) >= len(self._open)
            return is_last or bool((yield from scanner.sees(*',;{["`', "//", "# ")))
        has_comma = bool((yield from scanner.accept(",")))
        gap += yield from scanner.space()
        if not has_comma and not gap:
            return False
        if (yield from self._is_at_end()) or (yield from scanner.sees(",", "}", "]", "//", "# ")):
            return True
        container, is_quoted = self._open[-1], bool((yield from scanner.sees(*CLOSING_QUOTES)))
        if container.schema is None or container.closer == ")":
            return has_comma or (is_quoted and "\n" in gap)
        if not (has_comma or is_quoted or "\n" in gap):
            return False
        may_be_bare, listed = container.has_bare_keys, container.schema.properties
        key = yield from self._key()
        return key is not None and (is_quoted or may_be_bare or not listed or key in listed)

    def _is_at_end(self) -> Parse[bool]:
        scanner = self._scanner
        return not (yield from scanner.peek()) or bool(
            (yield from scanner.sees(*self._terminators))
        )


class UnquotedValue:
    """Text that only its schema gives a type. It streams once it can be nothing but a string."""

    def __init__(self, schema: Schema, emit: Emit) -> None:
        self._schema, self._emit = schema, emit
        self._held: list[str] = []
        self._head = ""
        self._is_streaming = False
        self.add("")

    def add(self, text: str) -> None:
        self._held.append(text)
        self._head = (self._head + text).lstrip()[: _LONGEST_SCALAR + 1]
        if not self._is_streaming and self._is_string():
            self._is_streaming = True
            self._emit('"')
        if self._is_streaming:
            self._emit(dump("".join(self._held))[1:-1])
            self._held.clear()

    def close(self) -> None:
        self._emit('"' if self._is_streaming else _convert("".join(self._held), self._schema, 0))

    def _is_string(self) -> bool:
        types = self._schema.types
        if types and "string" not in types:
            return False
        is_long = len(self._head) > _LONGEST_SCALAR
        return types == {"string"} or (is_long and not _may_be_structured(self._head, self._schema))


def _convert(text: str, schema: Schema, depth: int) -> str:
    """The JSON for a text, in a type that `schema` allows. Failing that, a string."""
    word, types = text.strip(), schema.types
    if word in schema.listed_strings:
        return dump(text if text in schema.listed_strings else word)
    if scalar := _scalar(word, schema):
        return scalar
    if depth < _MAX_DEPTH and _may_be_structured(word, schema):
        body = re.sub(r"^```\w*|```$", "", word)
        if value := run_on(
            body, lambda it: ValueReader(it, (), depth + _QUOTING).whole_value(schema)
        ):
            return value
    if "array" in types and "string" not in types and depth < _MAX_DEPTH:
        return f"[{_convert(text, schema.item(0), depth + _QUOTING) if word else ''}]"
    return dump(text)


def _may_be_structured(word: str, schema: Schema) -> bool:
    types = schema.types
    if types and "string" not in types:
        return word.startswith((*_CLOSERS, *CLOSING_QUOTES, "```"))
    return {"[": "array", "{": "object"}.get(word[:1]) in (types or ("array", "object"))


def _scalar(word: str, schema: Schema) -> str | None:
    types, lower = schema.types, word.lower()
    may_be_text = not types or "string" in types
    if lower in ("true", "false") and (not types or "boolean" in types):
        return lower
    if word in ("null", "None") and (not types or "null" in types):
        return "null"
    if not may_be_text and (lower in ("null", "none") or (not word and "null" in types)):
        return "null"
    pattern = _JSON_NUMBER if may_be_text else _LOOSE_NUMBER
    if not pattern.fullmatch(word) or not math.isfinite(float(word)):
        return None
    if types and "integer" not in types:
        is_flag = "boolean" in types and not may_be_text
        return {"0": "false", "1": "true"}.get(word) if is_flag else None
    is_json, takes_fractions = _JSON_NUMBER.fullmatch(word), not types or "number" in types
    if is_json and takes_fractions:
        return word
    if whole := _WHOLE_NUMBER.fullmatch(word):
        return whole[1] + whole[2]
    if (number := float(word)).is_integer():
        return str(int(number))
    return None if may_be_text else dump(number)
