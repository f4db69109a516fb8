"""What a right quantizer may return: codes that fit its scales, and scales that fit the values."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from explore.topics.fp8.casts import round_trip
from explore.topics.fp8.formats import Format
from explore.topics.fp8.quantizer.outputs import Layout, Output, Quantizer
from explore.topics.fp8.scaling import RULES, Scaling, block_maxima, scales_from, spread

NEGLIGIBLE = 2.0**-26  # a block with a smaller amax may have any finite scale
_EPSILON = 2.0**-30  # the error that comes of adding a small constant to a divisor
_FP32_SLACK = 2.0**-16  # ample for a reciprocal, and less than a detour through fp16 changes
OVERSHOOT = 1 + 2.0**-6  # an amax this far past the format's end is not yet clipped
_LOWEST_TOP = 2.0  # a margin may bring the scaled amax down to this
_HIGHEST_FLOOR = 2.0**-13  # on the scale; DeepGEMM's is 2e-7
_LOWEST_CAP = 256.0  # on the amax
_LARGEST_MARGIN = 14
_AMD_MAX = 224.0  # where vLLM saturates E4M3FNUZ on purpose, although it reaches 240


def is_power_of_two(x: Tensor) -> Tensor:
    return torch.frexp(x).mantissa == 0.5


@dataclass(frozen=True)
class Observation:
    """One call of a quantizer. `x`, `codes` and `scales` are fp64, with an entry for each value."""

    x: Tensor
    codes: Tensor
    scales: Tensor
    fmt: Format
    layout: Layout
    slack: float  # the relative error that its arithmetic may make before the cast
    exact_ties: bool = False

    @classmethod
    def of(
        cls, output: Output, scales: Tensor, quantizer: Quantizer, layout: Layout
    ) -> "Observation":
        # A 16-bit x may be scaled in its own dtype: scale, reciprocal and product all round.
        slack = max(_FP32_SLACK, 1.5 * torch.finfo(quantizer.dtype).eps)
        return cls(output.x, output.codes, scales, quantizer.fmt, layout, slack)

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
        return leeway.masked_fill(is_power_of_two(self.scales), 0) if self.exact_ties else leeway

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
        by_trunc = (scales >= 1) & (top < 2 * largest)
        allowed = (top <= largest * OVERSHOOT) | (is_power_of_two(scales) & (by_mx | by_trunc))
        return ~allowed & (self.amax >= NEGLIGIBLE) & self.layout.dynamic

    @cached_property
    def wasteful(self) -> Tensor:
        """The blocks whose scale is so large that most of the format's range goes unused."""
        low = (self.amax / self.block_scales < _LOWEST_TOP) & (self.block_scales > _HIGHEST_FLOOR)
        return low & (self.amax >= NEGLIGIBLE) & self.layout.dynamic

    def wrong_scales(self, cap: float | None) -> Tensor:
        """By value. `cap` is the scale at which the quantizer stops following a growing amax."""
        clipping = self.clipping if cap is None else self.clipping & (self.block_scales != cap)
        wrong = spread(clipping | self.wasteful, self.x, self.layout.block)
        return wrong | (self.scales < 0) & (self.x != 0) if self.scales.min() < 0 else wrong

    def fits(self, **changes: object) -> bool:
        """Whether every code would be right, were the observation different in this way."""
        return not replace(self, **changes).wrong_codes.any()  # type: ignore[arg-type]


def limits_of(
    quantizer: Quantizer, layout: Layout, shape: tuple[int, int]
) -> tuple[Format, float | None]:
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


@dataclass(frozen=True)
class ScaleSamples:
    """The amax and the scale of every block that was seen, and the rules that explain them."""

    amax: Tensor
    scales: Tensor
    fmt: Format
    slack: float

    def departures(self, scaling: Scaling) -> Tensor:
        # At a power of two, the last bit of a quotient or a logarithm decides between two scales.
        low, high = (self.expected(scaling, 1 + way * self.slack) for way in (-1, 1))
        right = (self.scales >= low * (1 - self.slack)) & (self.scales <= high * (1 + self.slack))
        return ~right & (self.amax >= NEGLIGIBLE)

    def expected(self, scaling: Scaling, nudge: float = 1.0) -> Tensor:
        multipliers, _ = scales_from((self.amax * nudge).numpy(), self.fmt, scaling)
        return 1 / torch.from_numpy(multipliers).double()

    def infer(self) -> Scaling | None:
        """The simplest rule that gives these scales, with a margin and a floor if it needs them."""
        judged = self.amax >= NEGLIGIBLE
        if not judged.any():
            return None
        floor = float(self.scales[judged].min()) * self.fmt.max
        for margin in range(_LARGEST_MARGIN + 1):
            for amax_floor in (0.0, floor / 2**margin):
                for rule in dict.fromkeys(["exact", "floor", "mx_floor", *RULES]):
                    scaling = Scaling(rule, margin=margin, amax_floor=amax_floor)
                    if not self.departures(scaling).any():
                        return scaling
        return None
