"""A small tokenizer laid out as those of Llama 2 and Mistral are."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, processors

WORDS = ["▁", "▁the", "▁cat", "▁sat", "the", "cat", "at", "é", "▁▁"]
MERGES = [
    *[("a", "t"), ("c", "at"), ("t", "h"), ("th", "e"), ("s", "at")],
    *[("▁", "the"), ("▁", "cat"), ("▁", "sat"), ("▁", "▁")],
]


def write_sentencepiece_tokenizer(folder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*WORDS, *"acehst", "th", "sat"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
