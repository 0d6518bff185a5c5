"""This module settles how long a sequence may be, and builds the base model's RoPE tables for that length."""

from collections.abc import Sequence
from typing import NamedTuple

from compile_engine.compiler.build import ModelBundle
from compile_engine.config import EngineConfig
from compile_engine.errors import RequestError
from compile_engine.hf.rope import (
    RopeModule,
    build_rope_table,
    capped_lengths,
    check_rows_are_fixed,
    named_length,
    own_table_lengths,
)
from compile_engine.hf.rope_scaling import rescale
from compile_engine.hf.token_indexers import indexer_budget
from compile_engine.hf.trace.recurrent import has_recurrent_layers
from compile_engine.metadata.graph_inputs import Task
from compile_engine.runner.rope_cache import MAX_LENGTH, RopeTable

_RECURRENT_LENGTH = 2**20  # nothing limits a model like Mamba, which knows no positions


class LengthLimit(NamedTuple):
    """A length limit is the option `max_model_len`, or the budget of a token indexer.

    The manifest keeps its fields.
    """

    max_model_len: int | None
    note: str = ""
    is_capped: bool = False


class RopeSpec(NamedTuple):
    """A RoPE spec describes one of the base model's tables.

    A request uses the first table that is long enough.
    """

    rope_modules: Sequence[RopeModule]
    length: int


def length_limit(bundle: ModelBundle, asked: int | None) -> LengthLimit:
    """Resolves the option `max_model_len`.

    A model with sparse attention is held to its token indexer's budget.
    """
    source = bundle.source
    budget = indexer_budget(source.meta_model)
    model_length = own_table_lengths(source.config, bundle.rope_modules)[-1]
    reachable_length = MAX_LENGTH if bundle.rope_modules else model_length  # RoPE can be scaled
    if budget is None or (asked or reachable_length) < budget:
        return LengthLimit(asked)
    reason = f"Sparse attention is served only within the token indexer's budget of {budget}, where it is exact."
    if asked and asked > budget:
        raise RequestError(f"max_model_len={asked} is not supported for {source.name}. {reason}")
    return LengthLimit(budget, note=f" {reason}", is_capped=not asked and budget < model_length)


def rope_specs(bundle: ModelBundle, config: EngineConfig, max_model_len: int | None) -> list[RopeSpec]:
    """Lists the base model's tables, shortest first, up to the resolved `max_model_len`."""
    modules = bundle.rope_modules
    lengths = _unscaled_lengths(bundle)
    # A larger value may be meant for an adapter, if the model can be scaled at all.
    most_allowed = max(lengths[-1], MAX_LENGTH) if modules else lengths[-1]
    if max_model_len and max_model_len > most_allowed:
        raise RequestError(f"max_model_len={max_model_len} is more than the model's limit of {lengths[-1]} tokens.")

    task = bundle.source.task
    warmup_shapes = config.compile.warmup_shapes
    if warmup_shapes and task != Task.GENERATE:
        if task == Task.SCORE or bundle.signature.padded:
            raise RequestError("warmup_shapes is not supported for a cross-encoder, or an encoder that runs padded.")
        lengths = (min(lengths[0], warmup_shapes[-1]),)  # a text must fit one step

    if config.model.long_context is None:
        return [RopeSpec(modules, length) for length in capped_lengths(lengths, max_model_len)]
    try:
        scaled = rescale(bundle.source.meta_model, modules, config.model.long_context)
    except ValueError as error:
        raise RequestError(f"long_context cannot be used: {str(error).rstrip('.')}.") from None
    model_length = lengths[-1]
    scaled_length = scaled.lengths[-1]
    if scaled_length <= model_length:
        raise RequestError(f"long_context gives {scaled_length} tokens, no more than the model's own {model_length}.")
    return [
        RopeSpec(modules if length <= model_length else scaled.rope_modules, length)
        for length in capped_lengths((*lengths, scaled_length), max_model_len)
    ]


def build_rope_tables(
    bundle: ModelBundle, config: EngineConfig, max_model_len: int | None, max_rows: int
) -> list[RopeTable]:
    specs = rope_specs(bundle, config, max_model_len)
    tables = [build_rope_table(spec.rope_modules, spec.length, max_rows) for spec in specs]
    check_rows_are_fixed(bundle.rope_modules, tables[0])
    return tables


def _unscaled_lengths(bundle: ModelBundle) -> tuple[int, ...]:
    """Returns the length of each table that the model's own config gives it."""
    source = bundle.source
    if not bundle.rope_modules and has_recurrent_layers(source.meta_model) and not named_length(source.config):
        return (_RECURRENT_LENGTH,)
    lengths = own_table_lengths(source.config, bundle.rope_modules)
    return tuple(length - bundle.numbering.offset for length in lengths)
