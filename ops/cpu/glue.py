"""Writes the C++ that exposes each kernel in csrc/, from the op's schema.

A kernel is reached in two ways: through torch's dispatcher, and as a plain C function that AOTInductor's code calls
directly. The second skips the boxing of arguments, which would cost a fifth of a small model's decode step.
"""

from typing import NamedTuple

from compile_engine.ops.registry import KERNEL_OPS, NAMESPACE
from compile_engine.ops.torch_private import OpOverload, schema_of


class _Argument(NamedTuple):
    in_kernel: str
    in_c: str
    from_c: str
    in_dispatcher: str
    from_dispatcher: str


_ARGUMENTS = {
    "Tensor": _Argument("ce::Tensor", "AtenTensorHandle", "{0}", "Stable", "{0}.get()"),
    "Optional[Tensor]": _Argument(
        "ce::Tensor", "AtenTensorHandle*", "{0} ? *{0} : nullptr", "std::optional<Stable>", "{0} ? {0}->get() : nullptr"
    ),
    "int": _Argument("int64_t", "int64_t", "{0}", "int64_t", "{0}"),
    "float": _Argument("double", "double", "{0}", "double", "{0}"),
}

_HEADER = """
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include <cstdio>
#include "decode_loop.h"
#include "tensor.h"
#include "timer.h"
using Stable = torch::stable::Tensor;
extern "C" { const char* compile_engine_instruction_set = ce::kInstructionSet; }
extern "C" void compile_engine_time_into(double* totals) { ce::Timer::totals = totals; }
"""

_KERNEL = """
namespace ce {{ {kernel_result} {name}({kernel_parameters}); }}
extern "C" {c_declaration} {{
  ce::Timer timer({number});
  try {{
    {c_assignment}ce::{name}({c_arguments});
    return AOTI_TORCH_SUCCESS;
  }} catch (const std::exception& error) {{
    std::fprintf(stderr, "{name}: %s\\n", error.what());
    return AOTI_TORCH_FAILURE;
  }}
}}
static {result} dispatched_{name}({parameters}) {{
  ce::Timer timer({number});
  return ({result}) ce::{name}({arguments});
}}
STABLE_TORCH_LIBRARY_IMPL({namespace}, CPU, m) {{ m.impl("{name}", TORCH_BOX(&dispatched_{name})); }}
"""


def _arguments(op: OpOverload) -> list[tuple[str, _Argument]]:
    return [(argument.name, _ARGUMENTS[str(argument.type)]) for argument in schema_of(op).arguments]


def op_name(op: OpOverload) -> str:
    return op.name().removeprefix(f"{NAMESPACE}::")


def c_declaration(op: OpOverload) -> str:
    """The function that AOTInductor calls for `op`. It prescribes the name."""
    parameters = [f"{kind.in_c} {name}" for name, kind in _arguments(op)]
    return f"AOTITorchError aoti_torch_cpu_{op_name(op)}({', '.join(parameters)}, AtenTensorHandle* result)"


def glue_source() -> str:
    parts = [_HEADER]
    for number, op in enumerate(KERNEL_OPS):
        arguments = _arguments(op)
        returns = bool(schema_of(op).returns)
        parts.append(
            _KERNEL.format(
                name=op_name(op),
                number=number,
                namespace=NAMESPACE,
                kernel_result="AtenTensorHandle" if returns else "void",
                kernel_parameters=", ".join(kind.in_kernel for _, kind in arguments),
                c_declaration=c_declaration(op),
                c_assignment="*result = " if returns else "",
                c_arguments=", ".join(kind.from_c.format(name) for name, kind in arguments),
                result="Stable" if returns else "void",
                parameters=", ".join(f"{kind.in_dispatcher} {name}" for name, kind in arguments),
                arguments=", ".join(kind.from_dispatcher.format(name) for name, kind in arguments),
            )
        )
    return "".join(parts)
