"""This module registers an op from its schema, its reference and its fake."""

from collections.abc import Callable
from typing import Any

import torch

from compile_engine.ops.torch_private import OpOverload

NAMESPACE = "compile_engine"
_library = torch.library.Library(NAMESPACE, "DEF")

# The ops that have a C++ kernel of the same name in csrc/.
KERNEL_OPS: list[OpOverload] = []


def define(schema: str, reference: Callable[..., Any], fake: Callable[..., Any], kernel: bool = True) -> OpOverload:
    """Defines an op that compilers treat as opaque. `kernel` says whether csrc/ has a kernel for it.

    A kernel, once loaded, takes the reference's place on its device.
    """
    name = _library.define(schema)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    op = getattr(torch.ops.compile_engine, name).default
    if kernel:
        KERNEL_OPS.append(op)
    return op


def implement(op: OpOverload, kernel: Callable[..., Any], dispatch_key: str) -> None:
    """Registers a kernel that is launched from Python, unless the op has one for that device already."""
    if not op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, dispatch_key)):
        _library.impl(op, kernel, dispatch_key)


def define_composite(schema: str, reference: Callable[..., Any]) -> OpOverload:
    """Defines an op that is one node in our graphs and decomposes for Inductor, which fuses it with its neighbors."""
    name = _library.define(schema)
    _library.impl(name, reference, "CompositeImplicitAutograd")
    return getattr(torch.ops.compile_engine, name).default
