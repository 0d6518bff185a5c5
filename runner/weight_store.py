"""The weight store holds the tensors that all of a model's programs read, and that last from step to step."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from compile_engine.metadata.graph_inputs import Input, MetadataInput
from compile_engine.metadata.model_spec import TensorSpec


class Reader(Protocol):
    def forget_tensors(self) -> None:
        """Lets go of the store's tensors, since one has been replaced and its memory is to be freed."""


class WeightStore:
    """A store has the weights and constants, and also the caches, the RoPE tables and the adapters' memory.

    Whatever holds on to its tensors joins `readers`. What holds only their addresses, as a CUDA graph does, must be
    made again when `version` changes.
    """

    def __init__(self, inputs: Sequence[tuple[Input, TensorSpec]]) -> None:
        self._inputs = inputs
        self._numbers: dict[Input, int] = {
            source: number for number, (source, _) in enumerate(inputs) if not isinstance(source, MetadataInput)
        }
        self.by_number: dict[int, Tensor] = {}  # as the calls of the model's programs number them
        self.version = 0
        self.readers = weakref.WeakSet[Reader]()
        self._follower: WeightStore | None = None
        self._shared: Mapping[Input, Input] = {}

    def __contains__(self, source: Input) -> bool:
        """Tells whether the model reads this input."""
        return source in self._numbers

    def __getitem__(self, source: Input) -> Tensor:
        return self.by_number[self._numbers[source]]

    def number(self, source: Input) -> int:
        return self._numbers[source]

    def specs(self, kind: type[Input]) -> dict[Any, TensorSpec]:
        """Returns the model's inputs of one kind, in order."""
        return {source: spec for source, spec in self._inputs if isinstance(source, kind)}

    def bind(self, tensors: Mapping[Any, Tensor]) -> None:
        """Sets or replaces tensors. Raises KeyError for an input that the model does not have."""
        for source, tensor in tensors.items():
            number = self._numbers[source]
            if self.by_number.get(number) is not tensor:
                self.by_number[number] = tensor
                self.version += 1
                for reader in self.readers:
                    reader.forget_tensors()
        if self._follower:
            self._follower.bind({theirs: tensors[ours] for theirs, ours in self._shared.items() if ours in tensors})

    def share_with(self, follower: "WeightStore", sources: Mapping[Input, Input]) -> None:
        """Gives another model's store some tensors, now and whenever they are replaced.

        `sources` maps the follower's inputs to this store's.
        """
        self._follower = follower
        self._shared = sources
        self.bind({source: self[source] for source in sources.values() if self.number(source) in self.by_number})
