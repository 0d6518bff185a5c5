"""An activated LoRA equals PEFT's, or is refused where the tokens before its invocation cannot be the base model's."""

import copy

import pytest

import compile_engine
from compile_engine import AdapterError
from tests.models import prompts
from tests.peft_adapters import edit_config, save_adapter, with_peft
from tests.reference import SCORED, TOLERANCE, assert_matches, error_of
from tests.zoo.shrinking import tiny_of

ACTIVATED = {"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"}
PROMPT = [*prompts(20, vocab=90)[0], 1, 2, 5, 6, 7]


def assert_equals_peft(engine, reference, base):
    (completion,) = engine.generate(PROMPT, "it", max_tokens=2, logit_bias={1: -100}, **SCORED)
    assert_matches(reference, completion)
    assert error_of(base, completion) > 10 * TOLERANCE


def test_what_peft_cannot_activate_and_an_absorbed_matrix_are_refused(tmp_path):
    model = tiny_of("deepseek_v3", num_hidden_layers=2)
    refused = {
        "kv_b_proj needs expanded keys": {"target_modules": ["kv_b_proj"]},
        "embed_tokens.weight: PEFT": {"target_modules": ["embed_tokens"]},
        "experts.down_proj: PEFT": {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        "gate.weight: PEFT": {"target_modules": [], "target_parameters": ["mlp.gate.weight"]},
        "o_proj.weight: PEFT": {"target_modules": [], "target_parameters": ["o_proj.weight"]},
        "needs plain LoRA": {"target_modules": ["o_proj"], "modules_to_save": ["input_layernorm"]},
    }
    with compile_engine.load(model, compile=False) as engine:
        for number, (cause, settings) in enumerate(refused.items()):
            folder = save_adapter(copy.deepcopy(model), tmp_path / str(number), **settings)
            edit_config(folder, **ACTIVATED)
            with pytest.raises(AdapterError, match=cause):
                engine.add_adapter("it", folder)
        targets = ["kv_a_proj_with_mqa", "q_b_proj", "o_proj"]
        folder = save_adapter(copy.deepcopy(model), tmp_path / "served", **ACTIVATED, target_modules=targets)
        engine.add_adapter("it", folder)
        assert_equals_peft(engine, with_peft(copy.deepcopy(model), folder), model)


@pytest.mark.slow
def test_with_expanded_keys_and_values_it_may_change_their_matrix(tmp_path):
    model = tiny_of("deepseek_v3")
    folder = save_adapter(copy.deepcopy(model), tmp_path, **ACTIVATED, target_modules=["kv_b_proj"])
    reference = with_peft(copy.deepcopy(model), folder)
    for name, module in reference.named_modules():
        if name.endswith("kv_b_proj"):  # PEFT needs [batch, tokens, width], and transformers adds an axis of heads
            module.register_forward_pre_hook(lambda _, args: (args[0].flatten(1, -2),))
    with compile_engine.load(
        model, compile=False, adapters={"it": folder}, disable_passes=["latent_attention"]
    ) as engine:
        assert_equals_peft(engine, reference, model)
