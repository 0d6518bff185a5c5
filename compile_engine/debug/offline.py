"""This module has Inductor generate a GPU's Triton kernels on a machine that has none.

It reads no weights.
"""

import importlib.util
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import fused_values, has_work_to_fuse, with_fake_inputs
from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.compile_info import GeneratedCode
from compile_engine.config import EngineConfig
from compile_engine.debug.dump import dump_report, dumping_on_failure
from compile_engine.debug.report import Report
from compile_engine.errors import RequestError
from compile_engine.hf.source import open_structure
from compile_engine.metadata.model_spec import Subgraph
from compile_engine.ops import torch_private
from compile_engine.startup.device_policy import compile_target

MODULE = "triton.py"  # the ending of the file that has a subgraph's generated code
_TARGET = re.compile(r"cuda:([89]\d|1\d\d)")
_KERNEL_FUNCTION = re.compile(r"^@triton\.jit\ndef triton_.*?(?=^''')", re.MULTILINE | re.DOTALL)


def explain_for(model: str, target: str, options: Mapping[str, Any]) -> Report:
    """Returns the report for a GPU such as "cuda:90", and writes a dump if the options ask for one."""
    config = EngineConfig.parse(options)
    match = _TARGET.fullmatch(target)
    if not match:
        raise RequestError(f"--target is cuda: and a compute capability from 80 up, such as cuda:90, not {target!r}.")
    capability = int(match[1])
    if importlib.util.find_spec("triton") is None:
        raise RequestError("--target needs Triton: pip install triton")

    source = open_structure(model, config.model.revision, config.model.trust_remote_code)
    gpu_target = compile_target(torch.device("cuda", 0), source, config.device, config.parallel)
    bundle = ModelBundle(source, gpu_target, config.passes, wants_images=config.images.max_images > 0)
    with dumping_on_failure(config.compile.dump_dir):
        info = build_spec(bundle, Cache())
    info = info._replace(
        compiler=f"Inductor for {target}; nothing was run",
        generated=[_generate(subgraph, capability) for subgraph in info.spec.subgraphs],
    )
    report = Report(source.name, info)
    if config.compile.dump_dir:
        dump_report(report, config.compile.dump_dir)
    return report


def _generate(subgraph: Subgraph, capability: int) -> GeneratedCode:
    if not has_work_to_fuse(subgraph):
        return GeneratedCode()
    with warnings.catch_warnings(action="ignore"), torch_private.noting_fusions() as fusions:
        graph, inputs = with_fake_inputs(subgraph, "cpu")
        code = torch_private.triton_source(graph, inputs, capability)
    return GeneratedCode(code={MODULE: code}, kernels=fused_values(fusions, subgraph))


def kernel_sources(report: Report) -> list[str]:
    """Returns each kernel's function, without the launch settings around it."""
    sources = []
    for generated in report.compile_info.generated:
        sources += _KERNEL_FUNCTION.findall(generated.code.get(MODULE, ""))
    return sources
