"""A RoPE as data, right or faulty, and the output that it predicts for a call."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from explore.topics.rotary.diagnosis.probes import Probe
from explore.topics.rotary.kernel_faults import ROUNDINGS, Expected
from explore.topics.rotary.rope import halves
from explore.topics.rotary.scaling import Floats, Scaling

_FP32_EPS = torch.finfo(torch.float32).eps


class Observation(NamedTuple):
    """One call. `x` and `y` are `[batch, seq, heads, head_dim]` in fp64; the call had `dtype`."""

    probe: Probe
    x: Tensor
    y: Tensor
    dtype: torch.dtype
    longest: int  # the greatest length of this call and of those before it


@dataclass(frozen=True)
class Rope:
    """The first four fields describe a right RoPE. Each of the others plants a fault in it."""

    rotary_dim: int
    scaling: Scaling
    reads_interleaved: bool
    writes_interleaved: bool
    sign: int = 1
    offset: int = 0
    spread_over: int = 0  # the width that the frequencies are computed for, if another
    misread: Callable[[Tensor], Tensor] | None = None  # from the positions given to those used
    assumed_length: Callable[[Observation], float] | None = None  # what the scaling is chosen by
    own_frequencies: Floats | None = None
    own_axes: tuple[int, ...] = ()  # the M-RoPE axis of each pair
    narrow: torch.dtype = torch.float64  # what the stages in `narrowed` are held in
    narrowed: tuple[str, ...] = ()  # of "positions", "exponents", "frequencies", "angles", "tables"

    def rescaled(self, **changes: object) -> Self:
        return replace(self, scaling=replace(self.scaling, **changes))  # type: ignore[arg-type]

    def backward(self) -> Self:
        """The map from the gradient of y to that of x. A rotation's transpose is its inverse."""
        return replace(
            self,
            sign=-self.sign,
            reads_interleaved=self.writes_interleaved,
            writes_interleaved=self.reads_interleaved,
        )

    def positions(self, seen: Observation) -> Tensor:
        """`[batch, seq, 1, pairs]`, where the first and the last size may be 1."""
        given = seen.probe.positions
        used = (self.misread(given) if self.misread else given).double() + self.offset
        if len(used) > 1:
            used = used[list(self.own_axes) or self.scaling.axis_of_pairs().tolist()]
        return used.movedim(0, -1)[:, :, None]

    def length(self, seen: Observation) -> float:
        if self.assumed_length:
            return self.assumed_length(seen)
        given = seen.probe.positions
        return float((self.misread(given) if self.misread else given).max()) + self.offset + 1

    def frequencies(self, seen: Observation) -> Tensor:
        if self.own_frequencies is not None:
            return torch.from_numpy(self.own_frequencies)
        width = self.spread_over or self.rotary_dim
        frequencies = torch.from_numpy(self.scaling.frequencies(width, self.length(seen)))
        if "exponents" in self.narrowed:  # the whole formula in the narrow dtype
            base, steps = self.scaling.rope_theta, torch.arange(0, width, 2)
            stretch = frequencies * base ** (steps.double() / width)
            frequencies = stretch * (1 / base ** (steps.to(self.narrow) / width))
        return frequencies[: self.rotary_dim // 2]

    def predict(self, seen: Observation) -> Expected:
        """The output, and how far a correct fp32 computation of it may stray."""
        positions, frequencies = self.positions(seen), self.frequencies(seen)
        # Rounding the exponent of base^(-2i/d) costs more, the larger its logarithm is. Scaling
        # blends the unscaled frequency in, so some of that one's error stays.
        width = self.spread_over or self.rotary_dim
        logs = math.log(self.scaling.rope_theta) * torch.arange(0, self.rotary_dim, 2) / width
        blended = self.scaling.rope_type in ("yarn", "llama3")
        size = torch.maximum(frequencies.abs(), (-logs).exp() * blended)
        doubt = _FP32_EPS * (3 + 1.5 * logs.abs()) * size

        held, _ = self._held("positions", positions, torch.tensor(0.0))
        frequencies, doubt = self._held("frequencies", frequencies, doubt)
        angles, doubt = self._held("angles", held * frequencies, held.abs() * doubt)
        gain = self.scaling.gain(self.length(seen))
        doubt = gain * (doubt + _FP32_EPS)
        cos, cos_doubt = self._held("tables", gain * angles.cos(), doubt)
        sin, sin_doubt = self._held("tables", gain * angles.sin(), doubt)

        pairs = self.pairs_in(seen)
        turned = pairs * torch.complex(cos, self.sign * sin)
        limits = torch.finfo(seen.dtype)
        rounding = (ROUNDINGS + 1) * max(limits.eps, _FP32_EPS) * gain  # one more for the tables
        slack = (pairs.real.square() + pairs.imag.square()).sqrt_()  # much faster than abs()
        slack.mul_(cos_doubt.hypot(sin_doubt) + rounding).add_(limits.eps * limits.tiny)
        if self.offset == -1:  # a table has no row for position -1
            slack = slack.masked_fill(positions < 0, math.inf)
        values, allowed = torch.empty_like(seen.x), torch.empty_like(seen.x)
        values[..., self.rotary_dim :] = seen.x[..., self.rotary_dim :]
        allowed[..., self.rotary_dim :] = 1e-300  # nothing, but a number that divides zero
        for target, parts in ((values, (turned.real, turned.imag)), (allowed, (slack, slack))):
            for half, part in zip(self.halves_out(target), parts, strict=True):
                half.copy_(part)
        return Expected(values, allowed)

    def explains(self, seen: Observation) -> bool:
        return self.predict(seen).fits(seen.y)

    def pairs_in(self, seen: Observation) -> Tensor:
        """The input as complex numbers, `[batch, seq, heads, pairs]`."""
        return torch.complex(*halves(seen.x, self.rotary_dim, self.reads_interleaved))

    def pairs_out(self, seen: Observation) -> Tensor:
        return torch.complex(*self.halves_out(seen.y))

    def halves_out(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return halves(y, self.rotary_dim, self.writes_interleaved)

    def _held(self, stage: str, value: Tensor, doubt: Tensor) -> tuple[Tensor, Tensor]:
        """After rounding, a value is certain unless its doubt straddles a tie."""
        if stage not in self.narrowed:
            return value, doubt
        low, middle, high = (
            v.to(self.narrow).double() for v in (value - doubt, value, value + doubt)
        )
        return middle, high - low + _FP32_EPS * middle.abs()
