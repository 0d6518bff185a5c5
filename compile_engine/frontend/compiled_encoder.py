"""This module has a vision encoder's layers run as compiled programs, on a CPU.

The model's own code still calls them, and does all that lies around them. A layer runs as it is if
it does not export, if its tiles are too long to go without a pause, or if an adapter has changed it.
"""

import math
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor, nn

from compile_engine.cache.store import Cache, machine, source_digest
from compile_engine.compiler import encoder_programs
from compile_engine.compiler.backends import AOTInductorCompiler
from compile_engine.compiler.build import GRAPH_SOURCES
from compile_engine.compiler.encoder_programs import LayerJob, LayerProgram, LayerPrograms, stored_programs
from compile_engine.compiler.weights import build_weights
from compile_engine.engine.background import last_words, start_job
from compile_engine.errors import CompileEngineError, first_line, logger
from compile_engine.hf.trace.encoder_layer import WEIGHT_PREFIX, LayerCall, describe_call
from compile_engine.hf.trace.fingerprint import fingerprint
from compile_engine.hf.vision_tower import LayerList, VisionTower
from compile_engine.metadata.graph_inputs import CompileTarget, Constant, LayerArgument, Quantized, Weight
from compile_engine.ops.cpu import native
from compile_engine.runner.encoder_ops import EncoderOps
from compile_engine.runner.program import SubgraphFunction

_PIECE_TOKENS = 1024  # a program takes about so many at once, and the encoder may pause between two pieces
_MAX_WIDTH = 2048
_MAX_CALLS = 4  # kinds of call to one list of layers. Each image of some encoders would bring another
_POLL_S = 0.005


class Compilers:
    """This class starts the processes that compile one encoder. They outlive the engine unless they are stopped."""

    def __init__(self, are_awaited: bool) -> None:
        self.are_awaited = are_awaited  # or else a layer runs as it is meanwhile
        self.are_stopped = False
        self._processes: list[subprocess.Popen[bytes]] = []

    def run(self, job: LayerJob, log: IO[bytes]) -> int:
        """Returns the exit status of the job's process."""
        process = start_job(encoder_programs.__name__, job, log, is_awaited=self.are_awaited)
        self._processes.append(process)
        if self.are_stopped:
            process.terminate()
        return process.wait()

    def stop(self) -> None:
        self.are_stopped = True
        for process in self._processes:
            process.terminate()


def compile_layers(tower: VisionTower, meta_model: Any, target: CompileTarget, compilers: Compilers) -> None:
    """Has each layer compiled at its first call."""
    model_fingerprint = fingerprint(meta_model)
    if model_fingerprint is None:  # its code is not transformers', so another process may not have it
        return
    for layer_list in tower.layer_lists:
        compiled = _CompiledList(layer_list, tower.ops, model_fingerprint, _target_of(layer_list, target), compilers)
        for index, layer in enumerate(layer_list.layers):
            layer.forward = partial(compiled.call_layer, index, layer.forward)


def _target_of(layer_list: LayerList, model_target: CompileTarget) -> CompileTarget:
    """Returns the target on which the passes give the layers the same matmuls as `EncoderOps` does."""
    matrices = [weight for weight in layer_list.layers.parameters() if weight.dim() == 2]
    is_narrow = model_target.bf16_matmuls or all(torch.equal(each.bfloat16().float(), each) for each in matrices)
    return CompileTarget(
        device="cpu",
        compute_dtype=torch.float32,
        weight_dtype=torch.bfloat16 if is_narrow else torch.float32,
        kv_dtype=torch.float32,
        bf16_matmuls=model_target.bf16_matmuls,
        quantized=Quantized.INT8 if model_target.int8_matmuls else None,
        int8_matmuls=model_target.int8_matmuls,
    )


class _Compilation:
    """A compilation finds a job's programs in the cache, or has a process put them there."""

    def __init__(self, job: LayerJob, cache: Cache, compilers: Compilers) -> None:
        self.programs = stored_programs(job, cache)
        self.done = threading.Event()
        if self.programs is not None or not cache.is_writable or not native.find_compiler():
            self.done.set()
            return
        logger.info("Compiling the vision encoder, in another process.")
        arguments = (job, cache, compilers)
        threading.Thread(target=self._run, args=arguments, name="compiler of compile_engine", daemon=True).start()

    def _run(self, job: LayerJob, cache: Cache, compilers: Compilers) -> None:
        try:
            with tempfile.TemporaryFile() as log:
                status = compilers.run(job, log)
                self.programs = stored_programs(job, cache)
                if self.programs is None and not compilers.are_stopped:
                    raise CompileEngineError(last_words(log, status))
            for reason in {program for program in self.programs or () if isinstance(program, str)}:
                logger.info("A layer of the vision encoder runs uncompiled: %s", reason)
        except Exception as error:  # such as a layer that does not pickle
            logger.warning("The vision encoder runs uncompiled: %s", first_line(error))
        finally:
            self.done.set()


class _CompiledList:
    """This class runs the layers of one list. Only the engine's thread calls it."""

    def __init__(
        self,
        layer_list: LayerList,
        ops: EncoderOps,
        model_fingerprint: list[Any],
        target: CompileTarget,
        compilers: Compilers,
    ) -> None:
        self._list = layer_list
        self._ops = ops
        self._target = target
        self._compilers = compilers
        self._key = [model_fingerprint, layer_list.path, repr(target), machine(), source_digest(*GRAPH_SOURCES)]
        self._cache = Cache()
        self._own_weights = [list(layer.parameters()) for layer in layer_list.layers]
        self._compilations: dict[str, _Compilation] = {}
        self._functions: dict[str, SubgraphFunction] = {}  # by the subgraph's identity
        self._packed: list[dict[Weight, Tensor]] = [{} for _ in layer_list.layers]

    def call_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        described = describe_call(args, kwargs)
        if described is None or args[0].shape[1] > _MAX_WIDTH or self._is_adapted(index):
            return forward(*args, **kwargs)
        call, tensors = described
        batch, width, _ = args[0].shape
        tiles_at_once = max(_PIECE_TOKENS // width, 1)
        programs = self._programs_for(call)
        program = programs[index] if programs else "it is not compiled"
        piece_sizes = {min(tiles_at_once, batch), batch % tiles_at_once} - {0}
        if isinstance(program, str) or not all(program.holds_for(size, width) for size in piece_sizes):
            return forward(*args, **kwargs)

        pieces = []
        for first in range(0, batch, tiles_at_once):
            arguments = [
                tensor[first : first + tiles_at_once] if spec.shape[:1] == ("batch",) else tensor
                for tensor, spec in zip(tensors, call.specs, strict=True)
            ]
            pieces.append(self._run(index, program, arguments))
        hidden = torch.cat(pieces)
        if program.tuple_length is None:
            return hidden
        return (hidden, *[None] * (program.tuple_length - 1))

    def _is_adapted(self, index: int) -> bool:
        """Tells whether an adapter has replaced or added a parameter, which the packed weights would not show."""
        return list(map(id, self._list.layers[index].parameters())) != list(map(id, self._own_weights[index]))

    def _programs_for(self, call: LayerCall) -> LayerPrograms | None:
        name = repr(call)
        if name not in self._compilations:
            if len(self._compilations) == _MAX_CALLS:
                return None
            job = LayerJob([*self._key, name], self._list.meta_layers, call, self._target)
            self._compilations[name] = _Compilation(job, self._cache, self._compilers)
        compilation = self._compilations[name]
        while self._compilers.are_awaited and not compilation.done.wait(_POLL_S):
            self._ops.count(math.inf)  # the engine takes a step meanwhile
        return compilation.programs

    def _run(self, index: int, program: LayerProgram, arguments: Sequence[Tensor]) -> Tensor:
        num_tiles, width, size = arguments[0].shape
        num_weights = sum(weight.numel() for weight in self._own_weights[index])
        self._ops.count(2 * num_tiles * width * (num_weights + 2 * width * size))
        weights = self._weights_of(index, program)
        inputs = []
        for source in program.inputs:
            if isinstance(source, LayerArgument):
                inputs.append(arguments[source.index].contiguous())
            elif isinstance(source, Constant):
                inputs.append(program.constants[source.name])
            else:
                inputs.append(weights[source])
        return self._function_of(program)(inputs)[0]

    def _weights_of(self, index: int, program: LayerProgram) -> dict[Any, Tensor]:
        """Returns a layer's weights as its programs take them, which it packs at their first use."""
        packed = self._packed[index]
        inputs = zip(program.inputs, program.subgraph.inputs, strict=True)
        if wanted := {source: spec for source, spec in inputs if isinstance(source, Weight) and source not in packed}:
            layer: nn.Module = self._list.layers[index]
            tensors = [*layer.named_parameters(remove_duplicate=False), *layer.named_buffers(remove_duplicate=False)]
            state: Any = {WEIGHT_PREFIX + name: tensor.detach() for name, tensor in tensors}
            packed |= build_weights(wanted, state, owned=False, device=self._ops.device, shows_progress=False)
            self._ops.forget(self._own_weights[index])
        return packed

    def _function_of(self, program: LayerProgram) -> SubgraphFunction:
        identity = program.subgraph.identity
        if identity not in self._functions:
            compiler = AOTInductorCompiler("cpu", self._cache, builds_all=True)
            self._functions[identity] = compiler.compile(program.subgraph)
        return self._functions[identity]
