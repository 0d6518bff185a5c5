"""This module gives the later stages the base model's RoPE tables, without transformers if the cache has them."""

from compile_engine.compiler.stored_manifest import STORED_ROPE_ROWS
from compile_engine.config import EngineConfig
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.startup.describe import DescribedModel


def rope_tables(model: DescribedModel, config: EngineConfig, max_rows: int) -> list[RopeTable]:
    """Returns the tables, shortest first, with at most `max_rows` rows each."""
    manifest = model.manifest
    needed_rows = min(manifest.rope_lengths[-1], max_rows)
    if model.stored_rope_tables and needed_rows <= STORED_ROPE_ROWS:
        return [_truncated(table, max_rows) for table in model.stored_rope_tables]
    from compile_engine.startup.context_length import build_rope_tables

    return build_rope_tables(model.assets.bundle(), config, manifest.max_model_len, max_rows)


def _truncated(table: RopeTable, max_rows: int) -> RopeTable:
    if table.length <= max_rows:
        return table
    return RopeTable.of([rows[:max_rows] for rows in table.rows], table.length, table.label)
