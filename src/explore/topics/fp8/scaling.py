"""From an amax to a scale: the rules, the blocks that they apply to, and delayed scaling."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from explore import validate
from explore.errors import InputError
from explore.topics.fp8.arguments import as_floats, look_up, require_positive
from explore.topics.fp8.formats import Format, FormatName, format_of

Floats = NDArray[np.float32]
Block = tuple[int | None, int | None]
_FP32 = np.finfo(np.float32)
_E8M0_LIMIT = 127  # an MX scale is a bare exponent, from -127 to 127
_MAX_MARGIN = 32


def _log2(x: Floats) -> Floats:
    # Rounded to fp32, as the harness's is. Through fp64, so that every machine agrees.
    return np.log2(x.astype(np.float64)).astype(np.float32)


def _quotient(amax: Floats, fmt: Format) -> Floats:
    return np.divide(np.float32(fmt.max), amax)


def _two_to(exponent: NDArray[Any]) -> Floats:
    return np.exp2(exponent.astype(np.float64)).astype(np.float32)


def _exact(amax: Floats, fmt: Format) -> Floats:
    return np.where(amax > 0, np.minimum(_quotient(amax, fmt), _FP32.max), np.float32("nan"))


def _torchao(amax: Floats, fmt: Format) -> Floats:
    return (fmt.max / np.maximum(amax.astype(np.float64), 1e-12)).astype(np.float32)


def _e8m0(exponent: NDArray[Any], x: Floats) -> Floats:
    return _two_to(-np.where(x > 0, exponent, -_E8M0_LIMIT).clip(-_E8M0_LIMIT, _E8M0_LIMIT))


def _mx_floor(amax: Floats, fmt: Format) -> Floats:
    return _e8m0(np.frexp(amax)[1] - 1 - fmt.max_exponent, amax)


def _mx_ceil(amax: Floats, fmt: Format) -> Floats:
    divisor = amax / np.float32(fmt.max)
    fraction, exponent = np.frexp(divisor)
    return _e8m0(exponent - (fraction == 0.5), divisor)


RULES: dict[str, Callable[[Floats, Format], Floats]] = {
    "trunc": lambda amax, fmt: _two_to(np.trunc(_log2(_quotient(amax, fmt)))),
    "floor": lambda amax, fmt: _two_to(np.floor(_log2(_quotient(amax, fmt)))),
    "exact": _exact,
    "torchao": _torchao,
    "torchao_floor": lambda amax, fmt: _two_to(np.floor(_log2(_torchao(amax, fmt)))),
    "mx_floor": _mx_floor,
    "mx_ceil": _mx_ceil,
}


@dataclass(frozen=True)
class Scaling:
    """How scales are chosen from the data in hand.

    Args:
        rule: How an amax (a largest magnitude) becomes a scale: "trunc", "floor", "exact",
            "torchao", "torchao_floor", "mx_floor" or "mx_ceil".
        block: The (rows, columns) of the last two axes that share a scale, where None is the whole
            axis. Without a block, the tensor has one scale.
        margin: The scale is divided by 2 to this power, to leave room for larger values.
        hadamard: Whether attention rotates Q and K before it casts them.
        amax_floor: A smaller amax counts as this one. DeepGEMM's block casts use 1e-4.
    """

    rule: str = "trunc"
    block: Block | None = None
    margin: int = 0
    hadamard: bool = False
    amax_floor: float = 0.0

    def __post_init__(self) -> None:
        look_up("rule", self.rule, RULES)
        object.__setattr__(self, "rule", self.rule.lower())
        validate.whole_number("margin", self.margin, 0, _MAX_MARGIN)
        if self.amax_floor != 0:
            object.__setattr__(self, "amax_floor", require_positive("amax_floor", self.amax_floor))
        if self.block is not None:
            if not isinstance(self.block, tuple | list) or len(self.block) != 2:
                raise InputError(f"block is (rows, columns), as in (1, 128); found {self.block!r}.")
            for side in self.block:
                validate.whole_number("Each side of block", 1 if side is None else side, 1)
            object.__setattr__(self, "block", tuple(self.block))


SCALINGS = {
    "trunc": Scaling("trunc"),
    "floor": Scaling("floor"),
    "exact": Scaling("exact"),
    "torchao": Scaling("torchao"),
    "row": Scaling("exact", (1, None)),
    "torchao_row": Scaling("torchao_floor", (1, None)),
    "1x128": Scaling("exact", (1, 128)),
    "128x128": Scaling("exact", (128, 128)),
    "mx_floor": Scaling("mx_floor", (1, 32)),
    "mx_ceil": Scaling("mx_ceil", (1, 32)),
    "hadamard": Scaling("exact", hadamard=True),
    "hadamard_128x128": Scaling("exact", (128, 128), hadamard=True),
}


class Delayed:
    """Transformer Engine's delayed scaling: this step's scale comes from earlier steps' amaxes.

    Pass one as `scaling` to successive calls of `attention`, each of which is a step.

    Args:
        history: The scale follows the largest amax of this many steps.
        margin: The scale is divided by 2 to this power, to leave room for a spike.
    """

    def __init__(self, history: int = 1024, margin: int = 0) -> None:
        validate.whole_number("history", history, 1)
        self.history, self.margin = int(history), margin
        self.steady = Scaling("exact", margin=margin)  # what it settles to, on unchanging data
        self.amaxes: dict[str, deque[float]] = {}
        self._in_force: dict[str, float] = {}  # the last amax that gave a usable scale

    def __repr__(self) -> str:
        return f"Delayed(history={self.history}, margin={self.margin})"

    def step(self, amax: float, fmt: FormatName, name: str = "x") -> float:
        """The scale for this step, which is 1 at first. Then `amax` joins the history.

        Args:
            amax: The tensor's largest magnitude in this step.
            fmt: The format that it is cast to.
            name: Which tensor it is. Each name has a history of its own.
        """
        form, scale = format_of(fmt), 1.0
        if name in self._in_force:
            scale = float(scales_from(self._in_force[name], form, self.steady)[0])
        window = self.amaxes.setdefault(name, deque(maxlen=self.history))
        if amax == 0:  # Transformer Engine takes the tensor as unused, and keeps its history
            return scale
        window.append(abs(float(amax)))
        largest = float(np.fmax.reduce(window))  # as CUDA's fmaxf, which passes over NaN
        if scales_from(largest, form, self.steady)[1]:
            self._in_force[name] = largest
        return scale


def scaling_of(scaling: str | Scaling) -> Scaling:
    if isinstance(scaling, Delayed) or str(scaling).casefold() == "delayed":
        raise InputError(
            "Delayed scaling keeps state from step to step. Make one fp8.Delayed(), and pass it "
            "to each call of attention, or call its step(amax, fmt)."
        )
    return scaling if isinstance(scaling, Scaling) else look_up("scaling", scaling, SCALINGS)


@np.errstate(all="ignore")
def scales_from(amax: Any, fmt: Format, scaling: Scaling) -> tuple[Floats, NDArray[np.bool_]]:
    """A positive, finite scale for each amax, and whether the rule gave it. If not, it is 1."""
    amax = np.asarray(np.maximum(np.asarray(amax, np.float32), np.float32(scaling.amax_floor)))
    scale = RULES[scaling.rule](amax, fmt) / np.float32(2**scaling.margin)
    usable = np.isfinite(amax) & np.isfinite(scale) & (scale > 0)
    return np.where(usable, scale, np.float32(1)), usable


def block_sides(shape: Sequence[int], block: Block | None) -> tuple[int, int]:
    """The height and width of a block within `[..., rows, columns]`, with None spelled out."""
    (rows, columns), (height, width) = shape[-2:], block or (None, None)
    return min(height or rows, rows), min(width or columns, columns)


def block_maxima(x: torch.Tensor, block: Block | None) -> torch.Tensor:
    """The amax of each block, on x's device. Blocks at the edges may be smaller."""
    (rows, columns), (height, width) = x.shape[-2:], block_sides(x.shape, block)
    sizes = x.abs()
    if rows % height or columns % width:
        sizes = torch.nn.functional.pad(sizes, (0, -columns % width, 0, -rows % height))
    blocks: torch.Tensor = sizes.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    amax = blocks.amax(-3) if height > 1 else blocks.squeeze(-3)
    return amax.amax(-1) if width > 1 else amax.squeeze(-1)


def spread(by_block: torch.Tensor, x: torch.Tensor, block: Block | None) -> torch.Tensor:
    """One number for each block of x, repeated for each of the block's values."""
    (rows, columns), (height, width) = x.shape[-2:], block_sides(x.shape, block)
    *batch, down, across = by_block.shape
    repeated = by_block[..., None, :, None].expand(*batch, down, height, across, width)
    return repeated.reshape(*batch, down * height, across * width)[..., :rows, :columns]


def block_scales(x: torch.Tensor, fmt: Format, scaling: Scaling, block: Block) -> torch.Tensor:
    """Each value's scale, for x `[..., rows, columns]` on the CPU."""
    scales, _ = scales_from(block_maxima(x, block).numpy(), fmt, scaling)
    return spread(torch.from_numpy(scales), x, block).contiguous()


def scale_for(x: Any, fmt: FormatName, scaling: str | Scaling = "trunc") -> torch.Tensor:
    """The fp32 scale to cast x with: a single one, or for blocks one for each value of x.

    Where the rule gives no usable scale, the scale is 1.

    Args:
        x: A tensor, or just its amax.
        fmt: The format that x will be cast to.
        scaling: A name in SCALINGS, or a `Scaling`.
    """
    form, chosen, x = format_of(fmt), scaling_of(scaling), as_floats("x", x)
    values = x.to("cpu", torch.float32)
    if not values.numel():
        return torch.ones((), device=x.device)
    if chosen.block is None:
        return torch.from_numpy(scales_from(amax_of(values), form, chosen)[0]).to(x.device)
    scales = block_scales(torch.atleast_2d(values), form, chosen, chosen.block)
    return scales.reshape(x.shape).to(x.device)


def amax_of(*tensors: torch.Tensor) -> float:
    """The largest magnitude among them, which is NaN if any value is."""
    ends = [abs(float(end)) for x in tensors if x.numel() for end in (x.amax(), x.amin())]
    return math.nan if any(map(math.isnan, ends)) else max(ends, default=0.0)


def hadamard(size: int, seed: int = 0) -> torch.Tensor:
    """An orthogonal fp32 `[size, size]` Hadamard matrix with random signs, for `x @ H`.

    Another size than a power of two gets one block for each of its binary digits: 96 is 64 + 32.
    """
    blocks = [torch.ones(1, 1, dtype=torch.float32)]
    while 2 * len(last := blocks[0]) <= size:
        blocks.insert(0, torch.cat([torch.cat([last, last], 1), torch.cat([last, -last], 1)]))
    blocks = [block / math.sqrt(len(block)) for block in blocks if size & len(block)]
    signs = 2 * torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(seed)) - 1
    rotation: torch.Tensor = signs * torch.block_diag(*blocks)
    return rotation
