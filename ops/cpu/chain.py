"""Calls AOTInductor's libraries one after another from C++ (csrc/chain.h), which keeps the weights between steps."""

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
    """A subgraph that AOTInductor has built. It can be called alone, and be a link of a chain."""

    def __init__(self, file: Path, own_matmuls: bool) -> None:
        """`own_matmuls` is False if torch computes any. Under csrc/spin_pool.h those would get one thread."""
        self._run = aot_load(file)
        self.own_matmuls = own_matmuls
        library = ctypes.CDLL(str(file))
        container = ctypes.c_void_p()
        if library.AOTInductorModelContainerCreateWithDevice(ctypes.byref(container), ctypes.c_size_t(1), b"cpu", None):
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
    """One call. The other fields are indices into the program's values."""

    library: Library
    inputs: Sequence[int]
    outputs: Sequence[int]
    dead: Sequence[int]  # the inputs that nothing reads afterwards


class DecodeBatch(NamedTuple):
    given: list[Tensor]  # the values that `Chain.given` numbers
    advancing: list[Tensor]  # token_ids, positions and seq_lens; then slot_mapping and block_tables of each group
    block_size: int
    is_small: bool


class Chain:
    """For one thread at a time."""

    def __init__(self, links: Sequence[Link], persistent: Mapping[int, Tensor]) -> None:
        read = {number for link in links for number in link.inputs}
        made = {number for link in links for number in link.outputs}
        self._dead = {number for link in links for number in link.dead}
        kept = sorted(read & {*persistent})
        self.given, self._results = sorted(read - made - {*persistent}), sorted(made - self._dead)
        self._dead -= made
        self._libraries = [link.library for link in links]
        self._suits_spin_pool = all(library.own_matmuls for library in self._libraries)
        lists: list[Sequence[int]] = [[max(read | made) + 1], kept, self.given, self._results, [*self.given, *made]]
        lists += [part for library, *numbers in links for part in (library.addresses, *numbers)]
        plan = [number for part in lists for number in (len(part), *part)]
        ops = torch.ops.compile_engine_chain
        self._decode = ops.decode.default
        self._run = ops.run.default
        self._address = ops.make(plan, [persistent[number] for number in kept])
        weakref.finalize(self, ops.drop, self._address).atexit = False

    def run(self, values: list[Tensor | None], small: bool) -> None:
        """Reads and writes `values` as the calls would. A `small` step has too little work for OpenMP."""
        results = self._run(self._address, [values[number] for number in self.given], small and self._suits_spin_pool)
        for number, result in zip(self._results, results, strict=True):
            values[number] = result
        for number in self._dead:
            values[number] = None

    def decode(
        self,
        batch: DecodeBatch,
        settings: list[float],
        stop_tokens: list[int],
        interrupt: ctypes.c_int64,
    ) -> tuple[list[int], float]:
        """For a chain that ends in logits: a step for each batch of sampler settings, advancing `batch` in place.

        It ends early after a stop token, or once `interrupt` is set. Returns the tokens, and the chain's seconds.
        """
        small = batch.is_small and self._suits_spin_pool
        address = ctypes.addressof(interrupt)
        arguments = batch.given, small, batch.advancing, batch.block_size, settings, stop_tokens, address
        tokens = self._decode(self._address, *arguments)
        return tokens, tokens.pop() / 1e9


def limit_worker_threads(count: int) -> None:
    """For the calling thread alone, where `torch.set_num_threads` would change the user's threads too."""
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
