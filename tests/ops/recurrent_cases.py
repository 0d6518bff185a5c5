"""Random sequences for the recurrent ops, cut into steps in any way, against the plain formulas on whole sequences."""

from itertools import pairwise, zip_longest

import torch
from torch.nn import functional

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import Chunk, StepPlan
from compile_engine.ops.recurrent import conv_state_shape, scan_state_shape

SCANS = ("mamba1", "mamba2", "decay by row", "delta", "kda")


class Convolution:
    def __init__(self, chance, dtype=torch.float32):
        self.channels, width = chance.choice([3, 48, 600]), chance.choice([1, 3, 4, 7])
        self.dilation, self.dtype = chance.choice([1, 3]), dtype
        self.weight = (torch.randn(self.channels, width) / width).to(dtype)
        self.fixed, self.slot = (self.weight, self.dilation), conv_state_shape(self.channels, width, self.dilation)

    def inputs(self, tokens):
        return [torch.randn(tokens, self.channels).to(self.dtype)]

    def expected(self, x):
        padded = functional.pad(x.double().t(), ((self.weight.shape[1] - 1) * self.dilation, 0))
        return functional.conv1d(
            padded, self.weight.double()[:, None], dilation=self.dilation, groups=self.channels
        ).t()


class Scan:
    def __init__(self, chance, kind, dtype=torch.float32):
        self.kind, self.dtype, (self.key_heads, self.heads) = kind, dtype, chance.choice([(1, 1), (1, 3), (2, 4)])
        self.key_size, self.value_size = chance.choice([(16, 32), (5, 7), (40, 70), (128, 64)])
        self.rates = -torch.rand(self.heads, self.key_size, self.value_size) if kind == "mamba1" else None
        self.fixed, self.slot = (self.rates,), scan_state_shape(self.heads, self.key_size, self.value_size)

    def inputs(self, tokens):
        # Keys that are much alike, which is hard on a chunked delta rule, and decays from none to total.
        query, key = functional.normalize(torch.randn(2, tokens, self.key_heads, self.key_size) + 2, dim=-1)
        value = torch.randn(tokens, self.heads, self.value_size).to(self.dtype)
        decays = {"mamba1": self.value_size, "kda": self.key_size, "decay by row": self.key_size}.get(self.kind, 1)
        sizes = torch.rand(tokens, self.heads, decays) ** 8 * torch.where(torch.rand(tokens, 1, 1) < 0.05, 300, 1)
        beta = 2 * torch.rand(tokens, self.heads) if self.kind in ("delta", "kda") else None
        return [query, key, value, sizes if self.kind == "mamba1" else -sizes, beta]

    def expected(self, query, key, value, log_decay, beta):
        out = torch.zeros(value.shape, dtype=torch.float64)
        for head in range(self.heads):
            matrix, own = torch.zeros(self.key_size, self.value_size).double(), head * self.key_heads // self.heads
            for t in range(len(value)):
                logs, k, v = log_decay[t, head].double(), key[t, own].double(), value[t, head].double()
                matrix = matrix * (logs[:, None] if self.rates is None else logs * self.rates[head]).exp()
                matrix = matrix + k.outer(v if beta is None else beta[t, head] * (v - k @ matrix))
                out[t, head] = query[t, own].double() @ matrix
        return out


def random_cuts(chance, length):
    """With chunks of one token, at the start too."""
    return sorted({0, length, *(min(cut, length) for cut in chance.sample([1, 2, 3, 19, 20, 37, length - 1], 3))})


def run_in_steps(op, case, sequences, cuts, device="cpu"):
    """Every slot starts as NaN, and each step is padded. Returns each sequence's result."""
    state = torch.full((2 * len(sequences), *case.slot), torch.nan, device=device)
    results = [[] for _ in sequences]
    builder = MetadataBuilder(torch.device(device))
    for spans in zip_longest(*map(pairwise, cuts)):
        running = {number: span for number, span in enumerate(spans) if span}
        # Decodes come first. A chunk's tokens are all its sequence's number.
        chunks = [
            Chunk([number] * (end - start), start, (), state_slot=2 * number + 1)
            for number, (start, end) in sorted(running.items(), key=lambda item: item[1][1] - item[1][0] > 1)
        ]
        shapes = FixedShapes([sum(len(chunk.token_ids) for chunk in chunks) + 2], len(chunks) + 1, 999)
        step = builder.upload(shapes.pad(builder.arrays(StepPlan(tuple(chunks)))))

        numbers = [chunk.token_ids[0] for chunk in chunks]
        parts = [[x if x is None else x[slice(*running[number])] for x in sequences[number]] for number in numbers]
        parts.append(case.inputs(2))  # for the padding
        inputs = [None if column[0] is None else torch.cat(column) for column in zip(*parts, strict=True)]
        arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in (*inputs, *case.fixed)]
        out = op(*arguments, state, step.state_slots, step.query_starts, step.seq_lens, step.counts)
        *outputs, _ = out.cpu().split(step.layout.query_lens)
        for number, rows in zip(numbers, outputs, strict=True):
            results[number].append(rows)
    assert state[::2].isnan().all(), "padding writes nowhere"
    return [torch.cat(rows) for rows in results]


def check_recurrent(op, case, chance, close, device="cpu"):
    lengths = [1, chance.randint(2, 9), chance.randint(30, 60)]
    sequences = [case.inputs(length) for length in lengths]
    results = run_in_steps(op, case, sequences, [random_cuts(chance, length) for length in lengths], device)
    for result, inputs in zip(results, sequences, strict=True):
        torch.testing.assert_close(result.double(), case.expected(*inputs), **close)


TAPE_TOKENS = 4


def run_with_drafts(op, case, sequences, chance, device="cpu"):
    """Each step has some certain tokens, then right drafts, and then wrong ones. Returns each sequence's result."""
    features = sum(x[0].numel() for x in sequences[0] if x is not None)
    state = torch.full((2 * len(sequences), *case.slot), torch.nan, device=device)
    tape = torch.full((len(state), TAPE_TOKENS * features), torch.nan, device=device)
    builder = MetadataBuilder(torch.device(device), wanted=["num_replayed", "num_uncommitted"])
    results = [[] for _ in sequences]
    num_done = [0] * len(sequences)
    num_replayed = [0] * len(sequences)
    while running := [number for number, inputs in enumerate(sequences) if num_done[number] < len(inputs[0])]:
        parts = []
        for number in running:
            start = num_done[number]
            num_left = len(sequences[number][0]) - start
            num_certain = min(chance.choice([0, 1, 1, 1, 18] if start else [1, 3]), num_left)
            num_drafts = chance.randint(not num_certain, TAPE_TOKENS)
            num_right = min(chance.randint(0, num_drafts), num_left - num_certain)
            num_done[number] += num_certain + num_right
            pairs = zip(sequences[number], case.inputs(num_drafts - num_right), strict=True)
            inputs = [x if x is None else torch.cat((x[start : num_done[number]], wrong)) for x, wrong in pairs]
            chunk = Chunk([number] * len(inputs[0]), start, (), state_slot=2 * number + 1)
            parts.append((chunk._replace(num_replayed=num_replayed[number], num_uncommitted=num_drafts), inputs))
            num_replayed[number] = num_right
        chunks, inputs_by_chunk = zip(*sorted(parts, key=lambda part: len(part[0].token_ids) > 1), strict=True)

        step = builder.build(StepPlan(chunks))
        inputs = [None if column[0] is None else torch.cat(column) for column in zip(*inputs_by_chunk, strict=True)]
        arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in (*inputs, *case.fixed)]
        arguments += [state, step.state_slots, step.query_starts, step.seq_lens, step.counts]
        out = op(*arguments, tape, step.tensors["num_replayed"], step.tensors["num_uncommitted"])
        for chunk, rows in zip(chunks, out.cpu().split(step.layout.query_lens), strict=True):
            number = chunk.token_ids[0]
            results[number].append(rows[: num_done[number] - chunk.context_len])
    assert state[::2].isnan().all() and tape[::2].isnan().all()
    return [torch.cat(rows) for rows in results]


def check_drafts(op, case, chance, close, device="cpu", lengths=(5, 40)):
    sequences = [case.inputs(length) for length in lengths]
    for result, inputs in zip(run_with_drafts(op, case, sequences, chance, device), sequences, strict=True):
        torch.testing.assert_close(result.double(), case.expected(*inputs), **close)
