"""A RoPE as data, right or faulty, and what it predicts for an input."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from explore.topics.rotary.kernel_faults import ROUNDINGS, Expected
from explore.topics.rotary.rope import halves
from explore.topics.rotary.scaling import Scaling

_FP32_EPS = torch.finfo(torch.float32).eps


class Observation(NamedTuple):
    """One call. `x` and `y` are `[batch, seq, heads, head_dim]` in fp64; the call had `dtype`."""

    x: Tensor
    positions: Tensor
    y: Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class Model:
    rotary_dim: int
    interleaved: bool
    scaling: Scaling
    spread_over: int = 0  # the width that the frequencies are computed for, if another
    sign: int = 1
    offset: int = 0
    counts_from: str = ""  # "zero" or "first", if it counts tokens and ignores their positions
    narrow: torch.dtype = torch.float64  # what the stages in `narrowed` are held in
    narrowed: tuple[str, ...] = ()  # of "positions", "exponents", "frequencies", "angles", "tables"

    def positions(self, given: Tensor) -> Tensor:
        if self.counts_from:
            given = torch.arange(len(given)) + (given[0] if self.counts_from == "first" else 0)
        return (given + self.offset).double()

    def frequencies(self, given: Tensor) -> Tensor:
        width, length = self.spread_over or self.rotary_dim, float(self.positions(given).max()) + 1
        frequencies = torch.from_numpy(self.scaling.frequencies(width, length))
        if "exponents" in self.narrowed:  # the whole formula in the narrow dtype
            base, steps = self.scaling.rope_theta, torch.arange(0, width, 2)
            stretch = frequencies * base ** (steps.double() / width)
            frequencies = stretch * (1 / base ** (steps.to(self.narrow) / width))
        return frequencies[: self.rotary_dim // 2]

    def predict(self, seen: Observation) -> Expected:
        """The output, and how far an honest fp32 computation of it may stray."""
        positions = self.positions(seen.positions)[:, None, None]
        frequencies = self.frequencies(seen.positions)
        # Rounding the exponent of base^(-2i/d) costs more, the larger its logarithm is. Scaling
        # blends the unscaled frequency in, so some of that one's error stays.
        width = self.spread_over or self.rotary_dim
        logs = math.log(self.scaling.rope_theta) * torch.arange(0, self.rotary_dim, 2) / width
        blended = self.scaling.rope_type in ("yarn", "llama3")
        size = torch.maximum(frequencies, (-logs).exp() * blended)
        doubt = _FP32_EPS * (3 + 1.5 * logs.abs()) * size

        held, _ = self._held("positions", positions, torch.tensor(0.0))
        frequencies, doubt = self._held("frequencies", frequencies, doubt)
        angles, doubt = self._held("angles", held * frequencies, held.abs() * doubt)
        gain = self.scaling.attention_factor
        cos, cos_doubt = self._held("tables", gain * angles.cos(), gain * (doubt + _FP32_EPS))
        sin, sin_doubt = self._held("tables", gain * angles.sin(), gain * (doubt + _FP32_EPS))

        z = self.pairs(seen.x)
        turned = z * torch.complex(cos, self.sign * sin)
        limits = torch.finfo(seen.dtype)
        rounding = (ROUNDINGS + 1) * max(limits.eps, _FP32_EPS) * gain  # one more for the tables
        slack = z.abs() * (cos_doubt.hypot(sin_doubt) + rounding) + limits.eps * limits.tiny
        if self.offset == -1:  # a table has no row for position -1
            slack = slack.masked_fill(positions < 0, math.inf)
        values, allowed = seen.x.clone(), torch.zeros_like(seen.x)
        for target, parts in ((values, (turned.real, turned.imag)), (allowed, (slack, slack))):
            for half, part in zip(
                halves(target, self.rotary_dim, self.interleaved), parts, strict=True
            ):
                half.copy_(part)
        return Expected(values, allowed)

    def pairs(self, x: Tensor) -> Tensor:
        return torch.complex(*halves(x, self.rotary_dim, self.interleaved))

    def _held(self, stage: str, value: Tensor, doubt: Tensor) -> tuple[Tensor, Tensor]:
        """After rounding, a value is certain unless its doubt straddles a tie."""
        if stage not in self.narrowed:
            return value, doubt
        low, middle, high = (
            v.to(self.narrow).double() for v in (value - doubt, value, value + doubt)
        )
        return middle, high - low + _FP32_EPS * middle.abs()
