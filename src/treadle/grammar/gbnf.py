"""From llama.cpp's GBNF to a Lark grammar with the same language."""

from collections.abc import Callable, Mapping

from treadle.grammar.gbnf_lexemes import Lexemes
from treadle.grammar.gbnf_syntax import (
    Alternatives,
    CharClass,
    Concatenation,
    Node,
    Reference,
    Repetition,
    Text,
    Token,
    parse_gbnf,
)
from treadle.grammar.lark import literal

_SCALAR_VALUES = [(0, 0xD7FF), (0xE000, 0x10FFFF)]  # a regex cannot name a surrogate


def gbnf_to_lark(source: str, added_tokens: Mapping[str, int]) -> str:
    rules = parse_gbnf(source)
    lexemes = Lexemes(rules)
    uses_lexemes = lexemes.is_regular(rules["root"]) or lexemes.are_unambiguous()
    numbers = {name: number for number, name in enumerate(rules)}  # Lark's names are stricter
    terminals: dict[str, str] = {}

    def in_terminal(node: Node) -> str:
        match node:
            case Text(text):
                return literal(text)
            case Reference(rule):
                return f"RULE_{numbers[rule]}"
        return _written(node, in_terminal)

    def in_rule(node: Node) -> str:
        if uses_lexemes and lexemes.is_regular(node):
            return terminals.setdefault(in_terminal(node), f"PART_{len(terminals)}")
        match node:
            case Text(text):
                return f"({' '.join(map(literal, text)) or literal('')})"
            case Reference(rule):
                return f"rule_{numbers[rule]}"
            case Token():
                return _token(node, added_tokens)
        return _written(node, in_rule)

    lines = [f"start: {in_rule(Reference('root'))}"]
    for name, rule in rules.items():
        write = in_terminal if uses_lexemes and lexemes.is_regular(rule) else in_rule
        lines.append(f"{write(Reference(name))}: {write(rule)}")
    return "\n".join(lines + [f"{name}: {body}" for body, name in terminals.items()])


def _written(node: Node, write: Callable[[Node], str]) -> str:
    match node:
        case Concatenation(parts):
            return " ".join(map(write, parts))
        case Alternatives(parts):
            return f"({' | '.join(map(write, parts))})"
        case Repetition(_, 0, 0):
            return literal("")
        case Repetition(part, least, most):
            return f"({write(part)}){{{least},{'' if most is None else most}}}"
    assert isinstance(node, CharClass)
    ranges = "".join(
        rf"\x{{{max(first, low):x}}}-\x{{{min(last, high):x}}}"
        for first, last in node.ranges
        for low, high in _SCALAR_VALUES
        if max(first, low) <= min(last, high)
    )
    return f"/[{'^' * node.negated}{ranges}]/" if ranges else rf"/[{'^' * (not node.negated)}\s\S]/"


def _token(token: Token, added_tokens: Mapping[str, int]) -> str:
    if not (token.name in added_tokens or token.name.startswith("<[")):
        raise ValueError(f"{token.name} is not one of the model's added tokens")
    return f"<[{'^' * token.negated}{added_tokens.get(token.name, token.name[2:-2])}]>"
