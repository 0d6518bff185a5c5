"""The base model and its LoRA adapters, by name."""

import copy
import dataclasses
import reprlib
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from compile_engine.config import ModelConfig
from compile_engine.engine.core import EngineCore
from compile_engine.engine.input_processor import InputProcessor
from compile_engine.errors import (
    AdapterError,
    CompileEngineError,
    ErrorInfo,
    HubUnavailableError,
    ModelNotFoundError,
    RequestError,
    UnsupportedModelError,
    first_line,
)
from compile_engine.executor.worker import Executor, Worker
from compile_engine.hf.generation_config import GenerationDefaults, end_tokens, honored_fields
from compile_engine.hf.hub import find_file
from compile_engine.hf.rope import RopeModule, build_rope_table, capped_lengths
from compile_engine.hf.sentence_transformers import PoolerConfig, read_pooler_config
from compile_engine.lora.checkpoint import json_in
from compile_engine.lora.classifier import split_classifier
from compile_engine.lora.config import PeftConfig
from compile_engine.lora.gguf import for_model, open_any_adapter
from compile_engine.lora.ia3 import ia3_deltas
from compile_engine.lora.mixing import checked_mix, mix_adapters, mix_key, why_not_additive
from compile_engine.lora.packing import pack_adapter, pack_deltas
from compile_engine.lora.rope import LoRARope, rope_of
from compile_engine.lora.targets import LoRATargets
from compile_engine.lora.tokenizer import LoRATokenizers
from compile_engine.lora.vocabulary import with_resized_embeddings
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.lora_weights import PackedAdapter
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.outputs import AdapterInfo
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.scheduler.scheduler import ModelVariant, Scheduler
from compile_engine.text.tokenizer import Tokenizer

_MAX_NAME_CHARS = 256
_RECENT_MIXES = 8


class _Entry(NamedTuple):
    processor: InputProcessor
    info: AdapterInfo
    hf_config: Any


class LoRARegistry:
    """Safe to use from any thread but the engine's.

    A name is only a way to find a variant. Requests hold the variant itself, so replacing or removing an adapter never
    touches them. Its slot and its RoPE tables are freed when the last of them lets go.
    """

    def __init__(
        self,
        base: InputProcessor,
        targets: LoRATargets,
        rope_modules: Sequence[RopeModule],
        core: EngineCore,
        max_rank: int,
        config: ModelConfig,
    ) -> None:
        self._base, self._targets, self._rope_modules, self._core = base, targets, rope_modules, core
        self._max_rank, self._config = max_rank, config
        self._tokenizers = LoRATokenizers(base.tokenizer)
        self._entries: dict[str, _Entry] = {}
        self.variants = weakref.WeakSet([base.variant])  # the engine's thread alone adds to it and reads it
        # Mixes in use, and the latest ones, which so keep their slots between requests.
        self._mixes: weakref.WeakValueDictionary[Any, ModelVariant] = weakref.WeakValueDictionary()
        self._recent_mixes, self._mixing = deque[ModelVariant](maxlen=_RECENT_MIXES), threading.Lock()
        self._reading = threading.Lock()  # one adapter at a time, which bounds the memory that reading takes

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
        _check_mixable(named, self._max_rank)
        weighted = [(cast(PackedAdapter, processor.variant.adapter), mix[name]) for name, processor in named.items()]
        key = mix_key(weighted), first.variant.ropes
        with self._mixing, without_callers_modes():
            if (variant := self._mixes.get(key)) is None:
                packed, name = mix_adapters(weighted, self._targets), " + ".join(f"{mix[n]:g} {n}" for n in named)
                variant = self._core.call(lambda *_: self._registered(ModelVariant(first.variant.ropes, packed, name)))
                self._mixes[key] = variant
            if variant not in self._recent_mixes.copy():
                self._recent_mixes.append(variant)
        agrees = all(other.defaults.fields == first.defaults.fields for other in others)
        ends = first.end_tokens.union(*(other.end_tokens for other in others))
        return dataclasses.replace(
            first, variant=variant, end_tokens=ends, defaults=(first if agrees else self._base).defaults
        )

    def hf_config(self, adapter: str | None) -> Any:
        """The model's config, with the adapter's RoPE scaling."""
        return self._targets.meta_model.config if adapter is None else self._entries[adapter].hf_config

    def add(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        with self._reading, without_callers_modes():
            try:
                entry = self._read(name, source, rope_parameters)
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
        self._entries.clear()
        self._recent_mixes.clear()

    def _read(self, name: str, source: Any, rope_parameters: Any) -> _Entry:
        base, meta_model = self._base, self._targets.meta_model
        checkpoint = with_resized_embeddings(for_model(open_any_adapter(source, name), meta_model), self._targets)
        checkpoint, classifier = split_classifier(checkpoint, meta_model)
        is_ia3 = checkpoint.config.get("peft_type") == "IA3"
        config = None if is_ia3 else PeftConfig(checkpoint.config, checkpoint.config_label, self._max_rank)
        rope = rope_of(checkpoint, rope_parameters, meta_model, self._rope_modules)
        if config is None:
            packed = pack_deltas(ia3_deltas(checkpoint, self._targets), {}, {}, self._targets)
        else:
            packed = pack_adapter(checkpoint, config, self._targets, base.task == Task.GENERATE and not classifier)
            is_causal = checkpoint.config.get("task_type") == "CAUSAL_LM" and base.task == Task.GENERATE
            if config.invocation and (why_not_additive(packed) or not is_causal):
                raise config.error("alora_invocation_tokens needs plain LoRA, and the task_type CAUSAL_LM")
            if not all(0 <= token < base.vocab_size for token in config.invocation):
                raise config.error("alora_invocation_tokens has an id that is not in the model's vocabulary")
        tokenizer = self._tokenizers.open(checkpoint.location)
        vocab_size = packed.vocab_size or base.vocab_size
        defaults, ends = self._generation_defaults(checkpoint.location, tokenizer, vocab_size)
        processor = dataclasses.replace(
            base,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            variant=self._core.call(partial(self._new_variant, name, self._rope_tables(rope) if rope else (), packed)),
            defaults=defaults,
            has_own_length=rope is not None,
            pooler=self._pooler_config(checkpoint.location),
            end_tokens=ends,
            classifier=classifier or base.classifier,
            invocation=config.invocation if config else (),
        )
        hf_config = rope.scaling.config if rope else meta_model.config
        scaled = copy.deepcopy(hf_config.get_text_config(decoder=True).rope_parameters) if rope else None
        info = AdapterInfo(checkpoint.location or None, packed.rank, processor.max_model_len, scaled)
        return _Entry(processor, info, hf_config)

    def _generation_defaults(
        self, location: str, tokenizer: Tokenizer | None, vocab_size: int
    ) -> tuple[GenerationDefaults, frozenset[int]]:
        base, file = self._base, find_file(location, "generation_config.json") if location else None
        fields, enabled = json_in(file) if file else {}, self._config.generation_config == "auto"
        try:
            own = honored_fields(fields, str(file), tokenizer is not None, enabled)
            ends = base.end_tokens | end_tokens(own.get("eos_token_id"), tokenizer and tokenizer.inner.eos_token_id)
            return GenerationDefaults.of(base.defaults.under(own), str(file), vocab_size, ends), ends
        except CompileEngineError as error:
            raise AdapterError(str(error)) from None

    def _pooler_config(self, location: str) -> PoolerConfig | ErrorInfo | None:
        if not location or not find_file(location, "modules.json"):
            return None
        model = self._targets.meta_model
        try:
            return read_pooler_config(location, None, model.config, self._base.task, causal=model.can_generate())
        except UnsupportedModelError as error:  # it may still generate
            return ErrorInfo(str(error), RequestError)

    def _rope_tables(self, rope: LoRARope) -> list[RopeTable]:
        lengths = capped_lengths(rope.scaling.lengths, self._config.max_model_len)
        tables = [build_rope_table(rope.scaling.rope_modules, length, self._base.kv_tokens) for length in lengths]
        return [table._replace(length=min(table.length, rope.limit)) for table in tables]

    def _new_variant(
        self, name: str, tables: Sequence[RopeTable], packed: PackedAdapter, _: Scheduler, executor: Executor
    ) -> ModelVariant:
        ropes = executor.collective_rpc(Worker.add_rope_tables, tables)[0] if tables else self._base.variant.ropes
        return self._registered(ModelVariant(ropes, packed, name))

    def _registered(self, variant: ModelVariant) -> ModelVariant:
        """In the engine's thread."""
        self.variants.add(variant)
        # The finalizer outlives the registry, and so must not hold it.
        weakref.finalize(variant, self._core.call_soon, partial(_free_unused, self.variants)).atexit = False
        return variant


def _check_mixable(named: Mapping[str, InputProcessor], max_rank: int) -> None:
    (first_name, first), rank = next(iter(named.items())), 0
    for name, processor in named.items():
        adapter = cast(PackedAdapter, processor.variant.adapter)
        rank, problem = rank + adapter.rank, why_not_additive(adapter)
        if processor.variant.ropes != first.variant.ropes:
            problem = f"has another RoPE scaling or context length than {first_name!r}"
        if _text_settings(processor.tokenizer) != _text_settings(first.tokenizer):
            problem = f"has another chat template or tokenizer than {first_name!r}"
        if processor.pooler != first.pooler:
            problem = f"has another pooling config than {first_name!r}"
        if processor.invocation or (processor.classifier and processor.classifier.weight is not None):
            problem = "is an activated LoRA" if processor.invocation else "has a classification head of its own"
        if problem:
            raise RequestError(f"The adapter {name!r} cannot be mixed: it {problem}.")
    if rank > max_rank:
        raise RequestError(f"The ranks of a mix add up, here to {rank}, which needs max_lora_rank={rank}.")


def _text_settings(tokenizer: Tokenizer | None) -> Any:
    return tokenizer and (tokenizer.inner.chat_template, tokenizer.inner.vocab_size, tokenizer.added_tokens)


def check_adapter_name(name: Any, model: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_CHARS or not name.isprintable():
        raise AdapterError(f"An adapter's name is 1 to {_MAX_NAME_CHARS} printable characters: {reprlib.repr(name)}.")
    if name == model:
        raise AdapterError(f"{name!r} is the name of the model itself.")


def unknown_adapter(name: Any, known: Mapping[str, Any]) -> str:
    return f"There is no adapter {reprlib.repr(name)}. The engine has {reprlib.repr(list(known))}."


def _free_unused(variants: weakref.WeakSet[ModelVariant], executor: Executor) -> None:
    executor.keep_only({key for used in variants for key in (used.adapter_key, *(rope.key for rope in used.ropes))})
