"""A generated kernel, the grid of shapes, and the targets. Needs no TVM."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from explore.errors import InputError, one_of
from explore.results.result import Plain

Shape = tuple[int, int, int]
MAX_THREADS = 16_384
OPS = ("sum", "max")
STRATEGIES = ("warp", "multi-warp", "tree", "copy")
_ROW_LENGTHS = (2, 4, 8, 12, 16, 32, 48, 64, 100, 128, 201, 256, 512, 1024)
SHAPES: tuple[Shape, ...] = tuple(
    shape
    for shape in itertools.product(range(1, 5), range(1, 5), _ROW_LENGTHS)
    if math.prod(shape) < 1024
)


@dataclass(frozen=True)
class Target:
    suffix: str
    max_threads: int  # in TVM's description of the target, which it does not enforce
    options: dict[str, str] = field(default_factory=dict)


ARCH = "sm_90"
TARGETS = {
    "cuda": Target(".cu", 1024, {"arch": ARCH}),
    "metal": Target(".metal", 256),
    "opencl": Target(".cl", 256),
}


@dataclass(frozen=True)
class Kernel:
    """Reduces fp32 A[1, d1, d2, d3] to B[1, d1, d2], in one block of (d3, d2, d1) threads.

    To edit one, use `dataclasses.replace(kernel, source=...)`.
    """

    shape: Shape
    op: str
    target: str
    source: str = field(repr=False)
    strategy: str  # what TVM chose; an edit does not change it
    ir: str = field(default="", repr=False, compare=False)  # after LowerThreadAllreduce

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        one_of("op", self.op, OPS)
        one_of("target", self.target, TARGETS)
        one_of("strategy", self.strategy, STRATEGIES)
        if not isinstance(self.source, str):
            raise TypeError(f"A kernel's source is text, not {type(self.source).__name__}")
        object.__setattr__(self, "source", re.sub(r"\r\n?", "\n", self.source.lstrip("\ufeff")))


def as_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else ()
    whole = all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in sizes)
    if len(sizes) != 3 or not whole or min(sizes) < 1:
        raise InputError(f"A shape is three positive integers (d1, d2, d3), not {shape!r}.")
    d1, d2, d3 = map(int, sizes)
    if d1 * d2 * d3 > MAX_THREADS:
        raise InputError(
            f"The shape {(d1, d2, d3)} is a block of {d1 * d2 * d3:,} threads. "
            f"The limit is {MAX_THREADS:,}."
        )
    return d1, d2, d3


def strategy_with(shuffles: bool, barriers: bool) -> str:
    if shuffles:
        return "multi-warp" if barriers else "warp"
    return "tree" if barriers else "copy"


def case_of(shape: Shape, op: str, target: str) -> dict[str, Plain]:
    return {"d1": shape[0], "d2": shape[1], "d3": shape[2], "op": op, "target": target}


def as_kernels(kernels: Kernel | Iterable[Kernel]) -> list[Kernel]:
    listed = list(kernels) if isinstance(kernels, Iterable) else [kernels]
    if not all(isinstance(kernel, Kernel) for kernel in listed):
        raise TypeError(
            "Expected a Kernel, or several, from allreduce.generate or allreduce.load. "
            "For your own text, use dataclasses.replace(kernel, source=text)."
        )
    return listed
