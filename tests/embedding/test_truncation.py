"""Truncated texts and pairs have transformers' tokens, and a long pair costs no more than its two sides."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from compile_engine.text.truncation import truncated
from tests.models import SMOL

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
