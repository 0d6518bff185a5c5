"""This module writes the C++ that exposes each kernel in csrc/, from the op's schema.

A kernel is reached in two ways: through torch's dispatcher, and as a plain C function that
AOTInductor's code calls directly. The second skips the boxing of arguments, which would cost a
fifth of a small model's decode step.
"""

from typing import NamedTuple

import torch

from compile_engine.ops.cpu.parts import SOURCE_OF_OP, STORED_TYPES, Source
from compile_engine.ops.registry import KERNEL_OPS, NAMESPACE
from compile_engine.ops.torch_private import OpOverload, schema_of


class _ArgumentType(NamedTuple):
    """An _ArgumentType spells one type of a schema in C++. A conversion is a template for the argument's name."""

    kernel_type: str
    c_type: str
    from_c: str
    dispatcher_type: str
    from_dispatcher: str


def _scalar_type(name: str) -> _ArgumentType:
    return _ArgumentType(kernel_type=name, c_type=name, from_c="{0}", dispatcher_type=name, from_dispatcher="{0}")


_ARGUMENT_TYPES = {
    "Tensor": _ArgumentType(
        kernel_type="ce::Tensor",
        c_type="AtenTensorHandle",
        from_c="{0}",
        dispatcher_type="Stable",
        from_dispatcher="{0}.get()",
    ),
    "Optional[Tensor]": _ArgumentType(
        kernel_type="ce::Tensor",
        c_type="AtenTensorHandle*",
        from_c="{0} ? *{0} : nullptr",
        dispatcher_type="std::optional<Stable>",
        from_dispatcher="{0} ? {0}->get() : nullptr",
    ),
    "int": _scalar_type("int64_t"),
    "float": _scalar_type("double"),
}

_HEADER = """
#include <omp.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include <cstdio>
#include "chain.h"
#include "parts.h"
#include "tensor.h"
#include "timer.h"
using Stable = torch::stable::Tensor;
extern "C" { const char* compile_engine_instruction_set = ce::kInstructionSet; }
extern "C" void compile_engine_time_into(double* totals) { ce::Timer::totals = totals; }
extern "C" void compile_engine_limit_threads(int count) { omp_set_num_threads(count); }
extern "C" void compile_engine_find_kernels_with(decltype(ce::find_kernel) find) { ce::find_kernel = find; }
"""

_KERNEL = """
namespace ce {{ {kernel_result} {name}({kernel_parameters}); }}
extern "C" {c_declaration} {{
  ce::Timer timer({number});
  try {{
    {c_guard}{c_assignment}{c_kernel}({c_arguments});
    return AOTI_TORCH_SUCCESS;
  }} catch (const std::exception& error) {{
    std::fprintf(stderr, "{name}: %s\\n", error.what());
    return AOTI_TORCH_FAILURE;
  }}
}}
static {result} dispatched_{name}({parameters}) {{
  ce::Timer timer({number});
  {guard}return ({result}) {kernel}({arguments});
}}
STABLE_TORCH_LIBRARY_IMPL({namespace}, CPU, m) {{ m.impl("{name}", TORCH_BOX(&dispatched_{name})); }}
"""


def op_name(op: OpOverload) -> str:
    return op.name().removeprefix(f"{NAMESPACE}::")


def c_declaration(op: OpOverload) -> str:
    """Returns the declaration of the function that AOTInductor calls for `op`. AOTInductor prescribes its name."""
    parameters = ", ".join(f"{kind.c_type} {name}" for name, kind in _arguments(op))
    return f"AOTITorchError aoti_torch_cpu_{op_name(op)}({parameters}, AtenTensorHandle* result)"


def glue_source() -> str:
    kernels = [_kernel_glue(op, number) for number, op in enumerate(KERNEL_OPS)]
    return _HEADER + "".join(kernels)


def exported_name(name: str) -> str:
    """Names the variable in which a part's library has the address of an op's kernel."""
    return f"compile_engine_kernel_{name}"


def part_source(source: Source, dtype: torch.dtype | None) -> str:
    """Returns the C++ of a part other than the core."""
    lines = []
    if dtype:
        lines.append(f"#define CE_STORED_TYPE {STORED_TYPES[dtype]}")
    lines.append(f'#include "{source.file}"')
    for name in source.ops:
        lines.append(f'extern "C" {{ void* {exported_name(name)} = reinterpret_cast<void*>(&ce::{name}); }}')
    return "\n".join(lines)


def _kernel_expression(name: str, number: int, to_handle: str) -> str:
    """Returns the C++ for an op's kernel. `to_handle` is a template that makes a handle of a tensor argument."""
    source = SOURCE_OF_OP.get(name)
    if source is None:
        return f"ce::{name}"
    stored_type = ""
    if source.typed_by:
        stored_type = f"ce::stored_type({to_handle.format(source.typed_by)})"
    return f"ce::kernel_in_part<decltype(ce::{name}), {number}>({stored_type})"


def _guard(name: str, to_handle: str) -> str:
    """Returns the condition under which an op calls its kernel at all, if it has one."""
    source = SOURCE_OF_OP.get(name)
    if source and source.needs_adapters:
        return f"if (ce::has_adapters({to_handle.format('counts')})) "
    return ""


def _kernel_glue(op: OpOverload, number: int) -> str:
    arguments = _arguments(op)
    returns_tensor = bool(schema_of(op).returns)
    tensor = _ARGUMENT_TYPES["Tensor"]
    return _KERNEL.format(
        c_guard=_guard(op_name(op), tensor.from_c),
        guard=_guard(op_name(op), tensor.from_dispatcher),
        c_kernel=_kernel_expression(op_name(op), number, tensor.from_c),
        kernel=_kernel_expression(op_name(op), number, tensor.from_dispatcher),
        name=op_name(op),
        number=number,
        namespace=NAMESPACE,
        kernel_result="AtenTensorHandle" if returns_tensor else "void",
        kernel_parameters=", ".join(kind.kernel_type for _, kind in arguments),
        c_declaration=c_declaration(op),
        c_assignment="*result = " if returns_tensor else "",
        c_arguments=", ".join(kind.from_c.format(name) for name, kind in arguments),
        result="Stable" if returns_tensor else "void",
        parameters=", ".join(f"{kind.dispatcher_type} {name}" for name, kind in arguments),
        arguments=", ".join(kind.from_dispatcher.format(name) for name, kind in arguments),
    )


def _arguments(op: OpOverload) -> list[tuple[str, _ArgumentType]]:
    return [(argument.name, _ARGUMENT_TYPES[str(argument.type)]) for argument in schema_of(op).arguments]
