"""Runs llama.cpp's converter on tiny models: `convert.py FOLDER_WITH_IT JOBS_AS_JSON`.

Only the step that reads a tokenizer is replaced, since it knows none but the published ones.
"""

import json
import sys
from pathlib import Path

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402


def write_letters(self):
    count = self.hparams["vocab_size"]
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", *map(chr, range(256, 252 + count))]
    self.gguf_writer.add_tokenizer_model("llama")
    self.gguf_writer.add_token_list(tokens)
    self.gguf_writer.add_token_types([2, 3, 3, 6, *[1] * (count - 4)])


for folder, *flags in json.loads(sys.argv[2]):
    config = json.loads(Path(folder, "config.json").read_text())
    size = config.get("text_config", config)["vocab_size"]
    vocabulary = {"model": {"vocab": dict.fromkeys(range(size))}, "added_tokens": []}
    Path(folder, "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's counts its tokens
    kind = conversion.get_model_class(config["architectures"][0])
    for each in (kind, *(inner for inner in vars(kind).values() if isinstance(inner, type))):
        each.set_vocab = write_letters
    sys.argv[1:] = [folder, *flags]
    convert_hf_to_gguf.main()
