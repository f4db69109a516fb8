"""The calls that `diagnose` makes, in the order that brings out a dependence on earlier calls."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from explore.topics.rotary.scaling import Scaling

_SHORT = 200  # a last position at which even bf16 shows a wrong frequency
# The largest sizes. Each is past the usual limits of a tile or a grid.
_PROMPT, _SEQUENCES, _HEADS = 4099, 259, 128
_PACKED = 259  # tokens, which fill more than one tile
_RAGGED_HEADS = 71  # Falcon's, which is no multiple of a tile


class Probe(NamedTuple):
    """One call. `positions` is `[axes, batch, seq]`, where either of the first two may be 1."""

    name: str
    positions: Tensor
    batch: int
    heads: int
    strided: bool = False  # x is a view into a fused tensor of q, k and v
    varied: bool = False  # the size of x varies from head to head, over many doublings

    @property
    def length(self) -> int:
        return int(self.positions.max()) + 1


def split_heads(x: Tensor, heads: tuple[int, int]) -> tuple[Tensor, ...]:
    """q and k, from an x that holds these `heads` of each, or else one of each."""
    return x.split_with_sizes(heads if x.shape[2] == sum(heads) else (1, 1), 2)


def make_probes(
    scaling: Scaling, context: int, batched: bool, consecutive: bool, random: torch.Generator
) -> list[Probe]:
    """Short calls, one on each side of the scaling's threshold, long calls, and short ones again.

    With `consecutive`, each sequence's positions count up from an offset. Past the threshold the
    lengths never shrink, because transformers keeps its dynamic base until one falls below it.
    """
    # Only the final call reaches the last position, where a table read one row too far raises.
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
        several = Probe("several prompts and heads", prompt[..., -_PACKED:], 2, 2)
        probes += [prefill, several, Probe("a strided x", long, 2, 3, strided=True)]
    else:
        packed = torch.cat([torch.arange(_PACKED - 1) % min(97, last), torch.tensor([last])])
        probes += [
            Probe("a long sequence", long, 2, 3),
            Probe("shuffled positions and a strided x", shuffled(long), 1, 2, strided=True),
            prefill,
            Probe("packed sequences, whose positions start again", packed[None, None], 2, 2),
        ]
    probes += [
        Probe(f"one token of {_SEQUENCES} sequences", long[..., -1:], _SEQUENCES, 1),
        Probe(f"one token of {_HEADS} heads", long[..., -1:], 1, _HEADS),
        Probe("large and small values", long[..., -3:], 2, _RAGGED_HEADS, varied=True),
    ]
    if batched:
        ends = torch.tensor([[last // 3], [last], [last // 7]])
        chunks = ends.clamp(min=2) + torch.arange(-2, 1)
        many = torch.cat([ends, torch.randint(last, (_SEQUENCES - 3, 1), generator=random)])
        probes += [
            Probe("one token of each sequence, at different offsets", many[None], _SEQUENCES, 1),
            Probe("three tokens of each sequence, at different offsets", chunks[None], 3, 2),
        ]
    if axes := len(scaling.mrope_section):
        rows = [shuffled(long) for _ in range(axes * (2 if batched else 1))]
        patches = torch.cat(rows).view(axes, -1, long.numel())
        probes.append(Probe("the positions of image patches", patches, 2, 2))
    # The same shape as the first call at other positions, for tables that are cached by shape.
    moved = first._replace(name="a short sequence, moved by one", positions=first.positions + 1)
    again = first._replace(name="the short sequence again, after long ones")
    return [*probes, again, moved, Probe("the last position", up_to(context - 1), 1, 2)]
