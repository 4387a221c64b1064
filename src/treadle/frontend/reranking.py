"""Ranking documents for a query, for the rerank routes and `Engine.rerank`."""

from typing import Annotated, Any

from msgspec import Meta

from treadle.frontend.fields import field_error, must_be
from treadle.frontend.openai_reply import Json, new_id
from treadle.frontend.pooled import Pooled, sigmoid
from treadle.frontend.shapes import Deferred, Refused, Unsupported, refused_unless
from treadle.frontend.text_batch import Text, TextBatch
from treadle.frontend.text_requests import Positive, TextsRequest, check_count
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.text.unicode import well_formed

_ONLY_TEXT = Refused("is not supported: only text is ranked", lambda it: it in ([], ["text"]))


class PairsRequest(TextsRequest):
    instruction: str = ""
    instruct: str = ""  # SGLang's name for it
    max_tokens_per_doc: Positive | None = None
    raw_scores: bool | None = None  # logits or probabilities; by default, as the model's library

    def read_pairs(self, manager: TokenizerManager, pairs: object, name: str) -> TextBatch:
        manager.tasks.require("rerank")
        if not (isinstance(pairs, list | tuple) and pairs):
            raise must_be(name, "a list of [query, document] pairs, or come with documents", pairs)
        queries, documents = [], []
        for index, pair in enumerate(pairs):
            match pair:
                case (str(query), document):
                    queries.append(well_formed(query))
                    documents.append(_document(document, f"{name}[{index}][1]"))
                case _:
                    raise must_be(f"{name}[{index}]", "a query and a document", pair)
        return self._batch(manager, queries, documents, name)

    def _batch(
        self, manager: TokenizerManager, queries: list[str], documents: list[Text], name: str
    ) -> TextBatch:
        batch = self.to_batch(manager, documents, name)
        batch.queries, batch.instruction = queries, self.instruction or self.instruct
        if batch.instruction and not manager.tasks.rerank_prompt:
            key = "instruction" if self.instruction else "instruct"
            raise self.field_error(key, "is for a reranker with a prompt, and this one has none")
        batch.max_document_tokens = self.max_tokens_per_doc
        batch.truncates |= bool(self.max_tokens_per_doc) and self.truncate is None
        return batch

    def scores(self, manager: TokenizerManager, pooled: Pooled) -> list[float]:
        pooling, logits = manager.model_config.pooling, pooled.rows[:, 0].tolist()
        by_logit = bool(pooling and pooling.reranks_by_logit)
        is_raw = by_logit if self.raw_scores is None else self.raw_scores
        return list(logits if is_raw else map(sigmoid, logits))


class RerankRequest(PairsRequest):
    """With `documents` it is Cohere's, Jina's and vLLM's, and with `texts` TEI's."""

    query: Annotated[str, Meta(min_length=1)]
    documents: Deferred[list[str | dict[str, Any]] | None] = None
    texts: Deferred[list[str] | None] = None
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all
    return_documents: bool | None = None
    return_text: bool | None = None  # TEI's name for it
    max_chunks_per_doc: Annotated[Any, refused_unless(1)] = None
    rank_fields: Annotated[Any, _ONLY_TEXT] = None
    relevant_spans: Unsupported = None
    use_activation: Annotated[Any, Refused("is not supported: use raw_scores", bool)] = None

    def __post_init__(self) -> None:
        if (self.documents is None) == (self.texts is None):
            raise self.field_error("documents", "or texts is needed, but not both")
        if self.raw_scores is None and self.texts is not None:
            self.raw_scores = False

    def read(self, manager: TokenizerManager, *, bounded: bool = True) -> TextBatch:
        manager.tasks.require("rerank")
        name = "documents" if self.texts is None else "texts"
        given = getattr(self, name)
        if not isinstance(values := [given] if isinstance(given, str) else given, list | tuple):
            raise must_be(name, "a list of strings", given)
        if not values:
            raise field_error(name, "is empty")
        if bounded:
            check_count(manager, len(values), name)
        documents = [_document(it, f"{name}[{index}]") for index, it in enumerate(values)]
        return self._batch(manager, [self.query] * len(documents), documents, name)

    def reply(self, manager: TokenizerManager, batch: TextBatch, pooled: Pooled) -> Any:
        scores, is_tei = self.scores(manager, pooled), self.texts is not None
        # By the logits, which still differ where their probabilities have come to 1.
        order = (-pooled.rows[:, 0]).argsort(kind="stable")[: self.top_n or None].tolist()
        wishes = self.return_documents, self.return_text, not is_tei
        has_text = next(wish for wish in wishes if wish is not None)
        results: list[Json] = []
        for index in order:
            results.append(
                {"index": index, "score" if is_tei else "relevance_score": scores[index]}
            )
            if has_text:
                text = {"text": batch.texts[index]}
                results[-1] |= text if is_tei else {"document": text}
        if is_tei:
            return results
        model = manager.server_args.model_name
        return {"id": new_id("rerank-"), "model": model, "usage": pooled.usage, "results": results}


def _document(value: object, name: str) -> Text:
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise must_be(name, "a string, or an object with a text", value)
    return well_formed(text)
