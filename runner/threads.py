"""This module decides how many threads the CPU kernels get."""

import contextlib
import os
from pathlib import Path

import torch

from compile_engine.runner.memory import control_groups


def thread_count(root: Path = Path("/")) -> int:
    """Returns torch's number, within the container's CPU quota and the physical cores.

    OMP_NUM_THREADS overrules both.
    """
    limits = [torch.get_num_threads()]
    if not os.environ.get("OMP_NUM_THREADS"):
        limits += _quotas(root)
        if cores := _physical_cores(root):
            limits.append(cores)
    return max(min(limits), 1)


def _quotas(root: Path) -> list[int]:
    """Returns each control group's quota in whole cores. Threads that spin would use up a fraction early."""
    quotas = []
    for group in control_groups(root):
        for mount, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            folder = root / "sys/fs/cgroup" / mount / group
            with contextlib.suppress(OSError, ValueError):  # no such group, or a quota of "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota // period)
    return quotas


def _physical_cores(root: Path) -> int | None:
    """Returns the number of cores that this process may run on, or None if the system is not Linux."""
    try:
        folders = [root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in os.sched_getaffinity(0)]
        return len({(folder / "thread_siblings_list").read_text() for folder in folders})
    except (OSError, AttributeError):
        return None
