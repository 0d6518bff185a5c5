"""Markers for recurrent layers. Every mixer in transformers calls a few functions that have names on the kernel hub.

Each is replaced by one that leaves a marker. A name proves no meaning, so the two are then compared on random numbers.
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
    """`hidden_states` is `[1, channels, tokens]`."""
    out = conv_marker(hidden_states.transpose(1, 2).squeeze(0), weight, dilation).float()
    out = out if bias is None else out + bias
    out = out if activation is None else ACT2FN[activation](out)
    return out.to(hidden_states.dtype).unsqueeze(0).transpose(1, 2)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """All are `[1, tokens, heads, ...]`."""
    q, k, v, g, beta = (x.squeeze(0) for x in (query.float(), key.float(), value, g.float(), beta.float()))
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    out = scan_marker(q * q.shape[-1] ** -0.5, k, v, g if g.dim() == 3 else g.unsqueeze(-1), beta, None)
    return out.to(query.dtype).unsqueeze(0), None


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return functional.softplus(dt) if softplus else dt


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
    """`hidden_states` is `[1, tokens, heads, size]`, and B and C are `[1, tokens, groups, state_size]`."""
    x = hidden_states.squeeze(0).float()
    (least, most) = dt_limit
    dt = _step_sizes(dt.squeeze(0), dt_bias, dt_softplus).clamp(least, None if most == torch.inf else most)
    out = scan_marker(C.squeeze(0), B.squeeze(0), x * dt.unsqueeze(-1), (dt * A).unsqueeze(-1), None, None)
    return (out if D is None else out + x * D.unsqueeze(-1)).unsqueeze(0)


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
    """All but A and the vectors are `[1, channels or state_size, tokens]`. The channels are the columns of one head."""
    x, dt, key, query = (rows.permute(2, 0, 1) for rows in (hidden_states.float(), dt, B, C))
    dt = _step_sizes(dt, delta_bias, delta_softplus)
    out = scan_marker(query, key, x * dt, dt, None, A.transpose(0, 1).unsqueeze(0))
    out = out if D is None else out + x * D
    out = out if z is None else out * functional.silu(z.permute(2, 0, 1))
    return out.to(hidden_states.dtype).permute(1, 2, 0)


class _Replacement(NamedTuple):
    layer_type: str
    function: Callable[..., Any]


_REPLACEMENTS = {
    "causal_conv1d_fn": _Replacement("short convolution", _convolution),
    "chunk_gated_delta_rule": _Replacement("gated delta rule", _delta_rule),
    "chunk_kda": _Replacement("Kimi delta attention (KDA)", _delta_rule),
    "mamba_chunk_scan_combined": _Replacement("Mamba-2 scan", _mamba2),
    "selective_scan_fn": _Replacement("Mamba-1 scan", _mamba1),
}


class _Shape(NamedTuple):
    """Of a tensor argument, with a few tokens."""

    sizes: tuple[int, ...]
    is_float: bool


class MarkedCall(NamedTuple):
    owner: str
    replacement: _Replacement
    original: Callable[..., Any]
    arguments: dict[int | str, Any]  # by place or keyword


def has_recurrent_layers(model: nn.Module) -> bool:
    return any(name in _REPLACEMENTS for module in model.modules() for name in kernel_functions(module))


def mark_recurrent_layers(model: nn.Module) -> list[MarkedCall]:
    """Edits `model`, which must be our own copy. The list fills with the distinct calls as the model runs."""
    calls: list[MarkedCall] = []

    def marked(call: MarkedCall, *args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        call = call._replace(arguments={key: _shape(x) if isinstance(x, Tensor) else x for key, x in given.items()})
        if call not in calls:
            calls.append(call)
        return call.replacement.function(*args, **kwargs)

    for module in model.modules():
        for name, original in kernel_functions(module).items():
            if name in _REPLACEMENTS:
                call = MarkedCall(type(module).__name__, _REPLACEMENTS[name], original, {})
                replace_kernel_function(module, name, partial(marked, call))
        if type(module).__name__.endswith("NGramEmbedding") and hasattr(module, "context_len"):
            _check_ngrams(module)
            module.forward = partial(_over_ngrams, module, module.forward)
    return calls


def _over_ngrams(module: Any, forward: Callable[..., Tensor], input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An n-gram embedding looks `context_len` tokens back, so it runs on a batch of each token's last few.

    A convolution with one-hot taps gathers them. Its state starts from zero, and the module's from the end token.
    """
    count = module.context_len + 1
    start = module.eos_token_id
    ids = (input_ids.squeeze(0) - start).float().unsqueeze(1).repeat(1, count)
    ngrams = conv_marker(ids, torch.eye(count, dtype=torch.float32), 1).long() + start
    return forward(ngrams, *args, **kwargs)[:, -1].unsqueeze(0)


def _check_ngrams(module: Any) -> None:
    ids = torch.tensor([[5, 6, module.eos_token_id, *range(7, 10 + module.context_len)]])
    with torch.no_grad(), StandInWeights():
        if not torch.equal(module(ids, None), _over_ngrams(module, module.forward, ids, None)):
            name = type(module).__name__
            raise UnsupportedModelError(f"The n-gram embedding {name} is not supported: it looks past its n-grams.")


def _shape(tensor: Tensor) -> _Shape:
    return _Shape(tuple(n if type(n) is int else _PROBE_TOKENS for n in tensor.shape), tensor.is_floating_point())


@torch.no_grad()
def check_marked_call(call: MarkedCall) -> None:
    """Raises UnsupportedModelError if the marker does not compute what the model's function does."""
    random = torch.Generator().manual_seed(0)

    def sample(name: str, like: Any) -> Any:
        if not isinstance(like, _Shape):
            return like
        if not like.is_float:
            return torch.ones(like.sizes, dtype=torch.int64)
        if name in ("g", "A"):  # a state must decay
            return -torch.rand(like.sizes, generator=random, dtype=torch.float32)
        return torch.randn(like.sizes, generator=random, dtype=torch.float32) / 2

    names = call.replacement.function.__code__.co_varnames
    args = [sample(names[key], like) for key, like in call.arguments.items() if isinstance(key, int)]
    kwargs = {key: sample(key, like) for key, like in call.arguments.items() if isinstance(key, str)}
    results = (function(*args, **kwargs) for function in (call.original, call.replacement.function))
    expected, actual = (result[0] if isinstance(result, tuple) else result for result in results)
    if expected.shape != actual.shape or not (expected - actual).abs().max() <= 1e-4 * expected.abs().max():
        raise UnsupportedModelError(
            f"The {call.replacement.layer_type} of {call.owner} is not supported: {call.original.__name__} computes "
            "something other than the usual one."
        )
