"""Naming a quantizer's fault: each suspicion is a change under which its output would be right."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from explore.topics.fp8.formats import format_name
from explore.topics.fp8.quantizer.outputs import (
    Output,
    Quantizer,
    decoded,
    differs,
    mixed_up,
    shape_of,
    twin,
    with_spike,
)
from explore.topics.fp8.quantizer.reference import NEGLIGIBLE, OVERSHOOT, Observation
from explore.topics.fp8.scaling import block_sides, spread

_BF16_ROUNDING = 2.0**-8


def first_wrong_block(seen: Observation, wrong: Tensor) -> str:
    row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    height, width = block_sides(seen.x, seen.layout.block)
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


def name_the_fault(quantizer: Quantizer, output: Output, seen: Observation) -> tuple[str, str]:
    """The first suspicion that explains what was seen: its name, and what it means."""
    return next(_suspicions(quantizer, output, seen), ("unknown", "No known fault explains it."))


def _suspicions(
    quantizer: Quantizer, output: Output, seen: Observation
) -> Iterator[tuple[str, str]]:
    wrong, fmt = seen.wrong_codes, seen.fmt
    amax = spread(seen.amax, seen.x, seen.layout.block)
    if _only(wrong, ~(seen.codes * seen.scales).isfinite()):
        if _only(wrong, amax == 0):
            yield "0/0", "A block of zeros comes back as NaN. Put a floor on amax, such as 1e-12."
        if _only(wrong, amax < NEGLIGIBLE):
            yield (
                "scale out of range",
                "A tiny amax gives a scale of 0 or inf. Put a floor on amax.",
            )
        if _only(wrong, seen.scales.isinf()):
            yield "scale out of range", "The scale does not fit its dtype. Keep scales in fp32."
    if wrong.any() and seen.fits(scales=1 / seen.scales):
        yield "inverted scale", "x is about codes / scales. It must be about codes * scales."
    if seen.layout.dynamic and _depends_on_sign(quantizer, output):
        yield "amax without abs", "x and -x get different scales. Take the maximum of |x|."
    if seen.layout.dynamic and _strays_from_its_block(quantizer, seen):
        yield "wrong block axis", "A large value changes the scale or the codes of another block."
    if _uses_the_twin(output, seen):
        theirs = twin(fmt)
        yield (
            mixed_up(fmt),
            (
                f"It works as if for {format_name(theirs.dtype)}. {format_name(fmt.dtype)} ends at "
                f"{fmt.max:g}, and the same bits mean "
                f"{fmt.min_normal / theirs.min_normal:g} times as much."
            ),
        )
    if wrong.any():
        yield from _about_the_cast(seen, amax)
    if not wrong.any() or _only(wrong, seen.scaled.abs() > fmt.max):
        if seen.clipping.any():
            yield (
                "scale too small",
                f"amax / scale is past {fmt.max:g}, so large values are clipped.",
            )
        if seen.wasteful.any():
            yield (
                "scale too large",
                "amax / scale is under 2, which wastes most of the format's range.",
            )


def _about_the_cast(seen: Observation, amax: Tensor) -> Iterator[tuple[str, str]]:
    wrong, fmt, size = seen.wrong_codes, seen.fmt, seen.scaled.abs()
    if _only(wrong, (size > fmt.max * OVERSHOOT) & size.isfinite()):
        yield "no saturation", f"Values past {fmt.max:g} must become {fmt.max:g}. Clamp, then cast."
    if _only(wrong, (size < fmt.min_normal) & (seen.codes == 0)):
        yield "subnormals flushed", f"Scaled values under {fmt.min_normal:g} become zero."
    step = torch.exp2(size.clamp(min=fmt.min_normal).log2().floor() - fmt.mantissa_bits)
    if _only(wrong, (size / step % 1 == 0.5) & ((seen.codes - seen.scaled).abs() == step / 2)):
        yield "ties not to even", "A value halfway between two codes must go to the even one."
    shortfall = size.clamp(max=fmt.max) - seen.codes * seen.scaled.sign()
    truncated = (shortfall >= -seen.leeway) & (shortfall < step + seen.leeway) & size.isfinite()
    # Dropping fp32's low bits truncates only the normal numbers.
    if (truncated | ~(size >= fmt.min_normal)).all() and (wrong & (size >= fmt.min_normal)).any():
        yield "truncation", "It rounds towards zero. It must round to the nearest code."
    exact = amax / fmt.max
    is_near = ((seen.scales / exact).log2().abs() < 1.01)[amax > 0].all()
    is_short = (seen.scales.bfloat16() == seen.scales).all() or (
        seen.scales.half() == seen.scales
    ).all()
    if is_near and is_short and seen.fits(scales=exact, exact_ties=False):
        yield (
            "scale rounded after the cast",
            (
                "The codes fit the scale amax / max, but a rounded scale is returned. Round the "
                "scale first, and cast with that."
            ),
        )
    if (
        seen.fits(slack=max(seen.slack, _BF16_ROUNDING), exact_ties=False)
        and seen.slack < _BF16_ROUNDING
    ):
        yield (
            "rounded twice",
            "Values pass through a 16-bit float, which moves some past a midpoint.",
        )


def _only(wrong: Tensor, where: Tensor) -> bool:
    """Whether something is wrong, and all of it lies there."""
    return bool(wrong.any() and where[wrong].all())


def _depends_on_sign(quantizer: Quantizer, output: Output) -> bool:
    again, negated = quantizer(output.x).scales, quantizer(-output.x).scales
    return not differs(again, output.scales).any() and bool(differs(negated, again).any())


def _strays_from_its_block(quantizer: Quantizer, seen: Observation) -> bool:
    (rows, columns), (height, width) = seen.x.shape, block_sides(seen.x, seen.layout.block)
    for row, column in ((0, columns - 1), (rows - 1, 0), (rows // 3, min(1, columns - 1))):
        calm, spiked = with_spike(quantizer, shape_of(seen.x), (row, column))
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
    other = twin(seen.fmt)
    if seen.wrong_codes.any():
        codes = seen.codes if output.bits is None else decoded(output.bits, other)
        if seen.fits(codes=codes, fmt=other):
            return True
    # Or the cast is right, and the scale is made for the other format's larger range.
    as_other = replace(seen, fmt=other)
    reach = (seen.amax / seen.block_scales).nan_to_num(0).max() / other.max
    fills_the_other = seen.clipping.any() and not as_other.clipping.any() and reach > 0.98
    return other.max > seen.fmt.max and bool(fills_the_other)
