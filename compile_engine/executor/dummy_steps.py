"""Dummy steps run before any request. They compile what compiles at its first call, and measure a step's memory."""

from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.lora_weights import PackedAdapter
from compile_engine.metadata.padding import dummy_chunk
from compile_engine.metadata.plan import Chunk, PromptLogprobsSpec, SampleSpec, StepPlan
from compile_engine.sampling_params import SamplingParams

# These sampling parameters take the most memory.
_SAMPLE = SampleSpec(SamplingParams(top_p=0.5, logprobs=1), seed=0, token_ids=[0], prompt_len=1)
_MIXED_SIZES = (1, 2, 2, 2)


def largest_step(tokens: int, sequences: int, length: int) -> StepPlan:
    """Returns a step of so many tokens and sequences, none longer than `length`, with logits for every token."""
    num_decodes = min(sequences, tokens) - 1
    chunks = []
    for size in [1] * num_decodes + _pieces(tokens - num_decodes, length):
        scored = PromptLogprobsSpec(first_row=0, token_ids=[0] * (size - 1), num_top=1) if size > 1 else None
        chunks.append(dummy_chunk(size)._replace(sample=_SAMPLE, prompt_logprobs=scored))
    return StepPlan(tuple(chunks))


def plain_step(task: Task) -> StepPlan:
    """Returns a mixed step without adapters, whose CPU kernels a first start may still be building."""
    return StepPlan(tuple(_adapted_chunk(size, task)._replace(adapter_slot=0) for size in _MIXED_SIZES))


def small_steps(idle_adapter: PackedAdapter, task: Task) -> list[StepPlan]:
    """Returns a mixed step, and then those in which a size is 1, for which some back ends compile again."""
    plans = []
    for sizes in (_MIXED_SIZES, (2,), (1,), (1, 1)):
        chunks = tuple(_adapted_chunk(size, task) for size in sizes)
        plans.append(StepPlan(chunks, {1: idle_adapter}))
    return plans


def fixed_step(tokens: int, length: int, idle_adapter: PackedAdapter, task: Task) -> StepPlan:
    """Returns a step of exactly so many tokens, for `warmup_shapes`."""
    filler = map(dummy_chunk, _pieces(tokens - 1, length))
    return StepPlan((_adapted_chunk(1, task), *filler), {1: idle_adapter})


def decode_step(sequences: int) -> StepPlan:
    return StepPlan((dummy_chunk(1),) * sequences)


def sampled_chunk(tokens: int) -> Chunk:
    return dummy_chunk(tokens)._replace(sample=_SAMPLE)


def _pieces(tokens: int, length: int) -> list[int]:
    """Divides the tokens into chunks of at most `length`, shortest first."""
    return sorted(min(length, tokens - start) for start in range(0, tokens, length))


def _adapted_chunk(tokens: int, task: Task) -> Chunk:
    """Returns a chunk that runs the adapter in slot 1, and the task's head."""
    chunk = dummy_chunk(tokens)._replace(adapter_slot=1)
    if task == Task.GENERATE:
        return chunk._replace(sample=_SAMPLE)
    return chunk._replace(pooling_rows=range(tokens))
