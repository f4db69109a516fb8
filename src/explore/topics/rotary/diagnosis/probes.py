"""The calls that `diagnose` makes, in the order that brings out a dependence on earlier calls."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from explore.topics.rotary.scaling import Scaling

_SHORT = 200  # a last position at which even bf16 shows a wrong frequency
_PROMPT = 1031  # tokens: more than a grid of 1024, and no multiple of a block


class Probe(NamedTuple):
    """One call. `positions` is `[axes, batch, seq]`, where either of the first two may be 1."""

    name: str
    positions: Tensor
    batch: int
    heads: int
    strided: bool = False  # x is a view into a fused tensor of q, k and v

    @property
    def length(self) -> int:
        return int(self.positions.max()) + 1


def make_probes(
    scaling: Scaling, context: int, batched: bool, consecutive: bool, random: torch.Generator
) -> list[Probe]:
    """Short calls, one on each side of the scaling's threshold, long calls, and a short one again.

    With `consecutive`, each sequence's positions count up from an offset. Past the threshold the
    lengths never shrink, because transformers keeps its dynamic base until one falls below it.
    """
    # One row is left spare, so that a table read one row too far gives values and no exception.
    last, threshold = context - 2, scaling.threshold
    short = max(1, min(_SHORT, last // 2, (threshold or last) // 2))

    def up_to(end: int) -> Tensor:
        """Positions whose gaps grow slowly enough to count the whole turns within each."""
        if consecutive:
            return torch.arange(max(0, end - 39), end + 1)[None, None]
        steps = torch.arange(0, math.log2(max(end, 1)), 0.5, dtype=torch.float64)
        spread = (2 ** (steps + 0.3 * torch.rand(len(steps), generator=random))).long() | 1
        ascending = torch.cat([torch.arange(6), spread, torch.tensor([end])])
        return torch.tensor(sorted(set(ascending.clamp(max=end).tolist())))[None, None]

    def shuffled(positions: Tensor) -> Tensor:
        return positions[..., torch.randperm(positions.shape[-1], generator=random)]

    first = Probe("a short sequence", up_to(short), 1, 2)
    probes = [first]
    if batched and not consecutive:
        padding = torch.tensor([[1], [0], [3]])
        counted = (torch.arange(min(short, 8) + 1) - padding).clamp(min=0)
        probes.append(Probe("a batch padded on the left", counted[None], 3, 2))
    for length in (threshold, threshold + 1):
        if short < length - 1 < last:
            probes.append(Probe(f"a sequence of length {length:,}", up_to(length - 1), 1, 2))

    long = up_to(last)
    prompt = torch.arange(max(0, last + 1 - _PROMPT), last + 1)[None, None]
    prefill = Probe(f"{prompt.numel():,} consecutive tokens", prompt, 1, 1)
    if consecutive:
        probes += [prefill, Probe("a strided x", long, 2, 3, strided=True)]
    else:
        probes += [
            Probe("a long sequence", long, 2, 3),
            Probe("shuffled positions and a strided x", shuffled(long), 1, 2, strided=True),
            prefill,
        ]
    probes.append(Probe("one token", long[..., -1:], 3, 1))
    if batched:
        ends = torch.tensor([[last // 3], [last], [last // 7]])
        chunks = ends.clamp(min=2) + torch.arange(-2, 1)
        probes += [
            Probe("one token of each sequence, at different offsets", ends[None], 3, 2),
            Probe("three tokens of each sequence, at different offsets", chunks[None], 3, 2),
        ]
    if axes := len(scaling.mrope_section):
        rows = [shuffled(long) for _ in range(axes * (2 if batched else 1))]
        patches = torch.cat(rows).view(axes, -1, long.numel())
        probes.append(Probe("the positions of image patches", patches, 2, 2))
    # The same shape as the first call at other positions, for tables that are cached by shape.
    moved = first._replace(name="a short sequence, moved by one", positions=first.positions + 1)
    return [*probes, first._replace(name="the short sequence again, after long ones"), moved]
