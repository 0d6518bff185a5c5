"""`warmup_shapes`: each block is compiled for each size that it meets, with those sizes as constants."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from compile_engine.compiling.block import Block, TensorSpec
from compile_engine.compiling.compilers import BlockFunction, Compiler

# The other sizes reach only our own ops and table lookups. Our compilers keep them free, so adapters still
# compile nothing. A back end of the user's gets constants for all.
_OF_THE_STEP = ("tokens", "rows")


def with_fixed_sizes(compiler: Compiler, block: Block) -> BlockFunction:
    places = {
        size: (number, dim)
        for number, spec in enumerate(block.inputs)
        for dim, size in enumerate(spec.shape)
        if isinstance(size, str) and (size in _OF_THE_STEP or not compiler.takes_free_sizes)
    }
    functions: dict[tuple[int, ...], BlockFunction] = {}

    def call(inputs: list[Tensor]) -> Sequence[Tensor]:
        sizes = tuple(inputs[number].shape[dim] for number, dim in places.values())
        if sizes not in functions:
            known: dict[int | str, int] = dict(zip(places, sizes, strict=True))
            specs = tuple(
                TensorSpec(each.dtype, tuple(known.get(size, size) for size in each.shape)) for each in block.inputs
            )
            fixed = dataclasses.replace(block, inputs=specs)
            functions[sizes] = compiler.compile(fixed)
            if fixed.identity in compiler.generated:
                compiler.generated[block.identity] = compiler.generated[fixed.identity]
        return functions[sizes](inputs)

    return call
