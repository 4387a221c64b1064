"""The routes that rerank and classify, on a real cross-encoder."""

import cohere
import numpy as np
import pytest
from sentence_transformers import CrossEncoder

from tests.pooling.samples import LONG, QUERY, RERANKER, TEXTS


@pytest.fixture(scope="module")
def library():
    return CrossEncoder(RERANKER, device="cpu")


def scores(server, query, documents, **fields):
    """In the documents' order."""
    reply = server.post("/v1/rerank", {"query": query, "documents": documents, **fields})
    assert reply.status_code == 200, reply.text
    results = sorted(reply.json()["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def test_the_cohere_sdk_gets_the_scores_of_sentence_transformers(reranker, library):
    expected = library.rank(QUERY, TEXTS, top_k=3)
    settings = {"api_key": "none", "base_url": reranker.url}
    new = cohere.ClientV2(**settings).rerank(model="any", query=QUERY, documents=TEXTS, top_n=3)
    documents = [{"text": text} for text in TEXTS]
    old = cohere.Client(**settings).rerank(query=QUERY, documents=documents, top_n=3)
    for reply in (new, old):
        assert [it.index for it in reply.results] == [it["corpus_id"] for it in expected]
        found = [it.relevance_score for it in reply.results]
        assert found == pytest.approx([it["score"] for it in expected], abs=1e-3)
    assert old.results[0].document.text == TEXTS[1]


def test_texts_get_the_shape_and_the_probabilities_of_tei(reranker):
    logits, body = scores(reranker, QUERY, TEXTS), {"query": QUERY, "texts": TEXTS}
    probability = pytest.approx(1 / (1 + np.exp(-logits[1])))
    assert reranker.post("/rerank", body).json()[0] == {"index": 1, "score": probability}
    raw = reranker.post("/rerank", body | {"raw_scores": True, "return_text": True}).json()
    assert raw[0] == {"index": 1, "score": logits[1], "text": TEXTS[1]}
    assert scores(reranker, QUERY, TEXTS[1:2], raw_scores=False) == [probability]
    assert scores(reranker, QUERY, [TEXTS[2], ""])[0] == logits[2]


def test_a_long_pair_is_cut_longest_first_and_only_on_request(reranker, library):
    reply = reranker.post("/v1/rerank", {"query": QUERY, "documents": ["a", LONG]})
    assert "documents[1] is too long: with the query it has 810 tokens" in reply.text
    for query, documents in ((QUERY, [LONG]), (LONG[:2000], [TEXTS[0], LONG])):
        expected = library.predict([(query, document) for document in documents])
        found = scores(reranker, query, documents, truncate=True)
        assert found == pytest.approx(expected, abs=1e-3)
    cut = scores(reranker, QUERY, [LONG], max_tokens_per_doc=2)
    assert cut == scores(reranker, QUERY, ["Cities grow"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"query": ""}, "query is empty"),
        ({"documents": None}, "documents or texts is needed"),
        ({"documents": []}, "documents is empty"),
        ({"documents": {"text": "a"}}, "documents must be a list"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1] must be a string, or an object"),
        ({"instruction": "Be fair"}, "this one has none"),
        ({"rank_fields": ["title"]}, "only text is ranked"),
        ({"top_n": -1}, "top_n must be"),
    ],
)
def test_bad_input_is_named(reranker, fields, cause):
    reply = reranker.post("/v2/rerank", {"query": "a", "documents": ["b"]} | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_reranker_classifies_a_single_text_but_does_not_embed(reranker):
    [logit] = reranker.post("/classify", {"text": QUERY}).json()["embedding"]
    [entry] = reranker.post("/classify", {"input": [QUERY]}).json()["data"]
    probability = pytest.approx(1 / (1 + np.exp(-logit)))
    assert entry == {"index": 0, "label": "LABEL_0", "probs": [probability], "num_classes": 1}
    assert "it can rerank documents" in reranker.post("/v1/embeddings", {"input": "a"}).text
    assert "gives logits" in reranker.post("/classify", {"input": "a", "dimensions": 1}).text
