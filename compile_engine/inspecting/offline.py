"""The Triton kernels that Inductor generates for a GPU, on a machine that has none. No weights are read."""

import importlib.util
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from compile_engine.compiling.block import Block
from compile_engine.compiling.blueprint import Blueprint, Generated
from compile_engine.compiling.build import Parts, rewritten
from compile_engine.compiling.cache import Cache
from compile_engine.compiling.compilers import by_value, has_work_to_fuse, with_fake_inputs
from compile_engine.devices import target_for
from compile_engine.errors import RequestError
from compile_engine.inspecting.dump import dump_report
from compile_engine.inspecting.report import Report
from compile_engine.models.rotary import find_rotary_sites
from compile_engine.models.source import open_structure
from compile_engine.ops import torch_private
from compile_engine.options import Options

MODULE = "triton.py"


def explain_for(model: str, target: str, options: Mapping[str, Any]) -> Report:
    settings = Options.parse(options)
    if not (match := re.fullmatch(r"cuda:([89]\d|1\d\d)", target)):
        raise RequestError(f"--target is cuda: and a compute capability from 80 up, such as cuda:90, not {target!r}.")
    if importlib.util.find_spec("triton") is None:
        raise RequestError("--target needs Triton: pip install triton")
    source = open_structure(model, settings.revision, settings.trust_remote_code)
    device = torch.device("cuda", 0)
    parts = Parts(
        source, find_rotary_sites(source.skeleton), target_for(device, source.weight_dtype, settings), settings
    )
    graph = rewritten(parts, Cache())
    generated = [_generate(block, int(match[1])) for block in graph.layout.blocks]
    report = Report(source.name, Blueprint(*graph, f"Inductor for {target}; nothing was run", generated))
    if settings.dump_dir:
        dump_report(report, settings.dump_dir)
    return report


def _generate(block: Block, capability: int) -> Generated:
    if not has_work_to_fuse(block):
        return Generated()
    with warnings.catch_warnings(action="ignore"), torch_private.noting_fusions() as fusions:
        code = torch_private.triton_source(*with_fake_inputs(block, "cpu"), capability)
    return Generated({MODULE: code}, by_value(fusions, block))


def kernel_sources(report: Report) -> list[str]:
    """Each kernel's function, without the launch settings around it."""
    modules = (each.code.get(MODULE, "") for each in report.blueprint.generated)
    return [
        found for code in modules for found in re.findall(r"^@triton\.jit\ndef triton_.*?(?=^''')", code, re.M | re.S)
    ]
