"""An adapter that was trained under other names than the model's lands on the same modules, with the same scales."""

import copy

import compile_engine
from tests.models import tiny
from tests.peft_adapters import assert_serves, edit_config, edit_tensors, save_adapter, with_peft


def test_a_pattern_for_experts_in_the_adapters_spelling(tmp_path):
    model = tiny("mixtral", num_hidden_layers=1, num_local_experts=3)
    stack = "model.layers.0.mlp.experts.down_proj"
    settings = {"target_modules": [], "target_parameters": ["experts.down_proj"], "alpha_pattern": {stack: 32}}
    reference = with_peft(copy.deepcopy(model), save_adapter(copy.deepcopy(model), tmp_path, **settings))

    def renamed(name):
        return name.replace("model.layers", "model.language_model.layers")

    edit_tensors(tmp_path, lambda tensors: {renamed(key): tensor for key, tensor in tensors.items()})
    edit_config(tmp_path, alpha_pattern={renamed(stack): 32})
    with compile_engine.load(model, compile=False, adapters={"it": tmp_path}) as engine:
        assert_serves(engine, "it", reference, model)
