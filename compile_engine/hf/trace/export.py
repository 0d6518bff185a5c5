"""Traces the unmodified model once, on a flattened batch of any length."""

import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from compile_engine.errors import RequestError, UnsupportedModelError, first_line
from compile_engine.hf.meta_model import text_modules, traceable_copy
from compile_engine.hf.rope import RopeModule
from compile_engine.hf.trace.hooks import check_marks, mark_hook_points
from compile_engine.hf.trace.images import ImageSites, mark_image_sites
from compile_engine.hf.trace.indexers import drop_selections
from compile_engine.hf.trace.markers import install_markers
from compile_engine.hf.trace.recurrent import check_marked_call, mark_recurrent_layers
from compile_engine.hf.trace.wrappers import ExportSignature
from compile_engine.metadata.graph_inputs import CompileTarget, Constant, Input, MetadataInput, Task, Weight
from compile_engine.ops import torch_private
from compile_engine.ops.markers import MIXER_MARKERS, image_marker
from compile_engine.passes.graph.editing import remove_dead_nodes
from compile_engine.passes.graph.graph_info import GraphInfo, info_of
from compile_engine.passes.graph.layer_types import not_supported
from compile_engine.passes.graph.nodes import calls, placeholders, unsupported, value

# Frames of these say nothing about a model.
_LIBRARY = re.compile(r"/torch/|-packages/kernels/|hub_kernels|compile_engine/(hf|ops)/|/ops/\w+\.py")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+\n *(.*)')


def trace(
    meta_model: nn.Module,
    rope_modules: Sequence[RopeModule],
    target: CompileTarget,
    signature: ExportSignature,
    hook_points: Sequence[str] = (),
    images: ImageSites | None = None,
) -> GraphModule:
    """A functional graph of ATen ops and markers, from the step's tensors to logits, hidden states or scores."""
    model = traceable_copy(meta_model, target.compute_dtype)
    marked_calls = [] if signature.padded else mark_recurrent_layers(model)
    if not signature.padded:
        install_markers(model, rope_modules)
    hooked = mark_hook_points(model, hook_points)
    if images:
        mark_image_sites(model, images)
    try:
        exported = _export(*signature.wrap(model))
    except (UnsupportedModelError, RequestError):
        raise
    except Exception as error:
        if torch_private.fixes_a_dynamic_size(error):
            problem = f"{not_supported(_mixers(meta_model))}it loops over the tokens, or fixes their number."
        else:
            owners, place = _failing_modules(error)
            reason = "what it runs depends on the data." if "data-dependent" in str(error) else first_line(error)
            problem = f"{not_supported(owners)}{type(meta_model).__name__} cannot be traced{place}: {reason}"
        raise UnsupportedModelError(problem) from error
    for call in marked_calls:
        check_marked_call(call)
    graph = _own_graph(exported, target, signature.task)
    _note_origins(graph, [torch.ops.aten.softmax] if signature.padded else MIXER_MARKERS)
    check_marks(graph, hooked)
    info_of(graph).module_classes = {path: type(module).__name__ for path, module in model.named_modules()}
    if images and calls(graph, image_marker):
        info_of(graph).rope_axes = images.rope_axes
        info_of(graph).span_modules = images.span_modules
    drop_selections(graph)
    info_of(graph).fixed_weights = _borrowed_matrices(graph)
    if not info_of(graph).layers:
        raise UnsupportedModelError(
            f"{not_supported(_mixers(meta_model))}it does not go through transformers' AttentionInterface."
        )
    for node in graph.graph.nodes:
        if node.op not in ("placeholder", "call_function", "output"):
            raise unsupported(next(iter(node.users)), "The model branches or loops on its data")
    return graph


def _mixers(meta_model: Any) -> list[str]:
    """The classes that may be to blame, where nothing says which."""
    names = [type(module).__name__ for module in text_modules(meta_model)]
    return [name for name in names if re.search("Attention|Mixer|Recurrent|MambaLayer|LSTMLayer", name)] + ["Attention"]


def _export(model: nn.Module, example: tuple[Tensor, ...]) -> ExportedProgram:
    # What the trace assumes of the length is checked after the passes, which can say more about it than export.
    sizes = tuple(dict.fromkeys(range(tensor.dim()), Dim.DYNAMIC) for tensor in example)
    with torch_private.size_one_is_dynamic(), torch.no_grad(), torch_private.quiet_export():
        exported = torch.export.export(model, example, dynamic_shapes=sizes, strict=False)
        # Tracing again removes in-place ops and nested graphs, and doubles the time. Few models need it.
        if any(node.op == "get_attr" or _mutates(node) for node in exported.graph.nodes):
            exported = exported.run_decompositions({})
    if changed := [*exported.graph_signature.buffers_to_mutate.values()]:
        raise UnsupportedModelError(f"The model keeps state between calls, in {changed[0].removeprefix('root.')}.")
    return exported


def _mutates(node: Node) -> bool:
    # A tensor literal is traced as detach_(lift_fresh_copy(...)), which changes no value.
    if node.target == torch.ops.aten.detach_.default:
        node.target = torch.ops.aten.detach.default
    return isinstance(node.target, torch_private.OpOverload) and torch_private.schema_of(node.target).is_mutable


def _failing_modules(error: Exception) -> tuple[list[str], str]:
    """Their classes, innermost first, and the innermost's line."""
    owners = list[str]()
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and not _LIBRARY.search(frame.f_code.co_filename):
            owners.insert(0, type(owner).__name__)
            place = f" (in {owners[0]}, {frame.f_code.co_filename.rpartition('/')[2]}:{line})"
    return owners, place


def _own_graph(exported: ExportedProgram, target: CompileTarget, task: Task) -> GraphModule:
    """Detaches the graph from the export, and says what each input stands for."""
    copied = Graph()
    copied.output(copied.graph_copy(exported.graph, {}))
    graph = GraphModule(exported.graph_module, copied)
    inputs = list(placeholders(graph))
    fake_mode = torch_private.fake_mode_of(value(inputs[-1]))
    dims = value(inputs[-1]).shape
    assert not any(isinstance(torch_private.expression(n), int) for n in dims), "export refuses to fix a dynamic size"
    sizes = dict(zip(("tokens",) if len(dims) == 1 else ("batch", "width"), dims, strict=True))
    GraphInfo(target, task, fake_mode, sizes, torch_private.assumptions(fake_mode)).attach(graph)
    for node, spec in zip(inputs, exported.graph_signature.input_specs, strict=True):
        source: Input
        if spec.kind.name == "USER_INPUT":
            source = MetadataInput(node.name)
        elif spec.kind.name == "CONSTANT_TENSOR":
            source = Constant(node.name)
            info_of(graph).constants[node.name] = exported.constants[str(spec.target)]
        else:
            source = Weight((str(spec.target).removeprefix("root."),))
            node.name = node.target = node.name[2:].removeprefix("root_")
            with fake_mode:
                node.meta["val"] = torch.empty(value(node).shape, dtype=value(node).dtype)
        node.meta["input"] = source
    remove_dead_nodes(graph)
    return graph


def _note_origins(graph: GraphModule, mixers: Sequence[Any]) -> None:
    """A layer is an element of a list of modules in which attention or a recurrent layer runs."""

    def modules(node: Node) -> list[str]:
        return [path.removeprefix("root").lstrip(".") for path, _ in node.meta.get("nn_module_stack", {}).values()]

    def element(node: Node) -> Any:
        return next((match for path in modules(node) if (match := re.match(r"(.*?)\.\d+(?=\.|$)", path))), None)

    lists = {match[1] for node in calls(graph, *mixers) if (match := element(node))}
    layers: dict[str, int] = {}
    for node in graph.graph.nodes:
        match = element(node) if node.op == "call_function" else None
        layer = layers.setdefault(match[0], len(layers)) if match and match[1] in lists else None
        if layer is None and node.target in MIXER_MARKERS:
            raise UnsupportedModelError(
                f"The attention or recurrent layer {modules(node)[-1]} is not in a list of layers."
            )
        stack = _FRAME.findall(node.meta.get("stack_trace") or "")
        frames = [frame for frame in stack if not _LIBRARY.search(frame[0])]
        source = "{}:{}: {}".format(frames[-1][0].rpartition("/")[2], *frames[-1][1:]) if frames else None
        kept = {key: node.meta.get(key) for key in ("val", "input")}
        node.meta = {**kept, "module": next(reversed(modules(node)), None), "source": source, "layer": layer}
    info_of(graph).layers = list(layers)


def _borrowed_matrices(graph: GraphModule) -> set[str]:
    """Those that are read outside their own module, where PEFT would not adapt them. Passes add to the set."""
    names = set()
    for node in placeholders(graph):
        if isinstance(source := node.meta["input"], Weight) and value(node).dim() > 1:
            owner = source.names[0].rpartition(".")[0]
            if any((user.meta["module"] or "").partition("@")[0] != owner for user in node.users if user.users):
                names.add(source.names[0])
    return names
