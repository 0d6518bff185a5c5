"""Multi-head latent attention (MLA), and token indexers."""

import functools
import math

import pytest
import torch
from transformers import AutoConfig

import compile_engine
from compile_engine.cache.store import Cache
from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.config import PassConfig
from compile_engine.hf.source import open_structure
from compile_engine.metadata.graph_inputs import KVCache
from compile_engine.passes import append, find_outputs
from tests import models
from tests.executor.threads import load_on_threads
from tests.inside import worker_of
from tests.passes.graphs import TARGET
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, assert_matches, error_of
from tests.zoo.shrinking import VOCAB, tiny_of

prompts = functools.partial(models.prompts, vocab=VOCAB)
SMALL = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 40}
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": None, "mlp_layer_types": None, "indexer_types": None}
ADAPTERS = {
    "plain": {"target_modules": ["kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    "dora": {"target_modules": ["kv_b_proj"], "use_dora": True, "r": 3},
    "bias": {"target_modules": ["kv_b_proj"], "lora_bias": True},
    "copy": {"target_modules": ["o_proj"], "modules_to_save": ["kv_b_proj", "kv_a_layernorm"]},
}


def test_deepseek_v3_caches_576_numbers_a_token_and_layer(tmp_path):
    AutoConfig.for_model("deepseek_v3", num_hidden_layers=1).save_pretrained(tmp_path)

    def cached(*disabled):
        bundle = ModelBundle(open_structure(str(tmp_path), None, False), TARGET, PassConfig(disable_passes=disabled))
        inputs = build_spec(bundle, Cache()).spec.inputs
        return sum(math.prod(spec.shape[1:]) for source, spec in inputs if isinstance(source, KVCache)) // 16

    assert (cached(), cached("latent_attention")) == (576, 40960)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])  # one rank runs compiled
def test_adapters_on_the_absorbed_matrix(ranks, tmp_path):
    def model():
        return tiny_of("deepseek_v3", num_hidden_layers=1)

    folders = {name: save_adapter(model(), tmp_path / name, **settings) for name, settings in ADAPTERS.items()}
    load = compile_engine.load if ranks == 1 else functools.partial(load_on_threads, ranks=2)
    with load(model(), adapters=folders, **SMALL) as engine:
        assert {stage.name: stage.sites for stage in engine.explain().stages}["latent_attention"] == 1
        plain, *adapted = engine.generate(prompts(30, 1, 50, 9, 21), [None, *folders], max_tokens=4, **SCORED)
    assert_matches(model(), plain)
    for folder, completion in zip(folders.values(), adapted, strict=True):
        assert_matches(with_peft(model(), folder), completion)
        assert error_of(model(), completion) > 0.01


def test_a_bias_under_attention_sinks_is_refused(tmp_path):
    folder = save_adapter(tiny_of("hy_v4", **ONE_LAYER), tmp_path, **ADAPTERS["bias"])
    with pytest.raises(compile_engine.AdapterError, match="disable_passes"):
        compile_engine.load(tiny_of("hy_v4", **ONE_LAYER), adapters={"it": folder}, compile=False, **SMALL)


def test_keys_that_are_not_linear_in_the_latent_stay_expanded():
    def bend(graph):
        return append(graph, find_outputs(graph, "model.layers.1.self_attn.kv_b_proj"), torch.tanh)

    model = tiny_of("minicpm3")
    with compile_engine.load(model, extra_passes=[bend], compile=False, **SMALL) as engine:
        assert sorted(cache.shape[1] for cache in worker_of(engine).runner.caches.kv) == [1, 1, 1, 1, 4, 4]
        completions = engine.generate(prompts(50), max_tokens=3, **SCORED)
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: out.tanh())
    assert_matches(model, *completions)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v32", ONE_LAYER),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("qwen4_moe_text", "minimax_m3_vl_text")),
    ],
)
def test_an_indexer_is_exact_up_to_its_budget_and_refused_past_it(model_type, settings, caplog):
    model = tiny_of(model_type, **settings)
    with compile_engine.load(model, compile=False, **SMALL) as engine:
        assert "capped at max_model_len=96" in caplog.text
        assert_matches(model, *engine.generate(prompts(92), max_tokens=4, **SCORED))
        with pytest.raises(compile_engine.RequestError, match=r"limit of 96 .*token indexer's budget"):
            engine.generate(prompts(92), max_tokens=5)
    with pytest.raises(compile_engine.RequestError, match=r"max_model_len=97 .*token indexer's budget of 96"):
        compile_engine.load(model, max_model_len=97)


@pytest.mark.slow
def test_an_indexer_that_leaves_tokens_out_within_its_budget_is_refused():
    model = tiny_of("glm5_next", index_kpool=4, index_kpool_always_select_tail=False)
    with pytest.raises(compile_engine.UnsupportedModelError, match="indexer leaves tokens out"):
        compile_engine.load(model, compile=False, **SMALL)


@pytest.mark.slow
def test_a_budget_above_the_models_own_length_changes_nothing(caplog):
    model = tiny_of("glm5_next", index_topk=2048)
    with compile_engine.load(model, compile=False, **SMALL) as engine:
        assert_matches(model, *engine.generate(prompts(120), max_tokens=4, **SCORED))
    assert "capped" not in caplog.text
