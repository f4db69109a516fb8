"""The fused-attention test harness: its masks, data, packing, products and pass mark."""

import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from explore import validate
from explore.errors import InputError
from explore.topics.fp8.arguments import (
    Tensors,
    as_floats,
    as_tensor,
    described,
    lengths_of,
    look_up,
    on_cpu,
    whole_numbers,
)
from explore.topics.fp8.casts import require_fp8

_LISTED = 10
_RED, _GREEN, _PLAIN = "\x1b[31m", "\x1b[32m", "\x1b[0m"

MASKS: dict[str, Callable[[int, int, torch.Generator], Tensor]] = {
    "FULL": lambda b, s, rng: torch.full((b,), s),
    "RANDOM": lambda b, s, rng: torch.randint(1, max(s, 2), (b,), generator=rng),
    "LINEAR": lambda b, s, rng: 1 + torch.arange(b) * (s - 1) // max(b - 1, 1),
}
DATA: dict[str, Callable[[Sequence[int], torch.Generator], Tensor]] = {
    "NORMAL": lambda shape, rng: torch.randn(shape, generator=rng, dtype=torch.float32),
    "SMALLINT": lambda shape, rng: torch.randint(-2, 3, shape, generator=rng),
    "ONES": lambda shape, rng: torch.ones(shape),
}


@on_cpu()
def generate(
    data: str = "NORMAL",
    mask: str = "FULL",
    *,
    batch: int = 2,
    heads: int = 2,
    seq: int = 512,
    head_dim: int = 64,
    causal: bool = False,
    seed: int = 0,
) -> Tensors:
    """Made-up Q, K, V and dO, each `[batch, heads, seq, head_dim]`.

    Args:
        data: "NORMAL" for N(0, 1), "SMALLINT" for the integers -2 to 2, or "ONES".
        mask: The sequences' lengths: "FULL", "RANDOM" from 1 to seq - 1, or "LINEAR" from 1 to seq.
        batch: The number of sequences.
        heads: The number of heads.
        seq: The tokens in a sequence, padding included.
        head_dim: The width of a head.
        causal: Whether a query sees only the keys up to its own position.
        seed: For the values and the random lengths.
    """
    draw, lengths = look_up("data", data, DATA), look_up("mask", mask, MASKS)
    sizes = {"batch": batch, "heads": heads, "seq": seq, "head_dim": head_dim}
    for name, size in sizes.items():
        validate.whole_number(name, size, 1)
    rng = torch.Generator().manual_seed(validate.whole_number("seed", seed, -(2**63), 2**64 - 1))
    q, k, v, grad_out = draw((4, *sizes.values()), rng)
    seqlens = lengths(batch, seq, rng)
    name = f"{data.upper()} data"
    return Tensors(q, k, v, grad_out, causal=causal, seqlens=seqlens, layout="bhsd", name=name)


def seqlens2mask(seqlens: Any, seq: int | None = None) -> Tensor:
    """Bool `[b, 1, s, s]`, true where both query and key are real.

    Args:
        seqlens: Each sequence's length.
        seq: s, by default the longest length.
    """
    seq = max(whole_numbers("seqlens", seqlens), default=0) if seq is None else seq
    validate.whole_number("seq", seq, 0)
    real = torch.arange(seq) < torch.tensor(lengths_of(seqlens, seq))[:, None]
    mask = real[:, None, :, None] & real[:, None, None, :]
    return mask.to(seqlens.device) if isinstance(seqlens, Tensor) else mask


def pad(x: Any, cu_seqlens: Any, seq: int | None = None) -> Tensor:
    """Packed sequences as a zero-filled `[b, s, ...]`.

    Args:
        x: The sequences end to end, `[total, ...]`.
        cu_seqlens: 0, and then where each sequence ends in x.
        seq: s, by default the longest length.
    """
    x = x if isinstance(x, Tensor) else as_tensor("x", x)
    lengths = sequence_lengths(cu_seqlens)
    longest = max(lengths)
    validate.whole_number("seq", longest if seq is None else seq, longest)
    if x.shape[:1] != (sum(lengths),):
        raise InputError(f"x must be [{sum(lengths)}, ...] by cu_seqlens; found {list(x.shape)}.")
    padded: Tensor = x.new_zeros(len(lengths), seq or longest, *x.shape[1:])
    for i, piece in enumerate(x.split(lengths)):
        padded[i, : len(piece)] = piece
    return padded


def unpad(x: Any, cu_seqlens: Any) -> Tensor:
    """Padded sequences, packed end to end as `[total, ...]`.

    Args:
        x: The sequences, `[b, s, ...]`.
        cu_seqlens: 0, and then where each sequence ends in the result.
    """
    x = x if isinstance(x, Tensor) else as_tensor("x", x)
    lengths = sequence_lengths(cu_seqlens)
    if x.ndim < 2 or len(x) != len(lengths) or x.shape[1] < max(lengths):
        expected = f"[{len(lengths)}, {max(lengths)} or more, ...]"
        raise InputError(f"x must be {expected} by cu_seqlens; found {list(x.shape)}.")
    return torch.cat([x[i, :length] for i, length in enumerate(lengths)])


def sequence_lengths(cu_seqlens: Any) -> list[int]:
    ends = whole_numbers("cu_seqlens", cu_seqlens)
    lengths = [end - start for start, end in itertools.pairwise(ends)]
    if not lengths or ends[0] != 0 or min(lengths) < 0:
        raise InputError(
            f"cu_seqlens must start at 0 and never fall, as [0, 3, 5] does for lengths 3 and 2; "
            f"found {ends[:_LISTED]}."
        )
    return lengths


def matmul_nt(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """alpha A Bᵀ in fp32.

    Args:
        a: An FP8 tensor `[m, k]`.
        b: An FP8 tensor `[n, k]`, which may have another format.
        alpha: The factor on the product, usually that of the two descales.
    """
    return _product(a, b, alpha, ndim=2, expected="[m, k] and [n, k]")


def bmm_nt(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """`matmul_nt` for each matrix of a batch.

    Args:
        a: An FP8 tensor `[..., m, k]`.
        b: An FP8 tensor `[..., n, k]`, with the same batch axes.
        alpha: The factor on the products.
    """
    ndim = max(3, getattr(a, "ndim", 0))
    return _product(a, b, alpha, ndim=ndim, expected="[batch, m, k] and [batch, n, k]")


def _product(a: Tensor, b: Tensor, alpha: float, ndim: int, expected: str) -> Tensor:
    require_fp8("a", a)
    require_fp8("b", b)
    if not a.ndim == b.ndim == ndim or (a.shape[:-2], a.shape[-1]) != (b.shape[:-2], b.shape[-1]):
        raise InputError(f"a and b must be {expected}; found {list(a.shape)} and {list(b.shape)}.")
    with torch.autocast(a.device.type, enabled=False):
        return alpha * (a.float() @ b.float().mT)


def check_results(
    out: Any, ref: Any, epsilon: float = 0.075, verbose: bool = False, with_colors: bool = False
) -> bool:
    """Whether the harness would pass `out`. It has blind spots, so prefer `explore.compare`.

    The error is |a - b| where |a| + |b| <= epsilon, and |a - b| / (|a| + |b|) elsewhere. A NaN in
    either tensor fails, and so does an error over epsilon.

    Args:
        out: What the kernel wrote.
        ref: The reference, in the same shape.
        epsilon: The largest error that passes.
        verbose: Whether to print the first failures and the verdict.
        with_colors: Whether to colour that verdict.
    """
    a, b = (as_floats(name, x).to("cpu", torch.float32) for name, x in (("out", out), ("ref", ref)))
    if a.shape != b.shape:
        raise InputError(f"out must have the shape of ref, {list(b.shape)}; found {described(a)}.")
    if not (isinstance(epsilon, numbers.Real) and float(epsilon) >= 0):
        raise InputError(f"epsilon must be zero or more; found {epsilon!r}.")
    size, gap = a.abs() + b.abs(), (a - b).abs()
    error = torch.where(size <= epsilon, gap, gap / size)
    # An infinity makes the error inf / inf, which is not over epsilon: that is a blind spot.
    failing = a.isnan() | b.isnan() | (error > epsilon)
    count = int(failing.sum())
    if verbose:
        for place in failing.nonzero()[:_LISTED].tolist():
            at = tuple(place)
            print(f"{place}: out {a[at]:.6g}, ref {b[at]:.6g}, error {error[at]:.3g}")
        verdict = "FAILED" if count else "PASSED"
        if with_colors:
            verdict = f"{_RED if count else _GREEN}{verdict}{_PLAIN}"
        print(f"{verdict}: {count:,} of {a.numel():,} values fail at epsilon {epsilon:g}")
    return not count
