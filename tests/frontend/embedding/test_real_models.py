"""Published encoders against sentence-transformers."""

import base64

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import compile_engine
from compile_engine import RequestError
from tests.frontend.embedding.texts import TEXTS, assert_close
from tests.inside import is_idle, ops_by_layer, worker_of
from tests.server.wire import fetch

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is the capital of France?"


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def minilm(request):
    with compile_engine.load(MINILM, compile=request.param) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM)


def test_minilm_runs_packed_and_keeps_no_keys(minilm, reference):
    with minilm.profile() as profile:
        ours = minilm.embed(TEXTS)
    assert ours.dtype == torch.float32
    assert_close(ours, reference.encode(TEXTS))
    tokens = sum(len(reference.tokenizer(each, truncation=True, max_length=256)["input_ids"]) for each in TEXTS)
    assert [each.prefill_tokens for each in profile.steps] == [tokens]
    assert all("prefill_attention" in ops for ops in ops_by_layer(minilm))
    assert len(worker_of(minilm).runner.caches.kv) == 2 and is_idle(minilm), "one layer's worth, for all layers"
    assert_close(minilm.embed(TEXTS[0]), ours[:1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2", "FacebookAI/roberta-base"]
)
def test_other_encoders(name):
    with compile_engine.load(name) as engine:
        assert_close(engine.embed(TEXTS), SentenceTransformer(name).encode(TEXTS))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cross_encoder(compiled):
    expected = CrossEncoder(RERANKER).predict([(QUERY, each) for each in TEXTS])
    with compile_engine.load(RERANKER, compile=compiled) as engine, engine.serve(port=0, block=False) as server:
        assert_close(engine.rerank(QUERY, TEXTS), expected)
        assert engine.rerank(QUERY, []) == []
        body = {"query": QUERY, "documents": [*TEXTS[:-1], {"text": TEXTS[-1]}], "top_n": 2}
        assert fetch(server, "/v1/rerank", body)[0] == 400
        results = fetch(server, "/v1/rerank", body | {"truncate_prompt_tokens": -1})[1]["results"]
        with pytest.raises(RequestError, match="cross-encoder"):
            engine.embed("a")
    assert [each["index"] for each in results] == list(np.argsort(-expected)[:2])
    assert results[0]["document"] == {"text": TEXTS[4]}
    assert_close(results[0]["relevance_score"], float(expected[4]))


def test_an_embedding_model_reranks_by_cosine(minilm, reference):
    assert_close(minilm.rerank(QUERY, TEXTS), reference.encode(TEXTS) @ reference.encode(QUERY))


def test_over_http(minilm, reference):
    short = [TEXTS[0], TEXTS[4]]
    with minilm.serve(port=0, block=False) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def vectors(given, **options):
            return [each.embedding for each in client.embeddings.create(model=MINILM, input=given, **options).data]

        # With no format given, the client asks for base64.
        for options in ({}, {"encoding_format": "float"}):
            assert_close(vectors(short, **options), reference.encode(short))
        raw = base64.b64decode(vectors(short[0], encoding_format="base64")[0])
        assert_close(np.frombuffer(raw, "<f4").copy(), reference.encode(short[0]))
        assert_close(vectors(reference.tokenizer(short)["input_ids"]), reference.encode(short))
        assert_close(vectors(short, dimensions=32), reference.encode(short, truncate_dim=32, normalize_embeddings=True))
        assert_close(vectors(TEXTS, extra_body={"truncate_prompt_tokens": -1}), reference.encode(TEXTS))
        assert client.embeddings.create(model=MINILM, input="x").usage.prompt_tokens == 3
        for given, options, cause in [
            (TEXTS, {}, "Input 3 .* 256 tokens.*truncate_prompt_tokens"),
            ("a" * 10**6, {}, "limit"),
            ([], {}, "no input"),
            ([[10**6]], {}, "token id"),
            ([None], {}, "text or a list"),
            ("a", {"dimensions": 385}, "384"),
            ("a", {"dimensions": 0}, "dimensions"),
            ("a", {"extra_body": {"prompt_name": "absent"}}, "prompt_name"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                vectors(given, **options)
        status, reply = fetch(server, "/v1/completions", {"prompt": "a"})
        assert status == 400 and "no language-model head" in reply["error"]["message"]
