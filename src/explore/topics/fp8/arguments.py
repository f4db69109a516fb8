"""What a caller passes, checked: numbers, names, and the `Tensors` of an attention call."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from explore.errors import InputError, one_of
from explore.words import dtype_name

T = TypeVar("T")
_AXES = "[batch, heads, seq, head_dim]"
_FEW_HEADS = 8  # more than these, and more than there are keys, suggests swapped axes
_LARGEST_SMALL_INTEGER = 16  # test data has such integers; as bits they would all be subnormal


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """New tensors go on the CPU, where the simulation runs, whatever the default device is."""
    # Only where it is needed: a device context slows every call of torch.
    with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield


def as_tensor(name: str, x: Any) -> torch.Tensor:
    """A tensor, an array or plain numbers, as a tensor of real numbers outside autograd."""
    if not isinstance(x, torch.Tensor):
        try:
            array = np.asarray(x)
            if array.dtype.name.startswith(("bfloat", "float8")):  # JAX's, from ml_dtypes
                array = array.astype(np.float32)
            x = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError, RuntimeError):
            was_bfloat16 = described(x).startswith("|V2")
            hint = " An .npz loses bfloat16: save float32." if was_bfloat16 else ""
            raise InputError(f"{name} must hold numbers; found {described(x)}.{hint}") from None
    if x.is_complex() or x.is_meta or x.is_quantized or x.layout != torch.strided:
        raise InputError(f"{name} must be a dense tensor of real numbers; found {described(x)}.")
    return torch.Tensor.detach(x).resolve_neg()


def as_floats(name: str, x: Any) -> torch.Tensor:
    tensor = as_tensor(name, x)
    return tensor if tensor.is_floating_point() and tensor.element_size() > 1 else tensor.float()


def described(x: Any) -> str:
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return f"{dtype_name(x.dtype)} {list(x.shape)}"
    return type(x).__name__


def whole_numbers(name: str, values: Any) -> list[int]:
    row = as_tensor(name, values)
    if row.ndim != 1 or row.dtype == torch.bool or not (row.double() % 1 == 0).all():
        found = row.tolist() if row.numel() <= 8 else described(row)
        raise InputError(f"{name} must be a flat list of whole numbers; found {found}.")
    return [int(value) for value in row.tolist()]


def require_positive(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not (isinstance(number, numbers.Real) and 0 < float(number) < math.inf):
        raise InputError(f"{name} must be positive and finite; found {value!r}.")
    return float(number)


def look_up(kind: str, name: object, table: Mapping[str, T]) -> T:
    """The entry called `name`, in any letter case."""
    by_folded = {known.casefold(): known for known in table}
    known = by_folded.get(name.casefold(), name) if isinstance(name, str) else name
    one_of(kind, known, table)
    return table[str(known)]


def labelled(kind: str, given: Any, stock: Mapping[str, Any]) -> dict[str, Any]:
    """By label: one entry, a list or a dict of them, or for None every name in `stock`."""
    given = list(stock) if given is None else given
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    if not isinstance(given, Mapping):
        numbered = enumerate(given, 1)
        given = {f"yours {i}" if isinstance(x, Mapping) else str(x): x for i, x in numbered}
    if not given:
        raise InputError(f"{kind} is empty. Name some of {', '.join(stock)}, or leave it out.")
    return {str(label): entry for label, entry in given.items()}


@dataclass(frozen=True, eq=False, repr=False)
class Tensors:
    """The inputs of one attention call, kept on the CPU as fp32 `[batch, heads, seq, head_dim]`.

    Args:
        q: The queries, `[batch, heads, seq, head_dim]`.
        k: The keys. They may have fewer heads than q. If they are longer, they are a cache, and the
            queries are the last tokens of each sequence.
        v: The values, in the shape of k.
        grad_out: The gradient of the output, in the shape of q, if there is a backward pass.
        causal: Whether a query sees only the keys up to its own position.
        seqlens: How many keys each sequence has. Whatever lies past that is ignored.
        softmax_scale: The factor on Q Kᵀ, by default 1/sqrt(head_dim).
        layout: The order of the axes as given, "bhsd" or "bshd". Without it they are "bhsd", unless
            that means more heads than keys, which is refused.
        name: What results call these tensors.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor | None = None
    causal: bool = field(default=False, kw_only=True)
    seqlens: Any = field(default=None, kw_only=True)
    softmax_scale: float | None = field(default=None, kw_only=True)
    layout: str | None = field(default=None, kw_only=True)
    name: str = field(default="your tensors", kw_only=True)

    def __post_init__(self) -> None:
        axis = head_axis(self.layout)
        for name, x in self.named().items():
            _require_values(name, tensor := as_tensor(name, x))
            if tensor.ndim != 4 or not tensor.numel():
                shape = list(tensor.shape)
                raise InputError(f"{name} must be {_AXES}, with no empty axis; found {shape}.")
            object.__setattr__(self, name, tensor.movedim(axis, 1).to("cpu", torch.float32))
        if self.layout is None and self.k.shape[1] > max(self.k.shape[2], _FEW_HEADS):
            raise InputError(
                f"k is {list(self.k.shape)}, which looks like [batch, seq, heads, head_dim]. If it "
                f"is, pass layout='bshd'. If it is {_AXES}, pass layout='bhsd'."
            )
        object.__setattr__(self, "layout", "bhsd")
        self._check_shapes()
        (batch, _, seq, _), queries = self.k.shape, self.q.shape[2]
        if self.seqlens is not None:
            object.__setattr__(self, "seqlens", lengths_of(self.seqlens, seq, batch))
        if queries < seq and (short := [n for n in self.lengths if 0 < n < queries]):
            raise InputError(
                f"The {queries} queries are the last tokens of each sequence, so each of seqlens "
                f"must be 0 or at least {queries}; found {short[0]}."
            )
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
        return self.seqlens or [self.k.shape[2]] * self.k.shape[0]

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
        batch, heads, seq, dim = self.q.shape
        q, k, v = (list(x.shape) for x in (self.q, self.k, self.v))
        if (k[0], k[3]) != (batch, dim) or k[2] < seq or heads % k[1]:
            raise InputError(
                f"k must be [{batch}, a divisor of {heads}, {seq}, {dim}] to go with q {q}, as "
                f"{_AXES}, or longer if it is a cache; found {k}. For another order, pass layout."
            )
        if v != k:
            raise InputError(f"v must have the shape of k, {k}; found {v}.")
        if self.grad_out is not None and self.grad_out.shape != self.q.shape:
            found = list(self.grad_out.shape)
            raise InputError(f"grad_out must have the shape of q, {q}; found {found}.")


def head_axis(layout: str | None) -> int:
    return look_up("layout", layout or "bhsd", {"bhsd": 1, "bshd": 2})


def _require_values(name: str, x: torch.Tensor) -> None:
    """Refuse the bit patterns of bf16 or FP8 values, which NumPy can only store as integers."""
    narrow = not x.is_floating_point() and x.element_size() <= 2
    if narrow and (x.float().abs() > _LARGEST_SMALL_INTEGER).any():
        dtype = "bfloat16" if x.element_size() == 2 else "float8_e4m3fn"
        raise InputError(
            f"{name} is {described(x)}, and may hold the bits of floats. If so, view it as their "
            f"dtype, as in x.view(torch.{dtype}). If it holds integers, convert it to float32."
        )


def gather(q: Any, k: Any, v: Any, grad_out: Any, **options: Any) -> Tensors:
    """Tensors from a call's arguments. If q is one already, options that are given replace its."""
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(q, Tensors):
        if k is None or v is None:
            raise InputError(f"Pass q, k and v, or one Tensors; found only {described(q)}.")
        return Tensors(q, k, v, grad_out, **given)
    if k is not None or v is not None:
        raise InputError("A Tensors holds k and v already. Pass it alone, or pass q, k and v.")
    # Its own axes are in order already, so a layout can only describe a new grad_out.
    axis = head_axis(given.pop("layout", None))
    if grad_out is not None:
        gradient = as_tensor("grad_out", grad_out)
        given["grad_out"] = gradient.movedim(axis, 1) if gradient.ndim == 4 else gradient
    return replace(q, **given)


def lengths_of(seqlens: Any, seq: int, batch: int | None = None) -> list[int]:
    lengths = whole_numbers("seqlens", seqlens)
    if batch is not None and len(lengths) != batch:
        cumulative = len(lengths) == batch + 1 and lengths[0] == 0
        hint = " If these are cu_seqlens, pass their diff()." if cumulative else ""
        raise InputError(
            f"seqlens must have {batch} lengths, one for each sequence; found {len(lengths)}.{hint}"
        )
    for length in lengths:
        if not 0 <= length <= seq:
            raise InputError(f"Each of seqlens must be from 0 to {seq}; found {length}.")
    return lengths
