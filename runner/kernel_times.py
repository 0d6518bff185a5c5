"""Time per op on a GPU, from torch's profiler, which also sees the kernels that a CUDA graph replays."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

OTHER_KERNELS = "fused kernels and other ops"
# Each op's kernels, by their names. An op is called as often as the first kind.
_OPS = {
    "write_kv": ("write_kv_kernel",),
    "prefill_attention": ("prefill_kernel",),
    "decode_attention": ("split_kernel", "plan_kernel|merge_kernel"),
    "causal_conv": ("conv_state_kernel", "conv_kernel"),
    "state_scan": ("scan_kernel", "chunked_scan_kernel"),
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
    """From each kernel's name, seconds and launches to each op's seconds and calls."""
    totals: dict[str, tuple[float, int]] = {}
    for name, seconds, launches in kernels:
        kinds = (
            (op, number) for op, own in _OPS.items() for number, kind in enumerate(own) if re.fullmatch(kind, name)
        )
        op, number = next(kinds, (OTHER_KERNELS, 1))
        before = totals.get(op, (0.0, 0))
        totals[op] = (before[0] + seconds, before[1] + launches * (number == 0))
    return totals


class KernelTimer:
    """It starts as it is made. The profiler must stop in the thread that started it, which Ray does not promise."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._thread.submit(self._profile.start).result()

    def stop(self) -> dict[str, tuple[float, int]]:
        with self._thread:
            self._thread.submit(self._profile.stop).result()
        kernels = [event for event in self._profile.key_averages() if event.device_type == DeviceType.CUDA]
        return by_op((event.key, event.device_time_total / 1e6, event.count) for event in kernels)
