"""The time per op on a GPU comes from torch's profiler, which also sees the kernels that a CUDA graph replays."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

OTHER_KERNELS = "fused kernels and other ops"
# Each op has patterns for the names of its kernels. It is called as often as those of its first pattern are launched.
_OPS = {
    "write_kv": ("write_kv_kernel",),
    "prefill_attention": ("prefill_kernel",),
    "decode_attention": ("split_kernel", "plan_kernel|merge_kernel"),
    "causal_conv": ("conv_state_kernel", "conv_kernel"),
    "state_scan": ("scan_kernel", "chunked_scan_kernel"),
    "recurrent tapes": ("record_kernel",),
    "add_lora": ("expand_kernel", "shrink_kernel"),
    "expert_linear": ("experts_kernel",),
    "int8_linear": ("int8_kernel",),
    "quantized_linear": ("quantized_kernel",),
    "quantized_embedding": ("embedding_kernel",),
    "split-K sums": ("sum_splits_kernel",),
    "sample_tokens": ("sample_kernel",),
    "collectives": ("nccl.*",),
    "linear": ("(?!triton_).*(gemm|gemv|nvjet|cutlass).*", ".*splitKreduce.*"),  # cuBLAS
}


def by_op(kernels: Iterable[tuple[str, float, int]]) -> dict[str, tuple[float, int]]:
    """Returns each op's seconds and calls, from each kernel's name, seconds and launches."""
    totals: dict[str, tuple[float, int]] = {}
    for name, seconds, launches in kernels:
        op, counts_as_call = _op_of(name)
        total_seconds, total_calls = totals.get(op, (0.0, 0))
        totals[op] = (total_seconds + seconds, total_calls + (launches if counts_as_call else 0))
    return totals


def _op_of(kernel: str) -> tuple[str, bool]:
    for op, patterns in _OPS.items():
        for pattern in patterns:
            if re.fullmatch(pattern, kernel):
                return op, pattern == patterns[0]
    return OTHER_KERNELS, False


class KernelTimer:
    """A timer starts as it is made. It has a thread, since the profiler must stop in the one that started it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._thread.submit(self._profile.start).result()

    def stop(self) -> dict[str, tuple[float, int]]:
        with self._thread:
            self._thread.submit(self._profile.stop).result()
        kernels = [event for event in self._profile.key_averages() if event.device_type == DeviceType.CUDA]
        return by_op((event.key, event.device_time_total / 1e6, event.count) for event in kernels)
