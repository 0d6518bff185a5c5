"""Models with recurrent layers, with each of the engine's features."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer
from transformers.models.lfm2 import modeling_lfm2

import compile_engine
from compile_engine.config import EngineConfig
from compile_engine.entrypoints.cli import main
from compile_engine.executor.worker import Worker
from compile_engine.startup.cache_sizing import cache_sizes
from tests import models
from tests.executor.threads import load_on_threads
from tests.inside import load_as_for_a_gpu, worker_of
from tests.passes.shallow import shallow
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import SCORED, assert_matches, error_of
from tests.replaying import Replaying
from tests.zoo.shrinking import VOCAB, tiny_of

prompts = functools.partial(models.prompts, vocab=VOCAB)
CACHEABLE = {"logprobs": 3, "temperature": 0, "ignore_eos": True}
SMALL = {"compile": False, "kv_cache_tokens": 2048}


@pytest.fixture(scope="module")
def qwen():
    return shallow("qwen3_5_text", 2, max_position_embeddings=2048)


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def engine(qwen, request):
    sizes = {"max_num_batched_tokens": 64, "kv_cache_tokens": 2048, "state_cache_slots": 24}
    with compile_engine.load(qwen, compile=request.param, **sizes) as engine:
        for states in worker_of(engine).runner.caches.states:
            states.fill_(torch.nan)
        yield engine


def test_mixed_batches_in_slots_that_held_anything(qwen, engine):
    for seed in range(2):
        assert_matches(qwen, *engine.generate(prompts(1, 150, 2, 17, 65, seed=seed), max_tokens=20, **SCORED))


def test_a_hit_equals_a_cold_run(qwen, engine):
    (prompt, question), options = prompts(90, 9, seed=5), CACHEABLE | {"max_tokens": 30}
    (cold,), (again,) = (engine.generate(prompt, **options) for _ in range(2))
    assert (cold.num_cached_tokens, again.num_cached_tokens) == (0, 80)
    assert again.logprobs == pytest.approx(cold.logprobs, abs=1e-5)
    (second,) = engine.generate(prompt + cold.token_ids + question, **options)
    assert second.num_cached_tokens == 112
    assert_matches(qwen, cold, again, second)


def test_choices_share_the_prompt_and_have_their_own_state(qwen, engine):
    with engine.profile() as profile:
        choices = engine.generate(prompts(60, seed=6), n=4, seed=1, max_tokens=8, logprobs=3, ignore_eos=True)
    assert len({tuple(choice.token_ids) for choice in choices}) == 4
    assert sum(step.prefill_tokens for step in profile.steps) == 60 + 3 * 12
    assert {"causal_conv", "state_scan"} <= set(profile.ops)
    assert_matches(qwen, *choices)


def test_the_report_counts_the_state(engine):
    text = repr(engine.explain())
    assert re.search(r"Recurrent state .* 24 slots of", text) and "1 causal_conv" in text and "1 state_scan" in text


def test_embeddings_beside_generation(qwen):
    with compile_engine.load(qwen, pooling="mean", max_num_batched_tokens=24, **SMALL) as engine:
        batch = prompts(40, 3)
        for prompt, vector in zip(batch, engine.embed(batch), strict=True):
            mean = qwen.model(torch.tensor([prompt]), use_cache=False).last_hidden_state[0].mean(0)
            assert torch.cosine_similarity(torch.as_tensor(vector), mean, 0) > 1 - 1e-6


def test_a_chats_second_turn_and_a_shared_system_prompt_hit():
    tokenizer = AutoTokenizer.from_pretrained(models.SMOL)
    model = tiny_of("lfm2", vocab_size=len(tokenizer))
    system = {"role": "system", "content": "You answer questions about the harbour office. " * 6}
    first, other = ({"role": "user", "content": text * 8} for text in ("When does it open? ", "Who takes the fees? "))
    with compile_engine.load(model, tokenizer=tokenizer, **SMALL) as engine:
        (cold,) = engine.chat([system, first], max_tokens=4, **CACHEABLE)
        (second,) = engine.chat(
            [system, first, {"role": "assistant", "content": "At 8."}, other], max_tokens=4, **CACHEABLE
        )
        (shared,) = engine.chat([system, other], max_tokens=4, **CACHEABLE)
    assert second.num_cached_tokens == (len(cold.prompt_token_ids) - 1) // 16 * 16
    assert shared.num_cached_tokens == len(tokenizer.apply_chat_template([system], return_dict=False)) // 16 * 16 > 0
    assert_matches(model, cold, second, shared)


def test_a_model_without_attention_has_no_limit_and_finds_shared_prefixes():
    model, (shared, *ends) = tiny_of("mamba2", num_hidden_layers=2), prompts(50, 40, 40, 40)
    with compile_engine.load(model, compile=False) as engine:
        completions = engine.generate([shared + end for end in ends], max_tokens=3, **CACHEABLE)
        assert [completion.num_cached_tokens for completion in completions] == [0, 0, 48]
        assert_matches(model, *completions, *engine.generate(prompts(2100), max_tokens=2, **CACHEABLE))
        assert "KV pool" not in repr(engine.explain())


def test_requests_wait_for_a_slot(qwen):
    with compile_engine.load(qwen, state_cache_slots=2, **SMALL) as engine, engine.profile() as profile:
        assert_matches(qwen, *engine.generate(prompts(20, 3, 40, 1, 18), max_tokens=18, **SCORED))
    assert max(step.decode_tokens for step in profile.steps) == 2


def test_state_memory_is_counted_at_load():
    def sizes(free_mb, **options):
        return cache_sizes("cpu", free_mb << 20, 1 << 20, 48 << 20, EngineConfig.parse(options))

    assert sizes(9600) == (2400, 50)
    assert sizes(9600, max_num_seqs=2, max_model_len=1600) == (200, 8)
    assert sizes(9600, kv_cache_tokens=9000 * 16) == (9000, 6)
    with pytest.raises(compile_engine.RequestError, match="state_cache_slots=256 does not fit: free memory holds 200"):
        sizes(9600, state_cache_slots=256)
    with pytest.raises(compile_engine.CompileEngineError, match="and 1 state slots"):
        sizes(40)


def test_a_graph_that_is_captured_under_way_does_not_advance_the_state():
    model = tiny_of("falcon_h1", max_position_embeddings=2048, num_hidden_layers=1)
    with load_as_for_a_gpu(model, Replaying, max_num_seqs=4, **SMALL) as engine:
        graphs = worker_of(engine).runner.graphs
        graphs._drop_graphs()
        before = graphs.captures
        assert_matches(model, *engine.generate(prompts(90, 17, 1), max_tokens=20, logprobs=3, temperature=0))
        assert graphs.captures >= before + 3


def test_padding_to_fixed_shapes_does_not_advance_the_state(qwen):
    with compile_engine.load(qwen, warmup_shapes=[4, 32], **SMALL) as engine:
        assert_matches(qwen, *engine.generate(prompts(1, 50, 7), max_tokens=5, **SCORED))


@pytest.mark.parametrize(
    ("model_type", "state_share"),
    [
        ("qwen3_5_text", 0.5),
        pytest.param("jamba", 0.5, marks=pytest.mark.slow),
        pytest.param("kimi_linear", 0.5, marks=pytest.mark.slow),
        pytest.param("nemotron_h", 0.5, marks=pytest.mark.slow),
        pytest.param("falcon_h1", 1, marks=pytest.mark.slow),
    ],
)
def test_ranks_shard_the_state_and_micro_batches_carry_it(qwen, model_type, state_share):
    model = qwen if model_type == "qwen3_5_text" else tiny_of(model_type, max_position_embeddings=2048)
    slots = []
    for ranks in (1, 2):
        with load_on_threads(model, ranks, micro_batches=3, **SMALL) as engine:
            slots.append(engine._client.thread.collective_rpc(Worker.memory)[0].state_slot)
            for batch in (prompts(1100), prompts(600, 30, 500, seed=1)) if ranks == 2 else ():
                assert_matches(model, *engine.generate(batch, max_tokens=2, **CACHEABLE))
    assert slots[1] == slots[0] * state_share


def test_an_adapter_that_was_trained_on_the_multimodal_checkpoint(tmp_path):
    shallow("qwen3_5", 2).save_pretrained(tmp_path / "model")
    folder = save_adapter(shallow("qwen3_5", 2), tmp_path / "it", modules_to_save=["linear_attn.norm"])
    with compile_engine.load(tmp_path / "model", adapters={"it": folder}, **SMALL) as engine:
        adapted, plain = engine.generate(prompts(40) * 2, ["it", None], max_tokens=4, **CACHEABLE)
    assert_matches(with_peft(shallow("qwen3_5", 2), folder), adapted)
    assert_matches(shallow("qwen3_5", 2), plain)
    assert error_of(shallow("qwen3_5", 2), adapted) > 0.01


def test_an_adapter_on_the_convolution_is_refused(tmp_path):
    folder = save_adapter(tiny_of("lfm2"), tmp_path, target_modules=["in_proj"], modules_to_save=["conv.conv"])
    with pytest.raises(compile_engine.AdapterError, match=r"conv\.conv.*cannot differ from token to token"):
        compile_engine.load(tiny_of("lfm2"), adapters={"it": folder}, **SMALL)


def test_a_function_that_only_has_the_name_is_refused(monkeypatch):
    monkeypatch.setattr(modeling_lfm2, "F", SimpleNamespace(conv1d=reversed_taps, silu=torch.nn.functional.silu))
    with pytest.raises(
        compile_engine.UnsupportedModelError, match=r"short convolution of Lfm2ShortConv is not supported"
    ):
        compile_engine.load(tiny_of("lfm2", conv_L_cache=5), **SMALL)  # whose trace is not in the cache


def reversed_taps(x, weight, **options):
    return torch.conv1d(x, weight.flip(-1), **options)


@pytest.mark.slow
def test_check_passes_and_names_a_pass_that_breaks_a_mixer(tmp_path, capsys):
    tiny_of("kimi_linear").save_pretrained(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from compile_engine.passes import append, find_outputs\n"
        "def halve(graph):\n"
        "    return append(graph, find_outputs(graph, 'model.layers.1.*.o_norm'), lambda x: x / 2)\n"
    )
    command = ["check", str(tmp_path), "--no-compile", "--tokens", "60"]
    assert main(command) == 0
    assert main([*command, "--extra-passes", f"{tmp_path}/mine.py:halve"]) == 1
    assert "diverge at the pass halve, in layer 1" in capsys.readouterr().out
