"""A sequence with an adapter or with steering needs a slot on the workers for it. This collaborator hands them out."""

from compile_engine.metadata.plan import Steering
from compile_engine.scheduler.batch import Allocation
from compile_engine.scheduler.block_pool import BlockPool
from compile_engine.scheduler.deferred_adapter import DeferredAdapter
from compile_engine.scheduler.lora_slots import LoRAAdmission, LoRASlots
from compile_engine.scheduler.sequence import SequenceState


class Slots:
    """The methods are for allocations whose `needs_slots` is set. In both kinds of slot, 0 stands for none."""

    def __init__(self, max_loras: int, max_sequences: int) -> None:
        self.lora = LoRASlots(max_loras)
        self.awaiting_weights: dict[SequenceState, DeferredAdapter] = {}  # passed over in the last step, for their mix
        self.new_steering: list[tuple[int, Steering]] = []  # the slots that the next step must fill
        self._steering = BlockPool(max_sequences)

    def has_turn(self, allocation: Allocation, admission: LoRAAdmission) -> bool:
        """Tells whether the sequence needs no LoRA slot, has one, or may take one now."""
        adapter = allocation.sequence.variant.adapter
        if not adapter or allocation.adapter_slot:
            return True
        return admission.allows(adapter.key, allocation.arrival)

    def has_weights(self, allocation: Allocation) -> bool:
        """Tells whether the adapter can run. A deferred one first takes its slot, which bounds how many are built."""
        adapter = allocation.sequence.variant.adapter
        if not isinstance(adapter, DeferredAdapter):
            return True
        if not allocation.adapter_slot:
            allocation.adapter_slot = self.lora.hold(adapter)
        if adapter.is_built:
            return True
        self.awaiting_weights[allocation.sequence] = adapter
        return False

    def assign(self, allocation: Allocation) -> None:
        sequence = allocation.sequence
        if sequence.variant.adapter and not allocation.adapter_slot:
            allocation.adapter_slot = self.lora.hold(sequence.variant.adapter)
        if sequence.steering:
            allocation.steering_slot = self._steering.take() + 1
            self.new_steering.append((allocation.steering_slot, sequence.steering))

    def take_new_steering(self) -> list[tuple[int, Steering]]:
        taken = self.new_steering
        self.new_steering = []
        return taken

    def release(self, allocation: Allocation) -> None:
        self.awaiting_weights.pop(allocation.sequence, None)
        if allocation.adapter_slot:
            self.lora.release(allocation.sequence.variant.adapter_key)
        if allocation.steering_slot:
            self._steering.release(allocation.steering_slot - 1)
