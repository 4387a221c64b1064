"""Whether a model embeds or classifies, and how: from its architecture and its folder."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from treadle.backends.interface import Activation, PoolingMode
from treadle.checkpoint.json_file import read_json
from treadle.checkpoint.sentence_transformers import (
    LIBRARY_SETTINGS,
    MODEL_SETTINGS,
    MODULES,
    Stage,
    read_stages,
)
from treadle.errors import ModelError
from treadle.models.config import Dense, Pooling, Settings, without_nulls
from treadle.models.family import Family
from treadle.models.gguf_pooling import as_embedder, pooling_mode

_CLASSIFYING = "ForSequenceClassification"
# In the order in which their results are joined.
_OLD_MODES: dict[str, PoolingMode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}


def has_no_head_for_tokens(raw: Settings) -> bool:
    """Whether its architecture is the family's bare model, or one that classifies a text."""
    family = re.sub(r"[-_]|text$", "", raw["model_type"])
    is_bare = raw["architecture"].lower() in (f"{family}model", f"{family}textmodel")
    return is_bare or raw["architecture"].endswith(_CLASSIFYING)


def read_pooling(
    folder: Path, raw: Settings, family: Family, positions: int, is_embedding: bool
) -> Pooling | None:
    stages = read_stages(folder)
    kinds, hidden = {stage.kind for stage in stages}, raw.size("hidden_size")
    if "LogitScore" in kinds:  # it reranks by the logits of two tokens
        return None
    if "Pooling" not in kinds and raw["architecture"].endswith(_CLASSIFYING):
        pooling = _classifier(raw, family, positions)
    elif "Pooling" in kinds or family.sees_ahead(raw):
        pooling = Pooling(("mean",), hidden, positions)
    elif is_embedding or has_no_head_for_tokens(raw) or (raw.gguf and pooling_mode(raw.gguf)):
        pooling = Pooling(("lasttoken",), hidden, positions, normalizes=True)
    else:
        return None
    if raw.gguf and family.gguf and not pooling.labels:
        return as_embedder(pooling, raw.gguf, family.gguf.tensors(raw.gguf))
    for number, stage in enumerate(stages):
        is_after_pooling = pooling.labels or "Pooling" in (it.kind for it in stages[:number])
        if (stage.kind, stage.folder) == ("Transformer", ".") and number == 0:
            continue
        if stage.kind == "Pooling" and not is_after_pooling:
            pooling = _with_modes(pooling, _read(folder, stage.settings_file))
        elif stage.kind == "Dense" and is_after_pooling and not pooling.normalizes:
            pooling = _with_dense(pooling, stage, _read(folder, stage.settings_file))
        elif stage.kind == "Normalize":
            pooling = replace(pooling, normalizes=True)
        elif stage.kind != "Dropout":
            raise ModelError(
                f"stage {number} of {MODULES}, {stage.kind!r}, is not supported: only a "
                "Transformer in the folder itself, then Pooling, any Dense, and Normalize"
            )
    return _with_library_settings(pooling, folder)


def _read(folder: Path, name: str, *, optional: bool = False) -> Settings:
    settings = without_nulls(read_json(folder / name, optional=optional))
    settings.file = name
    return settings


def _classifier(raw: Settings, family: Family, positions: int) -> Pooling:
    names = raw.table("id2label")
    count = len(names) or raw.size("num_labels", 2)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    mode, dense = family.classifier(raw, count)
    are_apart = count == 1 or raw.get("problem_type") == "multi_label_classification"
    old = raw.get("sbert_ce_default_activation_function")
    return Pooling(
        (mode,),
        count,
        positions,
        dense,
        labels=labels,
        activation="sigmoid" if are_apart else "softmax",
        reranks_by_logit=_is_identity(raw.table("sentence_transformers").get("activation_fn", old)),
    )


def _is_identity(activation: object) -> bool:
    return str(activation).endswith(".Identity")


def _with_modes(pooling: Pooling, settings: Settings) -> Pooling:
    old = [mode for key, mode in _OLD_MODES.items() if settings.get(f"pooling_mode_{key}")]
    given: Any = settings.get("pooling_mode") or old or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if any(mode not in get_args(PoolingMode) for mode in modes):
        known = ", ".join(get_args(PoolingMode))
        raise ModelError(f"pooling_mode in {settings.file} is {given!r:.80}, not one of {known}")
    includes_prompt = bool(settings.get("include_prompt", True))
    width = pooling.width * len(modes)
    return replace(pooling, modes=modes, width=width, includes_prompt=includes_prompt)


def _with_dense(pooling: Pooling, stage: Stage, settings: Settings) -> Pooling:
    name = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ModelError(f"the activation {name!r} in {settings.file} is not one of {known}")
    if settings.size("in_features") != pooling.width:
        raise ModelError(f"in_features in {settings.file} must be {pooling.width}")
    if settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise ModelError(f"module_input_name in {settings.file} is not supported")
    dense = Dense(
        f"{stage.folder}/linear",
        pooling.width,
        settings.size("out_features"),
        bool(settings.get("bias", True)),
        _ACTIVATIONS[name],
        bool(settings.get("use_residual")),
    )
    pooling = replace(pooling, width=dense.outputs, dense=(*pooling.dense, dense))
    if settings.get("module_output_name") != "scores":
        return pooling
    labels = tuple(f"LABEL_{index}" for index in range(dense.outputs))
    return replace(pooling, labels=labels, activation="softmax" if labels[1:] else "sigmoid")


def _with_library_settings(pooling: Pooling, folder: Path) -> Pooling:
    names = MODEL_SETTINGS, LIBRARY_SETTINGS, "tokenizer_config.json"
    model, library, tokenizer = (_read(folder, name, optional=True) for name in names)
    by_tokenizer = int(tokenizer.number("model_max_length", pooling.usual_length))
    length = model.size("max_seq_length", by_tokenizer or pooling.usual_length)
    prompts = {name: str(text) for name, text in library.table("prompts").items()}
    if (default := library.get("default_prompt_name")) and str(default) not in prompts:
        raise ModelError(f"default_prompt_name in {LIBRARY_SETTINGS} is not among its prompts")
    return replace(
        pooling,
        usual_length=min(length, pooling.usual_length),
        reranks_by_logit=pooling.reranks_by_logit or _is_identity(library.get("activation_fn")),
        prompts=prompts,
        default_prompt_name=default,
        lowers_case=bool(model.get("do_lower_case")),
    )
