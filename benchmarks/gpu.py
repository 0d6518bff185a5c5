"""One GPU, at Llama-3-8B's shape with random weights, beside SDPA, transformers and the measured bandwidth.

It needs no network. With `--smoke` it runs at toy sizes on a CPU, to test itself.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

import compile_engine
from benchmarks.workload import NEW_TOKENS, PROMPT_TOKENS, REQUESTS
from compile_engine import ops
from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, StepPlan

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_TOY = dict(zip(LLAMA_3_8B, (256, 64, 64, 1, 4, 2, 256), strict=True))


class Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shape: dict[str, int]
    requests: int
    prompt_tokens: int
    new_tokens: int
    context: int
    repeats: int


def seconds(setup: Setup, function: Callable[[], Any], calls: int = 1) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(setup.repeats + 1):
        getattr(torch, setup.device.type).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        getattr(torch, setup.device.type).synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def attention_row(setup: Setup, sequences: int, queries: int, bandwidth: float) -> str:
    heads, kv_heads = setup.shape["num_attention_heads"], setup.shape["num_key_value_heads"]
    size, blocks = setup.shape["hidden_size"] // heads, setup.context // BLOCK_SIZE
    query, keys, values = (
        torch.randn(sequences, *each, size, dtype=setup.dtype, device=setup.device)
        for each in ((heads, queries), (kv_heads, setup.context), (kv_heads, setup.context))
    )
    paged = [each.unflatten(2, (blocks, BLOCK_SIZE)).transpose(1, 2).flatten(0, 1) for each in (keys, values)]
    chunks = [
        Chunk([0] * queries, setup.context - queries, [range(i * blocks, (i + 1) * blocks)]) for i in range(sequences)
    ]
    step = MetadataBuilder(setup.device).build(StepPlan(tuple(chunks)))
    rows, caches = query.transpose(1, 2).flatten(0, 1).contiguous(), (paged[0].mT.contiguous(), paged[1].contiguous())
    arguments = (rows, *caches, rows, step.block_tables, step.query_starts, step.seq_lens, step.counts)

    def ours() -> torch.Tensor:
        out = ops.prefill_attention(*arguments, None, size**-0.5, 0, 0, 0.0)
        ops.decode_attention(out, *arguments, None, size**-0.5, 0, 0, 0.0)
        return out

    def theirs() -> torch.Tensor:
        return scaled_dot_product_attention(query, keys, values, is_causal=queries > 1, enable_gqa=True)

    torch.testing.assert_close(ours(), theirs().transpose(1, 2).flatten(0, 1), atol=0.03, rtol=0.03)
    mine, peer = (seconds(setup, each, calls=setup.repeats**2) for each in (ours, theirs))
    share = f"{2 * keys.nbytes / mine / bandwidth:.0%}" if queries == 1 else ""
    title = f"{'Decode' if queries == 1 else 'Prefill'} attention, {sequences} x {setup.context} tokens (ms)"
    return f"| {title} | {mine * 1e3:.3f} | {peer * 1e3:.3f} (SDPA) | {peer / mine:.2f}x | {share} |"


def engine_rows(setup: Setup, bandwidth: float) -> Iterator[str]:
    with setup.device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **setup.shape), dtype=setup.dtype).eval()
    read = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    room = setup.requests * (setup.prompt_tokens + setup.new_tokens + BLOCK_SIZE)
    options = {"kv_cache_tokens": room, "enable_prefix_caching": False, "max_num_seqs": setup.requests}
    engine = compile_engine.load(model, device=setup.device, compile=setup.device.type == "cuda", **options)

    def ours(ids: torch.Tensor, count: int) -> Any:
        return engine.generate(ids, max_tokens=count, temperature=0, ignore_eos=True)

    def theirs(ids: torch.Tensor, count: int) -> Any:
        return model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)

    def times(generate: Callable[[torch.Tensor, int], Any], ids: torch.Tensor) -> tuple[float, float]:
        """Of a decode step, and of the whole job."""
        whole = seconds(setup, lambda: generate(ids, setup.new_tokens))
        return (whole - seconds(setup, lambda: generate(ids, 1))) / (setup.new_tokens - 1), whole

    for requests in (1, setup.requests):
        ids = torch.randint(1, setup.shape["vocab_size"], (requests, setup.prompt_tokens), device=setup.device)
        (step, job), (peer_step, peer_job) = times(ours, ids), times(theirs, ids)
        rates = f"{requests / step:.0f} | {requests / peer_step:.0f} (transformers) | {peer_step / step:.2f}x"
        yield f"| Decode, batch of {requests} (tok/s) | {rates} | {read / step / bandwidth:.0%} |"
        jobs = f"{job:.2f} | {peer_job:.2f} (transformers) | {peer_job / job:.2f}x"
        yield f"| Whole job, batch of {requests} (s) | {jobs} | |"
    engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    smoke = parser.parse_args().smoke
    setup = Setup(torch.device("cuda"), torch.bfloat16, LLAMA_3_8B, REQUESTS, PROMPT_TOKENS, NEW_TOKENS, 4096, 3)
    if smoke:
        setup = Setup(torch.device("cpu"), torch.float32, _TOY, 2, 4, 3, 32, 1)
    big = torch.ones(2**20 if smoke else 2**30, device=setup.device)
    bandwidth = big.nbytes / seconds(setup, big.sum, calls=10)
    del big
    print(f"{'A CPU' if smoke else torch.cuda.get_device_name()}, torch {torch.__version__}.", end=" ")
    print(
        f"Bandwidth: {bandwidth / 1e9:.0f} GB/s.\n\n| | Ours | Peer | Ratio | Of the bandwidth |\n" + "|---" * 5 + "|"
    )
    for row in engine_rows(setup, bandwidth):
        print(row, flush=True)
    # After the engine, whose `load` has put the device's kernels behind the ops.
    for sequences, queries in ((1, setup.context), (1, 1), (setup.requests, 1)):
        print(attention_row(setup, sequences, queries, bandwidth), flush=True)


if __name__ == "__main__":
    main()
