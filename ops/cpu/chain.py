"""A chain calls AOTInductor's libraries one after another from C++ (csrc/chain.h), without the GIL."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import CompileEngineError
from compile_engine.ops.cpu import native
from compile_engine.ops.torch_private import aot_load


class Library:
    """A library is a subgraph that AOTInductor has built. It can be called alone, or be a link of a chain."""

    def __init__(self, file: Path, own_matmuls: bool) -> None:
        """Loads the file. `own_matmuls` is False if torch computes any, which would get one thread in the spin pool."""
        self._run = aot_load(file)
        self.own_matmuls = own_matmuls
        library = ctypes.CDLL(str(file))
        container = ctypes.c_void_p()
        create_container = library.AOTInductorModelContainerCreateWithDevice
        if create_container(ctypes.byref(container), ctypes.c_size_t(1), b"cpu", None):
            raise CompileEngineError("A compiled subgraph cannot be started.")
        entry = ctypes.cast(library.AOTInductorModelContainerRunSingleThreaded, ctypes.c_void_p)
        self.addresses = (entry.value or 0, container.value or 0)
        weakref.finalize(self, _unload, library, container).atexit = False

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._run(inputs)


def _unload(library: ctypes.CDLL, container: ctypes.c_void_p) -> None:
    library.AOTInductorModelContainerDelete(container)
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


class Link(NamedTuple):
    """A link is one call of a library. The other fields are numbers of the model's values."""

    library: Library
    inputs: Sequence[int]
    outputs: Sequence[int]
    dead: Sequence[int]  # the inputs that nothing reads afterwards


class Chain:
    """A chain keeps the `stored` tensors that its links read. One thread may run it at a time."""

    def __init__(self, links: Sequence[Link], stored: Mapping[int, Tensor]) -> None:
        read = {number for link in links for number in link.inputs}
        made = {number for link in links for number in link.outputs}
        dead = {number for link in links for number in link.dead}
        kept = sorted(read & stored.keys())
        self._inputs = sorted(read - made - stored.keys())
        self._outputs = sorted(made - dead)
        self._dead_inputs = dead - made
        self._libraries = [link.library for link in links]  # so that they stay loaded
        self._suits_spin_pool = all(library.own_matmuls for library in self._libraries)

        # The plan is a row of lists, each after its length, in the order in which csrc/chain.h reads them.
        num_values = max(read | made) + 1
        temporaries = [*self._inputs, *made]
        lists: list[Sequence[int]] = [[num_values], kept, self._inputs, self._outputs, temporaries]
        for link in links:
            lists += [link.library.addresses, link.inputs, link.outputs, link.dead]
        plan = [number for numbers in lists for number in (len(numbers), *numbers)]
        ops = torch.ops.compile_engine_chain
        self._run = ops.run.default
        self._address = ops.make(plan, [stored[number] for number in kept])
        weakref.finalize(self, ops.drop, self._address).atexit = False

    def run(self, values: dict[int, Tensor], is_small: bool) -> None:
        """Reads and writes `values` as the calls would. A small step has too little work for OpenMP."""
        inputs = [values[number] for number in self._inputs]
        outputs = self._run(self._address, inputs, is_small and self._suits_spin_pool)
        values.update(zip(self._outputs, outputs, strict=True))
        for number in self._dead_inputs:
            del values[number]


def limit_worker_threads(count: int) -> None:
    """Limits the calling thread's workers. `torch.set_num_threads` would change those of the user's threads too."""
    if native.library:
        native.library.compile_engine_limit_threads(count)


def release_worker_threads() -> None:
    """Ends the OpenMP workers of the calling thread. They come back when it next needs them.

    libgomp keeps a team for each thread that ever ran a parallel region. Once the teams outnumber the cores, it makes
    workers sleep between regions, and waking them a few hundred times a step halves the speed of decoding.
    """
    pause = getattr(native.library, "omp_pause_resource_all", None)
    if pause is not None:
        pause(1)  # omp_pause_soft
