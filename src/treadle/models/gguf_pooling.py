"""What a GGUF file says of how its model pools or classifies."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from treadle.backends.interface import PoolingMode
from treadle.checkpoint.gguf.header import Header, TensorInfo
from treadle.models.config import Dense, Pooling

INNER_HEAD, OUTER_HEAD = "cls.weight", "cls.output.weight"
_MODES: dict[int, PoolingMode | None] = {0: None, 1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4


def pooling_mode(header: Header, key: str = "pooling_type") -> PoolingMode | None:
    if (number := header.own(key, int, 0)) not in (*_MODES, _RANK):
        raise header.error(f"has {number} for {header.architecture}.{key}, which is not supported")
    return _MODES.get(number)


def rows_of(info: TensorInfo) -> int:
    """The converter drops dimensions of size 1."""
    return info.shape[0] if len(info.shape) > 1 else 1


def classifier_settings(header: Header) -> dict[str, Any]:
    """Empty unless it is a classifier. Few files state that they are, so its tensors tell."""
    if not (head := header.tensors.get(OUTER_HEAD) or header.tensors.get(INNER_HEAD)):
        if header.own("pooling_type", int, 0) == _RANK:
            raise header.error(f"is a reranker that has no tensor {OUTER_HEAD}")
        return {}
    if (key := f"{header.architecture}.classifier.output_labels") not in header.values:
        return {"num_labels": rows_of(head)}
    labels = header.list_of(key, str, rows_of(head))
    return {"id2label": {str(index): label for index, label in enumerate(labels)}}


def as_embedder(pooling: Pooling, header: Header, tensors: Mapping[str, TensorInfo]) -> Pooling:
    """Its vectors are normalized, as by llama-server and Ollama."""
    mode, modules = pooling_mode(header), (f"dense.{index}" for index in count())
    pooling = replace(pooling, modes=(mode,) if mode else pooling.modes, normalizes=True)
    for module in takewhile(lambda it: f"{it}.weight" in tensors, modules):
        dense = Dense(module, pooling.width, rows_of(tensors[f"{module}.weight"]), has_bias=False)
        pooling = replace(pooling, width=dense.outputs, dense=(*pooling.dense, dense))
    return pooling
