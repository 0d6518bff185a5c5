"""Combinations of the features, each against transformers and PEFT."""

from functools import partial

import pytest
from gguf import GGMLQuantizationType as Type

from tests.executor.threads import load_on_threads
from tests.hf.gguf.files import small, write_gguf
from tests.models import prompts, rounded, with_weights_in_groups
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of
from tests.text.speaking import tokenizer_of, tool
from tests.text.templates import FAMILIES
from tests.zoo.shrinking import VOCAB, tiny_of

ROUNDED_TOLERANCE = 0.15  # for int8 activations or an int8 KV cache
slow = partial(pytest.param, marks=pytest.mark.slow)


def model_and_reference(weights, folder):
    model = small("llama")
    if weights == "gguf":
        return write_gguf(folder / "a.gguf", model, [Type.Q4_K, Type.Q6_K, Type.Q8_0]), model
    if weights == "plain":
        return model, small("llama")
    return model, rounded(small("llama")) if weights == "int8" else with_weights_in_groups(small("llama"), 4)


@pytest.mark.parametrize(
    ("weights", "kv_dtype", "speculative", "step_tokens", "ranks"),
    [
        ("plain", "float32", None, 64, 1),
        ("plain", "int8", "ngram", 17, 2),
        # These two have one rank, since a rank takes per-channel scales from its own shard.
        ("int8", "float32", None, 17, 1),
        ("int8", "int8", None, 17, 1),
        ("int4", "float32", None, 17, 1),
        ("int4", "int8", "ngram", 17, 1),
        ("gguf", "float32", None, 17, 2),
        ("gguf", "int8", "ngram", 17, 1),
    ],
)
def test_a_mixed_batch_under_preemption(weights, kv_dtype, speculative, step_tokens, ranks, tmp_path):
    model, reference = model_and_reference(weights, tmp_path)
    options = {
        "quantization": weights if weights.startswith("int") else None,
        "matmul_dtype": "int8" if kv_dtype == "int8" and weights in ("int4", "gguf") else "float32",
        "speculative": speculative,
        "max_num_batched_tokens": step_tokens,
        "adapters": {"it": save_adapter(small("llama"), tmp_path / "it", spread=0.03)},
    }
    shared, names = prompts(35)[0], [None, "it"] * 3
    batch = [shared + own * 3 for own in prompts(1, 2, 3, 4, 5, 6)]
    scored = {key: value for key, value in SCORED.items() if key != "prompt_logprobs"}  # which would allow no hit
    with load_on_threads(model, ranks, kv_cache_dtype=kv_dtype, kv_cache_tokens=160, **options) as engine:
        completions = engine.generate(batch, adapter=names, max_tokens=30, **scored)
        assert engine.stats().preemptions and any(each.num_cached_tokens for each in completions)
    errors = [error_of(reference, each) for each in completions[::2]]
    assert min(error_of(reference, each) for each in completions[1::2]) > 2 * ROUNDED_TOLERANCE
    adapted = with_peft(reference, tmp_path / "it")
    errors += [error_of(adapted, each) for each in completions[1::2]]
    assert max(errors) < TOLERANCE if kv_dtype == "float32" else TOLERANCE < max(errors) < ROUNDED_TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "targets", "quantization", "ranks", "slots", "step_tokens"),
    [
        # Quantized weights have one rank, since a rank would round its own shard.
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"], "int4", 1, 30, 17),
        ("lfm3", ["in_proj", "out_proj", "v_proj"], None, 2, 5, 24),  # with sliding windows
        slow("granitemoehybrid", ["in_proj", "q_proj"], "int4", 1, 30, 24),
        slow("jamba", ["in_proj", "x_proj"], "int4", 1, 5, 64),
        slow("kimi_linear", ["q_proj", "b_proj", "kv_b_proj"], "int4", 1, 30, 64),  # with latent attention
    ],
)
def test_recurrent_layers_in_a_mixed_batch_under_preemption(
    model_type, targets, quantization, ranks, slots, step_tokens, tmp_path
):
    options = {
        "quantization": quantization,
        "matmul_dtype": "float32",
        "state_cache_slots": slots,
        "max_num_batched_tokens": step_tokens,
        "adapters": {"it": save_adapter(tiny_of(model_type), tmp_path, target_modules=targets)},
    }
    reference = with_weights_in_groups(tiny_of(model_type), 4) if quantization else tiny_of(model_type)
    shared = prompts(35, vocab=VOCAB)[0]
    batch = [shared + own * 3 for own in prompts(1, 2, 3, 4, 5, 6, vocab=VOCAB)]
    with load_on_threads(tiny_of(model_type), ranks, kv_cache_tokens=160, **options) as engine:
        completions = engine.generate(
            batch, [None, "it"] * 3, max_tokens=30, logprobs=3, temperature=0, ignore_eos=True
        )
        assert engine.stats().preemptions and any(each.num_cached_tokens for each in completions)
    assert_matches(reference, *completions[::2])
    assert min(error_of(reference, each) for each in completions[1::2]) > 0.01
    assert_matches(with_peft(reference, tmp_path), *completions[1::2])


@pytest.mark.parametrize(("model_type", "speculative"), [("llama", "ngram"), slow("qwen3_5_text", None)])
def test_tool_calls_in_a_mixed_batch_under_preemption(model_type, speculative, tmp_path):
    """Forced calls after a budget of reasoning, with adapters, ranks, a salt and drafts, are as each would be alone."""
    family = FAMILIES["Qwen XML"]
    new_model = partial(tiny_of, model_type, vocab_size=300, max_position_embeddings=1024)
    options = {
        "tokenizer": tokenizer_of(family),
        "adapters": {"it": save_adapter(new_model(), tmp_path, target_modules=["q_proj"])},
    }
    tools = [
        tool(
            "tide",
            {
                "properties": {"ports": {"items": {"enum": ["Cork"]}, "type": "array", "minItems": 5, "maxItems": 6}},
                "required": ["ports"],
            },
        )
    ]
    chats = [[{"role": "user", "content": "The same start of each question. " * 2 + str(i)}] for i in range(4)]
    request = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_token_budget": 6, "cache_salt": "a"}
    request |= {"adapter": [None, "it"] * 2, "logprobs": 2, "temperature": 0, "max_tokens": 150}
    crowded = {
        "kv_cache_tokens": 720,
        "max_num_batched_tokens": 24,
        "speculative": speculative,
    }
    with load_on_threads(new_model(), 2, **options, **crowded) as engine:
        together = engine.chat(chats, tools, **request)
        assert engine.stats().preemptions and any(each.num_cached_tokens for each in together)
    with load_on_threads(new_model(), 1, **options, max_num_seqs=1) as engine:
        assert [each.token_ids for each in engine.chat(chats, tools, **request)] == [
            each.token_ids for each in together
        ]
    assert all(each.tool_calls[0].arguments.count("Cork") >= 5 for each in together)
    assert_matches(new_model(), *together[::2])
