"""How much memory is free, memory that costs nothing until it is written, and finding room in it."""

import contextlib
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

# Python names it from 3.13 on. Without it, fork fails once neighbouring KV pools exceed the machine's memory.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
# The files for the limit and the use, and the line of memory.stat that counts file pages which can be dropped.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
# By address: mapped weights that a thread has yet to move to memory of their own. The system counts them as free.
promised_bytes: dict[int, int] = {}


def untouched(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """Zeros, mapped straight from the system: pages appear when first written and go back with the tensor."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(count, 1) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(tuple(shape))


def zeros_on(device: torch.device, shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    if device.type == "cpu":
        return untouched(shape, dtype, huge_pages)
    return torch.zeros(tuple(shape), dtype=dtype, device=device)


def keep_freed_activations() -> None:
    """glibc hands large blocks back to the system, and each layer of a prefill would fault its pages in again.

    It stops that for sizes up to the largest block that it has seen freed, at most 32 MiB. This one is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def first_gap(taken: Iterable[range], count: int) -> int:
    """The lowest start of `count` places in a row that are not taken."""
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if span.start - start >= count:
            break
        start = span.stop
    return start


class FreeMemory(NamedTuple):
    """In bytes. Only a GPU has the last two."""

    free: int  # while the largest step is at its peak
    step: int = 0  # what that step takes
    total: int = 0


def free_device_memory(device: torch.device, trial: Callable[[], object]) -> FreeMemory:
    trial()  # the first run also compiles and tunes, which takes memory that no later one needs
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    trial()
    torch.cuda.empty_cache()
    step = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    free, total = torch.cuda.mem_get_info(device)
    return FreeMemory(max(free - step, 0), step, total)


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each enclosing control group still allows."""
    free = psutil.virtual_memory().available
    for folder in control_groups(root):
        for mount, limit, use, droppable in (_CGROUP_V2, _CGROUP_V1):
            files = root / "sys/fs/cgroup" / mount / folder
            with contextlib.suppress(OSError, ValueError):  # no such group, or a limit of "max"
                stat = dict(line.split() for line in (files / "memory.stat").read_text().splitlines())
                room = int((files / limit).read_text()) - int((files / use).read_text()) + int(stat.get(droppable, 0))
                free = min(free, room)
    return max(free - sum(list(promised_bytes.values())), 0)


def control_groups(root: Path) -> set[Path]:
    """Those that enclose this process, relative to their mounts."""
    try:
        groups = [line.split(":", 2)[2].lstrip("/") for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return set()
    return {path for group in groups for path in (Path(group), *Path(group).parents)}
