import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from compile_engine.ops import sample_tokens, token_logprobs
from compile_engine.ops.sample import SamplerMode, sample_tokens_reference, token_logprobs_reference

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


@given(st.sampled_from([1, 5, 256, 257, 50_000]), st.sampled_from([0, 1, 5, 20, 257]), st.booleans())
def test_log_probabilities_equal_a_float64_softmax(vocab, num_top, tied):
    torch.manual_seed(0)
    logits = torch.randn(7, vocab + 2)[:, 2:] * 3
    logits = logits.round() if tied else logits
    logits[:, 3::7] = -torch.inf
    logits[0] = logits[0].sort().values  # so that each token displaces an earlier one
    num_top = min(num_top, vocab)
    token_ids = torch.randint(vocab, (7,))
    expected = logits.double().log_softmax(1)
    # The kernel adds its buckets in float64, and torch adds in float32.
    for function, tolerance in ((token_logprobs, 5e-6), (token_logprobs_reference, 2e-5)):
        chosen, best, best_ids = function(logits, token_ids, num_top).split([1, num_top, num_top], 1)
        torch.testing.assert_close(chosen, expected.gather(1, token_ids[:, None]), atol=tolerance, rtol=0)
        torch.testing.assert_close(best, expected.topk(num_top).values, atol=tolerance, rtol=0)
        torch.testing.assert_close(best, expected.gather(1, best_ids.long()), atol=tolerance, rtol=0)
        assert all(len(set(row)) == num_top for row in best_ids.tolist())


@pytest.mark.parametrize("function", [token_logprobs, token_logprobs_reference], ids=["kernel", "reference"])
def test_a_row_that_is_not_finite_scores_nan(function):
    logits = torch.zeros(4, 300)
    logits[0, 280] = torch.nan
    logits[1, 5] = torch.inf
    logits[2] = -torch.inf
    scores = function(logits, torch.tensor([-1, -1, -1, 0]), 2)
    assert scores[:, 0].isnan().tolist() == [True, True, True, False]
    assert ((scores[:, 3:] >= 0) & (scores[:, 3:] < 300)).all()
