"""How byte-level tokenizers cut text into words. A GGUF file gives only the name of its way."""

from dataclasses import dataclass
from typing import Any

BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is not built by merges
    adds_bos: bool = False  # if the file does not say
    composes: bool = False  # text is normalized to NFC

    def as_json(self) -> dict[str, Any]:
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        splits = [split | {"pattern": {"Regex": pattern}} for pattern in self.patterns]
        return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]}


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_WORDS = _any_of(f"(?i:{_CONTRACTIONS})", _LEAD + r"\p{L}+")

_GPT2 = _any_of(_CONTRACTIONS, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _SPACES)
_LLAMA3 = _any_of(_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _LINES)
_QWEN2 = _any_of(_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n]*", _LINES)
_TEKKEN = _any_of(*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _LINES)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_KINDS = {
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
    ("smaug-bpe", "dbrx"): PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,), composes=True),
    ("tekken", "pixtral"): PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
    ("gpt-2",): PreTokenizer((_GPT2,)),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names}
