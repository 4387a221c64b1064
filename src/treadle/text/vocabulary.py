"""The bytes that each token stands for. It is all that detokenizing needs, and far smaller."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from treadle.checkpoint.tokenizer_file import AddedToken, TokenizerModel, read_tokenizer_file
from treadle.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


class _TokenizerFile(msgspec.Struct):
    model: TokenizerModel
    added_tokens: list[AddedToken] = []
    decoder: dict[str, Any] | None = None


class Vocabulary:
    """Read from `tokenizer.json`, in the byte-level, SentencePiece or WordPiece style."""

    def __init__(self, folder: Path) -> None:
        try:
            file = msgspec.json.decode(read_tokenizer_file(folder), type=_TokenizerFile)
        except ValueError as error:
            raise ModelError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        decoder = file.decoder or {"type": "no"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        convert = _converter(steps)
        vocab = file.model.ids()
        size = 1 + max([*vocab.values(), *(token.id for token in file.added_tokens)])
        self._bytes = [b""] * size
        for piece, token_id in vocab.items():
            self._bytes[token_id] = convert(piece)
        convert_added = str.encode if "ByteLevel" in steps else convert
        for token in file.added_tokens:
            self._bytes[token.id] = convert_added(token.content)
        self.special_ids = frozenset(token.id for token in file.added_tokens if token.special)
        # SentencePiece puts a space before a text's first word, and decoding takes it off.
        strips = steps.get("Strip", {}).get("start", 0) > 0 or "WordPiece" in steps
        self.strips_first_space: bool = strips or (
            "Metaspace" in steps
            and steps["Metaspace"].get("prepend_scheme") != "never"
            and steps["Metaspace"].get("add_prefix_space", True)
        )

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        return self._bytes[token_id] if token_id < len(self._bytes) else b""


def _converter(steps: dict[str, dict[str, Any]]) -> Callable[[str], bytes]:
    if "ByteLevel" in steps:
        return _byte_level_converter()
    if "WordPiece" in steps:
        joins = steps["WordPiece"].get("prefix", "##")
        return lambda it: (it.removeprefix(joins) if it.startswith(joins) else f" {it}").encode()
    if unknown := steps.keys() - _SENTENCEPIECE_STEPS:
        raise ModelError(f"a tokenizer with {min(unknown)} decoder is not supported")
    has_byte_tokens = "ByteFallback" in steps

    def convert(piece: str) -> bytes:
        if has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    return convert


def _byte_level_converter() -> Callable[[str], bytes]:
    # Printable bytes are spelled as themselves, and the others as U+0100 and on, in order.
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    table = list(range(0x100)) + unprintable

    def convert(piece: str) -> bytes:
        try:
            return piece.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()

    return convert
