"""The inputs of one attention call, checked once and kept together."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explore.errors import InputError
from explore.topics.fp8.arguments import as_floats, described, require_positive, whole_numbers

_AXES = "[batch, heads, seq, head_dim]"


@dataclass(frozen=True, eq=False, repr=False)
class Tensors:
    """q and grad_out `[b, h, s, d]`, k and v `[b, h_kv, s, d]`, kept as fp32 on the CPU.

    `seqlens` has each sequence's length; whatever lies past it is ignored. `softmax_scale`
    defaults to 1/sqrt(d).
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor | None = None
    causal: bool = field(default=False, kw_only=True)
    seqlens: Any = field(default=None, kw_only=True)
    softmax_scale: float | None = field(default=None, kw_only=True)
    name: str = field(default="your tensors", kw_only=True)

    def __post_init__(self) -> None:
        for name, x in self.named().items():
            object.__setattr__(self, name, as_floats(name, x).to("cpu", torch.float32))
        self._check_shapes()
        batch, _, seq, _ = self.q.shape
        if self.seqlens is not None:
            object.__setattr__(self, "seqlens", lengths_of(self.seqlens, seq, batch))
        is_mask = getattr(self.causal, "ndim", 0) > 0
        if is_mask or self.causal not in (True, False):
            found = described(self.causal) if is_mask else repr(self.causal)
            raise InputError(f"causal must be True or False; found {found}.")
        if self.softmax_scale is not None:
            scale = require_positive("softmax_scale", self.softmax_scale)
            object.__setattr__(self, "softmax_scale", scale)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in self.named().items())
        lengths = f", lengths {self.seqlens}" if self.seqlens else ""
        return f"{self.name}: {shapes}{', causal' if self.causal else ''}{lengths}"

    def named(self) -> dict[str, torch.Tensor]:
        inputs = {"q": self.q, "k": self.k, "v": self.v}
        return inputs if self.grad_out is None else inputs | {"grad_out": self.grad_out}

    @property
    def lengths(self) -> list[int]:
        return self.seqlens or [self.q.shape[2]] * self.q.shape[0]

    @property
    def logit_scale(self) -> float:
        return float(self.softmax_scale or self.q.shape[3] ** -0.5)

    def unpadded(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Each sequence of x `[b, h, s, d]`, cut to its length."""
        return [x[i, :, :length] for i, length in enumerate(self.lengths)]

    def require_judgeable(self) -> None:
        """Without tokens, or with NaN among them, any kernel would look as good as any other."""
        if not any(self.lengths):
            raise InputError("Every length in seqlens is 0, so there is nothing to judge.")
        for name, x in self.named().items():
            if count := sum(int((~part.isfinite()).sum()) for part in self.unpadded(x)):
                raise InputError(
                    f"{name} has {count:,} values that are NaN or infinite in fp32, so there is no "
                    "error to judge. If they are padding, give seqlens."
                )

    def _check_shapes(self) -> None:
        for name, x in self.named().items():
            if x.ndim != 4 or not x.numel():
                raise InputError(
                    f"{name} must be {_AXES}, with no empty axis; found {list(x.shape)}."
                )
        batch, heads, seq, dim = self.q.shape
        q, k, v = (list(x.shape) for x in (self.q, self.k, self.v))
        if k != [batch, k[1], seq, dim] or heads % k[1]:
            swapped = k[1] == heads and k[2] < seq and seq % k[2] == 0
            hint = " If yours are [batch, seq, heads, head_dim], transpose(1, 2)." * swapped
            raise InputError(
                f"k must be [{batch}, a divisor of {heads}, {seq}, {dim}] to go with q {q}, as "
                f"{_AXES}; found {k}.{hint}"
            )
        if v != k:
            raise InputError(f"v must have the shape of k, {k}; found {v}.")
        if self.grad_out is not None and self.grad_out.shape != self.q.shape:
            found = list(self.grad_out.shape)
            raise InputError(f"grad_out must have the shape of q, {q}; found {found}.")


def gather(q: Any, k: Any, v: Any, grad_out: Any, **options: Any) -> Tensors:
    """Tensors from a call's arguments. If q is one already, options that are given replace its."""
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(q, Tensors):
        if k is None or v is None:
            raise InputError(f"Pass q, k and v, or one Tensors; found only {described(q)}.")
        return Tensors(q, k, v, grad_out, **given)
    if k is not None or v is not None:
        raise InputError("A Tensors holds k and v already. Pass it alone, or pass q, k and v.")
    return replace(q, grad_out=q.grad_out if grad_out is None else grad_out, **given)


def lengths_of(seqlens: Any, seq: int, batch: int | None = None) -> list[int]:
    lengths = whole_numbers("seqlens", seqlens)
    if batch is not None and len(lengths) != batch:
        cumulative = len(lengths) == batch + 1 and lengths[0] == 0
        raise InputError(
            f"seqlens must have {batch} lengths, one for each sequence; found {len(lengths)}."
            + " If these are cu_seqlens, pass their diff()." * cumulative
        )
    for length in lengths:
        if not 0 <= length <= seq:
            raise InputError(f"Each of seqlens must be from 0 to {seq}; found {length}.")
    return lengths
