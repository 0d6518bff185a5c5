"""Traces the unmodified model once, on one flat row of tokens of any length."""

import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from compile_engine.compiling.calling import Calling
from compile_engine.compiling.marking import install_markers
from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.metadata.plan import Visibility
from compile_engine.models.rotary import RotarySite
from compile_engine.models.skeleton import traceable_copy
from compile_engine.ops.markers import attention_marker
from compile_engine.ops.torch_private import (
    OpOverload,
    assumptions,
    expression,
    fake_mode_of,
    schema_of,
    size_one_is_dynamic,
)
from compile_engine.passes.editing import calls, placeholders, remove_dead_nodes, unsupported, value
from compile_engine.passes.inputs import Constant, Input, Step, Target, Weight

# Frames of these say nothing about a model.
_LIBRARY = re.compile(r"/torch/|-packages/kernels/|hub_kernels|compile_engine/(compiling|ops)/|/ops/\w+\.py")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+\n *(.*)')


def trace(
    skeleton: nn.Module, sites: Sequence[RotarySite], target: Target, calling: Calling = Calling()
) -> GraphModule:
    """A functional graph of ATen ops and markers, from the step's tensors to `calling.outputs`."""
    model = traceable_copy(skeleton, target.compute_dtype)
    if not calling.padded:
        install_markers(model, sites)
    try:
        exported = _export(*calling.wrap(model))
    except UnsupportedModelError:
        raise
    except Exception as error:
        if str(error).startswith("Constraints violated"):
            raise UnsupportedModelError(f"{_mixers(skeleton)} loops over the tokens, or fixes their number.") from error
        raise UnsupportedModelError(
            f"{type(skeleton).__name__} cannot be traced{_failing_module(error)}: {first_line(error)}"
        ) from error
    graph = _own_graph(exported)
    graph.meta.update(target=target, kv_groups=[Visibility()], outputs=calling.outputs, task=calling.task)
    _note_origins(graph, torch.ops.aten.softmax if calling.padded else attention_marker)
    graph.meta["fixed_weights"] = _borrowed_matrices(graph)
    if not graph.meta["layers"]:
        raise UnsupportedModelError(f"{_mixers(skeleton)} does not go through transformers' AttentionInterface.")
    for node in graph.graph.nodes:
        if node.op not in ("placeholder", "call_function", "output"):
            raise unsupported(next(iter(node.users)), "The model branches or loops on its data")
    return graph


def _mixers(skeleton: nn.Module) -> str:
    """The classes that may be to blame, where nothing says which."""
    names = {type(each).__name__ for each in skeleton.modules()}
    return (
        " or ".join(sorted(each for each in names if re.search("Attention|Mixer|Recurrent|MambaLayer", each)))
        or type(skeleton).__name__
    )


def _export(model: nn.Module, example: tuple[Tensor, ...]) -> ExportedProgram:
    # What the trace assumes of the length is checked after the passes, which can say more about it than export.
    sizes = tuple(dict.fromkeys(range(each.dim()), Dim.DYNAMIC) for each in example)
    with size_one_is_dynamic(), torch.no_grad(), _quiet_export():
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
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


@contextmanager
def _quiet_export() -> Iterator[None]:
    """A failing export prints its partial graph and logs tracebacks. We raise one error instead."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous)


def _failing_module(error: Exception) -> str:
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and not _LIBRARY.search(frame.f_code.co_filename):
            place = f" (in {type(owner).__name__}, {frame.f_code.co_filename.rpartition('/')[2]}:{line})"
    return place


def _own_graph(exported: ExportedProgram) -> GraphModule:
    """Cuts the graph loose from the export, and says what each input stands for."""
    copied = Graph()
    copied.output(copied.graph_copy(exported.graph, {}))
    graph = GraphModule(exported.graph_module, copied)
    inputs = list(placeholders(graph))
    fake_mode, dims = fake_mode_of(value(inputs[-1])), value(inputs[-1]).shape
    assert not any(isinstance(expression(each), int) for each in dims), "export refuses to fix a dynamic size"
    sizes = dict(zip(("tokens",) if len(dims) == 1 else ("batch", "width"), dims, strict=True))
    graph.meta.update(fake_mode=fake_mode, sizes=sizes, constants={}, assumptions=assumptions(fake_mode))
    for node, spec in zip(inputs, exported.graph_signature.input_specs, strict=True):
        source: Input
        if spec.kind.name == "USER_INPUT":
            source = Step(node.name)
        elif spec.kind.name == "CONSTANT_TENSOR":
            source = Constant(node.name)
            graph.meta["constants"][node.name] = exported.constants[str(spec.target)]
        else:
            source = Weight((str(spec.target).removeprefix("root."),))
            node.name = node.target = node.name[2:].removeprefix("root_")
            with fake_mode:
                node.meta["val"] = torch.empty(value(node).shape, dtype=value(node).dtype)
        node.meta["input"] = source
    remove_dead_nodes(graph)
    return graph


def _note_origins(graph: GraphModule, attention: Any) -> None:
    """A layer is an element of a list of modules in which attention runs."""

    def modules(node: Node) -> list[str]:
        return [path.removeprefix("root").lstrip(".") for path, _ in node.meta.get("nn_module_stack", {}).values()]

    def element(node: Node) -> Any:
        return next((match for path in modules(node) if (match := re.match(r"(.*?)\.\d+(?=\.|$)", path))), None)

    lists = {match[1] for node in calls(graph, attention) if (match := element(node))}
    layers: dict[str, int] = {}
    for node in graph.graph.nodes:
        match = element(node) if node.op == "call_function" else None
        layer = layers.setdefault(match[0], len(layers)) if match and match[1] in lists else None
        if layer is None and node.target == attention_marker:
            raise UnsupportedModelError(f"The attention of {modules(node)[-1]} is not in a list of layers.")
        frames = [each for each in _FRAME.findall(node.meta.get("stack_trace") or "") if not _LIBRARY.search(each[0])]
        source = "{}:{}: {}".format(frames[-1][0].rpartition("/")[2], *frames[-1][1:]) if frames else None
        kept = {key: node.meta.get(key) for key in ("val", "input")}
        node.meta = {**kept, "module": next(reversed(modules(node)), None), "source": source, "layer": layer}
    graph.meta["layers"] = list(layers)


def _borrowed_matrices(graph: GraphModule) -> set[str]:
    """Those that are read outside their own module, where PEFT would not adapt them. Passes add to the set."""
    names = set()
    for node in placeholders(graph):
        if isinstance(source := node.meta["input"], Weight) and value(node).dim() > 1:
            owner = source.names[0].rpartition(".")[0]
            if any((user.meta["module"] or "").partition("@")[0] != owner for user in node.users if user.users):
                names.add(source.names[0])
    return names
