"""Embedding and classifying texts, for the routes, gRPC and `Engine` alike."""

import base64
from typing import Any

from treadle.frontend.fields import integer_within
from treadle.frontend.generation import Pack
from treadle.frontend.pooled import Pooled, Rows, normalized, pool
from treadle.frontend.shapes import Deferred, TokenId
from treadle.frontend.text_batch import TextBatch
from treadle.frontend.text_requests import Positive, TextsRequest
from treadle.frontend.tokenizer_manager import TokenizerManager


class VectorRequest(TextsRequest):
    dimensions: Positive | None = None
    normalize: bool | None = None  # by default, as the model's folder says

    async def embed(
        self, manager: TokenizerManager, batch: TextBatch, *, bounded: bool = True
    ) -> Pooled:
        """A classifier's vector is its logits."""
        pooling = manager.model_config.pooling
        assert pooling
        if pooling.labels and (self.dimensions or self.normalize):
            key = "dimensions" if self.dimensions else "normalize"
            raise self.field_error(key, "is for embeddings, and this model gives logits")
        width = integer_within(self.dimensions or pooling.width, "dimensions", 1, pooling.width)
        pooled = await pool(manager, batch, bounded=bounded)
        pooled.rows = pooled.rows[:, :width]
        if pooling.normalizes if self.normalize is None else self.normalize:
            pooled.rows = normalized(pooled.rows)
        return pooled


class EncodeRequest(VectorRequest):
    """SGLang's."""

    text: Deferred[str | list[str] | None] = None
    input_ids: Deferred[list[TokenId] | list[list[TokenId]] | None] = None

    async def read(
        self, manager: TokenizerManager, text_name: str = "text", *, bounded: bool = True
    ) -> TextBatch:
        if "classify" not in manager.tasks.names:
            manager.tasks.require("embed")
        if (self.text is None) == (self.input_ids is None):
            raise self.field_error(text_name, "or input_ids is needed, but not both")
        value, name = (self.input_ids, "input_ids") if self.text is None else (self.text, text_name)
        return await self.read_texts(manager, value, name, bounded=bounded)


def vector_of(row: Rows, is_base64: bool) -> object:
    return base64.b64encode(row.tobytes()).decode() if is_base64 else row.tolist()


def encode_results(batch: TextBatch, pooled: Pooled, pack: Pack = lambda it: it) -> Any:
    results = [pack(pooled.result(index, row.tolist())) for index, row in enumerate(pooled.rows)]
    return results if batch.is_list else results[0]
