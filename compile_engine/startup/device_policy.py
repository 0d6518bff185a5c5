"""What differs between a CPU and a GPU when a model is loaded."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from compile_engine.config import CompileConfig, DeviceConfig, EngineConfig, ParallelConfig
from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import CompileTarget, Quantized, Task
from compile_engine.metadata.micro_batches import MIN_TOKENS
from compile_engine.runner.cuda_graphs import Capture, CudaCapture

if TYPE_CHECKING:
    from compile_engine.hf.source import ModelSource

# Longer steps are no faster on a CPU, and keep the decoding requests waiting.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
# Up to about so many tokens, a step waits for the weights and not for the arithmetic. Drafts use what is left of them.
_MEMORY_BOUND_TOKENS = {"cpu": 12, "cuda": 64}
# Older chips have no bfloat16, and too little shared memory for the kernels' tiles.
_OLDEST_GPU = (8, 0)


class StepLimits(NamedTuple):
    """The options that depend on the device, resolved."""

    tokens: int
    sequences: int
    draft_tokens: int  # speculative decoding fills a step up to so many


def choose_device(name: str, parallel: ParallelConfig) -> torch.device:
    if parallel.executor == "ray" and name == "cuda":  # the cluster's GPUs need not be in this machine
        return torch.device("cuda", 0)
    has_triton = importlib.util.find_spec("triton") is not None
    if name == "cpu" or (name == "auto" and not (torch.cuda.is_available() and has_triton)):
        return torch.device("cpu")
    kind, colon, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or (colon and not number.isdecimal())):
        raise RequestError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if int(number or 0) >= torch.cuda.device_count():
        built = "" if torch.backends.cuda.is_built() else " This torch was built for CPUs only."
        raise RequestError(f"device={name!r} is not there: torch sees {torch.cuda.device_count()} GPUs.{built}")
    if not has_triton:
        raise RequestError(f"device={name!r} needs Triton: pip install triton")
    device = torch.device("cuda", int(number) if number else torch.cuda.current_device())
    if torch.cuda.get_device_capability(device) >= _OLDEST_GPU:
        return device
    reason = f"{torch.cuda.get_device_name(device)} is too old: a GPU needs compute capability 8.0 or more."
    if name != "auto":
        raise RequestError(reason)
    warnings.warn(f"{reason} The model runs on the CPU.", stacklevel=2)
    return torch.device("cpu")


def compile_target(
    device: torch.device, source: "ModelSource", options: DeviceConfig, parallel: ParallelConfig
) -> CompileTarget:
    def chosen(name: str, default: torch.dtype) -> torch.dtype:
        return default if name == "auto" else torch.float8_e4m3fn if name == "fp8" else getattr(torch, name)

    on_cpu = device.type == "cpu"
    asked = options.matmul_dtype
    if on_cpu and options.kv_cache_dtype == "fp8":
        raise RequestError("kv_cache_dtype='fp8' needs a GPU. On a CPU, 'int8' takes as little memory.")
    int8_matmuls = _int8_matmuls(on_cpu, source, options)
    # What is left of a quantized checkpoint for these to apply to is small, and has several dtypes.
    weights = chosen(options.dtype, torch.float32 if source.quantized and on_cpu else source.weight_dtype)
    if asked == "bfloat16" or (asked == "float32" and not on_cpu):
        weights = getattr(torch, asked)
    compute = torch.float32 if on_cpu else weights
    matmuls = torch.bfloat16 if asked == "bfloat16" else compute
    per_channel = options.quantization == "int8" and not int8_matmuls
    return CompileTarget(
        str(device),
        compute,
        weights,
        chosen(options.kv_cache_dtype, torch.float16 if int8_matmuls else matmuls),
        triton=not on_cpu,
        ranks=parallel.ranks,
        splits_experts=parallel.attention_data_parallel_size > 1,
        int8=per_channel,
        bf16_matmuls=matmuls != compute,
        quantized=Quantized.AS_STORED
        if source.quantized
        else None
        if per_channel or not options.quantization
        else Quantized(options.quantization),
        int8_matmuls=int8_matmuls,
    )


def _int8_matmuls(on_cpu: bool, source: "ModelSource", options: DeviceConfig) -> bool:
    asked = options.matmul_dtype
    if source.quantized and options.quantization:
        raise RequestError(f"{source.name} is quantized already, or has several dtypes: leave out quantization.")
    if source.quantized and on_cpu and asked == "bfloat16":
        raise RequestError("matmul_dtype='bfloat16' is not supported for a quantized checkpoint on a CPU.")
    has_integers = source.integer_levels or options.quantization is not None
    if asked == "int8" and not (on_cpu and has_integers):
        raise RequestError("matmul_dtype='int8' needs a CPU, and weights that are quantized to integer levels.")
    is_faster = on_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return asked == "int8" or (asked == "auto" and is_faster and has_integers and options.quantization != "int8")


def takes_twelve_bits(target: CompileTarget, config: EngineConfig) -> bool:
    """Only our kernels read a packed weight, but some compilers check its size, which the values now decide."""
    own = config.compile
    checks = own.debug or own.warmup_shapes or own.backend is not None or os.environ.get("AOTI_RUNTIME_CHECK_INPUTS")
    return config.device.compress_weights and not (target.triton or target.bf16_matmuls or checks)


def step_limits(target: CompileTarget, config: EngineConfig) -> StepLimits:
    kind = target.device_type
    given = config.scheduler.max_num_batched_tokens
    shapes = config.compile.warmup_shapes
    if shapes:
        tokens = min(given or shapes[-1], shapes[-1])
    else:
        tokens = given or max(_STEP_TOKENS[kind], 2 * MIN_TOKENS * (config.parallel.micro_batches > 1))
    drafts = _MEMORY_BOUND_TOKENS[kind] if config.scheduler.speculative else 0
    return StepLimits(tokens, min(config.scheduler.max_num_seqs, tokens), drafts)


def graph_capture(target: CompileTarget, task: Task, config: CompileConfig) -> Callable[[], Capture] | None:
    """How steps are captured, if they are."""
    own_compiler = config.compile and not config.debug and config.backend is None and not config.warmup_shapes
    applies = target.device_type == "cuda" and not target.splits_experts and task == Task.GENERATE
    return CudaCapture if own_compiler and applies else None


def schedules_ahead(target: CompileTarget, config: EngineConfig) -> bool:
    """A CPU's step takes the cores that scheduling would need."""
    asked = config.scheduler.async_scheduling
    applies = target.device_type == "cuda" and not config.scheduler.speculative and not target.splits_experts
    return applies if asked is None else asked
