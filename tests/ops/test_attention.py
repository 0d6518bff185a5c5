"""The kernels and the references, each against attention on whole sequences."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_engine import ops
from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.plan import BLOCK_SIZE, WHOLE, Chunk, StepPlan
from compile_engine.ops import attention
from compile_engine.runner.memory import untouched
from compile_engine.scheduler.block_pool import blocks_for
from tests.ops.cases import check_attention, dense_attention, used_caches

KERNELS = (ops.write_kv, ops.prefill_attention, ops.decode_attention)
REFERENCES = (attention.write_kv_reference, attention.prefill_attention_reference, attention.decode_attention_reference)
_CACHE_AND_QUERY = [(dtype, torch.float32) for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int8)]
_CACHE_AND_QUERY += [(torch.bfloat16, torch.bfloat16)] * 2


@pytest.mark.parametrize("functions", [KERNELS, REFERENCES], ids=["kernel", "reference"])
@given(
    lengths=st.lists(
        st.tuples(st.integers(0, 40) | st.integers(120, 700), st.just(1) | st.integers(2, 150)), min_size=1, max_size=4
    ),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 3, 4, 14]),
    sizes=st.sampled_from([(64, 64), (8, 8), (24, 40), (80, 19), (7, 32), (288, 96)]),
    dtypes=st.sampled_from(_CACHE_AND_QUERY),
    limits=st.sampled_from([(0, 0), (0, 0), (1, 0), (24, 0), (200, 0), (0, 20), (0, 256), (0, WHOLE), (9, WHOLE)]),
    softcap=st.sampled_from([0.0, 2.0]),
    has_sinks=st.booleans(),
)
def test_paged_attention(functions, lengths, kv_heads, group, sizes, dtypes, limits, softcap, has_sinks):
    torch.manual_seed(0)
    count = sum(blocks_for(sum(pair)) for pair in lengths) + 2
    caches = used_caches(count, kv_heads, *sizes, dtypes[0])
    sinks = torch.randn(kv_heads * group) if has_sinks else None
    options = (sinks, sizes[0] ** -0.5, *limits, softcap)
    check_attention(functions, lengths, caches, random.Random(0).sample(range(count), count), group, options, dtypes[1])


@pytest.mark.parametrize("functions", [KERNELS, REFERENCES], ids=["kernel", "reference"])
@pytest.mark.parametrize("dtypes", _CACHE_AND_QUERY[:-1], ids=str)
@pytest.mark.parametrize(
    ("sizes", "heads", "window"), [((64, 512), 16, 0), ((8, 19), 3, 70), ((6, 32), 20, 0)], ids=str
)
def test_latent_attention(functions, dtypes, sizes, heads, window):
    torch.manual_seed(0)
    lengths, options = [(0, 1), (600, 1), (0, 37), (141, 20)], (torch.randn(heads), sum(sizes) ** -0.5, window, 0, 0.0)
    caches, blocks = used_caches(60, 1, *sizes, dtypes[0]), random.Random(0).sample(range(60), 60)
    check_attention(functions, lengths, caches, blocks, heads, options, dtypes[1], latent=True)


@pytest.mark.parametrize("limits", [(1, 0), (24, 0), (0, 20), (9, WHOLE)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_a_sliding_window_can_begin_at_any_offset_in_a_span(limits, dtype):
    torch.manual_seed(0)
    lengths = [(context, count) for context in range(96, 161) for count in (1, 13)]
    count = sum(blocks_for(sum(pair)) for pair in lengths)
    caches, query_dtype = used_caches(count, 1, 32, 32, dtype), dtype if dtype.is_floating_point else torch.float32
    check_attention(KERNELS, lengths, caches, list(range(count)), 1, (None, 0.2, *limits, 0.0), query_dtype)


@pytest.mark.parametrize("functions", [KERNELS, REFERENCES], ids=["kernel", "reference"])
def test_a_cache_of_more_than_2_to_the_31_elements(functions):
    count = 2**32 // (2 * 64 * BLOCK_SIZE) + 4
    shapes = attention.key_block_shape(2, 64), attention.value_block_shape(2, 64)
    caches = [untouched((count, *shape), torch.bfloat16) for shape in shapes]
    assert caches[0].numel() > 2**32
    # With 32-bit addresses, the last blocks would fall on the first.
    blocks = [0, 1, 2, 3, count // 2, count // 2 + 1, *range(count - 4, count)]
    check_attention(functions, [(70, 1), (40, 40)], caches, blocks, 3, (None, 0.125, 0, 0, 0.0))


@pytest.mark.parametrize("write", [KERNELS[0], REFERENCES[0]], ids=["kernel", "reference"])
def test_a_slot_of_minus_one_writes_nothing(write):
    caches = torch.zeros(2, 1, 4, BLOCK_SIZE), torch.zeros(2, 1, BLOCK_SIZE, 4)
    write(torch.ones(2, 1, 4), torch.ones(2, 1, 4), *caches, torch.tensor([-1, 17]))
    assert caches[0].sum() == caches[0][1, 0, :, 1].sum() == caches[1].sum() == caches[1][1, 0, 1].sum() == 4


@pytest.mark.parametrize("functions", [KERNELS, REFERENCES], ids=["kernel", "reference"])
def test_an_int8_cache_survives_an_outlier_channel_and_zeros_and_keeps_a_nan(functions):
    torch.manual_seed(0)
    query, keys, values = torch.randn(3, BLOCK_SIZE, 3, 128)
    keys[:, 0, 5] += 200  # unrotated, the other channels would be rounded in steps of 1.6
    keys[:, 1], values[:, 1], keys[0, 2, 7] = 0, 0, torch.nan
    caches, step = (
        used_caches(1, 3, 128, 128, torch.int8),
        MetadataBuilder(query.device).build(StepPlan((Chunk([0] * BLOCK_SIZE, 0, [[0]]),))),
    )
    written, options = functions[0](keys, values, *caches, step.slot_mapping), (None, 128**-0.5, 0, 0, 0.0)
    out = functions[1](
        query, *caches, written, step.block_tables, step.query_starts, step.seq_lens, step.counts, *options
    )
    assert (out - dense_attention(query, keys, values, *options))[:, 0].std() < 0.03
    assert not out[:, 1].any() and out[:, 2].isnan().all()


@pytest.mark.parametrize("window", [0, 600])
@pytest.mark.parametrize(("dtype", "query_dtype"), _CACHE_AND_QUERY[:-1], ids=str)
def test_a_token_gets_the_same_bits_as_a_decode_a_draft_and_a_part_of_a_prompt(dtype, query_dtype, window):
    torch.manual_seed(0)
    length = 1540  # the last tokens lie on both sides of a split
    blocks = [list(range(blocks_for(length)))]
    caches = used_caches(len(blocks[0]), 2, 32, 32, dtype)
    queries = torch.randn(length, 6, 32).to(query_dtype)
    keys, values = torch.randn(2, length, 2, 32)
    options = (torch.randn(6), 0.2, window, 0, 0.0)

    def attend(start, stop):
        step = MetadataBuilder(queries.device).build(StepPlan((Chunk([0] * (stop - start), start, blocks),)))
        written = ops.write_kv(keys[start:stop], values[start:stop], *caches, step.slot_mapping)
        arguments = (queries[start:stop], *caches, written, step.block_tables, step.query_starts, step.seq_lens)
        out = ops.prefill_attention(*arguments, step.counts, *options)
        ops.decode_attention(out, *arguments, step.counts, *options)
        return out

    prompt = attend(0, length)
    for start, stop in [(1533, 1540), (1535, 1536), (1536, 1537), (1539, 1540), (1100, 1104), (700, 701)]:
        assert torch.equal(attend(start, stop), prompt[start:stop])
