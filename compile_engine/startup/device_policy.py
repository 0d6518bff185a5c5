"""This module holds the choices that differ between a CPU and a GPU when a model is loaded."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from compile_engine.config import CompileConfig, DeviceConfig, EngineConfig, ParallelConfig, SpeculationConfig
from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import CompileTarget, Quantized, Task
from compile_engine.metadata.micro_batches import MIN_TOKENS
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.runner.cuda_graphs import Capture, CudaCapture

if TYPE_CHECKING:
    from compile_engine.hf.source import ModelSource

# Longer steps are no faster on a CPU, and keep the decoding requests waiting.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
# Past this many tokens, arithmetic takes all of a step's time, so no draft can pay for its row.
_MAX_DRAFTED_STEP_TOKENS = {"cpu": 12, "cuda": 64}
# Each token of a recurrent layer's tape adds about a twentieth to its state.
_TAPE_TOKENS = 4
# Older chips have no bfloat16, and too little shared memory for the kernels' tiles.
_OLDEST_GPU = (8, 0)


class StepLimits(NamedTuple):
    """The step limits are the most that one step may hold."""

    tokens: int
    sequences: int
    draft_tokens: int  # speculative decoding fills a step up to this many tokens


def choose_device(name: str, parallel: ParallelConfig) -> torch.device:
    """Resolves the option `device`."""
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and parallel.executor == "ray":  # the cluster's GPUs need not be in this machine
        return torch.device("cuda", 0)
    if name == "auto" and not (torch.cuda.is_available() and _has_triton()):
        return torch.device("cpu")

    device = _gpu_named(name)
    if torch.cuda.get_device_capability(device) >= _OLDEST_GPU:
        return device
    reason = f"{torch.cuda.get_device_name(device)} is too old: a GPU needs compute capability 8.0 or more."
    if name != "auto":
        raise RequestError(reason)
    warnings.warn(f"{reason} The model runs on the CPU.", stacklevel=2)
    return torch.device("cpu")


def _gpu_named(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    is_gpu_name = kind == "cuda" and (not colon or index.isdecimal())
    if name != "auto" and not is_gpu_name:
        raise RequestError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if int(index or 0) >= torch.cuda.device_count():
        message = f"device={name!r} is not there: torch sees {torch.cuda.device_count()} GPUs."
        if not torch.backends.cuda.is_built():
            message += " This torch was built for CPUs only."
        raise RequestError(message)
    if not _has_triton():
        raise RequestError(f"device={name!r} needs Triton: pip install triton")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def compile_target(
    device: torch.device, source: "ModelSource", options: DeviceConfig, parallel: ParallelConfig
) -> CompileTarget:
    """Resolves the dtypes and the quantization for a model on a device."""
    on_cpu = device.type == "cpu"
    if on_cpu and options.kv_cache_dtype == "fp8":
        raise RequestError("kv_cache_dtype='fp8' needs a GPU. On a CPU, 'int8' takes as little memory.")
    int8_matmuls = _uses_int8_matmuls(on_cpu, source, options)
    weight_dtype = _weight_dtype(on_cpu, source, options)
    compute_dtype = torch.float32 if on_cpu else weight_dtype
    matmul_dtype = torch.bfloat16 if options.matmul_dtype == "bfloat16" else compute_dtype
    default_kv_dtype = torch.float16 if int8_matmuls else matmul_dtype

    per_channel_int8 = options.quantization == "int8" and not int8_matmuls
    quantized = None
    if source.quantized:
        quantized = Quantized.AS_STORED
    elif options.quantization and not per_channel_int8:
        quantized = Quantized(options.quantization)

    return CompileTarget(
        device=str(device),
        compute_dtype=compute_dtype,
        weight_dtype=weight_dtype,
        kv_dtype=_dtype_named(options.kv_cache_dtype, default_kv_dtype),
        triton=not on_cpu,
        ranks=parallel.ranks,
        splits_experts=parallel.attention_data_parallel_size > 1,
        int8=per_channel_int8,
        bf16_matmuls=matmul_dtype != compute_dtype,
        quantized=quantized,
        int8_matmuls=int8_matmuls,
    )


def _dtype_named(name: str, default: torch.dtype) -> torch.dtype:
    if name == "auto":
        return default
    if name == "fp8":
        return torch.float8_e4m3fn
    return getattr(torch, name)


def _weight_dtype(on_cpu: bool, source: "ModelSource", options: DeviceConfig) -> torch.dtype:
    if options.matmul_dtype == "bfloat16":
        return torch.bfloat16
    if options.matmul_dtype == "float32" and not on_cpu:  # a GPU multiplies in the weights' dtype
        return torch.float32
    if source.quantized and on_cpu:
        # The tensors that such a checkpoint leaves unquantized are small, and have several dtypes.
        return _dtype_named(options.dtype, torch.float32)
    return _dtype_named(options.dtype, source.weight_dtype)


def _uses_int8_matmuls(on_cpu: bool, source: "ModelSource", options: DeviceConfig) -> bool:
    if source.quantized and options.quantization:
        raise RequestError(f"{source.name} is quantized already, or has several dtypes: leave out quantization.")
    if source.quantized and on_cpu and options.matmul_dtype == "bfloat16":
        raise RequestError("matmul_dtype='bfloat16' is not supported for a quantized checkpoint on a CPU.")
    is_possible = on_cpu and (source.integer_levels or options.quantization is not None)
    if options.matmul_dtype == "int8":
        if not is_possible:
            raise RequestError("matmul_dtype='int8' needs a CPU, and weights that are quantized to integer levels.")
        return True
    if options.matmul_dtype != "auto" or options.quantization == "int8":
        return False
    return is_possible and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")  # where they are faster


def takes_twelve_bits(target: CompileTarget, config: EngineConfig) -> bool:
    """Tells whether bfloat16 matrices are held in 12 bits (see ops/twelve_bit.py)."""
    if not config.device.compress_weights or target.triton or target.bf16_matmuls:
        return False
    # Only our kernels read a packed weight, but some compilers check its size, which in 12 bits
    # depends on its values.
    options = config.compile
    if options.debug or options.warmup_shapes or options.backend is not None:
        return False
    return not os.environ.get("AOTI_RUNTIME_CHECK_INPUTS")


def step_limits(device_type: str, config: EngineConfig) -> StepLimits:
    tokens = _step_tokens(device_type, config)
    may_draft = config.speculation_on(device_type).is_on
    return StepLimits(
        tokens=tokens,
        sequences=min(config.scheduler.max_num_seqs, tokens),
        draft_tokens=min(_MAX_DRAFTED_STEP_TOKENS[device_type], tokens) if may_draft else 0,
    )


def _step_tokens(device_type: str, config: EngineConfig) -> int:
    asked = config.scheduler.max_num_batched_tokens
    if shapes := config.compile.warmup_shapes:
        return min(asked or shapes[-1], shapes[-1])
    if asked:
        return asked
    if config.parallel.micro_batches > 1:  # a step must be long enough to be split
        return max(_STEP_TOKENS[device_type], 2 * MIN_TOKENS)
    return _STEP_TOKENS[device_type]


def tape_tokens(speculation: SpeculationConfig) -> int:
    """Returns how many draft tokens recurrent layers can take back. So few cannot cross two blocks' ends."""
    if not speculation.is_on:
        return 0
    return min(speculation.num_speculative_tokens or _TAPE_TOKENS, BLOCK_SIZE - 1)


def graph_capture(target: CompileTarget, task: Task, options: CompileConfig) -> Callable[[], Capture] | None:
    """Returns what captures steps as CUDA graphs, or None if steps are not captured."""
    if not options.compile or options.debug or options.backend is not None or options.warmup_shapes:
        return None
    if target.device_type != "cuda" or target.splits_experts or task != Task.GENERATE:
        return None
    return CudaCapture


def schedules_ahead(device_type: str, config: EngineConfig) -> bool:
    """Resolves the option `async_scheduling`."""
    if config.scheduler.async_scheduling is not None:
        return config.scheduler.async_scheduling
    if device_type != "cuda":  # a CPU's step takes the cores that scheduling would need
        return False
    return config.parallel.attention_data_parallel_size == 1
