"""The int8 and FP8 KV caches, in which each head of each token has one scale for its key and one for its value.

One head of a block holds its codes, laid out as floats would be, and then the scales in float32. Its shape counts those
as four more features. For int8, keys and queries are Hadamard-rotated, which keeps their dot products and spreads the
keys' outlier channels over the head. FP8 (E4M3) has exponents for those.
"""

import functools

import torch
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE


def scale_features(dtype: torch.dtype) -> int:
    return torch.float32.itemsize if dtype.itemsize == 1 else 0


def codes_and_scales(cache: Tensor, features_dim: int) -> tuple[Tensor, Tensor]:
    """Views. The scales are `[blocks, kv_heads, BLOCK_SIZE]`."""
    shape = list(cache.shape)
    shape[features_dim] -= scale_features(cache.dtype)
    codes, scales = cache.flatten(2).tensor_split([shape[features_dim] * BLOCK_SIZE], 2)
    return codes.view(shape), scales.view(torch.float32)


def quantized_heads(heads: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    largest = heads.float().abs().amax(-1)
    most = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    levels = heads.float() * (most / largest.clamp(min=1e-30))[..., None]
    return (levels.round() if dtype == torch.int8 else levels).to(dtype), largest / most


def hadamard(heads: Tensor) -> Tensor:
    """In float32, in groups of the largest power of two that divides the head size. It is its own inverse."""
    size = heads.shape[-1] & -heads.shape[-1]
    return (heads.float().unflatten(-1, (-1, size)) @ _hadamard_matrix(size, heads.device)).flatten(-2)


@functools.cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / size**0.5).to(device)
