"""A model is named programs with typed ports, over one weight store."""

import pytest
import torch

from compile_engine.metadata.graph_inputs import Weight
from compile_engine.metadata.model_spec import HEAD_OUTPUT, ProgramName
from compile_engine.metadata.padding import dummy_chunk
from compile_engine.metadata.plan import SAMPLED_LATER, StepPlan
from tests.inside import model_of
from tests.models import VOCAB, tiny
from tests.reference import TOLERANCE


def test_each_head_reads_the_backbones_outputs(llama):
    def run(worker):
        model = worker.model
        chunk = dummy_chunk(3)._replace(token_ids=[5, 6, 7], block_ids=[[0]], sample=SAMPLED_LATER)
        step = model.builder.build(StepPlan((chunk,)))
        inputs = {**step.tensors, **model.programs[ProgramName.BACKBONE](step.tensors, 3)}
        return [model.programs[head](inputs, 3)[HEAD_OUTPUT] for head in (ProgramName.LM_HEAD, ProgramName.POOLER)]

    ((logits, hidden),) = llama._client.thread.collective_rpc(run)
    llama.reset_prefix_cache()  # block 0 was overwritten
    with torch.no_grad():
        expected = tiny("llama")(torch.tensor([[5, 6, 7]]), output_hidden_states=True)
    assert logits.shape == (1, VOCAB) and (logits - expected.logits[0, -1]).abs().max() < TOLERANCE
    assert (hidden - expected.hidden_states[-1][0, -1]).abs().max() < TOLERANCE


def test_an_input_that_is_missing_or_has_another_dtype_is_an_error(llama):
    model = model_of(llama)
    backbone = model.programs[ProgramName.BACKBONE]
    tensors = model.builder.build(StepPlan((dummy_chunk(2),))).tensors
    with pytest.raises(TypeError, match=r"positions must be torch\.int64"):
        backbone({**tensors, "positions": tensors["positions"].int()}, 2)
    with pytest.raises(KeyError, match="seq_lens"):
        backbone({name: tensor for name, tensor in tensors.items() if name != "seq_lens"}, 2)


def test_binding_a_weight_that_the_model_lacks_is_an_error(llama):
    with pytest.raises(KeyError, match=r"no\.such\.weight"):
        model_of(llama).weights.bind({Weight(("no.such.weight",)): torch.zeros(1)})
