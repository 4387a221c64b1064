"""The model's row for each text, and what is made of it. No row's bits depend on another.

numpy is imported late, since a worker that only generates does without it.
"""

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle.errors import RequestError
from treadle.frontend.generation import Sequence
from treadle.frontend.text_batch import TextBatch
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.messages import Output

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Rows: TypeAlias = "NDArray[np.float32]"
_MAX_INLINE_VALUES = 2**14


@dataclass
class Pooled:
    rows: Rows
    sequences: list[Sequence]
    weight_versions: list[str]

    @property
    def is_large(self) -> bool:
        """Whether writing it out on the event loop could pause other requests."""
        return self.rows.size + 16 * len(self.rows) > _MAX_INLINE_VALUES

    @property
    def usage(self) -> dict[str, int]:
        tokens = sum(sequence.prompt_tokens for sequence in self.sequences)
        return {"prompt_tokens": tokens, "total_tokens": tokens}

    def result(self, index: int, embedding: object) -> dict[str, Any]:
        """In SGLang's shape."""
        sequence = self.sequences[index]
        meta = {
            "id": sequence.request.rid,
            "finish_reason": {"type": "length", "length": 0},
            "prompt_tokens": sequence.prompt_tokens,
            "weight_version": self.weight_versions[index],
            "e2e_latency": sequence.finished_at - sequence.received_at,
        }
        return {"embedding": embedding, "meta_info": meta}


async def pool(manager: TokenizerManager, batch: TextBatch, *, bounded: bool = True) -> Pooled:
    import numpy as np

    generation = await manager.submit_texts(batch, bounded=bounded)
    outputs = await generation.collect()
    rows = np.frombuffer(b"".join(map(_row, outputs)), "<f4").reshape(len(outputs), -1)
    if not (is_finite := np.isfinite(rows).all(axis=1)).all():
        name = batch.name_of(int(is_finite.argmin()))
        raise RequestError(f"the model's output for {name} is not finite", status=500)
    return Pooled(rows, generation.sequences, [output.weight_version for output in outputs])


def normalized(rows: Rows) -> Rows:
    import numpy as np

    lengths = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
    scaled: Rows = rows / np.maximum(lengths, 1e-12).astype(np.float32)
    return scaled


def sigmoid(logit: float) -> float:
    return (1 if logit >= 0 else math.exp(logit)) / (1 + math.exp(-abs(logit)))


def _row(output: Output) -> bytes:
    if output.logprobs:  # the softmax of two answers is the sigmoid of their difference
        (_, fits), (_, does_not) = output.logprobs[0].requested
        return struct.pack("<f", fits - does_not)
    if not output.pooled:
        raise RequestError("the request was aborted before it was computed", status=503)
    return output.pooled
