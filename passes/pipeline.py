"""This module puts the passes in order, and runs them."""

import time
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import CompileTarget
from compile_engine.ops.torch_private import size_one_is_dynamic
from compile_engine.passes.adapters import adapt_matrices, adapt_vectors, sort_by_adapter
from compile_engine.passes.attention import paged_attention
from compile_engine.passes.checks.flat_check import check_flat_batch, check_lengths
from compile_engine.passes.experts import sparse_experts
from compile_engine.passes.graph.editing import remove_dead_nodes
from compile_engine.passes.graph.history import History
from compile_engine.passes.hooks import hook_points
from compile_engine.passes.images import image_features, multimodal_rope
from compile_engine.passes.latent_attention import latent_attention
from compile_engine.passes.logit_rows import select_logit_rows
from compile_engine.passes.packing import pack_weights
from compile_engine.passes.parallel.expert_parallel import expert_parallel
from compile_engine.passes.parallel.sharding import tensor_parallel
from compile_engine.passes.projections import merge_projections, plain_projections
from compile_engine.passes.quantization import quantize_weights
from compile_engine.passes.recurrent import recurrent_state
from compile_engine.passes.rope.positions import real_positions
from compile_engine.passes.rope.rotary_table import rotary_table
from compile_engine.passes.rope.rotation import rotation
from compile_engine.passes.rounding import round_products
from compile_engine.passes.tidy import tidy
from compile_engine.passes.user.user_pass import user_pass

# A pass edits the graph in place and returns how many sites it changed.
Pass = Callable[[GraphModule], int]

# `disable_passes` may name these passes, and the user's own.
OPTIONAL = (
    rotation,
    latent_attention,
    merge_projections,
    adapt_matrices,
    adapt_vectors,
    pack_weights,
    select_logit_rows,
)
# These passes run before the user's.
EARLY = (
    tidy,
    real_positions,
    rotary_table,
    rotation,
    multimodal_rope,
    image_features,
    paged_attention,
)


def build_pipeline(
    target: CompileTarget,
    padded: bool = False,
    extra: Sequence[Pass] = (),
    disabled: Sequence[str] = (),
    hooked: bool = False,
    images: bool = False,
) -> list[Pass]:
    """Returns the passes in their order.

    `padded` is for an encoder that runs as it is, without the flattened batch. `extra` has the
    user's own passes, and `disabled` the names of those to leave out.
    """
    if padded and target.ranks > 1:
        option = "attention_data_parallel_size" if target.splits_experts else "tensor_parallel_size"
        raise RequestError(f"{option} is not supported for an encoder that runs padded.")
    flat = not padded
    user_passes = [user_pass(function) for function in extra]
    order: list[tuple[Pass, bool]] = [
        (tidy, True),
        (real_positions, flat),
        (rotary_table, flat),
        (rotation, flat),
        (multimodal_rope, images),
        (image_features, images),
        (paged_attention, flat),
        *((function, True) for function in user_passes),
        (hook_points, hooked),
        (sparse_experts, flat),
        (plain_projections, True),
        (tensor_parallel, target.ranks > 1 and not target.splits_experts),
        (expert_parallel, target.ranks > 1 and target.splits_experts),
        (recurrent_state, flat),
        (latent_attention, flat),
        (merge_projections, True),
        (adapt_matrices, flat),
        (adapt_vectors, flat),
        (quantize_weights, target.int8 or target.quantized is not None),
        (pack_weights, True),
        (round_products, target.bf16_matmuls),
        (select_logit_rows, flat),
        (check_flat_batch, flat),
        (sort_by_adapter, flat and target.triton),
        (check_lengths, padded),
    ]
    passes = [function for function, applies in order if applies]
    builtin_names = {function.__name__ for function in passes if function not in user_passes}
    _make_names_unique(user_passes, taken=builtin_names)
    _check_disabled(disabled, [function for function in passes if function in OPTIONAL or function in user_passes])
    return [function for function in passes if function.__name__ not in disabled]


def encoder_layer_pipeline(target: CompileTarget) -> list[Pass]:
    """Returns the passes for a vision encoder's layer: a padded batch's, but its lengths are checked as it runs."""
    return [function for function in build_pipeline(target, padded=True) if function is not check_lengths]


def _check_disabled(disabled: Sequence[str], optional: Sequence[Pass]) -> None:
    names = [function.__name__ for function in optional]
    for name in disabled:
        if name not in names:
            raise RequestError(f"disable_passes names {name!r}. The optional passes are: {', '.join(names)}.")


def _make_names_unique(user_passes: Sequence[Pass], taken: set[str]) -> None:
    for function in user_passes:
        stem = function.__name__
        number = 1
        while function.__name__ in taken:
            number += 1
            function.__name__ = f"{stem}_{number}"
        taken.add(function.__name__)


def run_passes(graph: GraphModule, passes: Sequence[Pass], history: History | None = None) -> dict[str, int]:
    """Runs the passes, and returns by name how many sites each has changed."""
    sites = {}
    with size_one_is_dynamic():
        for graph_pass in passes:
            started = time.perf_counter()
            changed = graph_pass(graph)
            sites[graph_pass.__name__] = changed
            remove_dead_nodes(graph)
            if history:
                history.record(graph, graph_pass, changed, time.perf_counter() - started)
    graph.graph.lint()
    return sites
