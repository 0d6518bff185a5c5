"""Truncated texts and pairs have transformers' tokens, and a long pair costs no more than its two sides."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

import compile_engine
from compile_engine.text.truncation import truncated
from tests.models import SMOL
from tests.server.wire import fetch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = st.lists(st.sampled_from(["a", " tide", "!", " Grüße", " 🙂"]), max_size=14).map("".join)


@pytest.fixture(scope="module", params=[(MINILM, "right"), (MINILM, "left"), (SMOL, "right")], ids=str)
def tokenizers(request):
    name, side = request.param
    return [AutoTokenizer.from_pretrained(name, truncation_side=side) for _ in range(2)]


@given(pairs=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3), max_length=st.integers(5, 14))
def test_the_tokens_are_transformers(tokenizers, pairs, max_length):
    ours, reference = tokenizers
    firsts, seconds = ([*side] * 12 for side in zip(*sorted(pairs * 2), strict=True))
    for sides in ((firsts, seconds), (firsts, [])):
        expected = reference(*filter(None, sides), truncation="longest_first", max_length=max_length)
        token_ids, token_types = zip(*truncated(ours, *sides, max_length), strict=True)
        assert list(token_ids) == expected["input_ids"]
        assert list(token_types) == expected.get("token_type_ids", [()] * len(firsts))


@pytest.mark.slow
def test_a_long_pair_takes_little_memory():
    """The library's own truncation takes 900 MB for these 3 kB. Its memory is native, so a process measures it."""
    script = f"""
import resource
from transformers import AutoTokenizer
from compile_engine.text.truncation import truncated
inner = AutoTokenizer.from_pretrained({MINILM!r})
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = peak()
list(truncated(inner, ["! " * 800], ["? " * 800], 8))
print(peak() / before)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(result.stdout) < 1.1


def test_over_http_a_long_text_is_refused_unless_truncation_is_asked_for():
    tokenizer = AutoTokenizer.from_pretrained(MINILM, model_max_length=32)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = BertForSequenceClassification(BertConfig(num_labels=1, initializer_range=0.5, **sizes)).eval()
    query, document = "why " * 50, "so it is " * 50
    with torch.no_grad():
        pair = model(**tokenizer([query], [document], truncation=True, return_tensors="pt")).logits.sigmoid().item()
        alone = model(**tokenizer([document], truncation=True, return_tensors="pt")).logits.sigmoid().item()
    engine = compile_engine.load(model, tokenizer=tokenizer, compile=False)
    with engine, engine.serve(port=0, block=False) as server:
        for route, body, key, expected in (
            ("/classify", {"input": document}, "probs", [alone]),
            ("/v1/rerank", {"query": query, "documents": document}, "relevance_score", pair),
            ("/v1/score", {"text_1": query, "text_2": document}, "score", pair),
            ("/v1/score", {"data_1": query, "data_2": [document]}, "score", pair),
            ("/v1/score", {"queries": [query], "items": [document]}, "score", pair),
        ):
            assert fetch(server, route, body)[1]["error"]["code"] == "context_length_exceeded"
            reply = fetch(server, route, body | {"truncate_prompt_tokens": -1})[1]
            (result,) = reply.get("data") or reply["results"]
            assert result[key] == pytest.approx(expected, abs=1e-5)
