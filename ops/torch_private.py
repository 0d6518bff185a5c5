"""This module holds every use of a private torch API, so that a new torch release needs a look at it only.

The heavy modules are imported where they are used: a start from the cache needs none of them.
"""

import logging
import os
import platform
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

logger = logging.getLogger("compile_engine")
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode

AOT_OPTIONS = {
    # The thread count is read when the code runs, so one library serves every setting.
    "cpp.dynamic_threads": True,
    # Any compiler that builds our kernels knows x86's vector units. Probing each would take
    # seconds.
    "cpp.vec_isa_ok": True if platform.machine() == "x86_64" else None,
    "aot_inductor.enable_line_tables": False,
    # They take 14 s and 600 MB once, and then halve the time of each subgraph: for those who
    # compile many models.
    "aot_inductor.precompile_headers": os.environ.get("COMPILE_ENGINE_PRECOMPILE_HEADERS") == "1",
}
# AOTInductor's code calls this for an op that has no C function. Only torch's own runner can serve
# it.
PROXY_CALL = "aoti_torch_proxy_executor_call_function"
# These options make torch.compile drop all guards.
NO_GUARDS = {"guard_filter_fn": lambda guards: [False] * len(guards)}
# The patches below change torch for the whole process, so two loads must not interleave them.
_PATCHING = threading.RLock()


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def request_amx() -> bool:
    """Asks the system to let this process use AMX's tiles, and tells whether it may."""
    return torch.cpu._init_amx()


def qualified_name(op: Any) -> str:
    """Returns "namespace::name" for an op, one of its overloads, or what `torch.library.custom_op` returns."""
    packet = getattr(op, "overloadpacket", op)
    name = getattr(op, "_qualname", None) or getattr(packet, "_qualified_op_name", None)
    if not isinstance(name, str):
        raise TypeError(f"op must be one of torch.ops, or made by torch.library.custom_op, not {op!r}")
    return name


@contextmanager
def size_one_is_dynamic() -> Iterator[None]:
    """Lets a dynamic size be 1.

    By default torch takes it to be at least 2, and a decode of one token would need its own graph.
    """
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def symbolic_kernels() -> AbstractContextManager[Any]:
    """Gives fake tensors the kernels that torch's own tracers use. Some of the others fix a dynamic size, or fail."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def out_of_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that a tracer sees without ops in place. `torch.func.functionalize` fails on dynamic sizes."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    return dispatch_functionalize(function, FunctionalTensorMode(pre_dispatch=True, export=True))


@contextmanager
def without_callers_modes() -> Iterator[None]:
    """Suspends the caller's inference mode, autocast and function modes, such as a default device.

    Tensors that are made here are used in the engine's thread, which has none of these.
    """
    with ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(torch.inference_mode(False))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def quiet_export() -> Iterator[None]:
    """Silences an export, which on failure prints its partial graph and logs tracebacks.

    Other threads keep their logs and their stderr.
    """
    from torch.export import _trace

    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    # A logger's filters do not see its children's records, and a handler's do.
    handlers = {logging.lastResort, *logging.root.handlers}
    for named_logger in logging.root.manager.loggerDict.copy().values():
        handlers.update(getattr(named_logger, "handlers", ()))  # a placeholder has none
    with _PATCHING, ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.enter_context(mock.patch.object(_trace, "print", lambda *args, **kwargs: None, create=True))
        for handler in filter(None, handlers):
            handler.addFilter(from_another_thread)
            stack.callback(handler.removeFilter, from_another_thread)
        yield


def fixes_a_dynamic_size(error: Exception) -> bool:
    """Returns whether `torch.export` failed because the model fixes a dynamic size. That error has no type."""
    return str(error).startswith("Constraints violated")


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def new_fake_mode(takes_real_tensors: bool = False) -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(specialize_zero_one=False), allow_non_fake_inputs=takes_real_tensors)


def new_size(fake_mode: Any, name: str, hint: int) -> torch.SymInt:
    """Returns a symbolic size of 1 or more. Inductor tunes its code for `hint`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    shape_env = fake_mode.shape_env
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    shape_env.constrain_symbol_range(symbol, 1, 2**40)
    return shape_env.create_symintnode(symbol, hint=hint, source=source)


def expression(size: Any) -> Any:
    """Returns a size as an int or a sympy expression. Comparing these, unlike comparing sizes, adds no guard."""
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_Integer else expr


def hint_of(size: Any) -> Any:
    """Returns the value that a symbolic size has in the example inputs."""
    return size.node.hint


def assume(condition: Any) -> None:
    torch._check(condition)


def assumptions(fake_mode: Any) -> list[tuple[Any, str]]:
    """Returns a trace's guards on its dynamic sizes, as sympy conditions, each with the source line that added it."""
    shape_env = fake_mode.shape_env
    guards = []
    for guard in shape_env.guards:
        source_line = guard.sloc.maybe_user_loc or guard.sloc.framework_loc
        guards.append((shape_env.replace(guard.expr), str(source_line)))
    return guards


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def write_counts(values: Sequence[Any]) -> list[int]:
    """Returns how often each tensor among the values has been changed in place."""
    return [value._version for value in values if isinstance(value, Tensor)]


def drop_mode_switches(graph: torch.fx.Graph) -> None:
    """Removes what a trace has recorded of `no_grad` and its kin. Raises TypeError for an autocast that is on."""
    from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

    for node in reversed(graph.nodes):
        if node.target is _enter_autocast and node.args[2]:
            raise TypeError("torch.autocast is not supported. Cast the tensors instead")
        if node.target in (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast):
            graph.erase_node(node)


def fake_mode_of(fake: Any) -> Any:
    return fake.fake_mode


def compile_backend(backend: str | Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(backend)


def mark_dynamic(tensor: Tensor, dims: Sequence[int]) -> None:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


@contextmanager
def only_marked_sizes_are_dynamic() -> Iterator[None]:
    """Stops Dynamo from guessing which sizes are dynamic.

    It remembers sizes by file name and line, which all FX graphs share, and would guess from other
    subgraphs.
    """
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False), size_one_is_dynamic():
        yield


def aot_compile(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Tensor],
    library: Path,
    c_functions: Mapping[OpOverload, str],
) -> None:
    """Compiles `graph`, whose placeholders hold the fake `inputs`, into a shared library."""
    from torch._inductor import aot_compile, config

    settings = {"aot_inductor.output_path": str(library), **AOT_OPTIONS}
    # This option is patched apart from the rest, which aot_compile deep-copies.
    declarations = {op: [declaration] for op, declaration in c_functions.items()}
    shims = config.patch({"aot_inductor.custom_ops_to_c_shims": declarations})
    with _PATCHING, shims, _objects_built_at_once(), size_one_is_dynamic(), torch.no_grad():
        aot_compile(graph, tuple(inputs), options=settings)
    # The proxy executor looks for its list of calls under the library's name.
    for proxy_calls in library.parent.glob("*.wrapper.json"):
        proxy_calls.rename(library.with_suffix(".json"))


@contextmanager
def _objects_built_at_once() -> Iterator[None]:
    """Has AOTInductor compile its wrapper and its kernels in parallel.

    Each takes seconds, and only the linker needs both.
    """
    from torch._inductor.cpp_builder import CppBuilder

    build = CppBuilder.build
    thread = threading.get_ident()
    object_builds = []

    def build_soon(builder: Any) -> None:
        if threading.get_ident() != thread:
            build(builder)
        elif builder.get_target_file_path().endswith((".wrapper.o", ".kernel.o")):
            object_builds.append(pool.submit(build, builder))
        else:
            for future in object_builds:
                future.result()
            build(builder)

    with ThreadPoolExecutor(2) as pool, mock.patch.object(CppBuilder, "build", build_soon):
        yield


@contextmanager
def _only_for_the_report() -> Iterator[None]:
    """Logs and drops an error, so that if torch has changed, the report loses a detail and the compile goes on."""
    try:
        yield
    except Exception as error:
        logger.debug("The report will lack Inductor's kernels: %r", error)


@contextmanager
def noting_fusions() -> Iterator[dict[str, set[str]]]:
    """Yields, for each kernel that Inductor generates meanwhile, the names of the nodes that it computes."""
    kernels: dict[str, set[str]] = {}

    def note(node_schedule: Any, kernel_name: str | None = None) -> None:
        from torch._inductor.utils import aggregate_origins

        origins = aggregate_origins(list(node_schedule))
        node_names = kernels.setdefault(kernel_name or "", set())
        for node in origins:
            if sources := node.meta.get("from_node"):
                node_names.add(sources[0].name)

    def noting(original: Any) -> Any:
        def codegen_comment(self: Any, *args: Any, **kwargs: Any) -> Any:
            with _only_for_the_report():
                note(*args, **kwargs)
            return original(self, *args, **kwargs)

        return codegen_comment

    with _PATCHING, ExitStack() as stack:
        with _only_for_the_report():
            from torch._inductor.codegen.cpp import CppScheduling
            from torch._inductor.codegen.triton import TritonScheduling

            for scheduling in (CppScheduling, TritonScheduling):
                patched = noting(scheduling.codegen_comment)
                stack.enter_context(mock.patch.object(scheduling, "codegen_comment", patched))
        yield kernels


@contextmanager
def noting_modules() -> Iterator[list[str]]:
    """Yields the source of each module that Inductor generates meanwhile, or finds in its cache."""
    modules: list[str] = []

    def note(*args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], str):
            modules.append(args[0])

    with ExitStack() as stack:
        with _only_for_the_report():
            from torch._inductor.graph import GraphLowering

            stack.enter_context(mock.patch.object(GraphLowering, "save_output_code", staticmethod(note)))
        yield modules


class _Generated(BaseException):
    """This exception carries the generated source out past Inductor's handlers."""


def triton_source(graph: torch.fx.GraphModule, inputs: Sequence[Tensor], capability: int) -> str:
    """Returns the source of the module that Inductor would load for a GPU of this compute capability.

    It is generated for CPU tensors, since fake CUDA tensors need a GPU.
    """
    from torch._inductor import compile_fx, config, scheduler
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.utils._triton import triton_hash_with_backend
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    def stop(lowering: Any) -> None:
        raise _Generated(lowering.codegen()[0].value)

    # These are the figures of an H100, or else of an A100.
    chip = DeviceProperties(
        type="cuda",
        index=0,
        multi_processor_count=132 if capability >= 90 else 108,
        cc=capability,
        major=capability // 10,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        warp_size=32,
    )
    with _PATCHING, ExitStack() as stack:
        for patch in (
            config.patch(cpu_backend="triton", fx_graph_cache=False, compile_threads=1),
            torch._functorch.config.patch(enable_autograd_cache=False),
            mock.patch("torch.utils._triton.triton_backend", lambda: make_backend(GPUTarget("cuda", capability, 32))),
            mock.patch.object(DeviceProperties, "create", lambda device: chip),
            mock.patch.object(scheduler, "has_triton", lambda: True),
            mock.patch.object(GraphLowering, "compile_to_module", stop),
            size_one_is_dynamic(),
            torch.no_grad(),
        ):
            stack.enter_context(patch)
        stack.callback(triton_hash_with_backend.cache_clear)
        try:
            compile_fx.compile_fx(graph, list(inputs))
        except _Generated as generated:
            return generated.args[0]
    return ""


def libomp_folders(compiler: str) -> tuple[list[str], list[str]]:
    """Returns the include folders and the library folders in which Inductor looks for libomp on macOS.

    It tries OMP_PREFIX, then conda's llvm-openmp, and then Homebrew's libomp.
    """
    from torch._inductor.cpp_builder import _get_openmp_args

    _, _, include_folders, library_folders, _, _ = _get_openmp_args(compiler)
    return include_folders, library_folders


def aot_load(library: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run


def copy_each(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source to its destination. On a GPU, that is one launch."""
    torch._foreach_copy_(destinations, sources)


def leaves_of(nested: Any) -> list[Any]:
    """Returns a string that shows how tuples, lists and dicts are nested, followed by the values that they hold."""
    leaves, structure = _pytree.tree_flatten(nested)
    return [str(structure), *leaves]


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs the body of a composite op.

    A tracer's function mode would record the op itself, even where it is asked to decompose.
    """
    with torch._C.DisableTorchFunction():
        return op.decompose(*args, **kwargs)
