"""The real models and the texts that these tests share."""

import json
import os
import shutil

from treadle.checkpoint.model_files import fetch_weights

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "A cat sat on the mat.",
    "Berlin has about 3.7 million inhabitants.",
    "  Déjà VU:\tnaïve cafés,\r\n東京 [SEP] 😀 ",
    "Berlin is known for its museums. " * 12,
]
LONG = "Cities grow, and then they shrink. " * 100  # 800 tokens


def edited_copy(model, folder, edits):
    """The model in `folder`, with these keys set in its JSON files, which are given by name."""
    source = fetch_weights(model)[0].parent
    shutil.copytree(source, folder, copy_function=os.symlink)
    for name, values in edits.items():
        content = json.loads((folder / name).read_text())
        (folder / name).unlink()
        (folder / name).write_text(json.dumps(content | values))
    return folder
