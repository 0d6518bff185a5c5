"""This module keeps an engine's LoRA adapters by name, and makes the mixes that requests ask for."""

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
from compile_engine.engine.thread import EngineThread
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
from compile_engine.frontend.drafter_lora import AdaptableDrafter
from compile_engine.frontend.served_model import ServedModel
from compile_engine.lora.files.pinning import read_adapter, source_name
from compile_engine.metadata.lora_weights import USUAL_RANK, PackedAdapter
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import AdapterWeights, RopeSlice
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
_NUM_RECENT_MIXES = 8
# This function brings a packed adapter into the form from which a worker fills a slot.
Stage = Callable[[PackedAdapter], PackedAdapter]


class LoRARegistry:
    """A registry holds the base model and its adapters.

    It is safe to use from any thread but the engine's. A name is only a way to find a variant.
    Requests hold the variant itself, so replacing or removing an adapter never touches them. Its
    slot and its RoPE tables are freed when the last of them lets go.
    """

    def __init__(
        self,
        base: ServedModel,
        bundle: Callable[[], "ModelBundle"],
        spec: ModelSpec,
        thread: EngineThread,
        config: EngineConfig,
        drafter: AdaptableDrafter | None = None,
    ) -> None:
        self.base = base
        self._bundle = bundle
        self._spec = spec
        self._thread = thread
        self._config = config
        self._drafter = drafter
        self._entries: dict[str, LoadedAdapter] = {}
        self._reader: LoRAReader | None = None
        self._reading = threading.RLock()  # one adapter at a time, which bounds the memory that reading takes
        self.variants = weakref.WeakSet([base.variant])  # only the engine's thread adds to it and reads it

        self._mixes_in_use: weakref.WeakValueDictionary[Any, ModelVariant] = weakref.WeakValueDictionary()
        # Holding the latest mixes lets them keep their slots between requests.
        self._recent_mixes = deque[ModelVariant](maxlen=_NUM_RECENT_MIXES)
        self._mixing = threading.Lock()
        self._mix_builder = ThreadPoolExecutor(1, "compile_engine mixes")

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        return {name: entry.info for name, entry in self._entries.copy().items()}

    def model(self, adapter: Any) -> ServedModel:
        """Returns the model that a request's `adapter` stands for: a name, a mix, or None for the base model."""
        if adapter is None:
            return self.base
        if isinstance(adapter, Mapping):
            return self._mixed_model(_checked_mix(adapter))
        entry = self._entries.get(adapter) if isinstance(adapter, str) else None
        if entry is None:
            raise ModelNotFoundError(unknown_adapter_message(adapter, self._entries))
        return entry.model

    def models(self, adapters: Sequence[Any]) -> list[ServedModel]:
        """Returns the model of each prompt.

        Each name is looked up once, so that a request never gets two versions of an adapter that is
        being replaced.
        """
        keys = [_lookup_key(adapter) for adapter in adapters]
        by_key: dict[str, ServedModel] = {}
        for key, adapter in zip(keys, adapters, strict=True):
            if key not in by_key:
                by_key[key] = self.model(adapter)
        return [by_key[key] for key in keys]

    def hf_config(self, adapter: str | None) -> Any:
        """Returns the model's transformers config, with the adapter's RoPE scaling."""
        if adapter is None:
            return self._bundle().source.meta_model.config
        return self._entries[adapter].hf_config

    def add(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        with self._reading, without_callers_modes():
            try:
                entry = read_adapter(source, partial(self.reader().read, name, rope_parameters=rope_parameters))
                if typed_name := source_name(source):  # the entry has the path behind any links
                    entry = entry._replace(info=dataclasses.replace(entry.info, source=typed_name))
                if name in self._entries:
                    self._recent_mixes.clear()
                self._entries[name] = entry
            except (OSError, HubUnavailableError) as error:
                raise AdapterError(f"Cannot read the adapter {name!r}: {first_line(error)}") from None
            finally:
                if self._thread.stopped:
                    self.clear()

    def remove(self, name: str) -> None:
        if not isinstance(name, str) or self._entries.pop(name, None) is None:
            raise AdapterError(unknown_adapter_message(name, self._entries))
        self._recent_mixes.clear()

    def clear(self) -> None:
        """Frees all adapters and mixes, once the engine has stopped."""
        self._mix_builder.shutdown(wait=False, cancel_futures=True)
        self._entries.clear()
        self._recent_mixes.clear()

    def capture_graphs(self) -> None:
        """Captures CUDA graphs for the loaded adapters, or without any, for those that memory is reserved for."""
        ranks = {entry.info.rank or 1 for entry in self._entries.values()} or {USUAL_RANK}
        max_loras = self._config.lora.max_loras
        num_adapters = min(len(self._entries) or max_loras, max_loras)
        shapes = self._thread.collective_rpc(Worker.graph_shapes, ranks, num_adapters)[0]
        if shapes:
            for shape in progress(shapes, "Capturing graphs"):  # all in one call would look like a hang
                self._thread.collective_rpc(Worker.capture_graph, shape)

    def reader(self) -> "LoRAReader":
        """Returns the reader of adapters.

        After a warm start, the first call imports transformers.
        """
        if self._reader is None:
            with self._reading, without_callers_modes():
                self._reader = self._reader or self._new_reader()
        return self._reader

    def _new_reader(self) -> "LoRAReader":
        from compile_engine.frontend.drafter_lora import DrafterLoRAReader
        from compile_engine.frontend.lora_reader import LoRAReader
        from compile_engine.lora.targets import LoRATargets

        bundle = self._bundle()
        read_weight = partial(self._thread.collective_rpc, Worker.weight)
        return LoRAReader(
            base=self.base,
            targets=LoRATargets(bundle.source.meta_model, self._spec, read_weight),
            rope_modules=bundle.rope_modules,
            new_variant=partial(_staged_variant, self._thread, self.variants, self._stage(), self.base.variant.ropes),
            max_rank=self._config.lora.max_lora_rank,
            drafter_loras=DrafterLoRAReader(self._drafter, self._thread.call, self._config) if self._drafter else None,
            config=self._config.model,
        )

    def _stage(self) -> Stage:
        target = self._bundle().target
        if not target.triton:
            return lambda packed: packed  # the CPU kernels read adapters in place
        # For ranks in other processes, pinning would not survive the pickle.
        pinned = self._config.parallel.executor is None and target.device_type == "cuda"
        return partial(staged, dtype=target.compute_dtype, pinned=pinned)

    def _mixed_model(self, weights: Mapping[str, float]) -> ServedModel:
        named = {name: self.model(name) for name in weights}  # a name must exist even if its weight is 0
        parts = {name: model for name, model in named.items() if weights[name]}
        if not parts:
            return self.base
        first, *others = parts.values()
        if [weights[name] for name in parts] == [1.0]:
            return first
        name = " + ".join(f"{weights[part]:g} {part}" for part in parts)
        variant = self._mixed_variant(name, self.reader().mix(parts, weights), first.variant.ropes)
        defaults = first.defaults
        if any(part.defaults.fields != defaults.fields for part in others):
            defaults = self.base.defaults
        end_tokens = first.end_tokens.union(*(part.end_tokens for part in others))
        return dataclasses.replace(first, variant=variant, end_tokens=end_tokens, defaults=defaults)

    def _mixed_variant(self, name: str, recipe: "Mix", ropes: tuple[RopeSlice, ...]) -> ModelVariant:
        """Returns the variant of a mix.

        A new one's weights are built only once the scheduler has a slot for it.
        """
        with self._mixing:
            variant = self._mixes_in_use.get((recipe.key, ropes))
            if variant is None:
                start_build = partial(_start_build, self._mix_builder, recipe, self._stage())
                adapter = DeferredAdapter(recipe.key, recipe.rank, recipe.tower(), start_build)
                variant = _new_variant(self._thread, self.variants, name=name, adapter=adapter, ropes=ropes)
                self._mixes_in_use[recipe.key, ropes] = variant
            if variant not in self._recent_mixes.copy():
                self._recent_mixes.append(variant)
            return variant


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
    thread: EngineThread,
    variants: weakref.WeakSet[ModelVariant],
    stage: Stage,
    ropes: tuple[RopeSlice, ...],
    name: str,
    tables: Sequence[RopeTable],
    packed: PackedAdapter,
    drafter_lora: PackedAdapter | None,
) -> ModelVariant:
    return _new_variant(
        thread, variants, name=name, adapter=stage(packed), ropes=ropes, tables=tables, drafter_lora=drafter_lora
    )


def _new_variant(
    thread: EngineThread,
    variants: weakref.WeakSet[ModelVariant],
    *,
    name: str,
    adapter: AdapterWeights,
    ropes: tuple[RopeSlice, ...],
    tables: Sequence[RopeTable] = (),
    drafter_lora: AdapterWeights | None = None,
) -> ModelVariant:
    """Registers a variant. It uses the RoPE tables in `ropes` unless `tables` is given."""

    def register(_: object, executor: Executor) -> ModelVariant:
        slices = ropes
        if tables:
            slices = executor.collective_rpc(Worker.add_rope_tables, tables)[0]
        variant = ModelVariant(slices, adapter, name, drafter_lora)
        variants.add(variant)
        # The finalizer outlives the registry, and so must not hold it.
        finalizer = weakref.finalize(variant, thread.call_soon, partial(_free_unused, variants))
        finalizer.atexit = False
        return variant

    return thread.call(register)


def _free_unused(variants: weakref.WeakSet[ModelVariant], executor: Executor) -> None:
    """Frees the LoRA slots and the RoPE tables that none of these variants uses."""
    keys = set()
    for variant in variants:
        keys.add(variant.adapter_key)
        keys.update(rope.key for rope in variant.ropes)
    executor.keep_only(keys)


def _lookup_key(adapter: Any) -> str:
    """Returns a key that is equal for equal mixes.

    The adapter has not been checked, and need not be hashable.
    """
    if isinstance(adapter, Mapping):
        return ascii(_checked_mix(adapter))
    return ascii(adapter)


def _checked_mix(mix: Mapping[Any, Any]) -> dict[str, float]:
    """Returns a mix's weights, in the order of their names."""
    if not 0 < len(mix) <= MAX_MIXED:
        raise RequestError(f"A mix has 1 to {MAX_MIXED} adapters, not {len(mix)}.")
    for name, weight in mix.items():
        is_number = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not isinstance(name, str) or not is_number or not abs(weight) <= _MAX_WEIGHT:
            entry = f"{reprlib.repr(name)}: {reprlib.repr(weight)}"
            raise RequestError(f"A mix maps adapters' names to weights within {_MAX_WEIGHT:g}, and has {entry}.")
    return {name: float(mix[name]) for name in sorted(mix)}


def check_adapter_name(name: Any, model_names: Sequence[str]) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARS or not name.isprintable():
        raise AdapterError(f"An adapter's name is 1 to {_MAX_NAME_CHARS} printable characters: {reprlib.repr(name)}.")
    if name in model_names:
        raise AdapterError(f"{name!r} is the name of the model itself.")


def unknown_adapter_message(name: Any, known: Mapping[str, Any]) -> str:
    return f"There is no adapter {reprlib.repr(name)}. The engine has {reprlib.repr(list(known))}."
