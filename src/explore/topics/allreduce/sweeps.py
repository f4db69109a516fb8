"""Every combination of shapes, ops and targets: generated, or generated and checked."""

import functools
import itertools
import math
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from explore import validate
from explore.errors import InputError
from explore.results import Results
from explore.results.result import MAX_CASES
from explore.running import interrupts
from explore.running.calls import finished, run_calls
from explore.topics.allreduce import compiler, reproducers
from explore.topics.allreduce.checks import check, read_options
from explore.topics.allreduce.kernels import OPS, SHAPES, TARGETS, Kernel, Shape, as_shape
from explore.words import plural

Shapes = Iterable[Sequence[int]] | None
Names = str | Iterable[str]


def generate_all(
    shapes: Shapes = None, *, ops: Names = OPS, targets: Names = tuple(TARGETS)
) -> list[Kernel]:
    """A kernel for every combination. By default, the 164 shapes of TVM's own test.

    After an interrupt, it returns those that were generated.

    Args:
        shapes: A list of (d1, d2, d3). By default, `SHAPES`.
        ops: "sum", "max" or both.
        targets: Any of "cuda", "metal" and "opencl".
    """
    calls = [
        functools.partial(compiler.generate, *point) for point in _points(shapes, ops, targets)
    ]
    kernels = finished("allreduce: generate", calls)
    if len(kernels) < len(calls):
        print(f"Generated {len(kernels):,} of {plural(len(calls), 'kernel')}.", file=sys.stderr)
    return kernels


def sweep(
    shapes: Shapes = None, *, ops: Names = OPS, targets: Names = tuple(TARGETS), **options: Any
) -> Results:
    """`check` what `generate_all` gives. A kernel that TVM fails on is that case's `error`.

    Args:
        shapes: A list of (d1, d2, d3). By default, `SHAPES`.
        ops: "sum", "max" or both.
        targets: Any of "cuda", "metal" and "opencl".
        **options: Those of `check`: name, executors, lanes, device, seed, max_steps and timeout.
    """
    settled, points = read_options(options), _points(shapes, ops, targets)
    compiler.load_tvm()
    with interrupts.scope():
        calls = [functools.partial(compiler.generate, *point) for point in points]
        outcomes = run_calls("allreduce: generate", calls)
        kernels = [outcome.value for outcome in outcomes if outcome.ending == "returned"]
        return check(kernels, **vars(settled)) + (
            reproducers.of_generate(settled.case("generate", "tvm", *point).unfinished(end), *point)
            for point, end in zip(points, outcomes, strict=True)
            if end.ending != "returned"
        )


def _points(shapes: Shapes, ops: Names, targets: Names) -> list[tuple[Shape, str, str]]:
    if not isinstance(shapes, Iterable | None):
        raise InputError(f"shapes is a list of (d1, d2, d3), not {shapes!r}.")
    listed = SHAPES if shapes is None else list(itertools.islice(shapes, MAX_CASES + 1))
    if listed and isinstance(listed[0], numbers.Integral):
        raise InputError(f"shapes is a list of shapes. For one, write [{tuple(listed)}].")
    chosen = validate.names("target", targets, TARGETS), validate.names("op", ops, OPS)
    if not 0 < len(listed) * math.prod(map(len, chosen)) <= MAX_CASES:
        raise InputError(f"A sweep takes from 1 to {MAX_CASES:,} kernels.")
    combinations = itertools.product(*chosen, dict.fromkeys(map(as_shape, listed)))
    return [(shape, op, target) for target, op, shape in combinations]
