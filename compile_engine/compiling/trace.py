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

from compile_engine.compiling.marking import install_markers
from compile_engine.errors import UnsupportedModelError, first_line
from compile_engine.models.rotary import RotarySite
from compile_engine.models.skeleton import traceable_copy
from compile_engine.ops.markers import attention_marker
from compile_engine.ops.torch_private import (
    OpOverload,
    assume,
    assumptions,
    expression,
    fake_mode_of,
    schema_of,
    size_one_is_dynamic,
)
from compile_engine.passes.editing import calls, placeholders, remove_dead_nodes, unsupported, value
from compile_engine.passes.inputs import Constant, Input, Step, Target, Weight

_EXAMPLE_TOKENS = 7
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+\n *(.*)')


class _FlatRow(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.root = model

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        # Given no mask, transformers would look for packed sequences in the positions.
        mask = torch.ones_like(positions)[None]
        assume(token_ids.shape[0] == positions.shape[0])
        output = self.root(
            input_ids=token_ids[None],
            position_ids=positions[None],
            attention_mask=mask,
            use_cache=False,
            return_dict=True,
        )
        return output.logits[0]


def trace(skeleton: nn.Module, sites: Sequence[RotarySite], target: Target) -> GraphModule:
    """A functional graph of ATen ops and markers, from `token_ids` and `positions` to `[tokens, vocabulary]`."""
    model = traceable_copy(skeleton, target.compute_dtype)
    install_markers(model, sites)
    try:
        exported = _export(_FlatRow(model))
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(
            f"{type(skeleton).__name__} cannot be traced{_failing_module(error)}: {first_line(error)}"
        ) from error
    graph = _own_graph(exported)
    graph.meta["target"] = target
    _note_origins(graph)
    graph.meta["fixed_weights"] = _borrowed_matrices(graph)
    if not calls(graph, attention_marker):
        mixers = {
            type(each).__name__ for each in skeleton.modules() if re.search("Attention|Mixer", type(each).__name__)
        }
        culprit = ", ".join(sorted(mixers)) or type(skeleton).__name__
        raise UnsupportedModelError(f"{culprit} does not go through transformers' AttentionInterface.")
    for node in graph.graph.nodes:
        if node.op not in ("placeholder", "call_function", "output"):
            raise unsupported(next(iter(node.users)), "The model branches or loops on its data")
    return graph


def _export(model: nn.Module) -> ExportedProgram:
    example = (torch.zeros(_EXAMPLE_TOKENS, dtype=torch.int64), torch.arange(_EXAMPLE_TOKENS))
    # What the trace assumes of the length is checked after the passes, which can say more about it than export.
    tokens = Dim.DYNAMIC
    with size_one_is_dynamic(), torch.no_grad(), _quiet_export():
        exported = torch.export.export(model, example, dynamic_shapes=({0: tokens}, {0: tokens}), strict=False)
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
        if isinstance(owner, nn.Module) and "/torch/" not in frame.f_code.co_filename:
            place = f" (in {type(owner).__name__}, {frame.f_code.co_filename.rpartition('/')[2]}:{line})"
    return place


def _own_graph(exported: ExportedProgram) -> GraphModule:
    """Cuts the graph loose from the export, and says what each input stands for."""
    copied = Graph()
    copied.output(copied.graph_copy(exported.graph, {}))
    graph = GraphModule(exported.graph_module, copied)
    inputs = list(placeholders(graph))
    fake_mode, tokens = fake_mode_of(value(inputs[-1])), value(inputs[-1]).shape[0]
    assert not isinstance(expression(tokens), int), "export refuses to fix a dynamic size"
    graph.meta.update(fake_mode=fake_mode, sizes={"tokens": tokens}, constants={}, assumptions=assumptions(fake_mode))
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


def _note_origins(graph: GraphModule) -> None:
    """A layer is an element of a list of modules in which attention runs."""

    def modules(node: Node) -> list[str]:
        return [path.removeprefix("root").lstrip(".") for path, _ in node.meta.get("nn_module_stack", {}).values()]

    def element(node: Node) -> Any:
        return next((match for path in modules(node) if (match := re.match(r"(.*?)\.\d+(?=\.|$)", path))), None)

    lists = {match[1] for node in calls(graph, attention_marker) if (match := element(node))}
    layers: dict[str, int] = {}
    for node in graph.graph.nodes:
        match = element(node) if node.op == "call_function" else None
        layer = layers.setdefault(match[0], len(layers)) if match and match[1] in lists else None
        if layer is None and node.target == attention_marker:
            raise UnsupportedModelError(f"The attention of {modules(node)[-1]} is not in a list of layers.")
        frames = [each for each in _FRAME.findall(node.meta.get("stack_trace") or "") if "/torch/" not in each[0]]
        frames = [each for each in frames if "/compile_engine/" not in each[0]]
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
