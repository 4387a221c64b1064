"""BERT's tokenizer, which transformers builds from a word list and `tokenizer_config.json`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from treadle.errors import ModelError

WORD_LIST = "vocab.txt"
_CLASSES = re.compile(r"((Distil)?Bert|Electra|MPNet)Tokenizer(Fast)?")
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_USUAL_TOKENS = {f"{it}_token": f"[{it.upper()}]" for it in ("unk", "cls", "sep", "pad", "mask")}


def word_piece_parts(
    ids: Mapping[str, int], unknown: str, lowers: bool = True, strips_accents: bool | None = None
) -> dict[str, Any]:
    cleaning = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": cleaning | {"strip_accents": strips_accents, "lowercase": lowers},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": unknown} | pieces,
    }


def from_word_list(folder: Path, settings: dict[str, Any], named: dict[str, str]) -> bytes:
    """The `tokenizer.json` that an older folder lacks."""
    if not _is_bert(settings):
        raise ModelError(f"{folder} has no tokenizer.json for its {settings['tokenizer_class']}")
    words = (folder / WORD_LIST).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    ids = {word: token_id for token_id, word in enumerate(words)}
    named = _USUAL_TOKENS | named
    for name in ("unk_token", "cls_token", "sep_token"):
        if named[name] not in ids:
            raise ModelError(f"{folder / WORD_LIST} lacks the {name}, {named[name]}")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = sorted({ids[it] for it in named.values() if it in ids})
    has_two_separators = str(settings.get("tokenizer_class")).startswith("MPNet")
    content = {
        "added_tokens": [{"id": i, "content": words[i], "special": True, **flags} for i in special],
        **word_piece_parts(ids, named["unk_token"]),
        "post_processor": {
            **{it: (named[f"{it}_token"], ids[named[f"{it}_token"]]) for it in ("sep", "cls")},
            **(
                {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
                if has_two_separators
                else {"type": "BertProcessing"}
            ),
        },
    }
    return msgspec.json.encode(content)


def normalizer_changes(parts: dict[str, msgspec.Raw], settings: dict[str, Any]) -> dict[str, Any]:
    """On case, accents and Chinese characters, the config has the last word."""
    given = {new: bool(settings[old]) for old, new in _NORMALIZER_KEYS.items() if old in settings}
    stored = msgspec.json.decode(parts.get("normalizer", b"null")) if given else None
    if isinstance(stored, dict) and stored.get("type") == "BertNormalizer" and _is_bert(settings):
        return {"normalizer": stored | given}
    return {}


def _is_bert(settings: dict[str, Any]) -> bool:
    return bool(_CLASSES.fullmatch(str(settings.get("tokenizer_class", "BertTokenizer"))))
