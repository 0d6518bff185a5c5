"""Random arguments for the ops, with the result that the plain formula gives."""

import torch

from compile_engine.ops.lora import Entry


def lora_case(chance, tokens, embedding, widths=(1, 16, 70, 200, 4200), slots=4):
    """Each slot has its own rank and its own steps for each of a few merged parts."""
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    depth, parts = chance.choice([5, 32, 83]), chance.choices(widths, k=1 if embedding else chance.randint(1, 3))
    pieces = [torch.zeros(16)]

    def stored(*shape):
        offset = sum(map(len, pieces))
        pieces.append(torch.randn(shape, generator=generator).flatten() / 3)
        return offset, pieces[-1].view(shape).double()

    def through(count):
        offset, matrix = stored(depth, count) if embedding else stored(count, depth)
        return offset, matrix[x] if embedding else x.double() @ matrix.t()

    x = torch.randint(depth, (tokens,), generator=generator)
    x = x if embedding else torch.randn(tokens, depth + 3, generator=generator)[:, :depth]
    owners = torch.randint(slots, (tokens,), generator=generator)
    out = torch.randn(tokens, sum(parts), generator=generator)
    expected, index = out.double(), torch.zeros(len(parts), slots, len(Entry._fields), dtype=torch.int64)
    for part, slot in ((part, slot) for part in range(len(parts)) for slot in range(1, slots) if chance.random() < 0.8):
        start, width, rank = sum(parts[:part]), parts[part], chance.choice([0, 1, 7, 16, 33])
        fields, result = {}, out[:, start : start + width].double()
        if chance.random() < 0.3:
            fields["whole"], result = through(width)
        if rank:
            fields["down"], thin = through(rank)
            fields["up"], up = stored(rank, width)
            result = result + thin @ up
        for name, op in (("scale", torch.mul), ("bias", torch.add)):
            if chance.random() < 0.3:
                fields[name], vector = stored(width)
                result = op(result, vector)
        index[part, slot] = torch.tensor(Entry(start, width, rank, **fields))
        expected[owners == slot, start : start + width] = result[owners == slot]
    return (out, x, torch.cat(pieces), index, owners), expected.float()
