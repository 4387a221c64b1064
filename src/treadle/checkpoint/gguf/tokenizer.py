"""`tokenizer.json` and `tokenizer_config.json`, from a GGUF file's vocabulary."""

from typing import Any

from gguf.constants import TokenType

from treadle.checkpoint.gguf.header import Header
from treadle.checkpoint.gguf.pre_tokenizers import BYTE_LEVEL, pre_tokenizer_of
from treadle.checkpoint.gguf.word_pieces import as_word_piece, unigram, word_piece

Json = dict[str, Any]
_KEY = "tokenizer.ggml."
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_KINDS = {
    "gpt2": "byte-level BPE",
    "llama": "SentencePiece",
    "gemma4": "BPE",
    "bert": "WordPiece",
    "t5": "Unigram",
}
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "eos": 102},
    "t5": {"unknown": 2, "eos": 1},
}
_WORD_PIECE_ROLES = {"bos": "cls", "eos": "seperator"}  # as the files spell it
# A file has room for one EOS id, where generation_config.json had a list.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
# Beside the second, the first has another job: it is an HTML tag, or ends one message of several.
_FALSE_ENDINGS = {"</s>": "<eos>", "<|end|>": "<|return|>"}
# Where the vocabulary has this, its special tokens but these take the white space after them.
_STRIPS_SPACE, _KEEP_SPACE = "<|placeholder1|>", ("<unk>", "<s>", "<|endoftext|>")
_SPACE_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


class TokenizerFiles:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.get(_KEY + "model", str)
        if header.values.get(_KEY + "pre") == "gemma4":  # Ollama's files call it SentencePiece
            self._kind = "gemma4"
        if self._kind not in _KINDS:
            known = ", ".join(f"{name} ({kind})" for name, kind in _KINDS.items())
            raise header.error(
                f"has the tokenizer {self._kind!r}, which is not supported; only {known} are"
            )
        self._tokens = header.list_of(_KEY + "tokens", str)
        self._listed = len(self._tokens)
        self._types = self._per_token("token_type", int(TokenType.NORMAL))
        if self._kind == "bert":
            typed = zip(self._tokens, self._types, strict=True)
            self._tokens = [it if kind in _SPECIAL else as_word_piece(it) for it, kind in typed]
        if table := header.tensors.get("token_embd.weight"):
            # Ollama's files keep the markers of images, which have no embedding.
            if TokenType.NORMAL in self._types[(rows := table.shape[0]) :]:
                raise header.error(f"is damaged: its tokens do not fit {rows} embeddings")
            self._tokens, self._types = self._tokens[:rows], self._types[:rows]
        # Unused tokens at the end pad the list to the matrix's size. They stand for no text.
        used = (at + 1 for at, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        self._used = self._tokens[: max(used, default=0)]
        self._ids: dict[str, int] = {}
        for token_id, token in enumerate(self._used):
            self._ids.setdefault(token, token_id)

    def tokenizer(self) -> Json:
        styles = {
            "gpt2": self._byte_level,
            "llama": self._sentencepiece,
            "gemma4": self._raw_text,
            "bert": self._word_piece,
            "t5": self._unigram,
        }
        return {"version": "1.0", "added_tokens": self._added_tokens(), **styles[self._kind]()}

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
        listed = self._header.get(_KEY + "eos_token_ids", list, [])
        named += [at for at in listed if type(at) is int and 0 <= at < len(self._tokens)]
        ids, added = self._ids, (TokenType.CONTROL, TokenType.USER_DEFINED)
        endings = [ids[it] for it in _ENDINGS if it in ids and _FALSE_ENDINGS.get(it) not in ids]
        return list(dict.fromkeys(named + [at for at in endings if self._types[at] in added]))

    def _per_token(self, key: str, default: Any) -> list[Any]:
        if _KEY + key not in self._header.values:
            return [default] * len(self._tokens)
        return self._header.list_of(_KEY + key, type(default), self._listed)

    def _named_id(self, role: str) -> list[int]:
        """The id of the token with this role, or none."""
        default = _USUAL_IDS.get(self._kind, {}).get(role, -1)
        token_id = self._header.get(f"{_KEY}{role}_token_id", int, default)
        if self._kind == "bert" and role in _WORD_PIECE_ROLES:
            token_id = self._header.get(f"{_KEY}{_WORD_PIECE_ROLES[role]}_token_id", int, token_id)
        return [token_id] if 0 <= token_id < len(self._tokens) else []

    def _added_tokens(self) -> list[Json]:
        markers = {*self._named_id("bos"), *self.eos_token_ids()}
        plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        strips = _STRIPS_SPACE in self._ids
        return [
            {"id": at, "content": token, "special": special, **plain}
            | {"rstrip": strips and token not in _KEEP_SPACE}
            for token, at in self._ids.items()
            if (special := self._types[at] in _SPECIAL or at in markers)
            or self._types[at] == TokenType.USER_DEFINED
            if token
        ]

    def _marks(self, role: str, usual: bool) -> list[int]:
        """The token of this role, if it is added to each text."""
        is_added = self._header.get(f"{_KEY}add_{role}_token", bool, usual)
        return self._named_id(role) if is_added else []

    def _template(self, before: list[int], after: list[int]) -> Json:
        texts = {at: self._tokens[at] for at in before + after}
        if not texts:
            return {"post_processor": None}

        def part(type_id: int, opening: list[int], name: str) -> list[Json]:
            marks = {at: {"SpecialToken": {"id": texts[at], "type_id": type_id}} for at in texts}
            text = {"Sequence": {"id": name, "type_id": type_id}}
            return [*(marks[at] for at in opening), text, *(marks[at] for at in after)]

        # Pairs are `[CLS] A [SEP] B [SEP]` or `<s> A </s></s> B </s>`. Few files say which.
        between = [at for at in after if texts[at] == "</s>"]
        single = part(0, before, "A")
        processor = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single + part(int(self._kind == "bert"), between, "B"),
            "special_tokens": {
                text: {"id": text, "ids": [at], "tokens": [text]} for at, text in texts.items()
            },
        }
        return {"post_processor": processor}

    def _bpe(self, steps: Json, model: Json, adds_bos: bool) -> Json:
        template = self._template(self._marks("bos", adds_bos), self._marks("eos", False))
        return steps | template | {"model": {"type": "BPE", "vocab": self._ids, **model}}

    def _word_piece(self) -> Json:
        template = self._template(self._named_id("bos"), self._named_id("eos"))
        return template | word_piece(self._header, self._ids, self._tokens[self._unknown_id()])

    def _unigram(self) -> Json:
        scored = list(zip(self._used, self._per_token("scores", 0.0), strict=False))
        template = self._template(self._marks("bos", True), self._marks("eos", True))
        return template | unigram(self._header, scored, self._unknown_id())

    def _unknown_id(self) -> int:
        if not (named := self._named_id("unknown")):
            raise self._header.error("is damaged: its tokenizer has no unknown token")
        return named[0]

    def _byte_level(self) -> Json:
        pre = pre_tokenizer_of(self._header, self._ids)
        steps = {
            "normalizer": {"type": "NFC"} if pre.composes else None,
            "pre_tokenizer": pre.as_json(),
            "decoder": BYTE_LEVEL,
        }
        model = {"merges": self._listed_merges(), "ignore_merges": pre.whole_words}
        return self._bpe(steps, model, pre.adds_bos)

    def _raw_text(self) -> Json:
        """BPE over characters, with bytes for those that it lacks."""
        steps = {
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "pre_tokenizer": None,
            "decoder": {"type": "Sequence", "decoders": _SPACE_DECODERS},
        }
        return self._bpe(
            steps, {"merges": self._listed_merges(), **self._fallback()}, adds_bos=True
        )

    def _listed_merges(self) -> list[tuple[str, str]]:
        ids, pairs = self._ids, self._header.list_of(_KEY + "merges", str)
        return [
            (left, right)
            for left, _, right in (pair.partition(" ") for pair in pairs)
            if left in ids and right in ids and left + right in ids
        ]

    def _fallback(self) -> Json:
        unknown = next((self._tokens[at] for at in self._named_id("unknown")), None)
        return {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True}

    def _sentencepiece(self) -> Json:
        has_prefix = self._header.get(_KEY + "add_space_prefix", bool, True)
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        decoders = [*_SPACE_DECODERS, *[strip] * has_prefix]
        spaces = {"replacement": "▁", "prepend_scheme": "always" if has_prefix else "never"}
        steps = {
            "normalizer": None,
            "pre_tokenizer": {"type": "Metaspace", "split": False, **spaces},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        return self._bpe(
            steps, {"merges": self._merges_by_score(), **self._fallback()}, adds_bos=True
        )

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best piece, and lists no merges."""
        given = self._per_token("scores", 0.0)
        ids = {
            piece: at
            for piece, at in self._ids.items()
            if self._types[at] == TokenType.NORMAL or not piece.strip("▁")
        }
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
