"""The contents of the folder that stands in for a GGUF model."""

from collections.abc import Sequence
from typing import Any

from treadle.checkpoint.gguf.header import Part, read_header
from treadle.checkpoint.gguf.layout import rename_tensors
from treadle.checkpoint.gguf.settings import architecture_of, model_settings, sampling_settings
from treadle.checkpoint.gguf.tokenizer import TokenizerFiles


def derive(parts: Sequence[Part]) -> dict[str, dict[str, Any]]:
    """JSON objects by file name. Whatever is not supported is a `ModelError` here."""
    header = read_header(parts)
    tensors = rename_tensors(header, architecture_of(header))
    settings, files = model_settings(header, tensors), TokenizerFiles(header)
    tokenizer, ending = files.tokenizer(), {"eos_token_id": files.eos_token_ids()}
    if max(tokenizer["model"]["vocab"].values(), default=-1) not in range(settings["vocab_size"]):
        raise header.error(f"is damaged: its tokens do not fit {settings['vocab_size']} embeddings")
    return {
        "config.json": settings | ending,
        "generation_config.json": sampling_settings(header) | ending,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": files.config(),
        "tensors.json": {
            name: (info.part, info.offset, info.dtype, info.shape) for name, info in tensors.items()
        },
    }
