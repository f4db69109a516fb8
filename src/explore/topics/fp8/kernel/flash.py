"""Tiled attention, forward and backward, with a hook wherever the real kernel casts.

The largest intermediate is one tile of keys against all queries, so memory is linear in length.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from explore.topics.fp8.arguments import Tensors

Index = tuple[slice, ...]
FORWARD_TILE = 64  # the real kernel's: it decides which running max each expP is cast under
BACKWARD_TILE = 128  # a multiple of every stock block, and otherwise without effect
_TILE_VALUES = 1 << 18  # heads are taken together while their tile stays in the cache


class Hooks:
    """The kernel with no casts. A subclass rounds, measures or records."""

    def cast(self, name: str, x: Tensor, along: int = -1) -> Tensor:
        """x as the next step reads it. `along` is the axis that the next product sums over."""
        self.watch(name, x)
        return x

    def cast_both_ways(self, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        """x for a product over its last axis, and for one over the axis before."""
        rounded = self.cast(name, x)
        return rounded, rounded

    def watch(self, name: str, x: Tensor) -> None:
        """A tensor that stays in the accumulator. Masked entries are zero."""

    def softmax_sums(self, row_sum: Tensor) -> None:
        """Each row's denominator. Its reciprocal is the row's largest probability."""

    def product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


def run(inputs: Tensors, hooks: Hooks, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """O, and with a grad_out also dQ, dK and dV. Padding comes back as zeros."""
    heads, kv_heads = inputs.q.shape[1], inputs.k.shape[1]
    shapes = {"O": inputs.q.shape}
    if inputs.grad_out is not None:
        shapes |= {"dQ": inputs.q.shape, "dK": inputs.k.shape, "dV": inputs.v.shape}
    outputs = {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}

    def part(x: Tensor, sequence: int, first: int, count: int, length: int) -> Tensor:
        # [kv heads, query heads of each, length, d], so that grouped keys broadcast.
        return torch.unflatten(x[sequence], 0, (kv_heads, -1))[first : first + count, :, :length]

    with torch.autocast("cpu", enabled=False):
        for sequence, length in enumerate(inputs.lengths):
            if not length:
                continue
            count = max(1, _TILE_VALUES // (heads // kv_heads * length * BACKWARD_TILE))
            for first in range(0, kv_heads, count):
                where = (sequence, first, count, length)
                parts = [part(x, *where).to(dtype) for x in inputs.named().values()]
                results = _heads(hooks, inputs.logit_scale, inputs.causal, *parts)
                for output, result in zip(outputs.values(), results, strict=True):
                    part(output, *where).copy_(result)
    return outputs


def _heads(
    hooks: Hooks, a: float, causal: bool, q: Tensor, k: Tensor, v: Tensor, do: Tensor | None = None
) -> list[Tensor]:
    if do is None:
        q, k, v = hooks.cast("Q", q), hooks.cast("K", k), hooks.cast("V", v, along=-2)
        return [_forward(hooks, a, causal, q, k, v)[0]]
    # A block scale has to be constant along the sum, so each operand is needed in two versions.
    (q, q_t), (k, k_t), (v, v_t) = map(hooks.cast_both_ways, "QKV", (q, k, v))
    out, row_max, row_sum = _forward(hooks, a, causal, q, k, v_t)
    do, do_t = hooks.cast_both_ways("dO", do)
    row_term = (do * out).sum(-1, keepdim=True)
    dq, dk, dv = (torch.zeros(x.shape, dtype=x.dtype) for x in (q, k, v))
    for rows, keys, hidden in _tiles(q, k, BACKWARD_TILE, causal):
        p = hooks.product("Q Kᵀ", q[rows], k[keys].mT).mul_(a)
        s = _mask(p, hidden, -math.inf).sub_(row_max[rows]).exp_().div_(row_sum[rows])
        s8 = hooks.cast("S", s, along=-2)
        dv[keys] = hooks.product("Sᵀ dO", s8.mT, do_t[rows]).sum(1, keepdim=True)
        ds = _mask(hooks.product("dO Vᵀ", do[rows], v[keys].mT), hidden, 0.0)
        hooks.watch("dS", ds)
        dp, dp_t = hooks.cast_both_ways("dP", ds.sub_(row_term[rows]).mul_(s).mul_(a))
        dq[rows].add_(hooks.product("dP K", dp, k_t[keys]))
        dk[keys] = hooks.product("dPᵀ Q", dp_t.mT, q_t[rows]).sum(1, keepdim=True)
    return [out, *(hooks.cast("dQKV", x) for x in (dq, dk, dv))]


def _forward(
    hooks: Hooks, a: float, causal: bool, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    out = torch.zeros(q.shape, dtype=q.dtype)
    row_sum = torch.zeros(*q.shape[:-1], 1, dtype=q.dtype)
    row_max = torch.full_like(row_sum, -math.inf)
    for rows, keys, hidden in _tiles(q, k, FORWARD_TILE, causal):
        p = hooks.product("Q Kᵀ", q[rows], k[keys].mT).mul_(a)
        hooks.watch("P", _mask(p, hidden, 0.0))
        new_max = torch.maximum(row_max[rows], _mask(p, hidden, -math.inf).amax(-1, keepdim=True))
        shrink = (row_max[rows] - new_max).exp_()
        exp_p = p.sub_(new_max).exp_()
        row_max[rows] = new_max
        row_sum[rows].mul_(shrink).add_(exp_p.sum(-1, keepdim=True))  # before the cast
        out[rows].mul_(shrink).add_(hooks.product("expP V", hooks.cast("expP", exp_p), v[keys]))
    hooks.softmax_sums(row_sum)
    return hooks.cast("O", out.div_(row_sum)), row_max, row_sum


def _tiles(
    q: Tensor, k: Tensor, size: int, causal: bool
) -> Iterator[tuple[Index, Index, Tensor | None]]:
    """Each tile's queries, its keys, and which of those keys are hidden from its first queries.

    The queries are the last tokens of the sequence. Causal ones that precede a tile are left out.
    """
    heads, (queries, length) = (slice(None), slice(None)), (q.shape[-2], k.shape[-2])
    for start in range(0, length, size):
        first, hidden = 0, None
        if causal:
            positions = torch.arange(max(start, length - queries), length)
            first = queries - len(positions)
            hidden = torch.arange(start, min(start + size, length)) > positions[:size, None]
        yield (*heads, slice(first, None)), (*heads, slice(start, start + size)), hidden


def _mask(tile: Tensor, hidden: Tensor | None, fill: float) -> Tensor:
    if hidden is not None:
        tile[..., : len(hidden), :].masked_fill_(hidden, fill)
    return tile
