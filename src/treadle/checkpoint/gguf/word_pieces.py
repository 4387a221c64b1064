"""The tokenizers that use no merges: WordPiece and Unigram, as parts of a `tokenizer.json`."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.checkpoint.gguf.header import Header
from treadle.checkpoint.wordpiece import word_piece_parts

_KEY = "tokenizer.ggml."


def as_word_piece(token: str) -> str:
    """A file marks the pieces that start a word, where WordPiece marks the others."""
    if token.startswith("▁") and len(token) > 1:
        return token[1:]
    return token if token.startswith("[") and token.endswith("]") else f"##{token}"


def word_piece(header: Header, ids: Mapping[str, int], unknown: str) -> dict[str, Any]:
    # Early files do not say. A vocabulary with no capitals is for lowered text.
    lowers = header.get(_KEY + "normalizer.lowercase", bool, "A" not in ids)
    strips_accents = header.get(_KEY + "normalizer.strip_accents", bool, lowers)
    return word_piece_parts(ids, unknown, lowers, strips_accents)


def unigram(header: Header, scored: Sequence[tuple[str, float]], unknown: int) -> dict[str, Any]:
    scheme = "always" if header.get(_KEY + "add_space_prefix", bool, True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
    squeezes = header.get(_KEY + "remove_extra_whitespaces", bool, False)
    steps = [*[{"type": "WhitespaceSplit"}] * squeezes, spaces]
    return {
        "normalizer": _character_map(header),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": spaces,
        "model": {"type": "Unigram", "vocab": scored, "unk_id": unknown},
    }


def _character_map(header: Header) -> dict[str, str] | None:
    """It holds the size of a trie, the trie, and the texts that replace what that finds."""
    if (key := _KEY + "precompiled_charsmap") not in header.values:
        return None
    if isinstance(next(iter(header.get(key, list)), 0), str):  # Ollama's spell it in base64
        try:
            content = base64.b64decode("".join(header.values[key]))
        except ValueError:
            content = b""
    else:
        content = bytes(value & 255 for value in header.list_of(key, int))
    size = int.from_bytes(content[:4], "little")
    texts = content[4 + size :]
    # tokenizers would panic on these.
    if not size or size % 1024 or not texts or texts != texts.decode(errors="replace").encode():
        raise header.error(f"is damaged: {key} cannot be read")
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(content).decode()}
