"""The Triton kernels that Inductor generates for a GPU, on a machine that has none. No weights are read."""

import importlib.util
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import by_value, has_work_to_fuse, with_fake_inputs
from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.compile_info import GeneratedCode
from compile_engine.config import EngineConfig
from compile_engine.debug.dump import dump_report, dumping_on_failure
from compile_engine.debug.report import Report
from compile_engine.errors import RequestError
from compile_engine.hf.source import open_structure
from compile_engine.metadata.program_spec import Subgraph
from compile_engine.ops import torch_private
from compile_engine.startup.device_policy import compile_target

MODULE = "triton.py"


def explain_for(model: str, target: str, options: Mapping[str, Any]) -> Report:
    config = EngineConfig.parse(options)
    if not (match := re.fullmatch(r"cuda:([89]\d|1\d\d)", target)):
        raise RequestError(f"--target is cuda: and a compute capability from 80 up, such as cuda:90, not {target!r}.")
    if importlib.util.find_spec("triton") is None:
        raise RequestError("--target needs Triton: pip install triton")
    source = open_structure(model, config.model.revision, config.model.trust_remote_code)
    device = torch.device("cuda", 0)
    target_device = compile_target(device, source, config.device, config.parallel)
    with dumping_on_failure(config.compile.dump_dir):
        info = build_spec(ModelBundle(source, target_device, config.passes, config.images.max_images > 0), Cache())
    generated = [_generate(subgraph, int(match[1])) for subgraph in info.spec.subgraphs]
    report = Report(source.name, info._replace(compiler=f"Inductor for {target}; nothing was run", generated=generated))
    if config.compile.dump_dir:
        dump_report(report, config.compile.dump_dir)
    return report


def _generate(subgraph: Subgraph, capability: int) -> GeneratedCode:
    if not has_work_to_fuse(subgraph):
        return GeneratedCode()
    with warnings.catch_warnings(action="ignore"), torch_private.noting_fusions() as fusions:
        code = torch_private.triton_source(*with_fake_inputs(subgraph, "cpu"), capability)
    return GeneratedCode({MODULE: code}, by_value(fusions, subgraph))


def kernel_sources(report: Report) -> list[str]:
    """Each kernel's function, without the launch settings around it."""
    modules = (generated.code.get(MODULE, "") for generated in report.compile_info.generated)
    kernel = re.compile(r"^@triton\.jit\ndef triton_.*?(?=^''')", re.M | re.S)
    return [source for code in modules for source in kernel.findall(code)]
