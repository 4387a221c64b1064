"""What a model can do, and what a caller is told who asks it for something else."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from treadle.args.server_args import ServerArgs
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.models.config import ModelConfig, RerankPrompt
from treadle.models.model_config import fetch_supported_config
from treadle.models.rerank_prompts import rerank_prompt

Task = Literal["generate", "embed", "rerank", "classify"]

_WORDS: dict[Task, tuple[str, str]] = {
    "generate": ("generate text", "/v1/chat/completions, Engine.generate, treadle chat"),
    "embed": ("embed texts", "/v1/embeddings, Engine.encode, treadle embed"),
    "rerank": ("rerank documents", "/v1/rerank, Engine.rerank"),
    "classify": ("classify texts", "/classify, Engine.encode"),
}


@dataclass(frozen=True)
class Tasks:
    model_name: str
    names: tuple[Task, ...]  # what it is made for comes first
    rerank_prompt: RerankPrompt | None

    @classmethod
    def of(cls, args: ServerArgs, config: ModelConfig, folder: Path) -> Self:
        prompt = rerank_prompt(config, folder, (args.model_path, args.model_name))
        names: tuple[Task, ...]
        if config.pooling is None:
            names = ("rerank", "generate") if prompt else ("generate",)
        elif labels := config.pooling.labels:
            names = ("rerank", "classify") if len(labels) == 1 else ("classify",)
        else:
            names = ("embed",)
        return cls(args.model_name, names, prompt)

    def require(self, task: Task, status: int = 400) -> None:
        if task in self.names:
            return
        able = " and ".join("{} ({})".format(*_WORDS[name]) for name in self.names)
        message = f"{self.model_name} cannot {_WORDS[task][0]}: it can {able}"
        if task == "embed" and "generate" in self.names:
            message += "; if it is an embedding model, start it with --is-embedding"
        raise RequestError(message, param="model", status=status, code="unsupported_task")


def find_tasks(args: ServerArgs) -> Tasks:
    """Where there is no tokenizer manager to ask. It needs no weights."""
    config = fetch_supported_config(args.model_path, args.revision, args.is_embedding)
    return Tasks.of(args, config, fetch_metadata(args.model_path, args.revision))
