"""The quote marks and escapes that models use for strings."""

from string import hexdigits

from treadle.chat.parsers.scanner import Emit, Parse, Scanner

RAW_QUOTE = '<|"|>'  # Gemma's, between which nothing is escaped
CLOSING_QUOTES = {mark: mark for mark in (RAW_QUOTE, '"""', '"', "'''", "'", "`")} | {"“": "”"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))


def read_until(scanner: Scanner, quote: str, stops: tuple[str, ...], emit: Emit) -> Parse[str]:
    """Emit the inside of a string, unescaped, up to its closing quote or one of `stops`."""
    stops = (CLOSING_QUOTES[quote], *stops) + (() if quote == RAW_QUOTE else ("\\",))
    while (stop := (yield from scanner.until(stops, emit))) == "\\":
        emit((yield from _escape(scanner)))
    return stop


def read_quoted(scanner: Scanner) -> Parse[str | None]:
    """A short string, such as a key, if one comes next."""
    if not (quote := (yield from scanner.accept(*CLOSING_QUOTES))):
        return None
    parts: list[str] = []
    yield from read_until(scanner, quote, ("\n", quote), parts.append)
    yield from scanner.accept(CLOSING_QUOTES[quote])
    return "".join(parts)


def _escape(scanner: Scanner) -> Parse[str]:
    """A backslash that begins no escape, as in a regex or a Windows path, stands for itself."""
    if (letter := (yield from scanner.peek(2))[1:]) in _ESCAPES:
        scanner.take(2)
        return _ESCAPES[letter]
    if not (character := (yield from _code_unit(scanner))):
        return scanner.take(1)
    if "\ud800" <= character < "\udc00":  # the first half of a pair
        character += yield from _code_unit(scanner)
    return character.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _code_unit(scanner: Scanner) -> Parse[str]:
    digits = (yield from scanner.peek(6))[2:] if (yield from scanner.sees("\\u")) else ""
    is_whole = len(digits) == 4 and all(digit in hexdigits for digit in digits)
    return chr(int(scanner.take(6)[2:], 16)) if is_whole else ""
