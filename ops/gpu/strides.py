"""These helpers give the launchers the memory layouts that the kernels expect."""

from torch import Tensor


def dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor with a last stride of 1. The kernels take its other strides as arguments."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def choice_stride(x: Tensor) -> int:
    """Returns the stride between a token's choices in `[tokens, choices or 1, in]`: 0 if they share one row."""
    return x.stride(1) if x.shape[1] > 1 else 0
