"""A block head, such as DFlash, gives all of a step's drafts in one pass: one for each mask token of a block."""

from collections.abc import Sequence

import numpy as np

from compile_engine.metadata.plan import Chunk, ChunkResult, ImageTokens, MaskedBlock, PromptLogprobsSpec, SampleSpec
from compile_engine.scheduler.speculation.draft import Draft
from compile_engine.scheduler.speculation.draft_caches import DrafterResources, Guess, PassShape
from compile_engine.scheduler.speculation.head_caches import HeadCaches


class BlockCaches(HeadCaches):
    """A pass has a row for each unread state, and then the block, whose keys the next pass overwrites.

    The rows of a block do not depend on each other's tokens. So each gives its likeliest token, whatever the request
    samples with.
    """

    def __init__(
        self, resources: DrafterResources, hook_points: Sequence[int], state_size: int, block: MaskedBlock
    ) -> None:
        super().__init__(resources, hook_points, state_size)
        block = block._replace(size=min(block.size, max(resources.max_tokens // 2, 2)))  # a block cannot be split
        self.pass_shape = PassShape(rows=block.size + 1, drafts=block.size - block.first_draft_row, repeats=False)
        self._block = block

    def next_chunk(self, draft: Draft, sample: SampleSpec, budget: int) -> Chunk | None:
        context = self._current_context(draft)
        block = self._block
        if context is None:
            return None
        start = context.cache.num_computed
        num_states = min(context.num_unread, budget)
        has_block = num_states + block.size <= budget and start + num_states + block.size <= self._rope.length
        num_rows = num_states + (block.size if has_block else 0)
        if not num_rows or not self._make_room(context, num_rows, budget):
            return None

        features = self._take_unread(context, num_states)
        token_ids = [block.mask_token_id] * num_rows  # a state's row does not read its token
        span = np.zeros(num_rows, np.int64)
        scored = None
        if has_block:
            token_ids[num_states] = draft.sequence.token_ids[-1]
            span[num_states:] = np.arange(block.size)[::-1]
            masks = [block.mask_token_id] * min(draft.max_tokens, self.pass_shape.drafts)
            scored = PromptLogprobsSpec(first_row=num_states + block.first_draft_row, token_ids=masks, num_top=1)
        images = ImageTokens(np.arange(num_states), [features[None]], rope_shifts=(), bidirectional_span=span)
        chunk = self._chunk(context.cache, token_ids, sample=None)
        return chunk._replace(context_len=start, images=images, prompt_logprobs=scored)

    def guesses(self, draft: Draft, result: ChunkResult) -> list[Guess]:
        return [Guess(*best) for scored in result.prompt_logprobs for best in scored.top.items()]
