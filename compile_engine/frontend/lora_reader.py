"""This module reads an adapter's files, or a mix of adapters, into what their requests need.

It is the only part of serving adapters that needs transformers.
"""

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
from compile_engine.frontend.drafter_lora import DrafterLoRAReader
from compile_engine.frontend.served_model import AdapterSettings, ServedModel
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

# This function registers an adapter's variant under a name. Without RoPE tables, the variant has
# the base model's. Its last argument is the LoRA for the drafter.
NewVariant = Callable[[str, Sequence[RopeTable], PackedAdapter, PackedAdapter | None], ModelVariant]


class LoadedAdapter(NamedTuple):
    model: ServedModel
    info: AdapterInfo
    hf_config: Any  # the base model's, with the adapter's RoPE scaling


class LoRAReader:
    def __init__(
        self,
        *,
        base: ServedModel,
        targets: LoRATargets,
        rope_modules: Sequence[RopeModule],
        new_variant: NewVariant,
        max_rank: int,
        drafter_loras: DrafterLoRAReader | None,
        config: ModelConfig,
    ) -> None:
        self._base = base
        self.targets = targets
        self._rope_modules = rope_modules
        self._new_variant = new_variant
        self._max_rank = max_rank
        self._drafter_loras = drafter_loras
        self._config = config
        self._tokenizers = LoRATokenizers(base.tokenizer)

    def mix(self, parts: Mapping[str, ServedModel], weights: Mapping[str, float]) -> Mix:
        """Returns the recipe of a mix. Raises RequestError if the adapters do not add."""
        _check_mixable(parts, self._max_rank)
        weighted = [(_packed_adapter(model), weights[name]) for name, model in parts.items()]
        return Mix(weighted, self.targets)

    def read(self, name: str, source: Any, rope_parameters: Any) -> LoadedAdapter:
        """Reads, checks and packs an adapter, and registers its variant."""
        base = self._base
        meta_model = self.targets.meta_model
        checkpoint = for_model(open_any_adapter(source, name), meta_model)
        checkpoint = with_resized_embeddings(checkpoint, self.targets)
        checkpoint, classifier = split_classifier(checkpoint, meta_model)
        lora_config = None
        if checkpoint.config.get("peft_type") != "IA3":
            lora_config = PeftConfig(checkpoint.config, checkpoint.config_label, self._max_rank)
        rope = rope_of(checkpoint, rope_parameters, meta_model, self._rope_modules)
        if lora_config is None:
            packed = pack_ia3(checkpoint, self.targets)
        else:
            generates = base.task == Task.GENERATE and not classifier
            packed = pack_adapter(checkpoint, lora_config, self.targets, generates)
            self._check_invocation(checkpoint, lora_config, packed)

        tokenizer = self._tokenizers.open(checkpoint.location)
        vocab_size = packed.vocab_size or base.vocab_size
        defaults, stop_token_ids = self._generation_defaults(checkpoint, tokenizer, vocab_size)
        drafter_lora = None
        if self._drafter_loras and checkpoint.location:
            drafter_lora = self._drafter_loras.read(checkpoint.location)
        variant = self._new_variant(name, self._rope_tables(rope) if rope else (), packed, drafter_lora)
        settings = AdapterSettings(
            sets_length=rope is not None,
            pooler=self._pooler_config(checkpoint.location),
            invocation=lora_config.invocation if lora_config else (),
        )
        model = dataclasses.replace(
            base,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            variant=variant,
            defaults=defaults,
            end_tokens=stop_token_ids,
            classifier=classifier or base.classifier,
            adapter=settings,
        )

        hf_config = meta_model.config
        scaling = None
        if rope:
            hf_config = rope.scaling.config
            scaling = copy.deepcopy(hf_config.get_text_config(decoder=True).rope_parameters)
        info = AdapterInfo(
            source=checkpoint.location or None,
            rank=packed.rank,
            max_model_len=model.max_model_len,
            rope_parameters=scaling,
        )
        return LoadedAdapter(model, info, hf_config)

    def _check_invocation(self, checkpoint: LoRACheckpoint, config: PeftConfig, packed: PackedAdapter) -> None:
        """Refuses an activated LoRA that cannot be served."""
        if not config.invocation:
            return
        is_causal = checkpoint.config.get("task_type") == "CAUSAL_LM" and self._base.task == Task.GENERATE
        if why_not_additive(packed) or not is_causal:
            raise config.error("alora_invocation_tokens needs plain LoRA, and the task_type CAUSAL_LM")
        if not all(0 <= token < self._base.vocab_size for token in config.invocation):
            raise config.error("alora_invocation_tokens has an id that is not in the model's vocabulary")

    def _generation_defaults(
        self, checkpoint: LoRACheckpoint, tokenizer: Tokenizer | None, vocab_size: int
    ) -> tuple[GenerationDefaults, frozenset[int]]:
        """Returns the adapter's generation defaults and its end tokens, both on top of the base model's."""
        file = None
        if checkpoint.location:
            file = find_file(checkpoint.location, "generation_config.json")
        fields = self._defaults_in_model_config(checkpoint) | dict(checkpoint.generation_fields)
        if file:
            fields |= json_in(file)
        label = str(file or checkpoint.model_config_label)
        is_enabled = self._config.generation_config == "auto"
        try:
            honored = honored_fields(fields, label, tokenizer is not None, is_enabled)
            tokenizer_eos = tokenizer.eos_token_id if tokenizer else None
            ends = end_tokens(honored.get("eos_token_id"), tokenizer_eos) | self._base.end_tokens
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
        except UnsupportedModelError as error:  # the adapter may still generate, so only pooling requests fail
            return ErrorInfo(str(error), RequestError)

    def _rope_tables(self, rope: LoRARope) -> list[RopeTable]:
        tables = []
        for length in capped_lengths(rope.scaling.lengths, self._base.length_cap):
            table = build_rope_table(rope.scaling.rope_modules, length, self._base.kv_tokens)
            tables.append(table._replace(length=min(table.length, rope.limit)))
        return tables


def _packed_adapter(model: ServedModel) -> PackedAdapter:
    return cast(PackedAdapter, model.variant.adapter)


def _check_mixable(parts: Mapping[str, ServedModel], max_rank: int) -> None:
    first_name = next(iter(parts))
    for name, model in parts.items():
        if problem := _why_not_mixable(model, first_name, parts[first_name]):
            raise RequestError(f"The adapter {name!r} cannot be mixed: it {problem}.")
    rank = sum(_packed_adapter(model).rank for model in parts.values())
    if rank > max_rank:
        raise RequestError(f"The ranks of a mix add up, here to {rank}, which needs max_lora_rank={rank}.")


def _why_not_mixable(model: ServedModel, first_name: str, first: ServedModel) -> str | None:
    """Returns the reason why an adapter cannot be mixed with the mix's first, if there is one."""
    if model.adapter.invocation:
        return "is an activated LoRA"
    if model.classifier and model.classifier.weight is not None:
        return "has a classification head of its own"
    if model.adapter.pooler != first.adapter.pooler:
        return f"has another pooling config than {first_name!r}"
    if _text_settings(model.tokenizer) != _text_settings(first.tokenizer):
        return f"has another chat template or tokenizer than {first_name!r}"
    if model.variant.ropes != first.variant.ropes:
        return f"has another RoPE scaling or context length than {first_name!r}"
    return why_not_additive(_packed_adapter(model))


def _text_settings(tokenizer: Tokenizer | None) -> Any:
    """Returns what two tokenizers must have in common for their adapters to be mixed."""
    if tokenizer is None:
        return None
    return tokenizer.chat_template, tokenizer.num_base_tokens, tokenizer.added_tokens
