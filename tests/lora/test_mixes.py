"""Weighted mixes and state dicts, against PEFT."""

import warnings
import weakref

import peft
import pytest
import torch

import compile_engine
from compile_engine import AdapterError, CompileEngineError, RequestError
from compile_engine.lora.mixing import Mix
from tests.executor.threads import load_on_threads
from tests.models import prompts, tiny
from tests.passes.shallow import shallow
from tests.peft_adapters import assert_serves, save_adapter, trained, with_peft
from tests.reference import SCORED, assert_matches
from tests.zoo.shrinking import VOCAB, tiny_of


def mixed(model, folders, weights):
    """PEFT with all of them active, and each one's scaling times its weight."""
    reference = with_peft(model, folders[0])
    for i, folder in enumerate(folders[1:], 1):
        with warnings.catch_warnings(action="ignore"):  # that the first adapter's keys are not in this file
            reference.load_adapter(folder, str(i))
    names = ["default", *map(str, range(1, len(folders)))]
    reference.base_model.set_adapter(names)
    for module in reference.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            for name, weight in zip(names, weights, strict=True):
                if name in module.scaling:
                    module.scaling[name] *= weight
    return reference.eval()


@pytest.mark.parametrize(
    ("model_type", "ranks", "other"),
    [
        ("llama", 1, {"target_modules": ["embed_tokens", "q_proj", "lm_head"], "use_rslora": True}),
        ("qwen2", 2, {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("gpt2", 1, {"target_modules": ["c_attn"]}),
        pytest.param("deepseek_v3", 2, {"target_modules": ["kv_b_proj"]}, marks=pytest.mark.slow),
    ],
)
def test_a_mix_in_a_batch_with_its_parts(model_type, ranks, other, tmp_path):
    def model():
        return tiny_of(model_type) if model_type == "deepseek_v3" else shallow(model_type, 1)

    first = {"target_modules": ["kv_b_proj", "o_proj"]} if model_type == "deepseek_v3" else {}
    folders = [
        save_adapter(model(), tmp_path / name, seed, save_embedding_layers=False, **settings)
        for seed, (name, settings) in enumerate({"a": first, "b": {"r": 3, **other}}.items())
    ]
    batch, mix = prompts(37, vocab=VOCAB) * 4, {"a": 0.7, "b": -0.3}
    with load_on_threads(model(), ranks, adapters=dict(zip("ab", folders, strict=True))) as engine:
        both, half, alone, base = engine.generate(batch, [mix, {"a": 0.5}, "a", {"b": 0}], max_tokens=4, **SCORED)
        hits = [engine.generate(batch[0], own, max_tokens=1)[0] for own in ({"b": -0.3, "a": 0.7}, mix | {"a": 0.6})]
    assert [each.num_cached_tokens for each in hits] == [32, 0]
    assert_matches(mixed(model(), folders, [0.7, -0.3]), both)
    assert_matches(mixed(model(), folders[:1], [0.5]), half)
    assert_matches(with_peft(model(), folders[0]), alone)
    assert_matches(model(), base)


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}, {"debug": True, "compile": None}], ids=str)
def test_a_sweep_holds_only_the_mixes_that_have_a_slot(options, monkeypatch):
    packed, most_alive, pack = weakref.WeakSet(), [], Mix.pack

    def counted(self):
        packed.add(weights := pack(self))
        most_alive.append(len(packed))
        return weights

    monkeypatch.setattr(Mix, "pack", counted)
    adapters = {
        "a": trained(tiny("llama", num_hidden_layers=1)),
        "b": trained(tiny("llama", num_hidden_layers=1), seed=1),
    }
    mixes = [{"a": number / 10, "b": 0.5} for number in range(1, 21)]
    options = {"compile": False, "max_loras": 2, "kv_cache_tokens": 32} | options
    with compile_engine.load(tiny("llama", num_hidden_layers=1), adapters=adapters, **options) as engine:
        swept = engine.generate([[5, 6, 7]] * 22, [*mixes, None, "a"], max_tokens=16, **SCORED)
        alone = [engine.generate([5, 6, 7], mix, max_tokens=16, **SCORED)[0] for mix in (*mixes[::6], None, "a")]
        assert engine.stats().preemptions > 0
    for one, other in zip((*swept[:20:6], *swept[20:]), alone, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-5)
    # A worker lets go of a slot's earlier weights when the next ones run.
    assert len({tuple(one.logprobs) for one in swept}) == 22 and max(most_alive) <= 2 * 2


def test_a_mix_that_cannot_be_built_fails_alone_and_frees_its_slot(monkeypatch):
    def out_of_memory(self):
        raise MemoryError("no room")

    with compile_engine.load(
        tiny("llama"), adapters={"a": trained(tiny("llama"))}, compile=False, max_loras=1
    ) as engine:
        other = engine.stream([5], max_tokens=200, ignore_eos=True)
        next(other)
        with monkeypatch.context() as patch, pytest.raises(CompileEngineError, match="could not be built: no room"):
            patch.setattr(Mix, "pack", out_of_memory)
            engine.generate([[5], [6]], {"a": 0.5})
        assert [*other][-1].finish_reason == "length"
        assert len(engine.generate([[5], [5]], [{"a": 0.5}, "a"], max_tokens=1)) == 2


def test_mixes_that_cannot_add_are_refused_and_a_replaced_part_counts():
    with load_on_threads(tiny("llama"), 1, max_lora_rank=10) as engine:
        for name, settings in {
            "a": {},
            "dora": {"use_dora": True},
            "norm": {"modules_to_save": ["norm"]},
            "wide": {"r": 8},
        }.items():
            engine.add_adapter(name, trained(tiny("llama"), **settings))
        engine.add_adapter("long", trained(tiny("llama")), {"rope_type": "linear", "factor": 2.0})
        for other, cause in {
            "dora": "DoRA",
            "norm": "replaces",
            "long": "RoPE",
            "wide": "max_lora_rank=12",
            "absent": "absent",
        }.items():
            with pytest.raises(RequestError, match=cause):
                engine.generate([1], {"a": 0.5, other: 0.5})
        for mix in ({}, {"a": float("nan")}, {"a": "1"}, {1: 1}):
            with pytest.raises(RequestError, match="A mix"):
                engine.generate([1], mix)
        before = engine.generate([1], {"a": 0.5}, max_tokens=1, **SCORED)[0].logprobs
        engine.add_adapter("a", trained(tiny("llama"), seed=5))
        assert engine.generate([1], {"a": 0.5}, max_tokens=1, **SCORED)[0].logprobs != before


@pytest.mark.parametrize("is_raw", [False, True], ids=["as PEFT saves it", "trainable parameters and a dict"])
def test_from_a_state_dict(llama, is_raw):
    policy = trained(tiny("llama"), use_dora=True)
    config, trainable = policy.peft_config["default"], {k: v for k, v in policy.named_parameters() if v.requires_grad}
    state = trainable if is_raw else peft.get_peft_model_state_dict(policy)
    llama.add_adapter("policy", state, config=config.to_dict() if is_raw else config)
    with torch.no_grad():  # the trainer goes on, in place
        for parameter in trainable.values():
            parameter.mul_(2)
    assert_serves(llama, "policy", trained(tiny("llama"), use_dora=True), tiny("llama"))
    llama.remove_adapter("policy")
    with pytest.raises(AdapterError, match="pass config="):
        llama.add_adapter("policy", state)
    with pytest.raises(AdapterError, match="tensors by name"):
        llama.add_adapter("policy", "./folder", config=config)
