"""`tokenizer.json` and `tokenizer_config.json`, from a GGUF file's vocabulary."""

from dataclasses import dataclass
from typing import Any

from gguf.constants import TokenType

from treadle.checkpoint.gguf.header import Header
from treadle.checkpoint.gguf.pre_tokenizers import BYTE_LEVEL, PRE_TOKENIZERS

Json = dict[str, Any]
_KEY = "tokenizer.ggml."
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for one EOS id, where generation_config.json had a list.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>"),
)


@dataclass(frozen=True)
class _Style:
    steps: Json  # the normalizer, pre-tokenizer and decoder
    model: Json  # the merges, and how they are used
    adds_bos: bool


class TokenizerFiles:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.get(_KEY + "model", str)
        if self._kind not in ("gpt2", "llama"):
            raise header.error(
                f"has the tokenizer {self._kind!r}, which is not supported; "
                "only gpt2 (byte-level BPE) and llama (SentencePiece) are"
            )
        self._tokens = header.list_of(_KEY + "tokens", str)
        self._types = self._per_token("token_type", int(TokenType.NORMAL))
        # Unused tokens at the end pad the list to the matrix's size. They stand for no text.
        used = (at + 1 for at, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        self._ids: dict[str, int] = {}
        for token_id, token in enumerate(self._tokens[: max(used, default=0)]):
            self._ids.setdefault(token, token_id)

    def tokenizer(self) -> Json:
        style = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        return {
            "version": "1.0",
            "added_tokens": self._added_tokens(),
            **style.steps,
            "post_processor": self._post_processor(style.adds_bos),
            "model": {"type": "BPE", "vocab": self._ids, **style.model},
        }

    def config(self) -> Json:
        config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for role, name in _NAMED.items():
            for token_id in self._named_id(role):
                config[name] = self._tokens[token_id]
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        templates = [
            {"name": name, "template": self._header.get(key, str)}
            for name, key in keys.items()
            if key in self._header.values
        ]
        if [template["name"] for template in templates] == ["default"]:
            return config | {"chat_template": templates[0]["template"]}
        return config | {"chat_template": templates or None}

    def eos_token_ids(self) -> list[int]:
        named = [token_id for role in ("eos", "eot", "eom") for token_id in self._named_id(role)]
        endings = [self._ids[token] for token in _ENDINGS if token in self._ids]
        added = (TokenType.CONTROL, TokenType.USER_DEFINED)
        return list(dict.fromkeys(named + [at for at in endings if self._types[at] in added]))

    def _per_token(self, key: str, default: Any) -> list[Any]:
        if _KEY + key not in self._header.values:
            return [default] * len(self._tokens)
        return self._header.list_of(_KEY + key, type(default), len(self._tokens))

    def _named_id(self, role: str) -> list[int]:
        """The id of the token with this role, or none."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self._kind == "llama" else -1
        token_id = self._header.get(f"{_KEY}{role}_token_id", int, default)
        return [token_id] if 0 <= token_id < len(self._tokens) else []

    def _added_tokens(self) -> list[Json]:
        markers = {*self._named_id("bos"), *self.eos_token_ids()}
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return [
            {"id": at, "content": token, "special": special, **plain}
            for token, at in self._ids.items()
            if (special := self._types[at] in _SPECIAL or at in markers)
            or self._types[at] == TokenType.USER_DEFINED
            if token
        ]

    def _post_processor(self, adds_bos: bool) -> Json | None:
        before, after = (
            self._named_id(role) if self._header.get(f"{_KEY}add_{role}_token", bool, usual) else []
            for role, usual in (("bos", adds_bos), ("eos", False))
        )
        if not before + after:
            return None
        texts = {at: self._tokens[at] for at in before + after}
        marks = {at: {"SpecialToken": {"id": text, "type_id": 0}} for at, text in texts.items()}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        single = [*map(marks.get, before), first, *map(marks.get, after)]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, second],
            "special_tokens": {
                text: {"id": text, "ids": [at], "tokens": [text]} for at, text in texts.items()
            },
        }

    def _byte_level(self) -> _Style:
        # Early files name none, and Qwen has only ever had one.
        is_qwen = self._header.architecture.startswith("qwen")
        name = self._header.get(_KEY + "pre", str, "qwen2" if is_qwen else "default")
        if not (pre := PRE_TOKENIZERS.get(name)):
            raise self._header.error(
                f"has the pre-tokenizer {name!r}, which is not supported; "
                f"only {', '.join(PRE_TOKENIZERS)} are"
            )
        ids, pairs = self._ids, self._header.list_of(_KEY + "merges", str)
        merges = [
            (left, right)
            for left, _, right in (pair.partition(" ") for pair in pairs)
            if left in ids and right in ids and left + right in ids
        ]
        steps = {
            "normalizer": {"type": "NFC"} if pre.composes else None,
            "pre_tokenizer": pre.as_json(),
            "decoder": BYTE_LEVEL,
        }
        return _Style(steps, {"merges": merges, "ignore_merges": pre.whole_words}, pre.adds_bos)

    def _sentencepiece(self) -> _Style:
        has_prefix = self._header.get(_KEY + "add_space_prefix", bool, True)
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix,
        ]
        spaces = {"replacement": "▁", "prepend_scheme": "always" if has_prefix else "never"}
        steps = {
            "normalizer": None,
            "pre_tokenizer": {"type": "Metaspace", "split": False, **spaces},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        unknown = next((self._tokens[at] for at in self._named_id("unknown")), None)
        fallback = {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True}
        return _Style(steps, {"merges": self._merges_by_score(), **fallback}, adds_bos=True)

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best piece, and lists no merges."""
        given = self._per_token("scores", 0.0)
        ids = {piece: at for piece, at in self._ids.items() if self._types[at] == TokenType.NORMAL}
        scores = {piece: given[at] for piece, at in ids.items()}
        if len(set(scores.values())) == 1:  # converted from a tokenizer.json, which has no scores
            scores = {piece: -at for piece, at in ids.items()}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in ids
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        # Of equals it takes the leftmost, so a run of spaces grows from its left end.
        return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
