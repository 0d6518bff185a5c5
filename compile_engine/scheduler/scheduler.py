"""The scheduler batches continuously, with chunked prefill: each step spends a budget on tokens not yet computed."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from compile_engine.metadata.plan import BLOCK_SIZE, SampleSpec
from compile_engine.scheduler.batch import Allocation, Batch, SchedulerOutput, record_update
from compile_engine.scheduler.cache_coordinator import CacheCoordinator, PrefixHit
from compile_engine.scheduler.encoder_inputs import EncoderInputs
from compile_engine.scheduler.images import EncoderCache
from compile_engine.scheduler.lora_slots import ArrivalOrder, LoRAAdmission
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate
from compile_engine.scheduler.slots import Slots
from compile_engine.scheduler.speculation.drafter import Drafter

# A prefill overtakes one that has this many times its tokens left. Between near equals, sharing would delay both.
_OVERTAKES_BY = 4


class Scheduler:
    """Decodes come first, and then prefills by priority and arrival. Each sequence must fit the pool when alone.

    The exceptions are the waits for a slot, a state checkpoint or an image, and half of each step of a long prefill.
    """

    def __init__(
        self,
        caches: CacheCoordinator,
        max_sequences: int,
        max_tokens: int,
        max_loras: int = 1,
        padded: bool = False,
        drafter: Drafter | None = None,
        encoder_cache: EncoderCache | None = None,
    ) -> None:
        """If `padded`, each sequence of a step costs as much as the longest."""
        self.caches = caches
        self.slots = Slots(max_loras, max_sequences)
        self.encoder_inputs = EncoderInputs(encoder_cache or EncoderCache(), max_tokens)
        self.drafter = drafter
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._padded = padded
        self.waiting: OrderedDict[SequenceState, Allocation] = OrderedDict()  # by priority, and then oldest first
        self.running: dict[SequenceState, Allocation] = {}  # oldest first
        self._in_flight: dict[SequenceState, int] = {}  # what stands for each token that is still being sampled
        self._stalled = False  # nobody in the queue can get a slot, and nothing has changed since that was found
        self.preemptions = 0
        self.prefix_hit_tokens = 0

    @property
    def ranks(self) -> Sequence["Scheduler"]:
        return (self,)  # a DataParallelScheduler has several

    @property
    def may_draft(self) -> bool:
        """Tells whether the next step could have room for drafts, which need the tokens of the step before."""
        return self.drafter is not None and len(self.running) < self.drafter.limits.step_tokens

    def add(self, sequence: SequenceState) -> None:
        """Queues a sequence. One that has output already was parked, and comes back as a preempted one does."""
        arrival = ArrivalOrder(self.slots.lora.arrivals)
        self.slots.lora.arrivals += 1
        self._enqueue(sequence, arrival, preempted=len(sequence.token_ids) > sequence.prompt_len)

    def remove(self, sequence: SequenceState) -> None:
        """Frees all that a finished or cancelled sequence holds, wherever it is."""
        self._stalled = False
        allocation = self.waiting.pop(sequence, None)
        if sequence in self.running:
            allocation = self.running.pop(sequence)
            self.caches.release(allocation.cache)
        if allocation and allocation.needs_slots:
            self.slots.release(allocation)
        if sequence.images:
            self.encoder_inputs.release(sequence)
        if self.drafter:
            self.drafter.release(sequence)

    def schedule(self, shared_admission: LoRAAdmission | None = None, with_drafts: bool = True) -> SchedulerOutput:
        """Hands out blocks and slots, and changes no sequence. Call `update` or `launched` before the next step.

        Ranks that share their LoRA slots pass one `shared_admission`, since another may have freed a slot.
        """
        # After a preemption there is no room, and whoever entered would be the next to leave.
        has_room = self._make_room_for_running()
        admits = has_room and (shared_admission is not None or not self._stalled)
        self.encoder_inputs.task = None
        self.slots.awaiting_weights.clear()

        batch = Batch(self._max_tokens, self.caches, self.encoder_inputs)
        prefills = batch.add_decodes(self.running, self._in_flight)
        if prefills and prefills[0].num_uncomputed > batch.budget:
            self._overtake(prefills, batch, admits, shared_admission)
        for allocation in prefills:
            if batch.budget and allocation.sequence not in batch.chunks:
                batch.add(allocation)
        if admits:
            self._admit(batch, shared_admission)

        self.encoder_inputs.spare_tokens = batch.budget
        if self.drafter and with_drafts:
            self.drafter.add_drafts(batch.chunks, self.running)
        new_steering = self.slots.take_new_steering() if self.slots.new_steering else ()
        return batch.finish(new_steering)

    def launched(self, step: SchedulerOutput) -> list[SampleSpec | None]:
        """Counts a step as computed while it still runs, and returns its sample specs.

        Call it once the step before has been updated, since the specs need its tokens.
        """
        specs: list[SampleSpec | None] = []
        num_sampled = 0
        for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            spec = chunk.sample
            if allocation := self.running.get(sequence):  # or else it has just ended
                allocation.count_computed(chunk, self.caches)
                if spec:
                    self._in_flight[sequence] = ~num_sampled
                    spec = allocation.sample_spec()
            specs.append(spec)
            num_sampled += spec is not None
        return specs

    def update(self, step: SchedulerOutput, updates: Sequence[SequenceUpdate], launched: bool = False) -> None:
        """Gives the step's sequences their tokens, and removes those that are finished."""
        self._in_flight.clear()
        if self.drafter and not launched:
            self.drafter.observe(step, updates)
        for sequence, chunk, update in zip(step.sequences, step.plan.chunks, updates, strict=True):
            record_update(sequence, update)
            if not launched:
                accepted_drafts = max(len(update.token_ids) - 1, 0)
                self.running[sequence].count_computed(chunk, self.caches, accepted_drafts)
            if update.finished:
                if self.drafter:
                    self.drafter.remember_output(sequence)
                self.remove(sequence)
                if sequence.params and sequence.params.n > 1:
                    sequence.token_ids = []  # its copy of the prompt would stay until all choices have ended

    def resume(self, sequence: SequenceState, update: SequenceUpdate) -> None:
        """Takes a parked sequence back, with the result that it waited for."""
        record_update(sequence, update)
        self.add(sequence)

    def _enqueue(self, sequence: SequenceState, arrival: ArrivalOrder, preempted: bool) -> None:
        """Puts a preempted sequence before the others of its priority, and a new one after them."""
        allocation = Allocation.of(sequence, arrival, preempted, has_token_in_flight=sequence in self._in_flight)
        if preempted:
            more_urgent = takewhile(lambda other: other.priority < allocation.priority, self.waiting.values())
            moved = [*more_urgent, allocation]
        else:
            less_urgent = takewhile(lambda other: other.priority > allocation.priority, reversed(self.waiting.values()))
            moved = list(less_urgent)
        self.waiting[sequence] = allocation
        for other in reversed(moved):
            self.waiting.move_to_end(other.sequence, last=not preempted)
        self._stalled = False

    def _preempt(self, allocation: Allocation) -> None:
        self.remove(allocation.sequence)
        self._enqueue(allocation.sequence, allocation.arrival, preempted=True)

    def _make_room_for_running(self) -> bool:
        """Gives the running sequences the blocks for their next tokens. Returns False if it had to preempt for that."""
        preemptions = self.preemptions
        growing = [held for held in self.running.values() if held.cache.num_computed >= held.reserved_end]
        for allocation in growing:
            sequence = allocation.sequence
            if sequence in self.running and len(sequence.token_ids) > allocation.rope.length:
                self._preempt(allocation)  # keys from two RoPE tables must never meet, so all are recomputed
                continue
            is_in_flight = sequence in self._in_flight
            while sequence in self.running and not allocation.grow(self.caches, self._max_tokens, is_in_flight):
                newest_least_urgent = max(reversed(self.running.values()), key=lambda other: other.priority)
                self._preempt(newest_least_urgent)
                self.preemptions += 1
        return self.preemptions == preemptions

    def _overtake(
        self, prefills: Sequence[Allocation], batch: Batch, admits: bool, admission: LoRAAdmission | None
    ) -> None:
        """Spends up to half of the budget on prompts that are much shorter than the oldest prefill."""
        held_back = batch.budget - batch.budget // 2
        batch.budget -= held_back
        by_length = sorted(prefills, key=lambda allocation: allocation.num_uncomputed)
        if admits:
            self._admit(batch, admission, longest=by_length[0].num_uncomputed // _OVERTAKES_BY)
        for allocation in by_length:
            if batch.budget and allocation.num_uncomputed <= prefills[0].num_uncomputed // _OVERTAKES_BY:
                batch.add(allocation)
        batch.budget += held_back

    def _admit(self, batch: Batch, admission: LoRAAdmission | None, longest: int | None = None) -> None:
        """Starts waiting sequences. It passes over those that await something, or have over `longest` to compute."""
        admission = admission or LoRAAdmission(self.slots.lora)
        admitted = []
        passed_prompt = None
        self._stalled = False
        for sequence, allocation in self.waiting.items():
            if allocation.needs_slots and not self.slots.has_turn(allocation, admission):
                continue
            if sequence.no_chunking and not batch.reserve_whole(sequence, self._padded):
                break
            if not batch.budget or len(self.running) >= self._max_sequences:
                break
            if sequence.token_ids is passed_prompt:  # it is another choice of that prompt
                continue
            hit = self._hit_if_ready(allocation, longest)
            if hit is None:
                passed_prompt = sequence.token_ids
                continue
            room = self._max_tokens if sequence.images else batch.budget  # an image's span may exceed the budget
            if not self.caches.admit(allocation.cache, sequence.token_ids, hit, room, sequence.shared_len):
                break
            admitted.append(sequence)
            self.running[sequence] = allocation
            if allocation.needs_slots:
                self.slots.assign(allocation)
            if not allocation.preempted:
                self.prefix_hit_tokens += allocation.cache.num_computed
            batch.add(allocation)
        else:
            self._stalled = longest is None and passed_prompt is None
        for sequence in admitted:
            del self.waiting[sequence]

    def _hit_if_ready(self, allocation: Allocation, longest: int | None) -> PrefixHit | None:
        """Returns the sequence's prefix hit, or None if it awaits weights, a checkpoint or an image, or is too long."""
        sequence = allocation.sequence
        if allocation.needs_slots and not self.slots.has_weights(allocation):
            return None
        hit = allocation.find_prefix(self.caches)
        num_cached = hit.blocks * BLOCK_SIZE
        if hit.pending or (longest is not None and len(sequence.token_ids) - num_cached > longest):
            return None
        if sequence.images and not self.encoder_inputs.has_features(sequence, num_cached):
            return None
        return hit
