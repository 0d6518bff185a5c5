"""`check` passes what is right, and names the stage and the layer of what is not."""

import pytest
import torch

from compile_engine.entrypoints.check import check
from compile_engine.entrypoints.cli import main
from tests.debug import planted
from tests.models import save_tiny, tiny
from tests.peft_adapters import edit_config, save_adapter


@pytest.fixture
def adapter(tmp_path):
    folder = save_adapter(tiny("llama"), tmp_path / "adapter", modules_to_save=["norm"])
    edit_config(folder, context_length=1024)
    return f"--adapter=long={folder}"


def with_passes(*names):
    return ["--no-compile", "--tokens=60", *(f"--extra-passes={planted.__file__}:{name}" for name in names)]


def test_a_right_engine_passes(llama, llama_folder, adapter, capsys):
    assert main(["check", llama_folder, adapter]) == 0
    steps, model, long = capsys.readouterr().out.splitlines()
    assert "8 requests" in steps and " 0 mixed" not in steps
    assert "transformers" in model and "long" in long and "PEFT" in long and "within 0.001" in long


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("wrong_activation", "in layer 1 (model.layers.1)"),
        ("wrong_in_decode_steps", "in layer 2 (model.layers.2)"),
        pytest.param("wrong_head", "in the head", marks=pytest.mark.slow),  # the next test has it too
        ("loses_the_scaling", "in layer 1 (model.layers.1)"),
    ],
)
def test_a_planted_pass_is_named_with_its_layer(llama_folder, adapter, capsys, name, place):
    assert main(["check", llama_folder, adapter, *with_passes("harmless", name)]) == 1
    *_, verdict, cause = capsys.readouterr().out.splitlines()
    assert "MISMATCH" in verdict and ("The adapter" in verdict) == (name == "loses_the_scaling")
    assert cause == f"The values first diverge at the pass {name}, {place}."


@pytest.mark.parametrize(("model_type", "layers"), [pytest.param("gemma2", 2, marks=pytest.mark.slow), ("gpt2", 1)])
def test_the_stages_of_other_models_run(model_type, layers, tmp_path, capsys):
    folder = save_tiny(model_type, tmp_path, num_hidden_layers=layers)
    assert main(["check", folder, *with_passes("wrong_head")]) == 1
    assert "the pass wrong_head, in the head" in capsys.readouterr().out


def test_a_wrong_compiler_is_named(tmp_path, capsys):
    def careless(graph, inputs):
        for node in graph.graph.nodes:
            if node.target == torch.ops.aten.silu.default:
                node.target = torch.ops.aten.relu.default
        graph.recompile()
        return graph.forward

    assert not check(save_tiny("llama", tmp_path, num_hidden_layers=1), backend=careless, tokens=60)
    assert "torch.compile's back end careless, in layer 0" in capsys.readouterr().out


def test_lost_precision_that_was_asked_for_shows_and_can_be_allowed(tmp_path, capsys):
    folder = save_tiny("llama", tmp_path, num_hidden_layers=1)
    command = ["check", folder, "--no-compile", "--kv-cache-dtype=bfloat16"]
    assert main(command) == 1
    assert "the pass paged_attention, in layer 0" in capsys.readouterr().out
    assert main([*command, "--tolerance=0.5"]) == 0


@pytest.mark.parametrize("given", ["harmless", "absent.py:f", f"{planted.__file__}:absent", "os:sep"])
def test_a_pass_that_cannot_be_had(llama_folder, capsys, given):
    assert main(["check", llama_folder, "--extra-passes", given]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
