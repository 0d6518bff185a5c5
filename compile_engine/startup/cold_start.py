"""This module opens a model through transformers and traces it, which is what makes a start a cold one."""

import dataclasses
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from compile_engine.cache.store import Cache
from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.kernels import build_kernels_soon, likely_parts
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.compiler.manifest import Manifest
from compile_engine.compiler.weights import state_shard
from compile_engine.config import EngineConfig
from compile_engine.errors import RequestError
from compile_engine.hf.draft_heads.assistant import with_blocks_for_assistant
from compile_engine.hf.draft_heads.finding import find_assistant, find_head
from compile_engine.hf.draft_heads.head import DraftHead
from compile_engine.hf.files.side_files import SideFiles
from compile_engine.hf.files.versions import FileVersions
from compile_engine.hf.generation_config import end_tokens
from compile_engine.hf.pinned_model import OpenedModel
from compile_engine.hf.source import open_model
from compile_engine.hf.trace.images import placeholder_ids
from compile_engine.hf.trace.recurrent import has_recurrent_layers
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.runner.communicator import Communicator
from compile_engine.startup.context_length import length_limit, rope_specs
from compile_engine.startup.device_policy import choose_device, compile_target, takes_twelve_bits, tape_tokens
from compile_engine.startup.identity import program_digest, weights_version
from compile_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TracedModel:
    manifest: Manifest
    tokenizer: Tokenizer | None
    bundle: ModelBundle  # it can read the weights for as long as the model's files are open


def trace_model(opened: OpenedModel, config: EngineConfig, cache: Cache) -> TracedModel:
    # All that can be refused without a trace comes first.
    bundle = open_bundle(opened.model, config, opened.files)
    source = bundle.source
    tokenizer = source.load_tokenizer(opened.options)
    generation_fields = source.generation_fields()
    limit = length_limit(bundle, config.model.max_model_len)
    rope_lengths = [rope.length for rope in rope_specs(bundle, config, limit.max_model_len)]

    if not bundle.target.triton:
        build_kernels_soon(cache, likely_parts(bundle.target))
    compile_info = build_spec(bundle, cache)
    if bundle.has_assistant:
        compile_info = compile_info._replace(spec=with_blocks_for_assistant(compile_info.spec))

    spec = compile_info.spec
    takes_images = bundle.takes_images and bool(spec.images.tables)
    hooked_paths = [point.path for point in spec.hook_points]
    manifest = Manifest(
        location=source.name if source.location else "",
        model_type=source.meta_model.config.model_type,
        revision=source.revision,
        weights_version=weights_version(opened.files),
        side_files=_side_files(source.location, takes_images),
        target=bundle.target,
        compile_info=compile_info,
        program_digest=program_digest(spec, [graph_pass.__name__ for graph_pass in bundle.passes]),
        draft_features=[hooked_paths.index(path) for path in bundle.draft_feature_paths],
        has_assistant=bundle.has_assistant,
        draft_block=source.meta_model.block if isinstance(source.meta_model, DraftHead) else None,
        vocab_size=source.vocab_size,
        generation_fields=generation_fields,
        config_end_tokens=end_tokens(getattr(source.config, "eos_token_id", None)),
        padding_token_id=None if spec.padded else bundle.numbering.padding_token_id,
        placeholder_ids=placeholder_ids(source.meta_model.config) if takes_images else frozenset(),
        max_model_len=limit.max_model_len,
        limit_note=limit.note,
        is_capped=limit.is_capped,
        rope_lengths=rope_lengths,
    )
    return TracedModel(manifest, tokenizer, bundle)


def open_bundle(model: Any, config: EngineConfig, files: FileVersions | None = None) -> ModelBundle:
    """Builds the model without its weights.

    `files` is the version that the location `model` was pinned to.
    """
    device = choose_device(config.device.device, config.parallel)
    source = open_model(model, config.model.revision, config.model.trust_remote_code)
    source = dataclasses.replace(source, files=files)
    target = compile_target(device, source, config.device, config.parallel)
    speculation = config.speculation_on(device.type)
    if has_recurrent_layers(source.meta_model):
        target = dataclasses.replace(target, tape_tokens=tape_tokens(speculation))
    feature_paths = find_assistant(source, speculation.speculative)
    has_assistant = bool(feature_paths)
    if has_assistant and target.splits_experts:
        raise RequestError("An assistant is not supported with attention_data_parallel_size.")
    if not has_assistant and (head := find_head(source, speculation.speculative)):
        feature_paths = head.feature_paths
    return ModelBundle(
        source,
        target,
        dataclasses.replace(config.passes, hook_points=(*config.passes.hook_points, *feature_paths)),
        wants_images=config.images.max_images > 0,
        draft_feature_paths=feature_paths,
        has_assistant=has_assistant,
    )


def worker_config(bundle: ModelBundle, spec: ModelSpec, config: EngineConfig, rank: int = 0) -> WorkerConfig:
    """Returns the config of a worker that reads its shard of the weights from the bundle's source."""
    return WorkerConfig(
        spec=spec,
        target=bundle.target,
        compile=config.compile,
        max_loras=config.lora.max_loras,
        micro_batches=config.parallel.micro_batches,
        communicator=Communicator(rank, spec.ranks),
        read_state=partial(state_shard, bundle.source.read_weights, spec, rank),
        owns_weights=bundle.source.owns_weights,
        twelve_bit=takes_twelve_bits(bundle.target, config),
    )


def _side_files(location: str, takes_images: bool) -> SideFiles:
    """Copies the files that are read after the start. Most folders have none."""
    has_pooling_files = os.path.exists(os.path.join(location, "modules.json"))
    if os.path.isdir(location) and not takes_images and not has_pooling_files:
        return SideFiles()
    return SideFiles.of(location)
