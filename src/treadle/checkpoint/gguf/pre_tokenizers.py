"""How byte-level tokenizers cut text into words. A GGUF file gives only the name of its way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.checkpoint.gguf.header import Header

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
_QWEN35 = _any_of(
    f"(?i:{_CONTRACTIONS})",
    _LEAD + r"[\p{L}\p{M}]+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _LINES,
)
_CONTRACTED_WORDS = (f"{word}(?i:{_CONTRACTIONS})?" for word in _CASED_WORDS)
_GPT4O = _any_of(*_CONTRACTED_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _LINES)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_KINDS = {
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): PreTokenizer(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,), composes=True),
    ("qwen35",): PreTokenizer((_QWEN35,), composes=True),
    ("gpt-4o",): PreTokenizer((_GPT4O,), whole_words=True),
    ("tekken", "pixtral"): PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
    ("gpt-2", "phi-2", "granite-docling", "roberta-bpe"): PreTokenizer((_GPT2,)),
    ("modern-bert",): PreTokenizer((_GPT2,), composes=True),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}
_PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names}
# Early files name none, nor do many of Ollama's. A vocabulary is known by where a marker lies.
_BY_MARKER = {
    ("<|endoftext|>", 50_256): "gpt-2",
    ("<|endoftext|>", 100_257): "dbrx",
    ("<|endoftext|>", 199_999): "gpt-4o",
    ("<|endoftext|>", 248_044): "qwen35",
    ("<|eot_id|>", 128_009): "llama-bpe",
    ("[INST]", 3): "tekken",
    ("<|tool_call_start|>", 10): "lfm2",
}


def pre_tokenizer_of(header: Header, ids: Mapping[str, int]) -> PreTokenizer:
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        known = (kind for (marker, at), kind in _BY_MARKER.items() if ids.get(marker) == at)
        name = next(known, "qwen2" if header.architecture.startswith("qwen") else name)
    if name not in _PRE_TOKENIZERS:
        raise header.error(
            f"has the pre-tokenizer {name!r}, which is not supported; "
            f"only {', '.join(_PRE_TOKENIZERS)} are"
        )
    return _PRE_TOKENIZERS[name]
