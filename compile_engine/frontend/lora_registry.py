"""The base model and its LoRA adapters, by name."""

import dataclasses
import numbers
import reprlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from compile_engine.config import EngineConfig
from compile_engine.console import progress
from compile_engine.engine.core import EngineCore
from compile_engine.errors import (
    AdapterError,
    ErrorInfo,
    HubUnavailableError,
    ModelNotFoundError,
    RequestError,
    capture_error,
    first_line,
)
from compile_engine.executor.worker import Executor, Worker
from compile_engine.frontend.input_processor import InputProcessor
from compile_engine.lora.files.pinning import read_adapter, source_name
from compile_engine.metadata.lora_weights import USUAL_RANK, PackedAdapter
from compile_engine.metadata.plan import AdapterWeights, RopeSlice
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.cpu.chain import release_worker_threads
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.outputs import AdapterInfo
from compile_engine.runner.lora_pool import staged
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.scheduler.deferred_adapter import DeferredAdapter
from compile_engine.scheduler.sequence import ModelVariant

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle
    from compile_engine.frontend.lora_reader import LoadedAdapter, LoRAReader
    from compile_engine.lora.mixing import Mix

MAX_MIXED = 16
_MAX_WEIGHT = 1e4
_MAX_NAME_CHARS = 256
_RECENT_MIXES = 8
Stage = Callable[[PackedAdapter], PackedAdapter]  # to the form from which a worker fills a slot


class LoRARegistry:
    """Safe to use from any thread but the engine's.

    A name is only a way to find a variant. Requests hold the variant itself, so replacing or removing an adapter never
    touches them. Its slot and its RoPE tables are freed when the last of them lets go.
    """

    def __init__(
        self,
        base: InputProcessor,
        bundle: Callable[[], "ModelBundle"],
        spec: ProgramSpec,
        core: EngineCore,
        config: EngineConfig,
    ) -> None:
        self._base = base
        self._bundle = bundle
        self._spec = spec
        self._core = core
        self._config = config
        self._entries: dict[str, LoadedAdapter] = {}
        self._reader: LoRAReader | None = None
        self.variants = weakref.WeakSet([base.variant])  # the engine's thread alone adds to it and reads it
        # Mixes in use, and the latest ones, which so keep their slots between requests.
        self._mixes: weakref.WeakValueDictionary[Any, ModelVariant] = weakref.WeakValueDictionary()
        self._recent_mixes = deque[ModelVariant](maxlen=_RECENT_MIXES)
        self._mixing = threading.Lock()
        self._mix_builder = ThreadPoolExecutor(1, "compile_engine mixes")
        self._reading = threading.RLock()  # one adapter at a time, which bounds the memory that reading takes

    def reader(self) -> "LoRAReader":
        """After a warm start, the first call imports transformers."""
        if self._reader is None:
            with self._reading, without_callers_modes():
                from compile_engine.frontend.lora_reader import LoRAReader
                from compile_engine.lora.targets import LoRATargets

                bundle = self._bundle()
                core = self._core
                config = self._config
                targets = LoRATargets(bundle.source.meta_model, self._spec, partial(core.collective_rpc, Worker.weight))
                new_variant = partial(_staged_variant, core, self.variants, self._stage(), self._base.variant.ropes)
                self._reader = self._reader or LoRAReader(
                    self._base, targets, bundle.rope_modules, new_variant, config.lora.max_lora_rank, config.model
                )
        return self._reader

    def _stage(self) -> Stage:
        """A CPU reads adapters in place. For ranks in other processes, pinning would not survive the pickle."""
        target = self._bundle().target
        is_local = self._config.parallel.executor is None
        pinned = is_local and target.device_type == "cuda"
        return partial(staged, dtype=target.compute_dtype, pinned=pinned) if target.triton else lambda packed: packed

    def capture_graphs(self) -> None:
        """For the adapters that it has, or else for those that memory is reserved for."""
        ranks = {entry.info.rank or 1 for entry in self._entries.values()} or {USUAL_RANK}
        most = self._config.lora.max_loras
        shapes = self._core.collective_rpc(Worker.graph_shapes, ranks, min(len(self._entries) or most, most))[0]
        for shape in progress(shapes, "Capturing graphs") if shapes else ():  # all in one call would look like a hang
            self._core.collective_rpc(Worker.capture_graph, shape)

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        return {name: entry.info for name, entry in self._entries.copy().items()}

    def processor(self, adapter: Any) -> InputProcessor:
        if adapter is None:
            return self._base
        if isinstance(adapter, Mapping):
            return self._mix(checked_mix(adapter))
        entry = self._entries.get(adapter) if isinstance(adapter, str) else None
        if entry is None:
            raise ModelNotFoundError(unknown_adapter(adapter, self._entries))
        return entry.processor

    def processors(self, adapters: Sequence[Any]) -> list[InputProcessor]:
        """One version for each name, even if it is being replaced."""
        found: dict[str, InputProcessor] = {}
        keys = [ascii(checked_mix(adapter) if isinstance(adapter, Mapping) else adapter) for adapter in adapters]
        for key, adapter in zip(keys, adapters, strict=True):
            found[key] = found.get(key) or self.processor(adapter)
        return [found[key] for key in keys]

    def _mix(self, mix: Mapping[str, float]) -> InputProcessor:
        named = {name: self.processor(name) for name in mix}
        named = {name: processor for name, processor in named.items() if mix[name]}
        if [mix[name] for name in named] in ([], [1.0]):
            return next(iter(named.values()), self._base)
        first, *others = named.values()
        recipe = self.reader().mix(named, mix)
        ropes = first.variant.ropes
        with self._mixing:
            if (variant := self._mixes.get((recipe.key, ropes))) is None:
                name = " + ".join(f"{mix[part]:g} {part}" for part in named)
                start_build = partial(_start_build, self._mix_builder, recipe, self._stage())
                deferred = DeferredAdapter(recipe.key, recipe.rank, recipe.tower(), start_build)
                variant = _new_variant(self._core, self.variants, ropes, name, (), deferred)
                self._mixes[recipe.key, ropes] = variant
            if variant not in self._recent_mixes.copy():
                self._recent_mixes.append(variant)
        agrees = all(other.defaults.fields == first.defaults.fields for other in others)
        ends = first.end_tokens.union(*(other.end_tokens for other in others))
        return dataclasses.replace(
            first, variant=variant, end_tokens=ends, defaults=(first if agrees else self._base).defaults
        )

    def hf_config(self, adapter: str | None) -> Any:
        """The model's config, with the adapter's RoPE scaling."""
        return self._bundle().source.meta_model.config if adapter is None else self._entries[adapter].hf_config

    def add(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        with self._reading, without_callers_modes():
            try:
                entry = read_adapter(source, partial(self.reader().read, name, rope_parameters=rope_parameters))
                if typed := source_name(source):  # it was read from behind any links
                    entry = entry._replace(info=dataclasses.replace(entry.info, source=typed))
                if name in self._entries:
                    self._recent_mixes.clear()
                self._entries[name] = entry
            except (OSError, HubUnavailableError) as error:
                raise AdapterError(f"Cannot read the adapter {name!r}: {first_line(error)}") from None
            finally:
                if self._core.stopped:
                    self.clear()

    def remove(self, name: str) -> None:
        if not isinstance(name, str) or self._entries.pop(name, None) is None:
            raise AdapterError(unknown_adapter(name, self._entries))
        self._recent_mixes.clear()

    def clear(self) -> None:
        """Frees everything, once the engine has stopped."""
        self._mix_builder.shutdown(wait=False, cancel_futures=True)
        self._entries.clear()
        self._recent_mixes.clear()


def _start_build(builder: ThreadPoolExecutor, recipe: "Mix", stage: Stage) -> Future[AdapterWeights | ErrorInfo]:
    try:
        return builder.submit(_build_mix, recipe, stage)
    except RuntimeError:  # Python's pools take no work once the main thread has ended, and other threads may go on
        build: Future[AdapterWeights | ErrorInfo] = Future()
        build.set_result(_build_mix(recipe, stage))
        return build


def _build_mix(recipe: "Mix", stage: Stage) -> AdapterWeights | ErrorInfo:
    try:
        return capture_error(lambda: stage(recipe.pack()), "A mix of adapters could not be built")
    finally:
        release_worker_threads()


def _staged_variant(
    core: EngineCore,
    variants: weakref.WeakSet[ModelVariant],
    stage: Stage,
    ropes: tuple[RopeSlice, ...],
    name: str,
    tables: Sequence[RopeTable],
    packed: PackedAdapter,
) -> ModelVariant:
    return _new_variant(core, variants, ropes, name, tables, stage(packed))


def _new_variant(
    core: EngineCore,
    variants: weakref.WeakSet[ModelVariant],
    ropes: tuple[RopeSlice, ...],
    name: str,
    tables: Sequence[RopeTable],
    adapter: AdapterWeights,
) -> ModelVariant:
    """Registers a variant. It uses the RoPE tables in `ropes` unless `tables` is given."""

    def register(_: object, executor: Executor) -> ModelVariant:
        slices = executor.collective_rpc(Worker.add_rope_tables, tables)[0] if tables else ropes
        variant = ModelVariant(slices, adapter, name)
        variants.add(variant)
        # The finalizer outlives the registry, and so must not hold it.
        weakref.finalize(variant, core.call_soon, partial(_free_unused, variants)).atexit = False
        return variant

    return core.call(register)


def checked_mix(mix: Mapping[Any, Any]) -> dict[str, float]:
    if not 0 < len(mix) <= MAX_MIXED:
        raise RequestError(f"A mix has 1 to {MAX_MIXED} adapters, not {len(mix)}.")
    for name, weight in mix.items():
        is_number = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not isinstance(name, str) or not is_number or not abs(weight) <= _MAX_WEIGHT:
            found = f"{reprlib.repr(name)}: {reprlib.repr(weight)}"
            raise RequestError(f"A mix maps adapters' names to weights within {_MAX_WEIGHT:g}, and has {found}.")
    return {name: float(mix[name]) for name in sorted(mix)}


def check_adapter_name(name: Any, model_names: Sequence[str]) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARS or not name.isprintable():
        raise AdapterError(f"An adapter's name is 1 to {_MAX_NAME_CHARS} printable characters: {reprlib.repr(name)}.")
    if name in model_names:
        raise AdapterError(f"{name!r} is the name of the model itself.")


def unknown_adapter(name: Any, known: Mapping[str, Any]) -> str:
    return f"There is no adapter {reprlib.repr(name)}. The engine has {reprlib.repr(list(known))}."


def _free_unused(variants: weakref.WeakSet[ModelVariant], executor: Executor) -> None:
    executor.keep_only({key for used in variants for key in (used.adapter_key, *(rope.key for rope in used.ropes))})
