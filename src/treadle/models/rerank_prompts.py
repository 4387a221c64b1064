"""The prompts of rerankers that are language models, which are asked whether a document fits."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoint.sentence_transformers import read_stages
from treadle.models.config import ModelConfig


@dataclass(frozen=True)
class RerankPrompt:
    opening: str  # with {instruction} and {query}
    document: str  # with {document}
    ending: str
    instruction: str  # the default
    answers: tuple[str, str]  # the token that says it fits, and the one that says it does not


_PROMPTS = {
    "qwen3": RerankPrompt(
        opening=(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
        ),
        document=" {document}",
        ending="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        instruction="Given a web search query, retrieve relevant passages that answer the query",
        answers=("yes", "no"),
    )
}


def rerank_prompt(config: ModelConfig, folder: Path, names: Iterable[str]) -> RerankPrompt | None:
    """None unless it is such a model. Nothing in `config.json` tells one that generates."""
    prompt = _PROMPTS.get(config.model_type)
    if prompt is None:
        return None
    if config.pooling:
        return prompt if len(config.pooling.labels) == 1 else None
    is_named = any("reranker" in Path(name).name.lower() for name in names)
    scores_logits = any(stage.kind == "LogitScore" for stage in read_stages(folder))
    return prompt if is_named or scores_logits else None
