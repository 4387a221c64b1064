"""A tiny embedder or classifier of each kind that GGUF can hold, and its rows in transformers."""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from tests.models.encoders import outputs_of, write_encoder
from tests.models.families import LONG_PROMPT, VOCABULARY
from tests.models.gguf.converted import GGUF_CONFIGS, convert

TEXTS = [[2 + token % (VOCABULARY - 2) for token in LONG_PROMPT[:count]] for count in (70, 5)]
_SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256}
_SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_BERT = _SHAPE | {"model_type": "bert", "layer_norm_eps": 1e-12}
_ROBERTA = _SHAPE | {"model_type": "roberta", "pad_token_id": 1, "type_vocab_size": 1}
_DISTILBERT = {"model_type": "distilbert", "vocab_size": VOCABULARY, "dim": 256, "hidden_dim": 256}
_DISTILBERT |= {"n_layers": 2, "n_heads": 4, "max_position_embeddings": 128}
_MODERN = _SHAPE | {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 22}
_MODERN |= {"global_attn_every_n_layers": 2, "global_rope_theta": 900.0, "local_rope_theta": 300.0}
_MODERN |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
# The converter insists on the published models' own keys.
_NOMIC = _SHAPE | {"model_type": "nomic_bert", "n_positions": 8192, "activation_function": "swiglu"}
_NOMIC |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False)
_NOMIC |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
_NOMIC |= {"rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
_GEMMA = GGUF_CONFIGS["gemma3"] | {"use_bidirectional_attention": True, "sliding_window": 22}
_ONE = {"id2label": {"0": "LABEL_0"}}
_THREE = {"id2label": {"0": "bad", "1": "fair", "2": "good"}}

# The class, its config, and how sentence-transformers pools it.
EMBEDDERS = {
    "bert": ("BertModel", _BERT, "mean"),
    "bert with no pooling": ("BertModel", _BERT, None),
    "bert classifier": ("BertForSequenceClassification", _BERT | _THREE, None),
    "distilbert": ("DistilBertModel", _DISTILBERT, "mean"),
    "distilbert classifier": ("DistilBertForSequenceClassification", _DISTILBERT | _THREE, None),
    "roberta classifier": ("RobertaForSequenceClassification", _ROBERTA | _THREE, None),
    "xlm-r": ("XLMRobertaModel", _ROBERTA | {"model_type": "xlm-roberta"}, "cls"),
    "xlm-r reranker": (
        "XLMRobertaForSequenceClassification",
        _ROBERTA | _ONE | {"model_type": "xlm-roberta"},
        None,
    ),
    "nomic": ("NomicBertModel", _NOMIC, "mean"),
    "modernbert": ("ModernBertModel", _MODERN | {"hidden_activation": "silu"}, "cls"),
    "modernbert reranker": (
        "ModernBertForSequenceClassification",
        _MODERN | _ONE | {"classifier_pooling": "mean"},
        None,
    ),
    "modernbert classifier": ("ModernBertForSequenceClassification", _MODERN | _THREE, None),
    "gemma": ("Gemma3TextModel", _GEMMA, "mean"),
    "gemma dense": ("Gemma3TextModel", _GEMMA, "mean"),
    "qwen2": ("Qwen2Model", GGUF_CONFIGS["qwen2"], "mean"),
    "qwen3": ("Qwen3Model", GGUF_CONFIGS["qwen3"], "lasttoken"),
    "qwen3-reranker": ("Qwen3ForCausalLM", GGUF_CONFIGS["qwen3"], None),
}


def write_embedders(root, more_jobs=(), source=None):
    """By name, the converter's file and the row of each of `TEXTS`."""
    found = {name: (root / f"{name}.gguf", _write(root / name)) for name in EMBEDDERS}
    flag = "--sentence-transformers-dense-modules"
    convert([*((root / name, path, flag) for name, (path, _) in found.items()), *more_jobs], source)
    return found


def published(model):
    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors", "*.model"]))


def without_pooler(model):
    """The converter drops it."""
    model.bert.pooler.dense = model.bert.pooler.activation = torch.nn.Identity()
    return model


def _write(folder):
    architecture, config, pooling = EMBEDDERS[folder.name]
    model = write_encoder(folder, config | {"architectures": [architecture]})
    dense = [torch.randn(512, 256) / 16, torch.randn(256, 512) / 22] * ("dense" in folder.name)
    if pooling:
        _write_modules(folder, pooling, dense)
    if architecture == "BertForSequenceClassification":
        without_pooler(model)
    rows = torch.stack([_row(outputs_of(model, ids), pooling) for ids in TEXTS])
    for matrix in dense:
        rows = rows @ matrix.T
    return rows.numpy()


def _row(output, pooling):
    values = output[0][0]
    if "Causal" in type(output).__name__:
        return values[-1, [2]] - values[-1, [1]]  # `yes` against `no`
    if "logits" in output:
        return values
    return {"cls": values[0], "lasttoken": values[-1]}.get(pooling, values.mean(0))


def _write_modules(folder, pooling, dense):
    configs = {"1_Pooling": {"pooling_mode": pooling}}
    for at, matrix in enumerate(dense, 2):
        configs[f"{at}_Dense"] = dict(
            zip(("out_features", "in_features"), matrix.shape, strict=True)
        )
        (folder / f"{at}_Dense").mkdir()
        save_file({"linear.weight": matrix}, folder / f"{at}_Dense/model.safetensors")
    for path, config in configs.items():
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    modules = [{"path": path, "type": path[2:]} for path in configs]
    (folder / "modules.json").write_text(json.dumps(modules))
