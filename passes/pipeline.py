"""The order of the passes, and the driver that runs them."""

from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from compile_engine.ops.torch_private import size_one_is_dynamic
from compile_engine.passes.adapters import adapt_matrices, adapt_vectors
from compile_engine.passes.attention import paged_attention
from compile_engine.passes.editing import remove_dead_nodes
from compile_engine.passes.flat_check import check_flat_batch
from compile_engine.passes.logit_rows import select_logit_rows
from compile_engine.passes.packing import pack_weights
from compile_engine.passes.positions import real_positions
from compile_engine.passes.projections import merge_projections, plain_projections
from compile_engine.passes.rotary_table import rotary_table
from compile_engine.passes.rotation import rotation
from compile_engine.passes.tidy import tidy

# A pass edits the graph in place and returns how many sites it changed.
Pass = Callable[[GraphModule], int]

PASSES: tuple[Pass, ...] = (
    tidy,
    real_positions,
    rotary_table,
    rotation,
    paged_attention,
    plain_projections,
    merge_projections,
    adapt_matrices,
    adapt_vectors,
    pack_weights,
    select_logit_rows,
    check_flat_batch,
)


def run_passes(graph: GraphModule, passes: Sequence[Pass] = PASSES) -> dict[str, int]:
    """Returns each pass's count of sites."""
    sites = {}
    with size_one_is_dynamic():
        for each in passes:
            sites[each.__name__] = each(graph)
            remove_dead_nodes(graph)
    graph.graph.lint()
    return sites
