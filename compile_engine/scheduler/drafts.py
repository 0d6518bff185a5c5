"""This collaborator adds draft tokens to a step's chunks, for speculative decoding."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from compile_engine.metadata.plan import Chunk, SampleSpec
from compile_engine.scheduler.batch import Allocation
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.ngram_proposer import NgramProposer, OutputCorpus
from compile_engine.scheduler.sequence import SequenceState


class Drafter:
    """Drafts fill a step up to `budget` tokens. They use only free blocks, so nobody is preempted for them."""

    def __init__(self, caches: CacheCoordinator, budget: int) -> None:
        self._caches = caches
        self._budget = budget
        self._corpus = OutputCorpus()
        self._proposers: defaultdict[SequenceState, NgramProposer] = defaultdict(NgramProposer)

    def add_drafts(self, chunks: dict[SequenceState, Chunk], running: Mapping[SequenceState, Allocation]) -> None:
        if len(chunks) >= self._budget:
            return
        room = self._budget - sum(len(chunk.token_ids) for chunk in chunks.values())
        for index, (sequence, chunk) in enumerate(chunks.items()):
            # Logits processors may keep state, so they must see no draft.
            if chunk.sample and not chunk.sample.params.processors:
                even_share = -(-room // (len(chunks) - index))
                chunks[sequence] = self._with_drafts(chunk, chunk.sample, running[sequence], even_share)
                room -= len(chunks[sequence].drafts)

    def remember_output(self, sequence: SequenceState) -> None:
        """Lets later sequences draft from a finished one."""
        if sequence.params:
            self._corpus.add(_scope(sequence), sequence.token_ids, sequence.prompt_len)

    def release(self, sequence: SequenceState) -> None:
        self._proposers.pop(sequence, None)

    def _with_drafts(self, chunk: Chunk, sample: SampleSpec, allocation: Allocation, max_drafts: int) -> Chunk:
        sequence = allocation.sequence
        known = sequence.token_ids
        max_drafts = min(max_drafts, allocation.decodes_end - len(known))
        if max_drafts <= 0:
            return chunk
        earlier = self._corpus.lookup(_scope(sequence), known)
        drafts = self._proposers[sequence].propose(known, max_drafts, earlier)
        masks: Sequence[bytes | None] = [None] * len(drafts)
        if drafts and sequence.draft_masks:
            masks = sequence.draft_masks(drafts)
            drafts = drafts[: len(masks)]
        if not drafts or not self._caches.reserve(allocation.cache, len(known) + len(drafts)):
            return chunk

        specs = []
        for count, mask in enumerate(masks, 1):
            token_ids = [*known, *drafts[:count]] if sample.params.needs_history else range(len(known) + count)
            specs.append(sample._replace(token_ids=token_ids, token_mask=mask))
        return chunk._replace(token_ids=[*chunk.token_ids, *drafts], drafts=specs)


def _scope(sequence: SequenceState) -> Hashable:
    """Returns whose earlier outputs the sequence may draft from. Another adapter may have other tokens."""
    assert sequence.params
    return sequence.params.cache_salt, sequence.variant.adapter_key
