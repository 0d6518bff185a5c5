"""The order of the passes, and the driver that runs them."""

import time
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from compile_engine.errors import RequestError
from compile_engine.ops.torch_private import size_one_is_dynamic
from compile_engine.passes.adapters import adapt_matrices, adapt_vectors
from compile_engine.passes.attention import paged_attention
from compile_engine.passes.editing import remove_dead_nodes
from compile_engine.passes.experts import sparse_experts
from compile_engine.passes.flat_check import check_flat_batch, check_lengths
from compile_engine.passes.history import History
from compile_engine.passes.inputs import Target
from compile_engine.passes.logit_rows import select_logit_rows
from compile_engine.passes.packing import pack_weights
from compile_engine.passes.positions import real_positions
from compile_engine.passes.projections import merge_projections, plain_projections
from compile_engine.passes.quantization import quantize_weights
from compile_engine.passes.rotary_table import rotary_table
from compile_engine.passes.rotation import rotation
from compile_engine.passes.rounding import round_products
from compile_engine.passes.sharding import tensor_parallel
from compile_engine.passes.tidy import tidy
from compile_engine.passes.user_pass import user_pass

# A pass edits the graph in place and returns how many sites it changed.
Pass = Callable[[GraphModule], int]

PASSES: tuple[Pass, ...] = (
    tidy,
    real_positions,
    rotary_table,
    rotation,
    paged_attention,
    # Users' passes run here.
    sparse_experts,
    plain_projections,
    merge_projections,
    adapt_matrices,
    adapt_vectors,
    pack_weights,
    select_logit_rows,
    check_flat_batch,
)
# For an encoder that runs as it is, on a padded batch.
FOR_PADDED = (tidy, plain_projections, merge_projections, pack_weights, check_lengths)
OPTIONAL = (rotation, merge_projections, adapt_matrices, adapt_vectors, pack_weights, select_logit_rows)


def pipeline(extra: Sequence[Pass], disabled: Sequence[str], padded: bool, target: Target) -> list[Pass]:
    passes = list(FOR_PADDED if padded else PASSES)
    if target.int8:
        passes.insert(passes.index(pack_weights), quantize_weights)
    if target.rounds_products:
        passes.insert(passes.index(pack_weights) + 1, round_products)
    if target.ranks > 1:
        if padded:
            raise RequestError("tensor_parallel_size is not supported for an encoder that runs padded.")
        passes.insert(passes.index(merge_projections), tensor_parallel)
    needed = set(passes) - set(OPTIONAL)
    for function in extra:
        name = base = str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
        while name in (each.__name__ for each in passes):
            name = f"{base}_{int(name[len(base) + 1 :] or 1) + 1}"
        passes.insert(passes.index(plain_projections if padded else sparse_experts), user_pass(function, name))
    optional = [each.__name__ for each in passes if each not in needed]
    if wrong := [name for name in disabled if name not in optional]:
        raise RequestError(f"disable_passes names {wrong[0]!r}. The optional passes are: {', '.join(optional)}.")
    return [each for each in passes if each.__name__ not in disabled]


def run_passes(graph: GraphModule, passes: Sequence[Pass] = PASSES, history: History | None = None) -> dict[str, int]:
    """Returns each pass's count of sites."""
    sites = {}
    with size_one_is_dynamic():
        for each in passes:
            started = time.perf_counter()
            sites[each.__name__] = each(graph)
            remove_dead_nodes(graph)
            if history:
                history.record(graph, each, sites[each.__name__], time.perf_counter() - started)
    graph.graph.lint()
    return sites
