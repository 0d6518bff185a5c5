"""From an adapter's files, or from a mix, to what its requests need. Only this side of adapters needs transformers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from compile_engine.config import ModelConfig
from compile_engine.errors import (
    AdapterError,
    CompileEngineError,
    ErrorInfo,
    RequestError,
    UnsupportedModelError,
)
from compile_engine.frontend.input_processor import InputProcessor
from compile_engine.hf.files.generation import sampling_defaults_in
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.generation_config import GenerationDefaults, end_tokens, honored_fields
from compile_engine.hf.rope import RopeModule, build_rope_table, capped_lengths
from compile_engine.hf.sentence_transformers import PoolerConfig, read_pooler_config
from compile_engine.lora.classifier import split_classifier
from compile_engine.lora.files.checkpoint import LoRACheckpoint, json_in
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.files.gguf import for_model, open_any_adapter
from compile_engine.lora.files.tokenizer import LoRATokenizers
from compile_engine.lora.ia3 import pack_ia3
from compile_engine.lora.mixing import Mix, why_not_additive
from compile_engine.lora.packing import pack_adapter
from compile_engine.lora.rope import LoRARope, rope_of
from compile_engine.lora.targets import LoRATargets
from compile_engine.lora.vocabulary import with_resized_embeddings
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.lora_weights import PackedAdapter
from compile_engine.outputs import AdapterInfo
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.scheduler.sequence import ModelVariant
from compile_engine.text.tokenizer import Tokenizer

NewVariant = Callable[[str, Sequence[RopeTable], PackedAdapter], ModelVariant]  # without tables, it has the model's


class LoadedAdapter(NamedTuple):
    processor: InputProcessor
    info: AdapterInfo
    hf_config: Any


class LoRAReader:
    def __init__(
        self,
        base: InputProcessor,
        targets: LoRATargets,
        rope_modules: Sequence[RopeModule],
        new_variant: NewVariant,
        max_rank: int,
        config: ModelConfig,
    ) -> None:
        self._base = base
        self.targets = targets
        self._rope_modules = rope_modules
        self._new_variant = new_variant
        self._max_rank = max_rank
        self._config = config
        self._tokenizers = LoRATokenizers(base.tokenizer)

    def mix(self, named: Mapping[str, InputProcessor], mix: Mapping[str, float]) -> Mix:
        """Returns the recipe of a mix. Raises RequestError if the adapters do not add."""
        _check_mixable(named, self._max_rank)
        weighted = [(cast(PackedAdapter, processor.variant.adapter), mix[name]) for name, processor in named.items()]
        return Mix(weighted, self.targets)

    def read(self, name: str, source: Any, rope_parameters: Any) -> LoadedAdapter:
        base = self._base
        meta_model = self.targets.meta_model
        checkpoint = with_resized_embeddings(for_model(open_any_adapter(source, name), meta_model), self.targets)
        checkpoint, classifier = split_classifier(checkpoint, meta_model)
        is_ia3 = checkpoint.config.get("peft_type") == "IA3"
        config = None if is_ia3 else PeftConfig(checkpoint.config, checkpoint.config_label, self._max_rank)
        rope = rope_of(checkpoint, rope_parameters, meta_model, self._rope_modules)
        if config is None:
            packed = pack_ia3(checkpoint, self.targets)
        else:
            packed = pack_adapter(checkpoint, config, self.targets, base.task == Task.GENERATE and not classifier)
            is_causal = checkpoint.config.get("task_type") == "CAUSAL_LM" and base.task == Task.GENERATE
            if config.invocation and (why_not_additive(packed) or not is_causal):
                raise config.error("alora_invocation_tokens needs plain LoRA, and the task_type CAUSAL_LM")
            if not all(0 <= token < base.vocab_size for token in config.invocation):
                raise config.error("alora_invocation_tokens has an id that is not in the model's vocabulary")
        tokenizer = self._tokenizers.open(checkpoint.location)
        vocab_size = packed.vocab_size or base.vocab_size
        defaults, ends = self._generation_defaults(checkpoint, tokenizer, vocab_size)
        processor = dataclasses.replace(
            base,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            variant=self._new_variant(name, self._rope_tables(rope) if rope else (), packed),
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
        return LoadedAdapter(processor, info, hf_config)

    def _generation_defaults(
        self, checkpoint: LoRACheckpoint, tokenizer: Tokenizer | None, vocab_size: int
    ) -> tuple[GenerationDefaults, frozenset[int]]:
        file = find_file(checkpoint.location, "generation_config.json") if checkpoint.location else None
        fields = self._defaults_in_model_config(checkpoint) | dict(checkpoint.generation_fields)
        if file:
            fields |= json_in(file)
        label = str(file or checkpoint.model_config_label)
        try:
            honored = honored_fields(fields, label, tokenizer is not None, self._config.generation_config == "auto")
            ends = end_tokens(honored.get("eos_token_id"), tokenizer and tokenizer.inner.eos_token_id)
            ends |= self._base.end_tokens
            return GenerationDefaults.of(self._base.defaults.under(honored), label, vocab_size, ends), ends
        except CompileEngineError as error:
            raise AdapterError(str(error)) from None

    def _defaults_in_model_config(self, checkpoint: LoRACheckpoint) -> dict[str, Any]:
        """Returns the sampling defaults in the adapter's config.json, but for those that only repeat the model's."""
        config = self.targets.meta_model.config
        of_model = sampling_defaults_in(config.to_dict(), config)
        of_adapter = sampling_defaults_in(checkpoint.model_config, config)
        return {name: value for name, value in of_adapter.items() if value != of_model.get(name)}

    def _pooler_config(self, location: str) -> PoolerConfig | ErrorInfo | None:
        if not location or not find_file(location, "modules.json"):
            return None
        model = self.targets.meta_model
        try:
            return read_pooler_config(location, None, model.config, self._base.task, causal=model.can_generate())
        except UnsupportedModelError as error:  # it may still generate
            return ErrorInfo(str(error), RequestError)

    def _rope_tables(self, rope: LoRARope) -> list[RopeTable]:
        lengths = capped_lengths(rope.scaling.lengths, self._config.max_model_len)
        tables = [build_rope_table(rope.scaling.rope_modules, length, self._base.kv_tokens) for length in lengths]
        return [table._replace(length=min(table.length, rope.limit)) for table in tables]


def _check_mixable(named: Mapping[str, InputProcessor], max_rank: int) -> None:
    (first_name, first) = next(iter(named.items()))
    rank = 0
    for name, processor in named.items():
        adapter = cast(PackedAdapter, processor.variant.adapter)
        rank = rank + adapter.rank
        problem = why_not_additive(adapter)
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
