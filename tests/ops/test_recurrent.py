"""The kernels and the references of recurrent layers."""

import random

import pytest
import torch

from compile_engine import ops
from compile_engine.ops import recurrent
from tests.ops.cases import CLOSE
from tests.ops.recurrent_cases import (
    SCANS,
    Convolution,
    Scan,
    check_drafts,
    check_recurrent,
    run_in_steps,
    run_with_drafts,
)


@pytest.mark.parametrize("op", [ops.causal_conv, recurrent.causal_conv_reference], ids=["kernel", "reference"])
def test_convolution(op):
    for seed in range(30):
        torch.manual_seed(seed)
        check_recurrent(op, Convolution(chance := random.Random(seed)), chance, CLOSE[torch.float32])


@pytest.mark.parametrize("op", [ops.state_scan, recurrent.state_scan_reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("kind", SCANS)
def test_scan(op, kind):
    for seed in range(10):
        torch.manual_seed(seed)
        check_recurrent(op, Scan(chance := random.Random(seed), kind), chance, CLOSE[torch.float32])


@pytest.mark.parametrize("kind", ["convolution", *SCANS])
def test_the_result_does_not_depend_on_the_chunks_by_a_bit(kind):
    for chance in map(random.Random, range(6)):
        op, case = (ops.state_scan, Scan(chance, kind)) if kind in SCANS else (ops.causal_conv, Convolution(chance))
        sequences = [case.inputs(40)]
        whole, *others = (run_in_steps(op, case, sequences, [cuts])[0] for cuts in ([0, 40], [0, 16, 40], range(41)))
        others += run_with_drafts(op, case, sequences, chance)
        assert all(torch.equal(whole, other) for other in others)


@pytest.mark.parametrize("kind", ["convolution", *SCANS])
def test_wrong_drafts_leave_no_trace_and_right_ones_are_replayed(kind):
    functions = (ops.state_scan, recurrent.state_scan_reference)
    if kind == "convolution":
        functions = (ops.causal_conv, recurrent.causal_conv_reference)
    for seed in range(8):
        torch.manual_seed(seed)
        chance = random.Random(seed)
        case = Scan(chance, kind) if kind in SCANS else Convolution(chance)
        check_drafts(functions[seed % 2], case, chance, CLOSE[torch.float32])


def test_more_drafts_than_the_tape_holds_are_an_error():
    step = [torch.tensor(numbers) for numbers in ([1], [0, 3], [9], [0, 0, 0])]
    tape = (torch.zeros(2, 4), torch.tensor([0]), torch.tensor([2]))
    with pytest.raises(RuntimeError, match="do not fit the tape"):
        ops.causal_conv(torch.ones(3, 4), torch.ones(4, 2), 1, torch.zeros(2, 1, 4), *step, *tape)


def test_a_slot_out_of_range_is_an_error():
    step = (torch.tensor(numbers) for numbers in ([2], [0, 1], [1], [1, 0, 0]))
    with pytest.raises(RuntimeError, match="slot out of range"):
        ops.causal_conv(torch.ones(1, 4), torch.ones(4, 2), 1, torch.zeros(2, 1, 4), *step)
