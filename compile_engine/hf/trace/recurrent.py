"""This module marks recurrent layers.

Every mixer in transformers calls a few functions with names on the kernel hub.
Each of those is replaced by a function that leaves a marker, and has the original's argument names.
A name proves no meaning, so the two are then compared on random numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from compile_engine.errors import UnsupportedModelError
from compile_engine.hf.private import kernel_functions, replace_kernel_function
from compile_engine.hf.trace.stand_in_weights import StandInWeights
from compile_engine.ops.markers import conv_marker, scan_marker

_PROBE_TOKENS = 9


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Stands in for a short causal convolution. `hidden_states` is `[1, channels, tokens]`."""
    out = conv_marker(hidden_states.transpose(1, 2).squeeze(0), weight, dilation).float()
    if bias is not None:
        out = out + bias
    if activation is not None:
        out = ACT2FN[activation](out)
    return out.to(hidden_states.dtype).unsqueeze(0).transpose(1, 2)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Stands in for a gated delta rule. All tensors are `[1, tokens, heads, ...]`."""
    q = query.float().squeeze(0)
    k = key.float().squeeze(0)
    v = value.squeeze(0)
    log_decay = g.float().squeeze(0)
    beta = beta.float().squeeze(0)
    if use_qk_l2norm_in_kernel:
        q = _l2_normalized(q)
        k = _l2_normalized(k)
    q = q * q.shape[-1] ** -0.5
    if log_decay.dim() != 3:  # It has one decay for each head, and not one for each key dimension.
        log_decay = log_decay.unsqueeze(-1)
    out = scan_marker(q, k, v, log_decay, beta, None)
    return out.to(query.dtype).unsqueeze(0), None


def _l2_normalized(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float()
    if bias is not None:
        dt = dt + bias
    if softplus:
        dt = functional.softplus(dt)
    return dt


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """Stands in for Mamba-2's scan.

    `hidden_states` is `[1, tokens, heads, size]`, and B and C are
    `[1, tokens, groups, state_size]`.
    """
    x = hidden_states.squeeze(0).float()
    min_dt, max_dt = dt_limit
    dt = _step_sizes(dt.squeeze(0), dt_bias, dt_softplus)
    dt = dt.clamp(min_dt, None if max_dt == torch.inf else max_dt)
    out = scan_marker(C.squeeze(0), B.squeeze(0), x * dt.unsqueeze(-1), (dt * A).unsqueeze(-1), None, None)
    if D is not None:
        out = out + x * D.unsqueeze(-1)
    return out.unsqueeze(0)


def _mamba1(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Stands in for Mamba-1's scan, whose channels become the columns of one head.

    All tensors but A and the vectors are `[1, channels or state_size, tokens]`.
    """
    x = _tokens_first(hidden_states.float())
    dt = _tokens_first(dt)
    key = _tokens_first(B)
    query = _tokens_first(C)
    dt = _step_sizes(dt, delta_bias, delta_softplus)
    out = scan_marker(query, key, x * dt, dt, None, A.transpose(0, 1).unsqueeze(0))
    if D is not None:
        out = out + x * D
    if z is not None:
        out = out * functional.silu(_tokens_first(z))
    return out.to(hidden_states.dtype).permute(1, 2, 0)


def _tokens_first(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1)


class _Replacement(NamedTuple):
    layer_type: str  # Messages call the layer this.
    function: Callable[..., Any]


_REPLACEMENTS = {
    "causal_conv1d_fn": _Replacement("short convolution", _convolution),
    "chunk_gated_delta_rule": _Replacement("gated delta rule", _delta_rule),
    "chunk_kda": _Replacement("Kimi delta attention (KDA)", _delta_rule),
    "mamba_chunk_scan_combined": _Replacement("Mamba-2 scan", _mamba2),
    "selective_scan_fn": _Replacement("Mamba-1 scan", _mamba1),
}


class _TensorArgument(NamedTuple):
    """A _TensorArgument describes a traced tensor, with a few tokens in place of its dynamic size."""

    shape: tuple[int, ...]
    is_float: bool


class MarkedCall(NamedTuple):
    """A MarkedCall records a traced call of a replaced function, so that it can be repeated on real numbers."""

    owner: str  # This is the class of the calling module.
    replacement: _Replacement
    original: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]


def has_recurrent_layers(model: nn.Module) -> bool:
    return any(kernel_functions(module).keys() & _REPLACEMENTS.keys() for module in model.modules())


def mark_recurrent_layers(model: nn.Module) -> list[MarkedCall]:
    """Replaces the functions in `model`, which must be our own copy.

    Returns a list that fills with the distinct calls as the model runs.
    """
    calls: list[MarkedCall] = []

    def record_and_run(
        owner: str, replacement: _Replacement, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = MarkedCall(
            owner=owner,
            replacement=replacement,
            original=original,
            args=[_describe(argument) for argument in args],
            kwargs={name: _describe(argument) for name, argument in kwargs.items()},
        )
        if call not in calls:
            calls.append(call)
        return replacement.function(*args, **kwargs)

    for module in model.modules():
        owner = type(module).__name__
        for name, original in kernel_functions(module).items():
            if name in _REPLACEMENTS:
                marked = partial(record_and_run, owner, _REPLACEMENTS[name], original)
                replace_kernel_function(module, name, marked)
        if owner.endswith("NGramEmbedding") and hasattr(module, "context_len"):
            _check_ngrams(module)
            module.forward = partial(_over_ngrams, module, module.forward)
    return calls


def _describe(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    shape = tuple(size if type(size) is int else _PROBE_TOKENS for size in argument.shape)
    return _TensorArgument(shape, argument.is_floating_point())


@torch.no_grad()
def check_marked_call(call: MarkedCall) -> None:
    """Raises UnsupportedModelError if the marker does not compute what the model's function does."""
    generator = torch.Generator().manual_seed(0)
    names = call.replacement.function.__code__.co_varnames
    args = [_sample(names[index], argument, generator) for index, argument in enumerate(call.args)]
    kwargs = {name: _sample(name, argument, generator) for name, argument in call.kwargs.items()}
    expected = _first_output(call.original(*args, **kwargs))
    actual = _first_output(call.replacement.function(*args, **kwargs))
    tolerance = 1e-4 * expected.abs().max()
    is_close = expected.shape == actual.shape and (expected - actual).abs().max() <= tolerance
    if not is_close:
        raise UnsupportedModelError(
            f"The {call.replacement.layer_type} of {call.owner} is not supported: {call.original.__name__} computes "
            "something other than the usual one."
        )


def _sample(name: str, argument: Any, generator: torch.Generator) -> Any:
    """Returns a random tensor for a `_TensorArgument`, and any other argument as it is."""
    if not isinstance(argument, _TensorArgument):
        return argument
    if not argument.is_float:
        return torch.ones(argument.shape, dtype=torch.int64)
    if name in ("g", "A"):  # These are negative, so that the state decays.
        return -torch.rand(argument.shape, generator=generator, dtype=torch.float32)
    return torch.randn(argument.shape, generator=generator, dtype=torch.float32) / 2


def _first_output(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _over_ngrams(module: Any, forward: Callable[..., Tensor], input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs an n-gram embedding, which looks `context_len` tokens back, on a batch of each token's last few.

    A convolution with one-hot taps gathers them. Its state starts from zero, and the module's from
    the end token, so the ids are shifted by that token.
    """
    ngram_length = module.context_len + 1
    end_token = module.eos_token_id
    shifted_ids = (input_ids.squeeze(0) - end_token).float().unsqueeze(1).repeat(1, ngram_length)
    taps = torch.eye(ngram_length, dtype=torch.float32)
    ngrams = conv_marker(shifted_ids, taps, 1).long() + end_token
    return forward(ngrams, *args, **kwargs)[:, -1].unsqueeze(0)


def _check_ngrams(module: Any) -> None:
    token_ids = torch.tensor([[5, 6, module.eos_token_id, *range(7, 10 + module.context_len)]])
    with torch.no_grad(), StandInWeights():
        expected = module(token_ids, None)
        actual = _over_ngrams(module, module.forward, token_ids, None)
    if not torch.equal(expected, actual):
        name = type(module).__name__
        raise UnsupportedModelError(f"The n-gram embedding {name} is not supported: it looks past its n-grams.")
