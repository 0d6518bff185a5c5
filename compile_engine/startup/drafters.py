"""This stage starts the model that drafts: a 4-bit copy or an assistant in the workers, another model, or a head.

It comes before the served model's caches are sized, which so leave room for it. A drafter's own
`speculative` is NGRAM: that starts no further model, and gives its recurrent layers their tapes.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.manifest import Manifest
from compile_engine.config import MTP, NGRAM, SELF, EngineConfig
from compile_engine.engine.background import CompileJob, DraftJob
from compile_engine.errors import CompileEngineError, RequestError, UnsupportedModelError, first_line, logger
from compile_engine.executor.worker import Executor, Worker, run_draft_pass
from compile_engine.frontend.drafter_lora import AdaptableDrafter
from compile_engine.hf.draft_heads.pinned import STATE_HOOK_POINT, PinnedHead
from compile_engine.hf.files.versions import read_one_version
from compile_engine.hf.pinned_model import PinnedModel, read_pinned
from compile_engine.metadata.graph_inputs import CompileTarget, Quantized, Task
from compile_engine.metadata.plan import ChunkResult, StepPlan
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.speculation.assistant_caches import AssistantCaches
from compile_engine.scheduler.speculation.block_caches import BlockCaches
from compile_engine.scheduler.speculation.draft import StepCosts
from compile_engine.scheduler.speculation.draft_caches import DraftCaches, DrafterResources, OwnCaches, SharedCaches
from compile_engine.scheduler.speculation.draft_model import DraftModel
from compile_engine.scheduler.speculation.head_caches import HeadCaches
from compile_engine.startup.describe import DescribedModel, describe
from compile_engine.startup.load import LoadedWorkers, load, worker_configs
from compile_engine.startup.resolve import ResolvedOptions, resolve
from compile_engine.startup.size import size
from compile_engine.startup.warm_up import warm_up
from compile_engine.text.tokenizer import Tokenizer

_MEMORY_SHARE = 0.15  # of what the served model's caches could take, for those of another model
_MAX_LORAS = 4  # in one pass of another model
_MAX_OTHER_TOKENS = 0.01  # the share of two vocabularies that may differ, as special tokens do


@dataclass(frozen=True, kw_only=True)
class StartedDrafter:
    draft_model_for: Callable[[CacheCoordinator], DraftModel]  # is given a rank's caches of the served model
    tape_tokens: int  # of its recurrent layers, or 0
    nbytes: int  # that it holds on the served model's device
    compile_job: DraftJob | None
    adaptable: AdaptableDrafter | None = None  # if it takes LoRAs of its own


class _Served(NamedTuple):
    model: DescribedModel
    config: EngineConfig
    resolved: ResolvedOptions


def start_drafter(
    pinned: PinnedModel,
    served: DescribedModel,
    workers: LoadedWorkers,
    config: EngineConfig,
    resolved: ResolvedOptions,
    cache: Cache,
) -> StartedDrafter | None:
    """Returns None if no model drafts."""
    if served.manifest.has_assistant:
        return _start_assistant(pinned, _Served(served, config, resolved), workers.executor, cache)
    if served.manifest.draft_features:
        return _start_head(pinned, _Served(served, config, resolved), cache)
    source = config.speculation.draft_model
    if source is None:
        return None
    if source == SELF:
        return _start_copy(pinned, served, workers.executor, config, resolved, cache)
    draft_config = config_of_draft_model(config)
    start = partial(_start_other_model, config=draft_config, served=_Served(served, config, resolved), cache=cache)
    try:
        return read_pinned(source, draft_config, start)
    except CompileEngineError as error:
        raise type(error)(f"speculative names a draft model, which cannot be used: {error}") from None


def config_of_copy(config: EngineConfig, served: CompileTarget) -> EngineConfig:
    """Returns the options of the 4-bit copy, which reads the served model's caches and adapters."""
    return config.replace(
        quantization="int4",
        dtype=_dtype_name(served.weight_dtype),
        matmul_dtype="auto",
        kv_cache_dtype=_dtype_name(served.kv_dtype),
        speculative=NGRAM,
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def config_of_draft_model(config: EngineConfig) -> EngineConfig:
    """Returns the options of another model. It has one rank, in this process, and a Ray cluster's GPUs are not here."""
    return EngineConfig().replace(
        device="cpu" if config.parallel.executor == "ray" else config.device.device,
        trust_remote_code=config.model.trust_remote_code,
        generation_config="none",
        compile=config.compile.compile,
        backend=config.compile.backend,
        max_num_seqs=min(config.scheduler.max_num_seqs, 64),
        max_num_batched_tokens=config.scheduler.max_num_batched_tokens,
        enable_prefix_caching=config.scheduler.enable_prefix_caching,
        kv_cache_tokens=config.scheduler.kv_cache_tokens,
        max_loras=min(config.lora.max_loras, _MAX_LORAS),
        max_images=0,
        speculative=NGRAM,
        num_speculative_tokens=config.speculation.num_speculative_tokens,
    )


def _resolve_like(served: ResolvedOptions, pinned: PinnedModel, config: EngineConfig, cache: Cache) -> ResolvedOptions:
    # If transformers has been imported since, that was our own doing.
    return dataclasses.replace(resolve(pinned, config, cache), uses_manifest=served.uses_manifest)


def _start_copy(
    pinned: PinnedModel,
    served: DescribedModel,
    executor: Executor,
    config: EngineConfig,
    resolved: ResolvedOptions,
    cache: Cache,
) -> StartedDrafter:
    config = config_of_copy(config, served.manifest.target)
    with ExitStack() as open_files:
        copy = describe(pinned, config, _resolve_like(resolved, pinned, config, cache), cache, open_files)
        source = copy.source_bundle.source if copy.source_bundle else None
        nbytes = executor.load_drafter(worker_configs(copy, config, cache), source)
    return _in_workers(
        executor,
        _Served(served, config, resolved),
        SharedCaches,
        vocab_size=None,
        tape_tokens=copy.manifest.target.tape_tokens,
        nbytes=nbytes,
        compile_job=copy.compile_job,
    )


def _start_assistant(pinned: PinnedModel, served: _Served, executor: Executor, cache: Cache) -> StartedDrafter:
    from compile_engine.startup.assistant import load_assistant

    manifest = served.model.manifest
    assistant = load_assistant(pinned, manifest, executor, served.config, served.resolved, cache)
    (hook_point,) = manifest.draft_features
    (state,) = assistant.spec.hook_points
    return _in_workers(
        executor,
        served,
        lambda _: AssistantCaches(hook_point, manifest.vocab_size, state_size=state.shape[-1]),
        vocab_size=assistant.spec.num_logits,
        tape_tokens=0,
        nbytes=assistant.nbytes,
        compile_job=assistant.compile_job,
    )


def _in_workers(
    executor: Executor,
    served: _Served,
    caches_for: Callable[[CacheCoordinator], DraftCaches],
    *,
    vocab_size: int | None,
    tape_tokens: int,
    nbytes: int,
    compile_job: CompileJob | None,
) -> StartedDrafter:
    """Returns the drafter that the served model's workers have loaded."""
    limits = served.resolved.step_limits
    served_vocab_size = served.model.manifest.vocab_size

    def run(plan: StepPlan) -> list[ChunkResult]:
        return executor.with_plan(run_draft_pass, plan)[0]

    def draft_model_for(caches: CacheCoordinator) -> DraftModel:
        return DraftModel(
            run,
            caches_for(caches),
            costs=StepCosts(limits.draft_tokens),
            max_tokens=limits.tokens,
            served_vocab_size=served_vocab_size,
            vocab_size=vocab_size,
        )

    switch = partial(executor.collective_rpc, Worker.use_compiled_drafter)
    return StartedDrafter(
        draft_model_for=draft_model_for,
        tape_tokens=tape_tokens,
        nbytes=nbytes,
        compile_job=compile_job and DraftJob(compile_job, switch),
    )


def config_of_head(config: EngineConfig, served: CompileTarget) -> EngineConfig:
    """On a CPU a pass takes as long as reading its weights, so a head is quantized, unless its checkpoint is."""
    is_stored_quantized = served.quantized == Quantized.AS_STORED and config.speculation.draft_model in (None, MTP)
    quantization = config.device.quantization
    if served.device_type == "cpu" and not is_stored_quantized:
        quantization = "int4"
    return config_of_draft_model(config).replace(
        hook_points=(STATE_HOOK_POINT,),
        enable_prefix_caching=False,
        quantization=quantization,
    )


def _start_head(pinned: PinnedModel, served: _Served, cache: Cache) -> StartedDrafter | None:
    """Returns None if the head cannot be used and nobody has asked for it by name."""
    head = PinnedHead.of(pinned, served.config)
    head_config = config_of_head(served.config, served.model.manifest.target)
    start = partial(_start_other_model, config=head_config, served=served, cache=cache)
    with excusing_unnamed_head(served.config):
        return read_one_version(head, start)
    return None


@contextmanager
def excusing_unnamed_head(config: EngineConfig) -> Iterator[None]:
    """Turns a head's error into a warning, unless the user has asked for that head by name."""
    try:
        yield
    except Exception as error:
        if config.speculation.draft_model is not None:
            raise
        logger.warning("Only n-grams draft, since the model's MTP head cannot start: %s", first_line(error))


def _start_other_model(pinned: PinnedModel, config: EngineConfig, served: _Served, cache: Cache) -> StartedDrafter:
    """Runs the served model's stages for another one."""
    served_manifest = served.model.manifest
    resolved = _resolve_like(served.resolved, pinned, config, cache)
    with ExitStack() as undo:
        with ExitStack() as open_files:
            model = describe(pinned, config, resolved, cache, open_files)
            if model.manifest.spec.task != Task.GENERATE:
                raise RequestError(f"{model.manifest.name} generates no text.")
            _check_vocabulary(served.model.assets.tokenizer, model.assets.tokenizer, model.manifest.name)
            workers = load(model, config, cache, undo)
        model = model.without_weights()
        if model.manifest.spec.recurrent:  # its chunks do not stop where checkpoints are due
            config = config.replace(enable_prefix_caching=False)
        caches = size(model, workers, config, resolved, share=_memory_share(served.config, model.manifest.target))
        program = warm_up(model, workers, caches, config, resolved)
        for shape in workers.executor.collective_rpc(Worker.graph_shapes, (), 0)[0]:
            workers.executor.collective_rpc(Worker.capture_graph, shape)
        undo.pop_all()

    executor = workers.executor
    resources = DrafterResources(
        caches=caches.coordinator,
        rope=program.base_variant.ropes[0],
        vocab_size=model.manifest.vocab_size,
        max_loras=config.lora.max_loras,
        max_tokens=resolved.step_limits.tokens,
    )
    draft_model = DraftModel(
        lambda plan: executor.execute(plan).chunks,
        _draft_caches(model.manifest, served_manifest, resources),
        costs=StepCosts(resolved.step_limits.draft_tokens),
        max_tokens=resolved.step_limits.tokens,
        served_vocab_size=served_manifest.vocab_size,
        vocab_size=model.manifest.spec.num_logits,
        close=executor.close,
    )
    memory = workers.memory
    nbytes = memory.weights + caches.num_blocks * memory.kv_block + caches.num_state_slots * memory.state_slot
    shares_device = model.manifest.target.device_type == served_manifest.target.device_type
    switch = partial(executor.collective_rpc, Worker.use_compiled)
    return StartedDrafter(
        draft_model_for=lambda _: draft_model,
        tape_tokens=model.manifest.target.tape_tokens,
        nbytes=nbytes if shares_device else 0,
        compile_job=model.compile_job and DraftJob(model.compile_job, switch),
        adaptable=AdaptableDrafter(
            bundle=model.assets.bundle,
            spec=model.manifest.spec,
            executor=executor,
        ),
    )


def _memory_share(served: EngineConfig, target: CompileTarget) -> float:
    if target.device_type == "cpu":  # replicas may share a host
        return _MEMORY_SHARE / served.parallel.data_parallel_size
    return _MEMORY_SHARE * (served.scheduler.gpu_memory_utilization or 1)


def _draft_caches(drafting: Manifest, served: Manifest, resources: DrafterResources) -> DraftCaches:
    if not served.draft_features:
        return OwnCaches(resources)
    if drafting.spec.recurrent:
        raise UnsupportedModelError("A draft head with recurrent layers is not supported.")
    (state,) = drafting.spec.hook_points
    if block := drafting.draft_block:
        return BlockCaches(resources, served.draft_features, state_size=state.shape[-1], block=block)
    return HeadCaches(resources, served.draft_features, state_size=state.shape[-1])


def _check_vocabulary(served: Tokenizer | None, drafting: Tokenizer | None, name: str) -> None:
    """Refuses a model whose drafts would all be wrong. Without both tokenizers, only its acceptance can tell."""
    if served is None or drafting is None:
        return
    token_ids = list(range(min(served.num_base_tokens, drafting.num_base_tokens)))
    pairs = zip(token_ids, served.spellings(token_ids), drafting.spellings(token_ids), strict=True)
    differences = [(token_id, ours, theirs) for token_id, ours, theirs in pairs if ours != theirs]
    if len(differences) > _MAX_OTHER_TOKENS * len(token_ids):
        token_id, ours, theirs = differences[-1]
        raise RequestError(
            f"{name} has another vocabulary: {len(differences)} tokens differ. "
            f"Its token {token_id} is {theirs!r}, and the served model's is {ours!r}."
        )
