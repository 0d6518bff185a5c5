import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from compile_engine.ops import sample_tokens
from compile_engine.ops.sample import SamplerMode, sample_tokens_reference

both = pytest.mark.parametrize("function", [sample_tokens, sample_tokens_reference], ids=["kernel", "reference"])


def settings(rows, *filters):
    return torch.cat((torch.tensor([filters]).double().expand(rows, 4), torch.rand(rows, 2, dtype=torch.float64)), 1)


@both
@pytest.mark.parametrize("filters", [(1, 0, 1, 0), (0.5, 7, 1, 0), (1.3, 0, 0.6, 0), (1, 0, 1, 0.1), (2, 40, 0.8, 0.3)])
def test_the_distribution_is_that_of_transformers(function, filters):
    torch.manual_seed(0)
    temperature, top_k, top_p, min_p = filters
    logits = expected = torch.randn(1, 600) * 2
    warpers = TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 600), TopPLogitsWarper(top_p)
    for warper in (*warpers, MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    expected, samples = expected.softmax(1)[0] * 8000, 8000
    counts = function(logits.expand(samples, -1), settings(samples, *filters)).bincount(minlength=600)
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 2).all()


@given(
    st.sampled_from([1, 5, 256, 257, 5000]),
    st.sampled_from([0, 0.2, 1, 3]),
    st.sampled_from([0, 1, 2, 50, 10**9]),
    st.sampled_from([1, 0.9, 0.3, 1e-9]),
    st.sampled_from([0, 0.05, 1]),
    st.booleans(),
)
def test_the_kernel_samples_the_same_tokens_as_the_reference(vocab, temperature, top_k, top_p, min_p, tied):
    torch.manual_seed(0)
    logits = torch.randn(20, vocab) * 3
    logits = logits.round() if tied else logits
    logits[:, 3::7] = -torch.inf
    chosen = settings(20, temperature, top_k, top_p, min_p)
    assert torch.equal(sample_tokens(logits, chosen), sample_tokens_reference(logits, chosen))
    modes = torch.tensor([SamplerMode.of([row]) for row in chosen.tolist()])
    for mode in modes.unique().tolist():
        rows = logits[modes == mode], chosen[modes == mode]
        assert torch.equal(sample_tokens_reference(*rows, mode), sample_tokens_reference(*rows))


@both
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_gives_no_token(function, temperature):
    logits = torch.zeros(4, 300)
    logits[0, 280], logits[1, 5], logits[2], logits[3, 9] = torch.nan, torch.inf, -torch.inf, 99
    assert function(logits, settings(4, temperature, 0, 1, 0)).tolist() == [-1, -1, -1, 9]
