"""The sharding pass gives the model's own values, whatever the model and the adapter."""

import pytest
import torch

import compile_engine
from compile_engine import RequestError
from tests.executor.threads import load_on_threads, weight_bytes_of
from tests.inside import ops_by_layer
from tests.models import prompts, tiny
from tests.passes.shallow import shallow
from tests.peft_adapters import assert_serves, save_adapter, with_peft
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import VOCAB, WINDOW, tiny_of
from tests.zoo.trial import COMPILED

EVERYTHING = ["embed_tokens", "q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
# Fused projections, a norm over all heads, latent attention with experts, and sinks with interleaved experts.
VARIED = ["phi3", "olmo2", "deepseek_v3", "gpt_oss"]
OTHERS = sorted({*COMPILED, "gpt_bigcode", "bitnet", "falcon", "stablelm", "persimmon"} - {*VARIED})


def layer_share(engine):
    """How much of the layers' matrices a rank holds."""
    spec, shapes = engine._client.compile_info.spec, engine._client.registry.reader().targets.names.shapes
    names = {name for each in spec.weights for name in each.names if name.startswith(spec.layers)}
    sizes = {name: torch.Size(shapes[name]).numel() for name in names if len(shapes.get(name, ())) > 1}
    kept = {name: shard.count / shapes[name][shard.dim] for name, shard in spec.shards.items()}
    return sum(size * kept.get(name, 1) for name, size in sizes.items()) / sum(sizes.values())


@pytest.mark.parametrize("model_type", [*VARIED, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_families(model_type):
    model = shallow(model_type, 2) if model_type in VARIED else tiny_of(model_type)
    with load_on_threads(model, 2, max_num_batched_tokens=24, kv_cache_tokens=1024) as engine:
        completions = engine.generate(prompts(1, 3 * WINDOW + 7, 5, vocab=VOCAB), max_tokens=4, **SCORED)
        share = layer_share(engine)
    assert_matches(model, *completions)
    # These need all heads or the whole intermediate size for a norm, or have a lone KV head.
    assert share < (1 if model_type in ("olmo2", "bitnet", "deepseek_v3", "gpt_bigcode", "falcon") else 0.56)


def test_each_layer_has_two_all_reduces_and_a_rank_holds_its_shard_of_the_weights():
    model = tiny("llama", vocab_size=1001, tie_word_embeddings=True, num_key_value_heads=4)
    with compile_engine.load(model, compile=False) as alone, load_on_threads(model, 4) as engine:
        (whole,) = weight_bytes_of(alone)
        assert all(0.25 <= each / whole < 0.29 for each in weight_bytes_of(engine))
        spec = engine._client.compile_info.spec
        assert [each.layer for each in spec.calls if each.collective] == [None, 0, 0, 1, 1, 2, 2]
        assert "all_reduce" not in ops_by_layer(alone)[0]
        assert torch.allclose(engine.embed(prompts(5, 9)), alone.embed(prompts(5, 9)), atol=1e-4)
        assert "Memory of each of 4 ranks" in str(engine.explain()) and "tensor_parallel" in engine.explain().html()


@pytest.mark.parametrize(
    ("model_type", "ranks", "settings", "cases"),
    [
        (
            "qwen2",  # with fewer KV heads than ranks
            4,
            {"tie_word_embeddings": True, "num_hidden_layers": 2},
            [
                {"target_modules": EVERYTHING, "use_dora": True, "bias": "all"},
                {"lora_bias": True, "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
                {"target_modules": ["q_proj"], "modules_to_save": ["layers.1.mlp", "v_proj"]},
            ],
        ),
        (
            "gpt2",
            2,
            {"num_hidden_layers": 1},
            [{"use_dora": True, "bias": "all"}, {"target_modules": ["wte"], "modules_to_save": ["c_attn"]}],
        ),
    ],
    ids=["qwen2", "gpt2"],
)
def test_adapters_are_sharded_as_their_matrices_are(model_type, ranks, settings, cases, tmp_path):
    with load_on_threads(tiny(model_type, **settings), ranks) as engine:
        for i, case in enumerate(cases):
            folder = save_adapter(tiny(model_type, **settings), tmp_path / str(i), **case)
            engine.add_adapter("it", folder)
            assert_serves(engine, "it", with_peft(tiny(model_type, **settings), folder), tiny(model_type, **settings))


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({}, 3, "4 attention heads with 2 KV heads. These sizes would work: 1, 2, 4.$"),
        (
            {"intermediate_size": 114},
            4,
            r"width of 114 \(in model.layers.0.mlp.down_proj\). These sizes would work: 1, 2.$",
        ),
    ],
)
def test_a_size_that_does_not_divide(settings, ranks, message):
    with pytest.raises(RequestError, match=message):
        compile_engine.load(tiny("llama", num_hidden_layers=1, **settings), tensor_parallel_size=ranks)


def test_one_micro_batchs_all_reduce_runs_while_the_next_computes():
    """The second micro-batch's subgraph runs between the start of the first one's all-reduce and the wait for it."""
    model = tiny("mistral", max_position_embeddings=2048, num_hidden_layers=2)
    with load_on_threads(model, 2, micro_batches=2) as engine:
        ranks, events = engine._client.thread.loop.executor.workers[0].model.communicator, []
        all_reduce = ranks.all_reduce

        def noting(tensor):
            wait, rows = all_reduce(tensor), tensor.shape[-2]
            events.append(("start", rows))
            return lambda: (events.append(("wait", rows)), wait())

        ranks.all_reduce = noting
        completions = engine.generate(prompts(1101), max_tokens=1, **SCORED)
    assert events[:6] == [("start", 551), ("start", 550), ("wait", 551), ("start", 551), ("wait", 550), ("start", 550)]
    assert_matches(model, *completions)


@pytest.mark.parametrize(
    "options",
    [
        {"distributed_executor_backend": "slurm"},
        {"tensor_parallel_size": 0},
        {"tensor_parallel_size": 2, "debug": True},
        {"micro_batches": 2, "warmup_shapes": [8]},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(RequestError, match=list(options)[-1]):
        compile_engine.load("unread", **options)
