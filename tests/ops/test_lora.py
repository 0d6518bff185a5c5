"""The LoRA kernels, and their reference, against the plain formula."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_engine.ops import add_embedding_lora, add_expert_lora, add_lora, select_by_slot
from compile_engine.ops.lora import (
    PLACE_FIELDS,
    Entry,
    add_embedding_lora_reference,
    add_expert_lora_reference,
    add_lora_reference,
    host_place,
)
from tests.ops.cases import expert_lora_case, lora_case


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 40, 300]), st.booleans())
def test_values(seed, tokens, embedding):
    (out, *arguments), expected = lora_case(random.Random(seed), tokens, embedding)
    for op in (add_embedding_lora, add_embedding_lora_reference) if embedding else (add_lora, add_lora_reference):
        result = out.clone()
        op(result, *arguments)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@given(st.integers(0, 2**32), st.sampled_from([1, 7, 150]), st.booleans())
def test_experts(seed, tokens, shares_input):
    (out, *arguments), expected = expert_lora_case(random.Random(seed), tokens, shares_input)
    for op in (add_expert_lora, add_expert_lora_reference):
        op(result := out.clone(), *arguments)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def test_an_entry_outside_the_arena_is_an_error():
    index = torch.tensor([[Entry(), Entry(0, 8, 4, down=16, up=40)]])
    with pytest.raises(RuntimeError, match="out of range"):
        add_lora(
            torch.zeros(1, 8), torch.ones(1, 4), torch.zeros(64), index, torch.tensor([1]), torch.tensor([1, 0, 4])
        )


def test_a_stack_of_one_row_serves_every_slot():
    stack, slots = torch.arange(6.0).view(3, 2), torch.tensor([2, 0, 1])
    assert torch.equal(select_by_slot(stack, slots), stack[slots])
    assert torch.equal(select_by_slot(stack[:1], slots), stack[[0, 0, 0]])


@given(st.integers(0, 2**32), st.sampled_from([torch.bfloat16, torch.float16]), st.booleans())
def test_matrices_at_host_places(seed, dtype, embedding):
    (out, x, arena, index, *rest), _ = lora_case(random.Random(seed), 9, embedding)
    narrow, placed, expected = arena.to(dtype), index.clone(), out.clone()
    wide = narrow.float()
    for field in range(PLACE_FIELDS.start, PLACE_FIELDS.stop):
        flat = wide if Entry._fields[field] in ("scale", "bias") else narrow
        placed[..., field] = host_place(flat, index[..., field]) * (index[..., field] > 0)
    ops = (add_embedding_lora, add_embedding_lora_reference) if embedding else (add_lora, add_lora_reference)
    ops[1](expected, x, wide, index, *rest)
    for op in ops:
        op(result := out.clone(), x, arena[:16], placed, *rest)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
