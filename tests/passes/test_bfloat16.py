"""`matmul_dtype="bfloat16"` rounds, but less than transformers does in that dtype."""

import pytest
import torch

import compile_engine
from benchmarks.options import perplexity, prose
from compile_engine import RequestError
from compile_engine.metadata.graph_inputs import KVCache
from tests.inside import model_of
from tests.models import SMOL, prompts, tiny
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, logprobs_of


def assert_rounds_less_than_transformers(make_model, completion):
    """In the root mean square, since a single error is a matter of luck."""
    token_ids = completion.prompt_token_ids + completion.token_ids
    chosen = range(len(token_ids) - 1), token_ids[1:]
    exact = logprobs_of(make_model(), token_ids)[chosen]
    with torch.no_grad():
        theirs = make_model().bfloat16()(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)[chosen]
    ours = torch.tensor(completion.prompt_logprobs[1:] + completion.logprobs)
    assert 0.1 < (ours - exact).norm() / (theirs - exact).norm() < 1


def in_16_bits(model_type):
    """The weights' own rounding is left out of the comparison."""
    model = tiny(model_type, head_dim=32) if model_type == "llama" else tiny(model_type)
    for each in model.parameters():
        each.data = each.data.bfloat16().float()
    return model


def rounded_inputs(engine):
    spec = model_of(engine).spec
    return [op for call in spec.calls for op in spec.subgraphs[call.subgraph].ops if "bfloat16" in str(op)]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_beside_an_adapter(compiled, tmp_path):
    folder = save_adapter(in_16_bits("llama"), tmp_path)
    options = {"matmul_dtype": torch.bfloat16, "adapters": {"it": folder}, "compile": compiled}
    with compile_engine.load(in_16_bits("llama"), **options) as engine:
        assert {dtype for _, dtype in model_of(engine).entries(KVCache)} == {torch.bfloat16}
        plain, adapted = engine.generate(prompts(101, 90), [None, "it"], max_tokens=20, **SCORED)
    assert_rounds_less_than_transformers(lambda: in_16_bits("llama"), plain)
    assert_rounds_less_than_transformers(lambda: with_peft(in_16_bits("llama"), folder), adapted)


@pytest.mark.parametrize(("model_type", "options"), [("gpt2", {"kv_cache_dtype": "float32"}), ("mixtral", {})])
def test_other_families(model_type, options):
    with compile_engine.load(in_16_bits(model_type), matmul_dtype="bfloat16", compile=False, **options) as engine:
        (completion,) = engine.generate(prompts(90), max_tokens=10, **SCORED)
        # Four matmuls in each of GPT-2's layers. Mixtral has two and its attention, but not its router.
        assert len(rounded_inputs(engine)) == 1 + tiny(model_type).config.num_hidden_layers * (4 if options else 3)
    assert_rounds_less_than_transformers(lambda: in_16_bits(model_type), completion)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"matmul_dtype": "float16"}, "'bfloat16' or 'int8', not 'float16'"),
        ({"matmul_dtype": "bfloat16", "dtype": "float32"}, "leave out dtype"),
        ({"matmul_dtype": "bfloat16", "quantization": "int8"}, "leave out quantization"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(RequestError, match=cause):
        compile_engine.load(SMOL, **options)


@pytest.mark.slow
def test_perplexity_is_within_a_thousandth(smol):
    with compile_engine.load(SMOL, matmul_dtype="bfloat16") as engine:
        assert perplexity(engine, prose()) == pytest.approx(perplexity(smol, prose()), rel=0.001)
