"""From a schema's `pattern`, in JavaScript's or Python's syntax, to ones that llguidance takes."""

import re
from typing import NamedTuple

_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|k<\w+>|.)"
_CLASS = r"\[(?:\\.|[^]\\])*+\]"
_PIECE = re.compile(rf"{_ESCAPE}|{_CLASS}|\(\?P=\w+\)|\(\?<?[=!]|\{{\d*,?\d*\}}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"{_ESCAPE}|[\[&~]|(?<=-)-")
_RESPELLED = {
    r"\0": r"\x00",
    r"\Z": "$",
    r"\<": "<",
    r"\>": ">",
    "{": r"\{",
    "{}": r"\{\}",
    "[^]": r"[\s\S]",
    "[]": r"[^\s\S]",
}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_CHAR = rf"(?:{_CLASS}|\\[^bBA-Cpuxk1-9]|[^\\.^$|()\[\]*+?{{}}])"


class Rewritten(NamedTuple):
    patterns: list[str]  # a string has to match them all
    is_exact: bool  # if not, they allow more


def rewrite_pattern(pattern: str) -> Rewritten:
    """Lookaheads at the start become patterns of their own. Other assertions are left out."""
    pieces = [_respelled(piece) for piece in _PIECE.findall(pattern)]
    kept: list[str] = []
    others, is_exact, index = [], True, 0
    while index < len(pieces):
        piece, index = pieces[index], index + 1
        if piece in _LOOKAROUNDS:
            end = _end_of_group(pieces, index)
            equivalent = _lookahead(piece, "".join(pieces[index:end])) if kept == ["^"] else None
            others += equivalent or []
            is_exact, index = is_exact and bool(equivalent), end + 1
        elif piece in (r"\b", r"\B"):
            is_exact = False
        elif re.fullmatch(r"\\[1-9]|\\k<\w+>|\(\?P=\w+\)", piece):
            kept.append("(?:.*)")
            is_exact = False
        else:
            kept.append(piece)
    return Rewritten(["".join(kept), *others], is_exact)


def _respelled(piece: str) -> str:
    if piece in _RESPELLED:
        return _RESPELLED[piece]
    if re.fullmatch(r"\\c[A-Za-z]", piece):
        return rf"\x{ord(piece[2]) % 32:02x}"
    if piece[0] == "[" and piece != "[":
        return "[" + _IN_CLASS.sub(_respelled_in_class, piece[1:])
    return "{0" + piece[1:] if piece.startswith("{,") else piece


def _respelled_in_class(found: re.Match[str]) -> str:
    if len(found[0]) == 1:  # Rust nests, intersects and subtracts classes
        return "\\" + found[0]
    return r"\x08" if found[0] == r"\b" else _respelled(found[0])


def _end_of_group(pieces: list[str], start: int) -> int:
    depth = 1
    for index in range(start, len(pieces)):
        depth += (pieces[index] in ("(", *_LOOKAROUNDS)) - (pieces[index] == ")")
        if not depth:
            return index
    raise ValueError(f"the pattern {''.join(pieces)} has an unclosed group")


def _lookahead(opener: str, body: str) -> list[str] | None:
    """What a lookahead at the start asks of the whole string, if patterns can say that."""
    body = body.removeprefix("^")
    if opener == "(?=":
        inner = rewrite_pattern(f"^(?:{body[:-1]})$" if _is_anchored(body) else f"^(?:{body})")
        return inner.patterns if inner.is_exact else None
    if opener != "(?!":
        return None
    if found := re.fullmatch(rf"({_CHAR})\*\$", body):  # it is not all of one class
        return [f"[^{found[1]}]"]
    if found := re.fullmatch(rf"\.\*({_CHAR})(\1)?", body):  # it has none, or no two in a row
        return [f"^(?:{found[1]}?[^{found[1]}])*{found[1]}?$" if found[2] else f"^[^{found[1]}]*$"]
    if re.fullmatch(f"{_CHAR}+", body):  # it ends within a prefix, or leaves it
        chars = re.findall(_CHAR, body)
        heads = ["".join(chars[:count]) for count in range(len(chars))]
        return ["|".join(f"^{h}$|^{h}[^{c}]" for h, c in zip(heads, chars, strict=True))]
    return None


def _is_anchored(body: str) -> bool:
    pieces = _PIECE.findall(body)
    return pieces[-1:] == ["$"] and "|" not in pieces
