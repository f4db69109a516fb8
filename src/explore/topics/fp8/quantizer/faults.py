"""What a right quantizer may return, and the name of the fault in one that returns something else.

Codes must fit their scales, and scales the values. Each suspicion is a change under which the
output would be right.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from explore.topics.fp8.casts import round_trip
from explore.topics.fp8.formats import Format, format_name
from explore.topics.fp8.quantizer import probes
from explore.topics.fp8.quantizer.probes import Fault, Layout, Output, Quantizer, Shape, differs
from explore.topics.fp8.scaling import block_maxima, block_sides, spread

NEGLIGIBLE = 2.0**-26  # a block with a smaller amax may have any finite scale
_EPSILON = 2.0**-30  # the error that comes of adding a small constant to a divisor
_OVERSHOOT = 1 + 2.0**-6  # an amax this far past the format's end is not yet clipped
_LOWEST_TOP = 2.0  # a margin may bring the scaled amax down to this
_HIGHEST_FLOOR = 2.0**-13  # on the scale; DeepGEMM's is 2e-7
_LOWEST_CAP = 256.0  # on the amax
_FEW_SCALES = 16  # the first probe has six amaxes, so a right quantizer has as few scales
_AMD_MAX = 224.0  # where vLLM saturates E4M3FNUZ on purpose, although it reaches 240
_BF16_ROUNDING = 2.0**-8
_MEANINGS = {
    "0/0": "A block of zeros comes back as NaN. Put a floor on amax, such as 1e-12.",
    "scale out of range": "A scale is 0 or inf. Put a floor on amax, and keep scales in fp32.",
    "inverted scale": "x is about codes / scales. It must be about codes * scales.",
    "amax without abs": "x and -x get different scales. Take the maximum of |x|.",
    "wrong block axis": "A large value changes the scale or the codes of another block.",
    "twin": "It works as if for {theirs}. {ours} ends at {fmt.max:g}, and the same bits mean "
    "{times:g} times as much.",
    "no saturation": "Values past {fmt.max:g} must become {fmt.max:g}. Clamp, then cast.",
    "subnormals flushed": "Scaled values under {fmt.min_normal:g} become zero.",
    "ties not to even": "A value halfway between two codes must go to the even one.",
    "truncation": "It rounds towards zero. It must round to the nearest code.",
    "scale rounded after the cast": "The codes fit the scale amax / max, but a rounded scale is "
    "returned. Round the scale first, and cast with that.",
    "rounded twice": "Values pass through a 16-bit float, which moves some past a midpoint.",
    "scale too small": "amax / scale is past {fmt.max:g}, so large values are clipped.",
    "scale too large": "amax / scale is under 2, which wastes most of the format's range.",
    "unknown": "No known fault explains it.",
}


def _is_power_of_two(x: Tensor) -> Tensor:
    return torch.frexp(x).mantissa == 0.5


@dataclass(frozen=True)
class Observation:
    """One call of a quantizer. `x`, `codes` and `scales` are fp64, with an entry for each value."""

    x: Tensor
    codes: Tensor
    scales: Tensor
    fmt: Format
    layout: Layout
    slack: float  # as in `Quantizer`
    exact_ties: bool = False
    may_truncate: bool = False  # by the rule "trunc", which clips up to half of an amax

    @cached_property
    def scaled(self) -> Tensor:
        return self.x / self.scales

    @cached_property
    def amax(self) -> Tensor:
        return block_maxima(self.x, self.layout.block)

    @cached_property
    def block_scales(self) -> Tensor:
        return block_maxima(self.scales, self.layout.block)

    def rounded(self, scaled: Tensor) -> Tensor:
        return round_trip(scaled.contiguous(), self.fmt, 1.0)

    @cached_property
    def leeway(self) -> Tensor:
        """How far from x / scale the value that it rounds may lie."""
        leeway = self.scaled.abs() * self.slack + _EPSILON / self.scales.abs()
        return leeway.masked_fill(_is_power_of_two(self.scales), 0) if self.exact_ties else leeway

    @cached_property
    def wrong_codes(self) -> Tensor:
        wrong = self.rounded(self.scaled) != self.codes
        if not self.block_scales.isfinite().all():
            wrong |= ~self.scales.isfinite()
        # Only the few that are not the nearest code need a closer look.
        at = wrong.nonzero(as_tuple=True)
        few = replace(self, x=self.x[at], codes=self.codes[at], scales=self.scales[at])
        low, high = few.rounded(few.scaled - few.leeway), few.rounded(few.scaled + few.leeway)
        right = (low <= few.codes) & (few.codes <= high)
        right &= few.rounded(few.codes) == few.codes  # wide floats can hold what no code does
        right |= (few.scales == 0) & few.codes.isfinite() & (few.x.abs() < NEGLIGIBLE)
        return wrong.index_put_(at, ~(right & few.scales.isfinite()))

    @cached_property
    def clipping(self) -> Tensor:
        """The blocks whose scale is too small for their amax, other than by a rule that does so."""
        scales, largest = self.block_scales, self.fmt.max
        top = self.amax / scales
        by_mx = top < 2.0 ** (self.fmt.max_exponent + 1)
        by_trunc = (scales >= 1) & (top < 2 * largest) & self.may_truncate
        allowed = (top <= largest * _OVERSHOOT) | (_is_power_of_two(scales) & (by_mx | by_trunc))
        return ~allowed & (self.amax >= NEGLIGIBLE) & self.layout.dynamic

    @cached_property
    def wasteful(self) -> Tensor:
        """The blocks whose scale is so large that most of the format's range goes unused."""
        low = (self.amax / self.block_scales < _LOWEST_TOP) & (self.block_scales > _HIGHEST_FLOOR)
        suits_no_data = self.block_scales * self.fmt.max > torch.finfo(torch.float32).max
        return low & (self.amax >= NEGLIGIBLE) & (suits_no_data | self.layout.dynamic)

    def wrong_scales(self, cap: float | None) -> Tensor:
        """By value. `cap` is the scale at which the quantizer stops following a growing amax."""
        clipping = self.clipping if cap is None else self.clipping & (self.block_scales != cap)
        wrong = spread(clipping | self.wasteful, self.x, self.layout.block)
        return wrong | (self.scales < 0) & (self.x != 0) if self.scales.min() < 0 else wrong

    def fits(self, **changes: object) -> bool:
        """Whether every code would be right, were the observation different in this way."""
        return not replace(self, **changes).wrong_codes.any()  # type: ignore[arg-type]

    def fits_in_another_order(self, stored: Tensor) -> bool:
        """Whether all would be right if each block took the stored scale that its codes suggest."""
        values, counts = stored.unique(return_counts=True)
        if not self.wrong_codes.any() or len(values) > _FEW_SCALES:
            return False
        suggested = self.amax / block_maxima(self.codes, self.layout.block)
        taken = (suggested[..., None] / values).log().abs().nan_to_num(torch.inf).argmin(-1)
        moved = replace(self, scales=spread(values[taken], self.x, self.layout.block))
        has_enough = (taken.flatten().bincount(minlength=len(values)) <= counts).all()
        return bool(has_enough and not (moved.wrong_codes | moved.wrong_scales(None)).any())


def limits_of(quantizer: Quantizer, layout: Layout, shape: Shape) -> tuple[Format, float | None]:
    """The format as far as it uses it, and the scale of its upper bound on amax, if it has one."""
    large, larger = (
        quantizer(torch.full(shape, size, dtype=torch.float64)) for size in (1.99 * 2**13, 6e4)
    )
    fmt, scale = quantizer.fmt, float(large.scales.flatten()[0])
    saturates_early = large.codes[0, 0] == _AMD_MAX and large.x[0, 0] >= 0.99 * _AMD_MAX * scale
    if fmt.dtype == torch.float8_e4m3fnuz and saturates_early:
        fmt = replace(fmt, max=_AMD_MAX)
    is_capped = scale == larger.scales.flatten()[0] and scale * fmt.max >= _LOWEST_CAP
    return fmt, scale if is_capped and layout.dynamic else None


def _first_wrong_block(seen: Observation, wrong: Tensor) -> str:
    row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    height, width = block_sides(seen.x.shape, seen.layout.block)
    block, at = (row // height, column // width), (row, column)
    right = float(seen.rounded(seen.scaled)[at])
    should = f", not {right:g}" if seen.wrong_codes[at] and seen.scaled[at].isfinite() else ""
    rows, columns = (wrong.any(axis).nonzero() for axis in (1, 0))
    return (
        f"{int(wrong.sum()):,} values are wrong, in rows {rows.min()} to {rows.max()} and columns "
        f"{columns.min()} to {columns.max()}. The first wrong block is {list(block)} of an x of "
        f"{list(seen.x.shape)}, with {seen.layout}. Its amax is {seen.amax[block]:.6g} and its "
        f"scale {seen.scales[at]:.6g}. x[{row}, {column}] = {seen.x[at]:.7g} has the code "
        f"{seen.codes[at]:g}{should}."
    )


def name_the_fault(quantizer: Quantizer, output: Output, seen: Observation, wrong: Tensor) -> Fault:
    """By the first suspicion that explains what was seen."""
    cause = next((cause for cause, fits in _suspicions(quantizer, output, seen) if fits), "unknown")
    fmt, theirs = seen.fmt, seen.fmt.twin
    names = {"ours": format_name(fmt.dtype), "theirs": format_name(theirs.dtype)}
    meaning = _MEANINGS[cause].format(fmt=fmt, times=fmt.min_normal / theirs.min_normal, **names)
    detail = f"{meaning} {_first_wrong_block(seen, wrong)}"
    return Fault(probes.mixed_up(fmt) if cause == "twin" else cause, detail)


def _suspicions(
    quantizer: Quantizer, output: Output, seen: Observation
) -> Iterator[tuple[str, Any]]:
    wrong, fmt, size = seen.wrong_codes, seen.fmt, seen.scaled.abs()
    amax = spread(seen.amax, seen.x, seen.layout.block)
    if _only(wrong, ~(seen.codes * seen.scales).isfinite()):
        yield "0/0", _only(wrong, amax == 0)
        is_tiny, is_huge = _only(wrong, amax < NEGLIGIBLE), _only(wrong, seen.scales.isinf())
        yield "scale out of range", is_tiny or is_huge
    yield "scale out of range", _only(wrong, (seen.scales == 0) & (amax > 0))
    yield "inverted scale", wrong.any() and seen.fits(scales=1 / seen.scales)
    yield "amax without abs", seen.layout.dynamic and _depends_on_sign(quantizer, output)
    yield "wrong block axis", seen.layout.dynamic and _strays_from_its_block(quantizer, seen)
    yield "twin", _uses_the_twin(output, seen)
    if wrong.any():
        yield from _about_the_cast(seen, amax)
    if not wrong.any() or _only(wrong, size > fmt.max):
        yield "scale too small", seen.clipping.any()
        yield "scale too large", seen.wasteful.any()


def _about_the_cast(seen: Observation, amax: Tensor) -> Iterator[tuple[str, Any]]:
    wrong, fmt, size = seen.wrong_codes, seen.fmt, seen.scaled.abs()
    yield "no saturation", _only(wrong, (size > fmt.max * _OVERSHOOT) & size.isfinite())
    yield "subnormals flushed", _only(wrong, (size < fmt.min_normal) & (seen.codes == 0))
    step = torch.exp2(size.clamp(min=fmt.min_normal).log2().floor() - fmt.mantissa_bits)
    is_tie = (size / step % 1 == 0.5) & ((seen.codes - seen.scaled).abs() == step / 2)
    yield "ties not to even", _only(wrong, is_tie)
    shortfall = size.clamp(max=fmt.max) - seen.codes * seen.scaled.sign()
    truncated = (shortfall >= -seen.leeway) & (shortfall < step + seen.leeway) & size.isfinite()
    is_normal = size >= fmt.min_normal  # dropping fp32's low bits truncates only these
    yield "truncation", truncated[is_normal].all() and wrong[is_normal].any()
    exact, scales = amax / fmt.max, seen.scales
    is_near = ((scales / exact).log2().abs() < 1.01)[amax > 0].all()
    if is_near and ((scales.bfloat16() == scales).all() or (scales.half() == scales).all()):
        yield "scale rounded after the cast", seen.fits(scales=exact, exact_ties=False)
    if seen.slack < _BF16_ROUNDING:
        yield "rounded twice", seen.fits(slack=_BF16_ROUNDING, exact_ties=False)


def _only(wrong: Tensor, where: Tensor) -> bool:
    """Whether something is wrong, and all of it lies there."""
    return bool(wrong.any() and where[wrong].all())


def _depends_on_sign(quantizer: Quantizer, output: Output) -> bool:
    again, negated = quantizer(output.x).scales, quantizer(-output.x).scales
    return not differs(again, output.scales).any() and bool(differs(negated, again).any())


def _strays_from_its_block(quantizer: Quantizer, seen: Observation) -> bool:
    (rows, columns), (height, width) = seen.x.shape, block_sides(seen.x.shape, seen.layout.block)
    for row, column in ((0, columns - 1), (rows - 1, 0), (rows // 3, min(1, columns - 1))):
        calm, spiked = quantizer.with_spike(seen.x.shape, (row, column))
        before, after = (seen.layout.scales_by_value(output) for output in (calm, spiked))
        if before is None or after is None:
            return False
        changed = differs(calm.codes, spiked.codes) | differs(before, after)
        top, left = row - row % height, column - column % width
        changed[top : top + height, left : left + width] = False
        if changed.any():
            return True
    return False


def _uses_the_twin(output: Output, seen: Observation) -> bool:
    other = seen.fmt.twin
    if seen.wrong_codes.any():
        codes = seen.codes if output.bits is None else probes.decoded(output.bits, other)
        if seen.fits(codes=codes, fmt=other):
            return True
    # Or the cast is right, and the scale is made for the other format's larger range.
    as_other = replace(seen, fmt=other)
    reach = (seen.amax / seen.block_scales).nan_to_num(0).max() / other.max
    fills_the_other = seen.clipping.any() and not as_other.clipping.any() and reach > 0.98
    return other.max > seen.fmt.max and bool(fills_the_other)
