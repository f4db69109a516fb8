"""Probing a quantizer: reading its codes, scales and blocks, and building inputs around those."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from explore.errors import InputError
from explore.topics.fp8.arguments import as_tensor, described
from explore.topics.fp8.formats import FORMATS, Format, format_name
from explore.topics.fp8.scaling import Block, block_maxima, block_sides, spread

Shape = tuple[int, ...]  # rows and columns
_MOST_PADDING = 128  # scales that are padded for a GEMM have fewer spare rows and columns
_SPIKE = 64.0
_FP32_SLACK = 2.0**-16  # ample for a reciprocal, and less than a detour through fp16 changes
# Just under a power of two, a scale that is floored lets values pass the format's largest number.
_ORDINARY = (5.2, 3.97, 0.33, 61.0, 1.0, 0.124)
_HUGE = 1.03 * 2.0**119  # just over a power of two, which a coarse logarithm takes it for
_LONG_ROW, _MANY_ROWS = 16384 + 512, 4096 + 128  # past the usual limits of a tile or a grid
LARGE_SHAPES = ("long rows", "many rows")
OTHER_SHAPES = ("ragged rows", "ragged columns", *LARGE_SHAPES)


class Fault(Exception):
    """What is wrong with a quantizer's output: the name of the cause, and an explanation."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class UnreadableError(Fault):
    """The output follows a convention that is not known here. That need not be a fault."""

    def __init__(self, found: str) -> None:
        advice = "Check a wrapper that returns (codes, scales) in x's own order."
        super().__init__("unknown", f"{found} {advice}")


@dataclass(frozen=True)
class Output:
    """One call, in fp64 on the CPU. `scales` keeps the shape in which it was returned."""

    x: Tensor
    codes: Tensor
    scales: Tensor
    bits: Tensor | None  # the codes as bytes, unless they came as wider floats


@dataclass(frozen=True)
class Quantizer:
    """The user's function, with the dtype and the device of the inputs that it gets."""

    function: Callable[[Tensor], Any]
    fmt: Format
    dtype: torch.dtype
    device: str
    default_device: torch.device  # the caller's, which the function may rely on

    @property
    def slack(self) -> float:
        """The relative error that its arithmetic may make before the cast."""
        # A 16-bit x may be scaled in its own dtype: scale, reciprocal and product all round.
        return max(_FP32_SLACK, 1.5 * torch.finfo(self.dtype).eps)

    def __call__(self, values: Tensor) -> Output:
        x = values.to(self.dtype)
        given = x.to(self.device, copy=True)
        with contextlib.nullcontext() if self.default_device.type == "cpu" else self.default_device:
            returned = self.function(given)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise UnreadableError(f"It returns {described(returned)}.")
        try:
            codes = as_tensor("codes", returned[0]).cpu()
            scales = as_tensor("scales", returned[1]).cpu()
        except InputError as error:
            raise UnreadableError(str(error)) from None
        if codes.numel() != x.numel() or (codes.ndim == 2 and codes.shape != x.shape):
            raise UnreadableError(f"Its codes are {described(codes)} for an x of {list(x.shape)}.")
        if not torch.equal(given.cpu(), x):
            raise Fault("input overwritten", "It changes x, which its caller may read again.")
        if scales.dtype == torch.int32 and scales.ndim == 2:  # DeepGEMM packs four of the next
            scales = scales.flatten().contiguous().view(torch.uint8).view(len(scales), -1)
        if scales.dtype == torch.uint8:  # MX's bare exponents
            scales = torch.exp2(scales.double() - 127).masked_fill(scales == 255, torch.nan)
        codes, bits = self._decoded(codes.reshape(x.shape))
        return Output(x.double(), codes, scales.to(torch.float64, copy=True), bits)

    def with_spike(self, shape: Shape, place: Shape) -> tuple[Output, Output]:
        """The output for a matrix of ones, and for the same with one large value at `place`."""
        ones, spiked = torch.ones(2, *shape, dtype=torch.float64)
        spiked[place] = _SPIKE
        return self(ones), self(spiked)

    def _decoded(self, codes: Tensor) -> tuple[Tensor, Tensor | None]:
        if codes.element_size() > 1:
            return codes.to(torch.float64, copy=True), None
        if codes.is_floating_point() and codes.dtype != self.fmt.dtype:
            found, wanted = format_name(codes.dtype), format_name(self.fmt.dtype)
            raise Fault(
                mixed_up(self.fmt) if FORMATS[found] is self.fmt.twin else "another format",
                f"Its codes are {found}, not {wanted}. If that is meant, pass fmt={found!r}.",
            )
        bits = codes.view(torch.uint8).clone()
        return decoded(bits, self.fmt), bits


def decoded(bits: Tensor, fmt: Format) -> Tensor:
    values = torch.arange(256, dtype=torch.uint8).view(fmt.dtype).double()
    return values.index_select(0, bits.flatten().int()).view(bits.shape)


def mixed_up(fmt: Format) -> str:
    return "FNUZ for FN" if fmt.negative_zero else "FN for FNUZ"


@dataclass(frozen=True)
class Layout:
    """Which values share a scale, and whether that scale follows the values of the same call."""

    block: Block
    dynamic: bool

    def __str__(self) -> str:
        height, width = self.block
        whole = {(None, None): "the tensor", (1, None): "each row", (None, 1): "each column"}
        sides = f"each block of {height or 'all rows'}x{width or 'all columns'}"
        return f"one scale for {whole.get(self.block, sides)}"

    def counts(self, shape: Shape) -> Shape:
        """How many blocks a matrix has, down and across."""
        height, width = block_sides(shape, self.block)
        return -(-shape[0] // height), -(-shape[1] // width)

    def scales_by_value(self, output: Output) -> Tensor | None:
        """The scale of each value of x, or None if the scales' shape does not fit these blocks."""
        scales, (down, across) = output.scales, self.counts(output.x.shape)
        if scales.shape == output.x.shape:
            return scales
        sides = [side for side in scales.shape if side > 1]
        if scales.numel() == down * across and (len(sides) < 2 or sides == [down, across]):
            return spread(scales.reshape(down, across), output.x, self.block)
        if scales.ndim == 2 and self.block[1] not in (None, 1):
            spare = (scales.shape[0] - down, scales.shape[1] - across)
            if all(0 <= count < _MOST_PADDING for count in spare):
                return spread(scales[:down, :across], output.x, self.block)
        return None


def differs(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def infer_layout(quantizer: Quantizer, shape: Shape) -> Layout:
    """A large value in the corner changes the codes of exactly those that share its scale."""
    calm, spiked = quantizer.with_spike(shape, (0, 0))
    repeats = not differs(calm.scales, quantizer(calm.x).scales).any()  # a delayed scale does not
    # A faulty amax may miss the one large value, but it still follows a matrix of huge ones.
    dynamic = repeats and bool(
        differs(calm.scales, spiked.scales).any()
        or differs(calm.scales, quantizer(2.0**14 * calm.x).scales).any()
    )
    changed = differs(calm.codes, spiked.codes)
    changed[0, 0] = True  # it was its block's amax before, and still is
    if dynamic and changed.sum() > 1:
        height, width = int(changed.any(1).sum()), int(changed.any(0).sum())
        layout = _layout((height, width), shape, dynamic)
        if changed[:height, :width].all():
            stored = calm.scales.shape
            if stored == layout.counts(shape)[::-1] and len(set(stored) - {1}) > 1:
                raise UnreadableError(f"It has {layout}, but they are transposed: {list(stored)}.")
            if layout.scales_by_value(calm) is not None:
                return layout
    if count := calm.scales.numel():  # go by the scales' shape alone
        sides = [side for side in calm.scales.shape if side > 1 or calm.scales.ndim == 2]
        in_a_line = (1, count) if count == shape[1] != shape[0] else (count, 1)
        down, across = sides if len(sides) == 2 else in_a_line
        layout = _layout((-(-shape[0] // down), -(-shape[1] // across)), shape, dynamic)
        if layout.scales_by_value(calm) is not None:
            return layout
    raise UnreadableError(
        f"Its scales are {list(calm.scales.shape)} for an x of {list(shape)}. Expected one for the "
        "tensor, for each row or column, or for each block as [blocks down, blocks across]."
    )


def _layout(sides: Shape, shape: Shape, dynamic: bool) -> Layout:
    height, width = (n if n < whole else None for n, whole in zip(sides, shape, strict=True))
    return Layout((height, width), dynamic)


@dataclass(frozen=True)
class Inputs:
    quantizer: Quantizer
    layout: Layout
    shape: Shape
    random: torch.Generator
    drawn: dict[Shape, Tensor] = field(default_factory=dict)

    def noise(self, shape: Shape) -> Tensor:
        """Random values, each block of which has an amax of 1."""
        if shape not in self.drawn:
            x = torch.randn(shape, generator=self.random, dtype=torch.float32)
            # A quarter of the values are far smaller, to reach the subnormals, and some are zero.
            depth = 160 * torch.rand(shape, generator=self.random, dtype=torch.float32) - 120
            x = x.mul_(depth.clamp(min=0).neg_().exp2_()).masked_fill_(depth < -105, 0).double()
            amax = block_maxima(x, self.layout.block).clamp_(min=1e-300)
            self.drawn[shape] = x / spread(amax, x, self.layout.block)
        return self.drawn[shape]

    def blocks(self, amaxes: Sequence[float], shape: Shape | None = None) -> Iterator[Tensor]:
        """Random matrices whose blocks take these amaxes in turn, until each has been used."""
        shape, limits = shape or self.shape, torch.finfo(self.quantizer.dtype)
        held = [a for a in amaxes if a == 0 or limits.tiny / 16 <= a <= limits.max]
        counts, x = self.layout.counts(shape), self.noise(shape)
        for first in range(0, len(held), math.prod(counts)):
            turns = (first + torch.arange(math.prod(counts))).reshape(counts) % len(held)
            yield x * spread(x.new_tensor(held)[turns], x, self.layout.block)

    def negative_outliers(self) -> Iterator[Tensor]:
        """Blocks with no positive value, and then an outlier at each place in a block."""
        x = next(self.blocks((1.0,)))
        yield -x.abs()
        height, width = block_sides(x.shape, self.layout.block)
        for row, column in ((0, 0), (height - 1, width - 1)):
            spiked = x.clone()
            spiked[row::height, column::width] = -100
            yield spiked
        # Each block has its outlier at another place, so that any place left out of amax shows.
        down, across = self.layout.counts(self.shape)
        if down * across > 1:
            turns = torch.arange(down * across).view(down, across)
            rows = torch.arange(down)[:, None] * height + (turns + turns // width) % height
            columns = torch.arange(across) * width + turns % width
            x[rows.clamp(max=len(x) - 1), columns.clamp(max=x.shape[1] - 1)] = -100
            yield x

    def midpoints(self) -> Iterator[Tensor]:
        """Values that the scale takes to each code, each midpoint, and either side of those."""
        fmt, x = self.quantizer.fmt, torch.zeros(self.shape, dtype=torch.float64)
        codes = decoded(torch.arange(128), fmt)
        codes = codes[codes.isfinite()]
        middles = (codes[1:] + codes[:-1]) / 2
        nudges = (0, 2.0**-13, -(2.0**-13), 2.0**-6, -(2.0**-6))
        targets = torch.cat([codes, *(middles * (1 + nudge) for nudge in nudges)])
        targets = torch.cat([targets, -targets])
        # Each block's first value holds its amax, and so its scale, while the others are filled in.
        height, width = block_sides(x.shape, self.layout.block)
        x[::height, ::width] = fmt.max
        scales = self.layout.scales_by_value(self.quantizer(x))
        values = targets[torch.arange(x.numel()) % len(targets)].reshape(x.shape)
        values = (values if scales is None else values * scales).nan_to_num(0, 0, 0)
        if self.layout.dynamic:
            yield torch.where(x == 0, values.clamp(-fmt.max, fmt.max), x)
        else:
            largest = torch.finfo(self.quantizer.dtype).max
            yield values.clamp(-largest, largest)
            yield (4 * values).clamp(-largest, largest)

    def other_shapes(self, probe: str) -> Iterator[Tensor]:
        """Ordinary values in each shape of this probe, with an outlier in the last place."""
        (rows, columns), (height, width) = self.shape, (side or 1 for side in self.layout.block)
        # One more whole block, since a tile may hold several. A short side holds whole blocks.
        taller = [(rows + height, columns)] if height > 1 else []
        wider = [(rows, columns + width)] if width > 1 else []
        shapes = {
            "ragged rows": [*taller, (max(rows - 3, 1), columns), (1, columns)],
            "ragged columns": [*wider, (rows, max(columns - 13, 1)), (rows, min(columns, 5))],
            "long rows": [(height * -(-4 // height), _LONG_ROW)],
            "many rows": [(_MANY_ROWS, width * -(-32 // width))],
        }
        for shape in shapes[probe]:
            x = next(self.blocks(_ORDINARY, shape))
            x[-1, -1] = 200
            yield x


PROBES: dict[str, Callable[[Inputs], Iterator[Tensor]]] = {
    "ordinary values": lambda inputs: inputs.blocks(_ORDINARY),
    "zero blocks": lambda inputs: inputs.blocks((0.0, 1.0, 0.0)),
    "tiny values": lambda inputs: inputs.blocks((2.0**-10, 1.3e-5, 1e-7, 1e-12, 1e-30, 1e-37)),
    "huge values": lambda inputs: inputs.blocks((500.0, 895.0, 6e4, 3e9, _HUGE)),
    "negative outliers": Inputs.negative_outliers,
    "midpoints": Inputs.midpoints,
    **{name: functools.partial(Inputs.other_shapes, probe=name) for name in OTHER_SHAPES},
}
