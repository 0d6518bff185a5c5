"""A scheduler's steps, without a model."""

from types import SimpleNamespace

from compile_engine.metadata.cache_spec import CacheKind, CacheSpec
from compile_engine.metadata.plan import MaskSpec, RopeSlice
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.cache_identity import CacheIdentity
from compile_engine.scheduler.sequence import ModelVariant, SequenceState, SequenceUpdate

SPANS = (RopeSlice(b"short", 0, 40), RopeSlice(b"long", 40, 200))
IDENTITY = CacheIdentity(weights="a", program="b", dtypes="c", layout="d", sharding="e")
GROUPS = [[MaskSpec()], [MaskSpec(window=5)], [MaskSpec(window=20), MaskSpec(), MaskSpec(chunk=24)]]


def caches_of(num_blocks, caching, groups=GROUPS[0], step_tokens=2**62, slots=0, identity=IDENTITY, **options):
    specs = [*map(CacheSpec.of_attention, groups), *[CacheSpec(CacheKind.RECURRENT)] * bool(slots)]
    return CacheCoordinator(specs, num_blocks, caching, step_tokens, slots, identity=identity, **options)


def sequence(token_ids, max_tokens, spans=SPANS[1:], adapter=None, **options):
    variant = ModelVariant(spans, adapter and SimpleNamespace(key=adapter.encode(), rank=1))
    return SequenceState(list(token_ids), len(token_ids), variant, SamplingParams(max_tokens=max_tokens, **options))


def run_step(scheduler):
    """Returns the step, and removes what it finished."""
    step = scheduler.schedule()
    new = [[1] if chunk.sample else [] for chunk in step.plan.chunks]
    left = [each.prompt_len + each.params.max_tokens - len(each.token_ids) for each in step.sequences]
    scheduler.update(step, [SequenceUpdate(ids, len(ids) == count) for ids, count in zip(new, left, strict=True)])
    return step
