"""What interpretability and steering code does to a hidden state `[1, tokens, 64]`, and look-alikes that mix tokens."""

import torch
from torch import nn
from torch.nn import functional

with torch.random.fork_rng():
    torch.manual_seed(0)
    MATRIX = 0.1 * torch.randn(64, 64)
    ENCODER = 0.1 * torch.randn(64, 96)
    BY_HEAD = 0.2 * torch.randn(4, 16, 16)
    VECTOR = torch.randn(64)
    PROBE = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 64))
    PROBE.eval()
    BILINEAR = nn.Bilinear(64, 64, 1)
    BATCH_NORM = nn.BatchNorm1d(64).eval()
NEURONS = torch.tensor([3, 5])
MASK = VECTOR > 0
STATE = torch.zeros(64)


def heads(h):
    return h.view(*h.shape[:2], 4, 16)


def assigned(index, values, copy=True):
    def assign(h):
        edited = h.clone() if copy else h
        edited[index(h) if callable(index) else index] = values(h) if callable(values) else values
        return edited

    return assign


def top_k_autoencoder(h):
    codes = (h @ ENCODER).relu()
    values, indices = codes.topk(8)
    return torch.zeros_like(codes).scatter_(-1, indices, values) @ ENCODER.T


def sparse_decoder(h):
    top = (h @ ENCODER).topk(4, sorted=False)
    return (top.values[..., None] * ENCODER.T[top.indices]).sum(-2)


def augmented(h):
    h += VECTOR
    h[:, :, 8:16] *= 2
    h[..., NEURONS] -= 1
    return h


def through_views(h):
    edited = h.clone()
    heads(edited)[:, :, 2].zero_()
    edited.chunk(2, -1)[1].mul_(3)
    edited.transpose(1, 2)[0, 1].fill_(0.5)
    return edited.clamp_(-1, 1)


def flattened(h):
    batch, tokens, width = h.shape
    rows = h.reshape(batch * tokens, width)
    return torch.addmm(VECTOR, rows, MATRIX).view(batch, tokens, width)


def many_ops_and_a_write(h):
    edited = functional.layer_norm(torch.einsum("bthd,hde->bthe", heads(h), BY_HEAD).flatten(2), (64,))
    edited += functional.cosine_similarity(h, VECTOR, dim=-1).unsqueeze(-1)
    edited -= torch.cdist(h, MATRIX) + torch.einsum("bthd,de->bthe", heads(h), BY_HEAD[0]).flatten(2)
    return edited


def into_a_new_tensor(h):
    edited = torch.empty_like(h)
    edited[..., :32] = h[..., 32:]
    edited[..., 32:] = -h[..., :32]
    return edited


def literal(h):
    scale = torch.ones(64, device=h.device, dtype=h.dtype)
    scale[[1, 2]] = torch.tensor([0.0, 3.0])
    return h * scale


def for_some_tokens(h):
    fires = h @ VECTOR > 0
    h[fires] -= (h[fires] @ VECTOR)[:, None] * VECTOR / 64
    h[h > 1] *= 2
    h[..., MASK] += 1
    return h


def among_some_tokens(h):
    fires = h @ VECTOR > 0
    h[fires] -= h[fires].mean(0)
    return h


@torch.no_grad()
def by_neuron(h):
    direction = VECTOR.clone()
    direction[0] = 0
    for neuron in NEURONS:
        h.data[..., neuron] = 0
    h.data = h + direction
    return h


def with_new_data(h):
    before = h.data
    h.data = before + VECTOR
    h[..., 0] = 1
    return h - 2 * before


def looked_up_where_in_range(h):
    rows = (h[..., 0] > 0) * 1000 + 5
    h[rows < 64] = h[rows < 64] + MATRIX[rows[rows < 64]]
    return h


PER_TOKEN = {
    "with new data": with_new_data,
    "looked up where in range": looked_up_where_in_range,
    "for some tokens": for_some_tokens,
    "by neuron": by_neuron,
    "repeat": lambda h: VECTOR.repeat(*h.shape[:2], 1) + h[0].renorm(2, 0, 1.0),
    "numbers of a tensor": lambda h: h[..., MASK].sum(-1, keepdim=True) / VECTOR.norm().item(),
    "loss": lambda h: functional.cross_entropy(h[0], h[0].argmin(-1), reduction="none")[:, None],
    "topk": lambda h: h * (h >= h.topk(8, -1).values[..., -1:]),
    "max": lambda h: h / h.abs().max(-1, keepdim=True).values,
    "max of two": lambda h: torch.max(h, VECTOR) + torch.min(h, h * 2),
    "chunk": lambda h: torch.cat(h.chunk(2, -1)[::-1], -1),
    "split": lambda h: torch.cat([*h.split([8, 56], -1)[::-1]], -1) + h.tensor_split(64, -1)[3] + h.split(1, 2)[1],
    "unbind": lambda h: torch.stack(heads(h).unbind(2)[::-1], 2).flatten(2),
    "sort": lambda h: h.sort(descending=True).values + h.gather(-1, h.argsort(-1)),
    "moments": lambda h: sum(torch.var_mean(h, -1, keepdim=True)) + sum(torch.std_mean(h, -1, keepdim=True)),
    "aminmax": lambda h: sum(h.aminmax(dim=-1, keepdim=True)),
    "order statistics": lambda h: h.kthvalue(5, keepdim=True)[0] + h.median(-1, keepdim=True).values,
    "quantile": lambda h: h * (h > h.quantile(0.8, -1, keepdim=True)),
    "cumulative": lambda h: h.cummax(-1)[0] + h.cummin(-1)[0] + h.logcumsumexp(-1) + h.sigmoid().cumprod(-1),
    "einsum": lambda h: torch.einsum("btd,de->bte", h, MATRIX) + torch.einsum("...d,d", h, VECTOR)[..., None],
    "einsum of two": lambda h: (
        torch.einsum("b t h d, b t g d -> b t h g", heads(h), heads(h)).repeat(1, 1, 1, 4).flatten(2)
    ),
    "einsum by head": lambda h: torch.einsum("bthd,hde->bthe", heads(h), BY_HEAD).reshape_as(h),
    "tensordot": lambda h: torch.tensordot(h, MATRIX, 1) + torch.inner(h, MATRIX),
    "projection": lambda h: h - (h @ VECTOR).unsqueeze(-1) * VECTOR / VECTOR.dot(VECTOR),
    "outer": lambda h: h - torch.outer(h[0].mv(VECTOR), VECTOR / VECTOR.norm()),
    "vecdot": lambda h: torch.linalg.vecdot(h, VECTOR)[..., None] * functional.normalize(h, dim=-1),
    "norms": lambda h: h.norm(dim=-1, keepdim=True) + torch.linalg.norm(h, 1, -1, keepdim=True) / 64,
    "cosine": lambda h: h + functional.cosine_similarity(h, VECTOR, dim=2)[..., None],
    "distances": lambda h: torch.cdist(h, MATRIX) + functional.pairwise_distance(h, VECTOR, keepdim=True),
    "nearest code": lambda h: functional.embedding((h @ MATRIX.T).argmax(-1), MATRIX),
    "index_fill": lambda h: h.index_fill(-1, NEURONS, 0.0),
    "index_add": lambda h: h.index_add(2, NEURONS, h[..., :2]).index_copy(-1, NEURONS + 7, h.index_select(2, NEURONS)),
    "indexing": lambda h: h[..., [1, 4]].sum(-1, keepdim=True) + h[:, :, torch.arange(63, -1, -1)],
    "take_along_dim": lambda h: h.take_along_dim(h.argmin(-1, keepdim=True), -1),
    "scatter": lambda h: h.scatter(-1, h.topk(3).indices, 0.0).scatter_reduce(2, h.argsort(), h, "amax"),
    "masked_fill": lambda h: h.masked_fill(MASK, 0).where(h > -1, 0.5),
    "gated steering": lambda h: torch.where((h @ VECTOR > 0)[..., None], h.lerp(VECTOR, 0.3), h),
    "activations": lambda h: functional.softshrink(h) + functional.threshold(h, 0.1, 0) + functional.logsigmoid(h),
    "entropy": lambda h: functional.kl_div(h.log_softmax(-1), VECTOR.softmax(0).expand_as(h), reduction="none"),
    "bucketize": lambda h: torch.bucketize(h, torch.linspace(-2, 2, 5)).to(h.dtype),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h)[..., :9], 64),
    "tile": lambda h: h[..., :16].tile(4) + VECTOR.broadcast_to(h.shape) + h.unfold(2, 8, 8).mT.flatten(2),
    "squeeze": lambda h: (h[..., None].squeeze() @ MATRIX).unsqueeze(0),
    "casts": lambda h: (h.double() @ MATRIX.to(h.device, torch.float64)).type_as(h).contiguous(),
    "across heads": lambda h: ((heads(h) @ heads(h).mT).tril().softmax(-1) @ heads(h)).flatten(2),
    "modules": lambda h: PROBE(h) + BILINEAR(h, h),
    "norm modules": lambda h: (BATCH_NORM(h[0]) + functional.group_norm(h[0], 4))[None],
    "assign to a copy": assigned((..., 3), 0),
    "assign by slices": assigned((slice(None), slice(None), slice(4, 9)), lambda h: h[..., :5]),
    "assign by a list": assigned((..., [3, 5]), 2.0),
    "assign by indices": assigned((0, slice(None), NEURONS), lambda h: h[0, :, :2]),
    "assign by a mask": assigned(lambda h: h > 0.5, 0),
    "assign by a mask of features": assigned((..., MASK), 0),
    "assign to some tokens": assigned(lambda h: h[..., 0] > 0, VECTOR),
    "assign to all": assigned((slice(None), slice(None)), VECTOR, copy=False),
    "top-k autoencoder": top_k_autoencoder,
    "sparse decoder": sparse_decoder,
    "augmented": augmented,
    "through views": through_views,
    "flattened": flattened,
    "many ops and a write": many_ops_and_a_write,
    "into a new tensor": into_a_new_tensor,
    "literal": literal,
    "methods in place": lambda h: h.clone().index_fill_(-1, NEURONS, 1).masked_fill_(h < 0, 0).addcmul_(h, VECTOR),
}

ACROSS_TOKENS = {
    "among some tokens": among_some_tokens,
    "from other tokens": assigned(lambda h: h[..., 0] > 0, lambda h: h[h[..., 1] > 0]),
    "loop": lambda h: torch.stack([h[:, token] * token for token in range(h.shape[1])], 1),
    "renorm": lambda h: h.renorm(2, 2, 1.0),
    "tensordot with a size of 1": lambda h: torch.tensordot(h[0, :, :1], h[0], ([1], [0])),
    "topk": lambda h: h + h.topk(1, 1).values,
    "sort": lambda h: h.sort(1).values,
    "max": lambda h: h - h.max(1, keepdim=True).values,
    "chunk": lambda h: torch.cat(h.chunk(2, 1)[::-1], 1),
    "var_mean": lambda h: h - torch.var_mean(h, (1, 2), keepdim=True)[1],
    "cummax": lambda h: h.cummax(-2)[0],
    "diff": lambda h: h.diff(dim=1, prepend=torch.zeros(1, 1, 64)),
    "fft": lambda h: torch.fft.fft(h, dim=1).real,
    "einsum": lambda h: torch.einsum("btd,bsd->btd", h, h),
    "einsum with an ellipsis": lambda h: torch.einsum("...d,sd->...d", h, h[0]),
    "einsum with two ellipses": lambda h: torch.einsum("t...d,...d->td", h[0, :, None], h[0])[None],
    "tensordot": lambda h: h + torch.tensordot(h, h, ([1], [1]))[0, 0],
    "cosine": lambda h: h + functional.cosine_similarity(h, h.flip(-1)),
    "cdist": lambda h: h + torch.cdist(h, h).mean(-1, keepdim=True),
    "index_fill": lambda h: h.index_fill(1, torch.tensor([0]), 0.0),
    "index_add": lambda h: h.index_add(1, torch.tensor([0]), torch.ones(1, 1, 64)),
    "index_add by the data": lambda h: h.index_add(1, (h[0, :, 0] > 9).long(), h),
    "index by the data": lambda h: h[:, (h[0, :, 0] > 9).long()],
    "take_along_dim": lambda h: h.take_along_dim((h > 9).long(), 1),
    "scatter": lambda h: h.scatter(1, (h > 9).long(), h),
    "scatter on the first token": lambda h: h.scatter(-1, torch.tensor([[[3]]]), 0.0),
    "masked_scatter": lambda h: h.masked_scatter(h > 0, h),
    "searchsorted": lambda h: h + torch.searchsorted(h[0, :, 0], h),
    "isin": lambda h: h * torch.isin(h.long(), h[..., 0].long()),
    "tril": lambda h: h.tril(100),
    "pool": lambda h: functional.avg_pool1d(h.mT, 3, 1, 1).mT,
    "attention": lambda h: functional.scaled_dot_product_attention(h, h, h),
    "batch statistics": lambda h: functional.batch_norm(h[0], None, None, training=True)[None],
    "group_norm": lambda h: functional.group_norm(h.mT, 4).mT,
    "layer_norm": lambda h: functional.layer_norm(h, h.shape[1:]),
    "assign to the last token": assigned((slice(None), -1), VECTOR),
    "assign to the first tokens": assigned((slice(None), slice(0, 1)), 0),
    "assign past the first token": assigned((slice(None), slice(1, None)), 0),
    "assign by position": assigned((slice(None), torch.tensor([0])), 0),
    "assign by the data": assigned(lambda h: (0, (h[0, :, 0] > 9).long()), lambda h: h[0]),
    "assign rows in order": assigned(lambda h: h[..., 0] > 9, MATRIX[:2]),
    "cumsum in place": lambda h: h.cumsum_(1),
    "noise in place": lambda h: h + torch.empty_like(h).normal_(),
    "gather from the first rows": lambda h: h + h.reshape(-1, 16).gather(1, h[0, :, :16].argmax(-1, keepdim=True)),
    "new data for state": lambda h: setattr(STATE, "data", VECTOR) or h + STATE,
    "state": lambda h: h + STATE.add_(1),
}
