"""How many threads the CPU kernels get."""

import contextlib
import math
import os
from pathlib import Path

import torch

from compile_engine.runner.memory import control_groups


def thread_count(root: Path = Path("/")) -> int:
    """torch's number, within the container's CPU quota and the physical cores. OMP_NUM_THREADS overrules both."""
    limits = [] if os.environ.get("OMP_NUM_THREADS") else [*_quotas(root), *_physical_cores(root)]
    return max(min([torch.get_num_threads(), *limits]), 1)


def _quotas(root: Path) -> list[int]:
    """Rounded down: threads that spin use up a fraction early, and then all are throttled."""
    quotas = []
    for group in control_groups(root):
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with contextlib.suppress(OSError, ValueError):  # no such group, or a quota of "max"
                texts = [(root / "sys/fs/cgroup" / mount / group / name).read_text() for name in names]
                quota, period = map(int, " ".join(texts).split())
                quotas += [math.floor(quota / period)] * (quota > 0)
    return quotas


def _physical_cores(root: Path) -> list[int]:
    """Of those that this process may run on."""
    with contextlib.suppress(OSError, AttributeError):  # not Linux
        files = (
            root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)
        )
        return [len({file.read_text() for file in files})]
    return []
