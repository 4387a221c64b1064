"""Reading llama.cpp's GBNF into a tree for each rule."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_WORD = re.compile(
    r"""(?P<skipped> \s+ | \#[^\r\n]* )
      | [\w-]+ | ::= | [()|.*+?] | \{ \s*\d+\s* (?:,\s*\d*\s*)? \}
      | "(?:\\.|[^"\\])*+" | \[(?:\\.|[^]\\])*+\] | !?<[^>]+>""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CharClass:
    ranges: tuple[tuple[int, int], ...]
    negated: bool


@dataclass(frozen=True)
class Token:
    name: str  # `<think>` or `<[1,5-7]>`
    negated: bool


@dataclass(frozen=True)
class Reference:
    rule: str


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Alternatives:
    parts: tuple["Node", ...]


@dataclass(frozen=True)
class Repetition:
    part: "Node"
    least: int
    most: int | None


Node = Text | CharClass | Token | Reference | Concatenation | Alternatives | Repetition


def parse_gbnf(source: str) -> dict[str, Node]:
    """A rule ends where the next begins, so it may also go on over lines, as xgrammar allows."""
    words, rules = list(_words(source))[::-1], {}
    while words:
        name = words.pop()
        if words[-1:] != ["::="] or not re.fullmatch(r"[\w-]+", name):
            raise ValueError(f"expected a rule's name and ::= at {name!r}")
        words.pop()
        rules[name] = _alternatives(words)
    used = {node.rule for rule in rules.values() for node in walk(rule) if type(node) is Reference}
    if missing := sorted((used | {"root"}) - rules.keys()):
        raise ValueError(f"the rule {missing[0]!r} is not defined")
    return rules


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Repetition):
        yield from walk(node.part)
    elif isinstance(node, Concatenation | Alternatives):
        for part in node.parts:
            yield from walk(part)


def _words(source: str) -> Iterator[str]:
    position = 0
    while position < len(source):
        if not (word := _WORD.match(source, position)):
            line = source.count("\n", 0, position) + 1
            raise ValueError(f"cannot read {source[position : position + 20]!r} in line {line}")
        if not word["skipped"]:
            yield word[0]
        position = word.end()


def _alternatives(words: list[str]) -> Node:
    """Takes its words from the end of the list."""
    options: list[list[Node]] = [[]]
    while words and words[-1] != ")" and words[-2:-1] != ["::="]:
        word = words.pop()
        if word == "|":
            options.append([])
        elif word[0] not in "*+?{":
            options[-1].append(_item(word, words))
        elif options[-1]:
            options[-1][-1] = Repetition(options[-1][-1], *_counts(word))
        else:
            raise ValueError(f"{word} has nothing before it to repeat")
    nodes = [Concatenation(tuple(o)) if o[1:] else o[0] if o else Text("") for o in options]
    return Alternatives(tuple(nodes)) if nodes[1:] else nodes[0]


def _item(word: str, words: list[str]) -> Node:
    match word[0]:
        case "(":
            group = _alternatives(words)
            if not words or words.pop() != ")":
                raise ValueError("a ( is not closed")
            return group
        case '"':
            return Text("".join(map(_unescape, re.findall(_CHARACTER, word[1:-1], re.DOTALL))))
        case "[":
            pairs = _RANGE.findall(word[1:-1].removeprefix("^"))
            ranges = tuple((ord(_unescape(a)), ord(_unescape(b or a))) for a, b in pairs)
            return CharClass(ranges, word[1] == "^") if word != "[]" else Text("")
        case ".":
            return CharClass((), negated=True)
        case "<" | "!":
            return Token(word.removeprefix("!"), word[0] == "!")
    return Reference(word)


def _counts(word: str) -> tuple[int, int | None]:
    if word in _COUNTS:
        return _COUNTS[word]
    counts = word[1:-1].split(",")
    return int(counts[0]), int(counts[-1]) if counts[-1].strip() else None


def _unescape(written: str) -> str:
    if len(written) > 2:
        return chr(int(written[2:], 16))
    if len(written) == 2 and written[1].isalnum() and written[1] not in _ESCAPES:
        raise ValueError(f"{written} is not an escape that GBNF has")
    return _ESCAPES.get(written[1:], written[-1])
