"""This module traces the unmodified model once, on a flattened batch of any length."""

import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule

from compile_engine.errors import RequestError, UnsupportedModelError, first_line
from compile_engine.hf.draft_heads.head import DraftHead
from compile_engine.hf.meta_model import text_modules, traceable_copy
from compile_engine.hf.rope import RopeModule
from compile_engine.hf.trace.hooks import check_marks, mark_hook_points
from compile_engine.hf.trace.images import ImageSites, mark_image_sites
from compile_engine.hf.trace.in_place import is_in_place, rewrite_simple_writes
from compile_engine.hf.trace.indexers import drop_selections
from compile_engine.hf.trace.markers import install_markers
from compile_engine.hf.trace.origins import is_library_file, note_origins
from compile_engine.hf.trace.recurrent import check_marked_call, mark_recurrent_layers
from compile_engine.hf.trace.wrappers import ExportSignature
from compile_engine.metadata.graph_inputs import CompileTarget, Constant, Input, MetadataInput, Task, Weight
from compile_engine.ops import torch_private
from compile_engine.ops.markers import MIXER_MARKERS, image_marker
from compile_engine.passes.graph.editing import remove_dead_nodes
from compile_engine.passes.graph.graph_info import GraphInfo, info_of
from compile_engine.passes.graph.layer_types import not_supported
from compile_engine.passes.graph.nodes import calls, placeholders, unsupported, value

_MIXER_CLASS = re.compile("Attention|Mixer|Recurrent|MambaLayer|LSTMLayer")


def trace(
    meta_model: nn.Module,
    rope_modules: Sequence[RopeModule],
    target: CompileTarget,
    signature: ExportSignature,
    hook_points: Sequence[str] = (),
    images: ImageSites | None = None,
) -> GraphModule:
    """Returns a functional graph of ATen ops and markers, from the step's tensors to logits, states or scores."""
    # Put the markers into a copy of the model. One that runs padded keeps its own attention.
    model = traceable_copy(meta_model, target.compute_dtype)
    recurrent_calls = []
    if not signature.padded:
        recurrent_calls = mark_recurrent_layers(model)
        install_markers(model, rope_modules)
    hooked_paths = mark_hook_points(model, hook_points)
    if images:
        mark_image_sites(model, images)

    try:
        wrapper, example = signature.wrap(model)
        exported = export(wrapper, example, dynamic_dims=[range(tensor.dim()) for tensor in example])
    except (UnsupportedModelError, RequestError):
        raise
    except Exception as error:
        raise UnsupportedModelError(_why_export_failed(error, meta_model)) from error
    for call in recurrent_calls:
        check_marked_call(call)

    # Record what the passes need to know of the model.
    step_inputs = [MetadataInput(str(name)) for name in exported.graph_signature.user_inputs]
    graph = detached_graph(exported, target, signature.task, step_inputs)
    note_origins(graph, mixer_ops=[torch.ops.aten.softmax] if signature.padded else MIXER_MARKERS)
    check_marks(graph, hooked_paths)
    info = info_of(graph)
    info.module_classes = {path: type(module).__name__ for path, module in model.named_modules()}
    if images and calls(graph, image_marker):
        info.rope_axes = images.rope_axes
        info.span_modules = images.span_modules
    if isinstance(meta_model, DraftHead):
        info.span_modules = frozenset(meta_model.span_modules)
    drop_selections(graph)
    info.fixed_weights = _borrowed_matrices(graph)

    if not info.layers:
        raise UnsupportedModelError(
            f"{not_supported(_mixer_classes(meta_model))}it does not go through transformers' AttentionInterface."
        )
    for node in graph.graph.nodes:
        if node.op not in ("placeholder", "call_function", "output"):
            raise unsupported(next(iter(node.users)), "The model branches or loops on its data")
    return graph


def export(model: nn.Module, example: tuple[Tensor, ...], dynamic_dims: Sequence[Sequence[int]]) -> ExportedProgram:
    """Exports a module without in-place ops. `dynamic_dims` lists those of each argument."""
    # What the trace assumes of the length is checked after the passes, which can say more about
    # it than export.
    dynamic_shapes: Any = torch.export.ShapesCollection()
    for tensor, dims in zip(example, dynamic_dims, strict=True):
        dynamic_shapes[tensor] = dict.fromkeys(dims, Dim.DYNAMIC)
    with torch_private.size_one_is_dynamic(), torch.no_grad(), torch_private.quiet_export():
        exported = torch.export.export(model, example, dynamic_shapes=dynamic_shapes, strict=False)
        for node in exported.graph.nodes:
            # A tensor literal is traced as detach_(lift_fresh_copy(...)), which changes no value.
            if node.target == torch.ops.aten.detach_.default:
                node.target = torch.ops.aten.detach.default
        rewrite_simple_writes(exported.graph)
        # Tracing again removes the other in-place ops and nested graphs, and triples the time.
        # Few models need it.
        if any(node.op == "get_attr" or is_in_place(node) for node in exported.graph.nodes):
            exported.graph_module.recompile()
            exported = exported.run_decompositions({})
    if mutated_buffers := list(exported.graph_signature.buffers_to_mutate.values()):
        buffer = mutated_buffers[0].removeprefix("root.")
        raise UnsupportedModelError(f"The model keeps state between calls, in {buffer}.")
    return exported


def _why_export_failed(error: Exception, meta_model: nn.Module) -> str:
    if torch_private.fixes_a_dynamic_size(error):
        return f"{not_supported(_mixer_classes(meta_model))}it loops over the tokens, or fixes their number."

    failing_classes: list[str] = []  # The innermost module comes first.
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        file = frame.f_code.co_filename
        if isinstance(module, nn.Module) and not is_library_file(file):
            failing_classes.insert(0, type(module).__name__)
            place = f" (in {failing_classes[0]}, {file.rpartition('/')[2]}:{line})"
    reason = first_line(error)
    if "data-dependent" in str(error):
        reason = "what it runs depends on the data."
    return f"{not_supported(failing_classes)}{type(meta_model).__name__} cannot be traced{place}: {reason}"


def _mixer_classes(meta_model: Any) -> list[str]:
    """Lists the classes that mix tokens.

    They may be to blame for a failure that names no module.
    """
    class_names = [type(module).__name__ for module in text_modules(meta_model)]
    return [*filter(_MIXER_CLASS.search, class_names), "Attention"]


def detached_graph(
    exported: ExportedProgram, target: CompileTarget, task: Task, arguments: Sequence[Input]
) -> GraphModule:
    """Copies the graph out of the export, and notes what each input stands for. The module's own are `arguments`."""
    copied = Graph()
    copied.output(copied.graph_copy(exported.graph, {}))
    graph = GraphModule(exported.graph_module, copied)
    inputs = list(placeholders(graph))

    # The arguments are the last inputs, and the first of them begins with all dynamic sizes.
    first_argument = value(inputs[-len(arguments)])
    fake_mode = torch_private.fake_mode_of(first_argument)
    size_names = ("tokens",) if first_argument.dim() == 1 else ("batch", "width")
    sizes = dict(zip(size_names, first_argument.shape, strict=False))
    for size in sizes.values():
        assert not isinstance(torch_private.expression(size), int), "export refuses to fix a dynamic size"
    info = GraphInfo(
        target=target,
        task=task,
        fake_mode=fake_mode,
        sizes=sizes,
        assumptions=torch_private.assumptions(fake_mode),
    )
    info.attach(graph)

    remaining_arguments = iter(arguments)
    for node, spec in zip(inputs, exported.graph_signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            node.meta["input"] = next(remaining_arguments)
        elif spec.kind.name == "CONSTANT_TENSOR":
            node.meta["input"] = Constant(node.name)
            info.constants[node.name] = exported.constants[str(spec.target)]
        else:
            node.meta["input"] = Weight((str(spec.target).removeprefix("root."),))
            # Export begins a parameter's name with "p_", and a buffer's with "b_".
            node.name = node.name[2:].removeprefix("root_")
            node.target = node.name
            # The stand-in for a weight had strides of zero, and the real one is contiguous.
            with fake_mode:
                node.meta["val"] = torch.empty(value(node).shape, dtype=value(node).dtype)
    remove_dead_nodes(graph)
    return graph


def _borrowed_matrices(graph: GraphModule) -> set[str]:
    """Returns the matrices that are read outside their own module, where PEFT would not adapt them.

    The passes add to this set.
    """
    names = set()
    for node in placeholders(graph):
        source = node.meta["input"]
        if not isinstance(source, Weight) or value(node).dim() < 2:
            continue
        name = source.names[0]
        owner = name.rpartition(".")[0]
        # Export marks a module's later calls with "@1", "@2" and so on.
        readers = {(user.meta["module"] or "").partition("@")[0] for user in node.users if user.users}
        if readers - {owner}:
            names.add(name)
    return names
