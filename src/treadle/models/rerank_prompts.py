"""Rerankers that are language models, which are asked whether a document fits."""

from collections.abc import Iterable
from pathlib import Path

from treadle.checkpoint.sentence_transformers import read_stages
from treadle.models.config import ModelConfig, RerankPrompt
from treadle.models.registry import family_for


def rerank_prompt(config: ModelConfig, folder: Path, names: Iterable[str]) -> RerankPrompt | None:
    """None unless it is such a model. Nothing in `config.json` tells one that generates."""
    prompt = family_for(config.model_type).rerank_prompt
    if prompt is None:
        return None
    if config.pooling:
        return prompt if len(config.pooling.labels) == 1 else None
    is_named = any("reranker" in Path(name).name.lower() for name in names)
    scores_logits = any(stage.kind == "LogitScore" for stage in read_stages(folder))
    return prompt if is_named or scores_logits else None
