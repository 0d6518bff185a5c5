"""Captures as a CUDA graph does, on any device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves


def also_on_replay(function):
    """For a collective of a bare gloo back end, which torch's dispatcher does not see."""
    if isinstance(tape := _get_current_dispatch_mode(), Tape):
        tape.calls.append((function, (), {}, True))


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result


class Replaying:
    """A replay runs no Python of the function: only the same ops, on the same memory, with the same numbers."""

    def __call__(self, function):
        with Tape() as tape:
            function()

        def replay():
            for op, args, kwargs, result in tape.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and new.data_ptr() != old.data_ptr():
                        old.copy_(new)

        return replay
