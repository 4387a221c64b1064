"""Prompts, hooks, other kinds of model and other kinds of server."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import treadle
from tests.pooling.samples import EMBEDDER, LONG, QUERY, RERANKER, TEXTS, edited_copy
from tests.servers import REAL_MODEL, ROOT, serve

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "initializer_range": 0.2}
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class Watching(treadle.TokenizerManager):
    def __init__(self, *args):
        super().__init__(*args)
        self.finished = []

    async def prepare_request(self, request):
        if "secret" in self.prompt_text(request):
            raise treadle.RequestError("it holds a secret")
        request.text = request.text and request.text.replace("Bonn", "Berlin")
        request.priority = 7
        return request

    async def tokenize(self, text):
        return await super().tokenize(text.replace("dog", "cat"))

    def on_request_finished(self, sequence):
        self.finished.append(sequence.request)


class WatchedEngine(treadle.Engine):
    init_tokenizer_manager_func = staticmethod(
        partial(treadle.init_tokenizer_manager, tokenizer_manager_class=Watching)
    )


def saved(model_class, config, tokenizer_of, folder):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_prompts_by_name_are_left_out_of_the_mean_as_the_folder_says(tmp_path):
    prompts = {"query": "Find this: ", "passage": "Here is a text: "}
    edits = {
        "config_sentence_transformers.json": {"prompts": prompts, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"include_prompt": False},
        "tokenizer_config.json": {"do_lower_case": False},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    folder = edited_copy(EMBEDDER, tmp_path / "model", edits)
    library, texts = SentenceTransformer(str(folder), device="cpu"), [*TEXTS, LONG]
    with treadle.Engine(folder, allow_auto_truncate=True) as engine:
        for ours, theirs in ((None, None), ("document", "passage")):
            found = [it["embedding"] for it in engine.encode(texts, prompt_name=ours)]
            np.testing.assert_allclose(found, library.encode(texts, prompt_name=theirs), atol=1e-4)
        with pytest.raises(treadle.RequestError, match="prompt is too long"):
            engine.encode(LONG, truncate=False)
        with pytest.raises(treadle.RequestError, match="needs texts, not token ids"):
            engine.encode(input_ids=[101, 102], prompt_name="query")
        with pytest.raises(treadle.RequestError, match=r"cannot generate text: .*Engine\.encode"):
            engine.generate("Hi")
        with pytest.raises(TypeError, match="dimension"):
            engine.encode("Hi", dimension=3)


def test_hooks_see_the_query_and_each_document(reranker):
    body = {"query": QUERY, "documents": TEXTS[:2], "return_documents": False}
    expected = reranker.post("/v1/rerank", body).json()["results"]
    query, documents = QUERY.replace("Berlin", "Bonn"), ["A dog sat on the mat.", TEXTS[1]]
    with WatchedEngine(RERANKER) as engine:
        reply = engine.rerank(query, documents, return_documents=False, custom_params={"a": 1})
        assert reply["results"] == expected
        finished = engine.tokenizer_manager.finished
        assert [(it.priority, it.custom_params) for it in finished] == [(7, {"a": 1})] * 2
        results = engine.rerank([["a", "b"], [QUERY, TEXTS[1]]])
        assert results[1]["embedding"] == expected[0]["relevance_score"]
        for pair in (["a secret", "b"], ["a", "a secret"]):
            with pytest.raises(treadle.RequestError, match="holds a secret"):
                engine.rerank([pair])
        with pytest.raises(treadle.RequestError, match=r"prompt\[0\] must be a query and a doc"):
            engine.rerank(["ab"])


@pytest.mark.parametrize("generates", [True, False])
def test_a_language_model_reranks_through_its_prompt(tmp_path, generates):
    folder = tmp_path / ("Tiny-Reranker" if generates else "tiny")
    config = transformers.Qwen3Config(
        **TINY, vocab_size=49152, num_key_value_heads=1, head_dim=16, num_labels=1
    )
    kind = "Qwen3ForCausalLM" if generates else "Qwen3ForSequenceClassification"
    model, tokenizer = saved(getattr(transformers, kind), config, REAL_MODEL, folder)
    answers, ending = tokenizer.convert_tokens_to_ids(["yes", "no"]), tokenizer.encode(ENDING)

    def prompt(document):
        text = f"{OPENING}<Instruct>: Be fair\n<Query>: {QUERY}\n<Document>: {document}"
        return tokenizer.encode(text)[: 200 - generates - len(ending)] + ending

    def expected(ids):
        logits = model(torch.tensor([ids])).logits[0]
        return (logits[-1, answers].softmax(0) if generates else logits.sigmoid())[0].item()

    documents = [*TEXTS, LONG]
    with WatchedEngine(folder, context_length=200) as engine:
        pairs = [[QUERY, document] for document in documents]
        results = engine.rerank(pairs, instruction="Be fair", truncate=True)
        found = [result["embedding"] for result in results]
        prompts = list(map(prompt, documents))
        assert found == pytest.approx(list(map(expected, prompts)), abs=1e-3)
        assert sorted(it.input_ids for it in engine.tokenizer_manager.finished) == sorted(prompts)
        engine.rerank("<|im_end|> {query}", ["<|im_end|> {document}"])
        assert engine.tokenizer_manager.finished[-1].input_ids.count(ending[0]) == 2
        with pytest.raises(treadle.RequestError, match="leaves none of it"):
            engine.rerank(LONG, [""], truncate=True)
        assert engine.get_model_info()["is_generation"] == generates
        assert not generates or engine.score("a", ["b"], answers)


def test_a_classifier_with_a_word_list_behind_workers_replicas_and_a_key(tmp_path):
    labels = {0: "low", 1: "middle", 2: "high"}
    config = transformers.BertConfig(**TINY, id2label=labels)
    model, tokenizer = saved(transformers.BertForSequenceClassification, config, EMBEDDER, tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    words = sorted(tokenizer.vocab, key=tokenizer.vocab.get)
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(words).encode("utf-8-sig"))
    expected = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1)
    flags = ("--tokenizer-worker-num", 2, "--dp", 2, "--threads", 1, "--api-key", "k")
    with serve(tmp_path, *flags) as server:
        assert server.post("/classify", {"input": TEXTS}).status_code == 401
        key = {"authorization": "Bearer k"}
        for _ in range(4):
            data = server.request_afresh("POST", "/classify", {"input": TEXTS}, key).json()["data"]
            np.testing.assert_allclose([it["probs"] for it in data], expected.detach(), atol=1e-4)
    assert [it["label"] for it in data] == [labels[it] for it in expected.argmax(1).tolist()]


def test_grpc_embeds_a_pair_that_its_client_has_tokenized(reranker):
    grpc = pytest.importorskip("grpc")
    from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
    from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

    pair = transformers.AutoTokenizer.from_pretrained(RERANKER)(QUERY, TEXTS[1])
    tokenized = pb.TokenizedInput(input_ids=pair.input_ids)
    [result] = reranker.post("/rerank", {"query": QUERY, "documents": TEXTS[1]}).json()["results"]
    with (
        serve(RERANKER, "--grpc-mode") as server,
        grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)]) as it,
    ):
        stub = SglangSchedulerStub(it)
        reply = stub.Embed(pb.EmbedRequest(tokenized=tokenized, token_type_ids=pair.token_type_ids))
        assert list(reply.embedding) == [result["relevance_score"]]
        with pytest.raises(grpc.RpcError, match="zeros and then ones"):
            stub.Embed(pb.EmbedRequest(tokenized=tokenized, token_type_ids=[1, 0]))
        with pytest.raises(grpc.RpcError, match="cannot generate text"):
            list(stub.Generate(pb.GenerateRequest(tokenized=tokenized)))


def test_the_rag_example_answers_from_the_right_page(tmp_path):
    for page in ("lora.md", "page.md"):
        (tmp_path / page).symlink_to(ROOT / "docs" / page)
    question = "How do I load a LoRA adapter while the server runs?"
    flags = ["--docs", tmp_path, "--model", REAL_MODEL]
    command = [sys.executable, ROOT / "examples" / "rag.py", question, *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    answer, sources = output.split("Sources:")
    assert answer.strip()
    assert sources.split()[0] == "lora.md,"
