"""In an int8 or FP8 KV cache, each head of each token has one scale for its key and one for its value.

One head of a block holds its codes, laid out as floats would be, and then the scales in float32.
Its shape counts those as four more features. For int8, keys and queries are Hadamard-rotated, which
keeps their dot products and spreads the keys' outlier channels over the head. FP8 (E4M3) has
exponents for those.
"""

import functools

import torch
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE


def scale_features(dtype: torch.dtype) -> int:
    """Returns how many features a cache of this dtype adds to its shape, to hold the scales."""
    return torch.float32.itemsize if dtype.itemsize == 1 else 0


def codes_and_scales(cache: Tensor, features_dim: int) -> tuple[Tensor, Tensor]:
    """Returns views of a cache's codes and of its scales, which are `[blocks, kv_heads, BLOCK_SIZE]`."""
    shape = list(cache.shape)
    shape[features_dim] -= scale_features(cache.dtype)
    codes, scales = cache.flatten(2).tensor_split([shape[features_dim] * BLOCK_SIZE], 2)
    return codes.view(shape), scales.view(torch.float32)


def quantized_heads(heads: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Returns the codes of `[..., head_size]`, and a scale for each head."""
    largest = heads.float().abs().amax(-1)
    max_level = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    levels = heads.float() * (max_level / largest.clamp(min=1e-30))[..., None]
    if dtype == torch.int8:
        levels = levels.round()
    return levels.to(dtype), largest / max_level


def hadamard(heads: Tensor) -> Tensor:
    """Returns the Hadamard rotation of each head, in float32. It is its own inverse.

    It works on groups of features, whose size is the largest power of two that divides the head
    size.
    """
    head_size = heads.shape[-1]
    group_size = head_size & -head_size
    groups = heads.float().unflatten(-1, (-1, group_size))
    return (groups @ _hadamard_matrix(group_size, heads.device)).flatten(-2)


@functools.cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / size**0.5).to(device)
