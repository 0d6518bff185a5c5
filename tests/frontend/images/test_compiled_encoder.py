"""A vision encoder's layers as programs: against the layers themselves, and against transformers."""

import copy
import logging

import psutil
import pytest
import torch
from torch import nn
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from compile_engine import ops
from compile_engine.compiler import encoder_programs
from compile_engine.compiler.encoder_programs import LayerJob, layer_programs
from compile_engine.compiler.weights import build_weights
from compile_engine.entrypoints.api import client_of
from compile_engine.frontend import compiled_encoder
from compile_engine.hf.trace.encoder_layer import WEIGHT_PREFIX, describe_call
from compile_engine.metadata.graph_inputs import CompileTarget, LayerArgument, Weight
from compile_engine.runner.program import eager
from tests.inside import is_gone, wait_until
from tests.peft_adapters import save_adapter, with_peft
from tests.reference import TOLERANCE
from tests.zoo.image_models import picture
from tests.zoo.image_trial import GREEDY, reference_in, turn

CPU = torch.device("cpu")
TARGET = CompileTarget("cpu", torch.float32, torch.float32, torch.float32)
CHATS = [[turn("Look: ", picture(0), "What?")], [turn(picture(1), " and ", picture(2), "And these?")]]


def program_of(layer, *args, **kwargs):
    call, _ = describe_call(args, kwargs)
    (program,) = layer_programs(LayerJob([], nn.ModuleList([copy.deepcopy(layer).to("meta")]), call, TARGET))
    return program


def run(program, layer, *tensors):
    specs = dict(zip(program.inputs, program.subgraph.inputs, strict=True))
    wanted = {source: spec for source, spec in specs.items() if isinstance(source, Weight)}
    state = {WEIGHT_PREFIX + name: tensor for name, tensor in layer.state_dict().items()}
    values = build_weights(wanted, state, False, CPU) | {LayerArgument(i): each for i, each in enumerate(tensors)}
    return eager(program.subgraph, "cpu")([values[source] for source in program.inputs])[0]


@torch.no_grad()
def test_one_program_equals_its_layer_at_any_size_and_has_been_through_the_passes():
    torch.manual_seed(0)
    config = SiglipVisionConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2, attn_implementation="sdpa")
    layer = SiglipEncoderLayer(config).eval()
    program = program_of(layer, torch.randn(2, 9, 32), attention_mask=torch.ones(2, 1, 9, 9, dtype=torch.bool))
    targets = [target for target, *_ in program.subgraph.ops]
    assert targets.count(f"torch.ops.{ops.packed_linear}") == 4, "Q, K and V are one matmul"
    assert not any("aten.linear" in target for target in targets)
    for batch, width in [(1, 2), (4, 32), (2, 50)]:
        hidden = torch.randn(batch, width, 32)
        mask = (torch.rand(batch, 1, width, width) < 0.7) | torch.eye(width, dtype=torch.bool)
        assert program.holds_for(batch, width)
        torch.testing.assert_close(run(program, layer, hidden, mask), layer(hidden, mask), atol=1e-5, rtol=1e-5)


class Odd(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.change = change

    def forward(self, hidden):
        return self.change(self.linear(hidden))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x - x.mean(0), "mixes the tiles"),
        (lambda x: (x, x.sum()), "more than its hidden states"),
        (lambda x: x if x[0, 0, 0] < 1e9 else -x, "data-dependent"),
    ],
)
def test_a_layer_that_no_program_can_stand_for_gets_none(change, reason):
    assert reason in program_of(Odd(change), torch.randn(2, 5, 8))


def test_a_program_holds_only_for_the_lengths_that_take_its_path():
    program = program_of(Odd(lambda x: (x * 2 if x.shape[1] > 100 else x + 1, None)), torch.randn(2, 5, 8))
    assert [program.holds_for(2, width) for width in (5, 100, 101)] == [True, True, False]
    assert program.tuple_length == 2


@pytest.fixture
def program_calls(monkeypatch):
    calls = []
    original = compiled_encoder._CompiledList._run
    monkeypatch.setattr(compiled_encoder._CompiledList, "_run", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llava", "idefics3", "gemma3", "internvl", "qwen2_5_vl"])
def test_a_compiled_encoder_equals_transformers(model_type, tiny, program_calls):
    with tiny(model_type).load(compile=True) as engine:
        tiny(model_type).assert_matches(CHATS, engine.chat(CHATS, max_tokens=2, **GREEDY))
    assert bool(program_calls) == (model_type != "qwen2_5_vl"), "whose layers split their tokens by the data"


@pytest.mark.slow
def test_an_adapter_of_the_encoder_is_not_lost_on_packed_weights(tiny, program_calls, tmp_path, caplog):
    llava = tiny("llava")
    adapter = save_adapter(reference_in(llava.folder), tmp_path, target_modules=["fc1"])
    with llava.load(compile=True, adapters={"it": adapter}) as engine:
        before = engine.chat(CHATS[:1], max_tokens=2, **GREEDY)
        assert program_calls
        adapted = engine.chat(CHATS[:1], adapter="it", max_tokens=2, **GREEDY)
        after = engine.chat(CHATS[1:], max_tokens=2, **GREEDY)
    llava.assert_matches(CHATS, before + after)
    llava.assert_matches(CHATS[:1], adapted, with_peft(reference_in(llava.folder), tmp_path))
    assert llava.errors(CHATS[:1], adapted)[0] > 10 * TOLERANCE

    with caplog.at_level(logging.INFO, "compile_engine"), llava.load(compile=True) as engine:
        caplog.clear()
        assert engine.chat(CHATS[:1], max_tokens=2, **GREEDY)[0].logprobs == before[0].logprobs
    assert "Compiling the vision encoder" not in caplog.text


@pytest.mark.slow
def test_in_the_background_an_image_is_answered_at_once_and_a_later_one_by_the_programs(
    tiny, program_calls, tmp_path, monkeypatch
):
    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path))
    llava = tiny("llava")
    with llava.load(compile="background", encoder_cache_bytes=1) as engine:
        llava.assert_matches(CHATS[:1], engine.chat(CHATS[:1], max_tokens=2, **GREEDY))
        assert not program_calls
        wait_until(lambda: engine.reset_prefix_cache() or (engine.chat(CHATS[:1], max_tokens=1) and program_calls), 400)
        llava.assert_matches(CHATS[1:], engine.chat(CHATS[1:], max_tokens=2, **GREEDY))
        engine.explain()  # which waits for the other compile


@pytest.mark.slow
def test_the_encoders_compiler_is_stopped_with_the_other(tiny, tmp_path, monkeypatch):
    def compilers():
        children = psutil.Process().children()
        return [each for each in children if not is_gone(each) and encoder_programs.__name__ in each.cmdline()]

    monkeypatch.setenv("COMPILE_ENGINE_CACHE", str(tmp_path))
    with tiny("llava").load(compile="background") as engine:
        engine.chat(CHATS[:1], max_tokens=1)
        wait_until(compilers)
        client_of(engine).stop_compiling()
        wait_until(lambda: not compilers(), 5)
