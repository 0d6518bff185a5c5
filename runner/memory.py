"""These functions measure free memory, and allocate memory that costs nothing until it is written."""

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
# By address: mapped weights that a thread has yet to move to memory of their own. The system counts them as free.
promised_bytes: dict[int, int] = {}


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    droppable: str  # the line of memory.stat that counts file pages which can be dropped


_CGROUP_VERSIONS = (
    _CgroupFiles(mount="", limit="memory.max", usage="memory.current", droppable="inactive_file"),
    _CgroupFiles(
        mount="memory", limit="memory.limit_in_bytes", usage="memory.usage_in_bytes", droppable="total_inactive_file"
    ),
)


def untouched(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """Returns zeros, mapped straight from the system: pages appear when first written, and go with the tensor."""
    count = math.prod(shape)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    pages = mmap.mmap(-1, max(count, 1) * dtype.itemsize, flags=flags)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[:count].view(tuple(shape))


def zeros_on(device: torch.device, shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    if device.type == "cpu":
        return untouched(shape, dtype, huge_pages)
    return torch.zeros(tuple(shape), dtype=dtype, device=device)


def keep_freed_activations() -> None:
    """Stops glibc from handing large blocks back to the system, which each layer of a prefill would fault in again.

    glibc keeps blocks up to the largest that it has seen freed, at most 32 MiB. The one here is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def first_gap(taken: Iterable[range], count: int) -> int:
    """Returns the lowest start of `count` places in a row that are not taken."""
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if span.start - start >= count:
            break
        start = span.stop
    return start


class FreeMemory(NamedTuple):
    """These sizes are in bytes. Only a GPU has the last two."""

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
    """Returns the least of what the machine has free and what each enclosing control group still allows."""
    free = psutil.virtual_memory().available
    for group in control_groups(root):
        for files in _CGROUP_VERSIONS:
            folder = root / "sys/fs/cgroup" / files.mount / group
            with contextlib.suppress(OSError, ValueError):  # no such group, or a limit of "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                limit = int((folder / files.limit).read_text())
                usage = int((folder / files.usage).read_text())
                free = min(free, limit - usage + int(stat.get(files.droppable, 0)))
    promised = list(promised_bytes.values())  # at once, since another thread may change it
    return max(free - sum(promised), 0)


def control_groups(root: Path) -> set[Path]:
    """Returns the control groups that enclose this process, relative to their mounts."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return set()
    innermost = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    return {path for group in innermost for path in (group, *group.parents)}
