"""The calls that `check` makes: how the six tensors lie in memory, as data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from explore.topics.rotary.guard_regions import Arena
from explore.topics.rotary.kernel.operands import Operands

Shape = tuple[int, ...]  # batch, seq, heads, and the width of one half
Pair = tuple[Tensor, Tensor]
Allocate = Callable[..., Tensor]  # sizes to a contiguous tensor between guards


def _contiguous(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    return new(b, s, h, d), new(b, s, h, d)


def _halves(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    x = new(b, s, h, 2 * d)
    return x[..., :d], x[..., d:]


def _interleaved(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    x = new(b, s, h, 2 * d)
    return x[..., 0::2], x[..., 1::2]


def _partial_in_qkv(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    keys = new(b, s, 3, h, 3 * d)[:, :, 1]
    return keys[..., :d], keys[..., d : 2 * d]


def _heads_first(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    x = new(b, h, s, 2 * d).transpose(1, 2)
    return x[..., :d], x[..., d:]


def _far_apart(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    x = new(b, s, h, 2 * d, far=True)
    return x[..., :d], x[..., d:]


def _shared_table(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    return new(s, 1, d), new(s, 1, d)


def _table_for_each_sequence(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    return new(b, s, 1, d), new(b, s, 1, d)


def _one_cache(new: Allocate, b: int, s: int, h: int, d: int) -> Pair:
    cache = new(s, 1, 2 * d)
    return cache[..., :d], cache[..., d:]


class Layout(NamedTuple):
    x: Callable[..., Pair]
    tables: Callable[..., Pair] = _shared_table


FAR, FAR_SHAPE = "offsets past 2^31", (1, 3, 2, 16)
LAYOUTS = {
    "contiguous": Layout(_contiguous),
    "halves": Layout(_halves),
    "interleaved": Layout(_interleaved),
    "partial in qkv": Layout(_partial_in_qkv),
    "heads first": Layout(_heads_first),
    "cos per sequence": Layout(_contiguous, _table_for_each_sequence),
    "strided cos": Layout(_contiguous, _one_cache),
    FAR: Layout(_far_apart),
}
USUAL_SHAPE = (2, 8, 4, 32)
# Not a multiple of any vector; one token; wider than a block; longer than a grid of 1024; empty.
AWKWARD_SHAPES = ((3, 5, 3, 7), (1, 1, 1, 64), (1, 3, 2, 264), (1, 1031, 1, 4), (2, 0, 4, 32))


@dataclass(frozen=True)
class Setup:
    layout: str
    shape: Shape
    outputs: str  # "in place", "separate" (laid out like the inputs) or "contiguous"
    dtype: torch.dtype
    conj: bool

    @property
    def reach(self) -> int:
        """A kernel that ignores broadcasting reads as much of cos as there is of x."""
        return 2 * math.prod(self.shape)

    @property
    def make_outputs(self) -> Callable[..., Pair]:
        return LAYOUTS[self.layout].x if self.outputs == "separate" else _contiguous


def scenarios(layouts: list[str], shapes: list[Shape] | None) -> list[tuple[str, Shape, str]]:
    """Each layout with each kind of output. The awkward shapes go through the first layout only."""
    calls = []
    near = [layout for layout in layouts if layout != FAR]
    for layout in near:
        kinds = ["in place", "separate"] + ["contiguous"] * (layout in ("halves", "interleaved"))
        calls += [(layout, shape, kind) for shape in shapes or [USUAL_SHAPE] for kind in kinds]
    if near and not shapes:
        calls += [(near[0], s, kind) for s in AWKWARD_SHAPES for kind in ("in place", "separate")]
    return calls + [(FAR, FAR_SHAPE, "in place")] * (FAR in layouts)


def lay_out(case: Setup, device: str, seed: int) -> tuple[Operands, list[Arena]]:
    """Normal values, true rotations, and outputs of NaN where they are not the inputs."""
    random, arenas = torch.Generator().manual_seed(seed), []

    def allocator(name: str) -> Allocate:
        def new(*sizes: int, far: bool = False) -> Tensor:
            size = math.prod(sizes[2:] if far else sizes)
            arenas.append(Arena(name, size, case.reach, case.dtype, device, random, far))
            return arenas[-1].data.view(sizes)

        return new

    layout = LAYOUTS[case.layout]
    x = out = layout.x(allocator("x1 or x2"), *case.shape)
    cos, sin = layout.tables(allocator("cos or sin"), *case.shape)
    angles = math.tau * torch.rand(cos.shape, dtype=torch.float64, generator=random)
    cos.copy_(angles.cos().to(case.dtype))
    sin.copy_(angles.sin().to(case.dtype))
    if case.outputs != "in place":
        first, second = case.make_outputs(allocator("out1 or out2"), *case.shape)
        out = first.fill_(math.nan), second.fill_(math.nan)
    for arena in arenas:
        arena.remember()
    return Operands(*x, cos, sin, *out), arenas
