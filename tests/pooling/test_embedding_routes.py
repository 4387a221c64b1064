"""The routes that embed, on a real model."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
from openai import OpenAI
from sentence_transformers import SentenceTransformer

from tests.browser import chromium
from tests.pooling.samples import EMBEDDER, LONG, QUERY, TEXTS
from tests.servers import wait_until


@pytest.fixture(scope="module")
def library():
    return SentenceTransformer(EMBEDDER, device="cpu")


def vectors(server, texts, **fields):
    reply = server.post("/v1/embeddings", {"input": texts, **fields})
    assert reply.status_code == 200, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def open_requests(server):
    return server.get("/get_load").json()[0]["num_reqs"]


def test_the_openai_sdk_gets_the_vectors_of_sentence_transformers(embedder, library):
    with OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="any", input=TEXTS)
    found = [item.embedding for item in reply.data]
    np.testing.assert_allclose(found, library.encode(TEXTS), atol=1e-4)
    assert found == vectors(embedder, TEXTS)
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    assert reply.usage.total_tokens == sum(map(len, library.tokenizer(TEXTS).input_ids))


def test_every_route_and_form_of_input_gives_the_same_bits(embedder):
    expected = vectors(embedder, TEXTS)
    ids = embedder.post("/tokenize", {"prompt": TEXTS}).json()["tokens"]
    assert vectors(embedder, ids) == expected
    assert vectors(embedder, ids[1]) == vectors(embedder, TEXTS[1]) == [expected[1]]
    [encoded] = vectors(embedder, TEXTS[0], encoding_format="base64", dimensions=None)
    assert np.frombuffer(base64.b64decode(encoded), "<f4").tolist() == expected[0]
    assert embedder.post("/embed", {"inputs": TEXTS}).json() == expected
    results = embedder.post("/encode", {"input_ids": ids, "rid": "r"}).json()
    assert [result["embedding"] for result in results] == expected
    assert results[2]["meta_info"].items() >= {"id": "r_2", "prompt_tokens": len(ids[2])}.items()
    assert embedder.post("/encode", {"text": TEXTS[0]}).json()["embedding"] == expected[0]


@pytest.mark.parametrize("dimensions", [None, 37])
def test_a_vector_has_the_same_bits_in_any_batch(embedder, dimensions):
    texts = [LONG[: 5 + 17 * size] for size in range(40)]
    together = vectors(embedder, texts, dimensions=dimensions)
    with ThreadPoolExecutor(8) as threads:
        apart = threads.map(lambda it: vectors(embedder, it, dimensions=dimensions)[0], texts)
        assert list(apart) == together


def test_dimensions_are_cut_before_normalizing(embedder):
    [raw] = np.array(vectors(embedder, QUERY, normalize=False))
    assert np.linalg.norm(raw) > 2
    expected = raw[:64] / np.linalg.norm(raw[:64])
    np.testing.assert_allclose(vectors(embedder, QUERY, dimensions=64)[0], expected, atol=1e-6)


def test_a_long_text_is_refused_unless_truncation_is_asked_for(embedder, library):
    error = embedder.post("/v1/embeddings", {"input": [QUERY, LONG]}).json()["error"]
    assert re.match(r"input\[1\] is too long: it has 802 tokens, .* 256 tokens", error["message"])
    assert error["code"] == "context_length_exceeded"
    cut = vectors(embedder, LONG, truncate=True)
    np.testing.assert_allclose(cut, library.encode([LONG]), atol=1e-4)
    ids = library.tokenizer(LONG).input_ids
    for text in (LONG, ids, LONG * 1000):
        assert vectors(embedder, text, truncate_prompt_tokens=-1) == cut
    assert vectors(embedder, LONG, truncate_prompt_tokens=4) == vectors(embedder, "Cities grow")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input must be"),
        ({"input": 5}, "input must be a string, a list"),
        ({"input": []}, "input is empty"),
        ({"input": ["a", ""]}, "input[1] is empty"),
        ({"input": ["a", None]}, "input[1] must be a string"),
        ({"input": [[1], [2, "a"]]}, "input[1] holds 'a'"),
        ({"input": [101, 99_999]}, "check_embedding_ctx_length=False"),
        ({"input": ["a"] * 16_385}, "16385 texts; the limit is 16384"),
        ({"input": LONG * 1000}, "has more than 16384 tokens"),
        ({"input": " " * 2**21, "truncate": True}, "more than 1048576 characters"),
        ({"input": "a", "dimensions": 385}, "dimensions must be an integer from 1 to 384"),
        ({"input": "a", "encoding_format": "int8"}, "one of float, base64"),
        ({"input": "a", "prompt_name": "query"}, "the model's prompts are none"),
        ({"input": "a", "input_type": "query"}, "use prompt_name"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "the context length is 256"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "leaves none of it"),
        ({"input": "a", "truncation_side": "left"}, "cut at its end"),
        ({"input": "a", "rid": ["b", "c"]}, "2 items for 1 texts"),
        ({"input": "a", "lora_path": "b"}, "--enable-lora"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(embedder, body, cause):
    reply = embedder.post("/v1/embeddings", body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_query_overtakes_a_large_request_which_ends_when_its_client_leaves(embedder):
    connection = HTTPConnection("127.0.0.1", embedder.port)
    connection.request("POST", "/v1/embeddings", json.dumps({"input": [LONG[:900]] * 2000}))
    wait_until(lambda: open_requests(embedder))
    vectors(embedder, QUERY)
    assert open_requests(embedder) > 1000
    connection.close()
    wait_until(lambda: not open_requests(embedder))
    aborted = re.search(r"num_aborted_requests_total{.*} (\S+)", embedder.get("/metrics").text)
    assert float(aborted[1]) > 500


def test_a_route_for_another_kind_of_model_says_what_this_one_can_do(embedder, tiny_server):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for path, body in {
        **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/apply-template"), chat),
        "/v1/responses": {"input": "Hi", "stream": True},
        "/v1/completions": {"prompt": "Hi"},
        "/generate": {"text": "Hi"},
        "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [1]},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
        "/classify": {"input": "a"},
    }.items():
        reply = embedder.post(path, body)
        assert reply.status_code == 400
        assert "it can embed texts (/v1/embeddings" in reply.text
    for path, key in (("/v1/embeddings", "input"), ("/embed", "inputs"), ("/encode", "text")):
        assert re.search(
            "can generate text.*--is-embedding", tiny_server.post(path, {key: "a"}).text
        )


def test_it_describes_itself_and_counts_and_logs_its_texts(embedder):
    def prompt_tokens():
        return float(re.search(r"prompt_tokens_total{.*} (\S+)", embedder.get("/metrics").text)[1])

    info = embedder.get("/model_info").json()
    assert (info["is_generation"], info["tasks"]) == (False, ["embed"])
    assert embedder.get("/v1/models").json()["data"][0]["max_model_len"] == 256
    assert embedder.get("/health_generate").status_code == 200
    assert "/v1/embeddings -d" in embedder.log()
    before = prompt_tokens()
    vectors(embedder, ["one", "two words"], rid="noted")
    assert prompt_tokens() == before + 7
    embedder.wait_for_log(r"Request 'noted_1'.*two words")


def test_the_page_names_its_route_in_place_of_the_chat(embedder):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(embedder.url)
        page.get_by_text("It can embed texts at /v1/embeddings").wait_for()
        assert page.locator("#composer").is_hidden()
