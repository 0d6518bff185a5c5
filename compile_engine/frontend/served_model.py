"""This module has the record of all that preparing a request needs to know about a model."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compile_engine.errors import ErrorInfo
from compile_engine.frontend.encoder_loader import EncoderLoader
from compile_engine.frontend.hooks import HookPoints
from compile_engine.hf.generation_config import GenerationDefaults
from compile_engine.hf.sentence_transformers import PoolerConfig
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.graph_inputs import Task
from compile_engine.scheduler.sequence import ModelVariant
from compile_engine.text.tokenizer import Tokenizer


class AdapterSettings(NamedTuple):
    """These settings are the ones that only an adapter can have.

    The base model has the defaults.
    """

    sets_length: bool = False  # whether the adapter has a context length of its own
    pooler: PoolerConfig | ErrorInfo | None = None  # from its sentence-transformers files, or why they are refused
    invocation: tuple[int, ...] = ()  # the tokens from which an activated LoRA applies


_NO_ADAPTER = AdapterSettings()


@dataclass(frozen=True, eq=False, kw_only=True)
class ServedModel:
    """A served model is the base model, one of its adapters, or a mix of adapters, as requests see it.

    Start-up builds the base model's record. An adapter's is a copy with the fields that the adapter
    changes.
    """

    tokenizer: Tokenizer | None
    vocab_size: int
    variant: ModelVariant
    kv_tokens: int  # the length of the longest sequence that fits the KV pool
    defaults: GenerationDefaults
    end_tokens: frozenset[int]
    padding_token_id: int | None  # see hf/positions.py; it ends a completion, whatever the options
    task: Task
    recurrent: bool  # whether the model has recurrent layers
    length_cap: int | None  # the option max_model_len, or what a token indexer has made of it
    limit_note: str  # why max_model_len is less than the model's config says
    hooks: HookPoints
    samples_in_process: bool  # False if the ranks are other processes
    classifier: Classifier | None
    images: EncoderLoader
    adapter: AdapterSettings = _NO_ADAPTER

    @cached_property
    def max_model_len(self) -> int:
        return self.variant.ropes[-1].length
