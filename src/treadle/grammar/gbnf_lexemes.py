"""Which parts of a GBNF grammar llguidance may read as lexemes.

GBNF is defined over characters. llguidance's lexer takes the longest match and never goes back, so
the lexeme `[a-z]+` would swallow an "ed" that has to follow it. But masks over lexemes are a
hundred times quicker, so they are used if one character always tells where each begins and ends.
"""

from collections import defaultdict
from contextlib import suppress
from functools import cache, reduce
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from treadle.grammar.gbnf_syntax import (
    Alternatives,
    CharClass,
    Concatenation,
    Node,
    Reference,
    Repetition,
    Text,
    Token,
    walk,
)

# A set of characters has a bit for each in ASCII, and one for all the others.
_NOT_ASCII = 1 << 128
_ALL = 2 * _NOT_ASCII - 1


class _Lexeme(NamedTuple):
    nullable: bool = True
    first: int = 0  # the characters that it may begin with
    longer: int = 0  # those that may continue it after a match; too many is safe
    used: int = 0  # all that it has


class _Ends(NamedTuple):
    """The lexemes that a part of the grammar may begin and end with."""

    nullable: bool = False
    first: frozenset[Node] = frozenset()
    last: frozenset[Node] = frozenset()


class Lexemes:
    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules = rules
        self._regular: dict[str, _Lexeme] = {}
        self._lexeme = cache(self._measure)
        order = TopologicalSorter(
            {name: [n.rule for n in walk(rules[name]) if type(n) is Reference] for name in rules}
        )
        with suppress(CycleError):  # it still yields the rules that lead to no cycle
            order.prepare()
        while names := order.get_ready():
            for name in filter(lambda name: self.is_regular(rules[name]), names):
                self._regular[name] = self._lexeme(rules[name])
            order.done(*names)
        self._rule_ends = {name: _Ends() for name in reversed(rules) if name not in self._regular}
        self._successors: defaultdict[Node, set[Node]] = defaultdict(set)

    def is_regular(self, node: Node) -> bool:
        return not any(
            type(part) is Token or (type(part) is Reference and part.rule not in self._regular)
            for part in walk(node)
        )

    def are_unambiguous(self) -> bool:
        """Whether the language stays the same with each largest regular part as a lexeme."""
        before = None
        while before != self._rule_ends:
            before = dict(self._rule_ends)
            for name in before:
                self._rule_ends[name] = self._ends(self._rules[name])
        self._successors[Text("")] |= self._ends(Reference("root")).first
        for lexeme, successors in self._successors.items():
            taken = self._lexeme(lexeme).longer
            for successor in map(self._lexeme, successors):
                if taken & successor.first:
                    return False
                taken |= successor.first
        return True

    def _ends(self, node: Node) -> _Ends:
        """Also notes which lexemes follow which within the node."""
        if self.is_regular(node) or type(node) is Token:
            return _Ends(self._lexeme(node).nullable, frozenset([node]), frozenset([node]))
        match node:
            case Concatenation(parts):
                return reduce(self._join, map(self._ends, parts))
            case Alternatives(parts):
                nullable, firsts, lasts = zip(*map(self._ends, parts), strict=True)
                return _Ends(any(nullable), frozenset().union(*firsts), frozenset().union(*lasts))
            case Repetition(part, least, most):
                ends = self._ends(part)
                if most != 1:
                    self._join(ends, ends)
                return ends._replace(nullable=ends.nullable or not least)
        assert isinstance(node, Reference)
        return self._rule_ends[node.rule]

    def _join(self, a: _Ends, b: _Ends) -> _Ends:
        for lexeme in a.last:
            self._successors[lexeme] |= b.first
        return _Ends(
            a.nullable and b.nullable,
            a.first | b.first if a.nullable else a.first,
            a.last | b.last if b.nullable else b.last,
        )

    def _measure(self, node: Node) -> _Lexeme:
        match node:
            case Text(text):
                bits = [1 << min(ord(char), 128) for char in text]
                return _Lexeme(not text, sum(bits[:1]), 0, sum(set(bits)))
            case CharClass(ranges, negated):
                codes = {c for a, b in ranges for c in range(min(a, 128), min(b, 128) + 1)}
                first = sum(1 << code for code in codes)
                first = (_ALL ^ first) | _NOT_ASCII if negated else first
                return _Lexeme(False, first, 0, first)
            case Token():
                return _Lexeme(False)
            case Reference(rule):
                return self._regular[rule]
            case Concatenation(parts):
                return reduce(_followed_by, map(self._lexeme, parts))
            case Alternatives(parts):
                return reduce(_either, map(self._lexeme, parts))
            case Repetition(part, least, most):
                one = self._lexeme(part)
                longer = one.longer if most == 1 else _followed_by(one, one).longer
                more = one.first if most != least else 0
                return one._replace(nullable=one.nullable or not least, longer=longer | more)


def _followed_by(a: _Lexeme, b: _Lexeme) -> _Lexeme:
    first, used = a.first | (b.first if a.nullable else 0), a.used | b.used
    longer = used if a.longer & b.first else b.longer | (a.longer if b.nullable else 0)
    return _Lexeme(a.nullable and b.nullable, first, longer, used)


def _either(a: _Lexeme, b: _Lexeme) -> _Lexeme:
    nullable, first, used = a.nullable or b.nullable, a.first | b.first, a.used | b.used
    longer = used if a.first & b.first else a.longer | b.longer | (first if nullable else 0)
    return _Lexeme(nullable, first, longer, used)
