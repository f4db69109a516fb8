"""Whether a difference is rounding. The yardstick is the CPU's own distance from fp64."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from explore.topics.split.program import Program, widened
from explore.topics.split.worker import modes, precision
from explore.topics.split.worker.modes import Values, identical

ROUNDING_FACTOR = 4.0  # XLA may be this many times further from fp64 than the CPU is
TRUSTED_ERROR = 0.1  # a CPU result further from fp64 than this is no yardstick
_NUDGED_RUNS = 8
_PLENTY = 64  # values; the error of fewer is small or large by luck

Standing = Literal["rounding", "undecided", "flipped", "wrong"]
Sample = tuple[Any, Any]  # a value on the CPU, and the same in fp64


def standings(program: Program, actual: Values, expected: Values) -> dict[str, Standing]:
    """Judge each of `actual`, all of which are past the dtype's tolerance."""
    judged_as: dict[str, Standing] = dict.fromkeys(actual, "wrong")
    samples: dict[str, list[Sample]] = {name: [] for name in actual}
    for on_cpu, exact in _runs(program, expected):
        for name in [name for name in judged_as if judged_as[name] == "wrong"]:
            samples[name].append((_tensor(on_cpu.get(name)), _tensor(exact.get(name))))
            judged_as[name] = _standing(_tensor(actual[name]), samples[name])
        wrong = [name for name in judged_as if judged_as[name] == "wrong"]
        if not wrong or any(_beyond_luck(actual[name], *samples[name][0]) for name in wrong):
            break
    return judged_as


def _runs(program: Program, expected: Values) -> Iterator[tuple[Values, Values]]:
    """The CPU's values beside fp64's: on the real inputs, then on inputs nudged by one rounding.

    One run is one draw of the CPU's error, which for a loss can be zero by chance.
    """
    device = precision.in_force()

    def on_cpu(program: Program) -> Values:
        with device.imitated():
            return modes.reference(program).by_name(program)

    with contextlib.suppress(Exception):  # with no fp64 run, the tolerance has the last word
        yield expected if device.bits == precision.FP32_BITS else on_cpu(program), in_fp64(program)
        generator = torch.Generator().manual_seed(0)
        for _ in range(_NUDGED_RUNS):
            slots = (replace(s, value=nudged(s.value, generator)) for s in program.slots)
            nearby = replace(program, slots=tuple(slots))
            yield on_cpu(nearby), in_fp64(nearby)


def nudged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Half of the values, moved toward zero by a rounding. Whole numbers hold no rounding."""
    if not _inexact(tensor) or (tensor.is_floating_point() and not tensor.double().frac().any()):
        return tensor
    moved = torch.randint(2, tensor.shape, generator=generator).double()
    return (widened(tensor) * (1 - moved * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)


class _Widening(TorchFunctionMode):
    """Makes fp64 of each cast that a function writes for itself, such as `.float()`."""

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            narrow = value is torch.float32 or value is torch.bfloat16 or value is torch.float16
            return torch.float64 if narrow and fn is not Tensor.view else value

        if fn in (Tensor.float, Tensor.half, Tensor.bfloat16):
            fn = Tensor.double
        return fn(*map(wide, args), **{name: wide(v) for name, v in (kwargs or {}).items()})


def in_fp64(program: Program) -> Values:
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        with contextlib.suppress(Exception), _Widening():
            return modes.reference(program, wide=True).by_name(program)
    finally:
        torch.set_default_dtype(default)
    return modes.reference(program, wide=True).by_name(program)


def _tensor(value: Any) -> Any:
    if isinstance(value, float | complex):
        return torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else torch.cdouble
        )
    return torch.tensor(value) if isinstance(value, int) else value


def _inexact(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _standing(actual: Any, samples: list[Sample]) -> Standing:
    """Whether `actual` is about as close to fp64 as the CPU is, at worst and on the whole."""
    expected, exact = samples[0]
    usable = [
        pair
        for pair in samples
        if all(torch.is_tensor(t) and t.shape == getattr(actual, "shape", None) for t in pair)
    ]
    if not usable or usable[0] is not samples[0] or actual.dtype != expected.dtype:
        return "wrong"
    if not _inexact(actual):  # an argmax or a comparison, which a rounding upstream can flip
        flips = max(int((other != expected).sum()) for pair in usable for other in pair)
        return "flipped" if (actual != expected).sum() <= ROUNDING_FACTOR * flips else "wrong"

    actual, expected = widened(actual), widened(expected)
    finite = expected.isfinite() & exact.isfinite()
    judged = worth_judging(actual, expected, exact)
    if not judged.any() or not identical(actual[~finite], expected[~finite]):
        return "wrong"
    xla_error = (actual - exact)[judged].abs()
    errors = [(widened(cpu) - wide)[judged].abs().nan_to_num(0, 0) for cpu, wide in usable]
    worst, whole = max(e.max().item() for e in errors), max(e.norm().item() for e in errors)
    size = exact[judged].norm()
    # A tensor that is zero in exact arithmetic, like a key bias's gradient, holds only rounding.
    only_rounding = size <= 1e-3 * errors[0].norm()
    factor = ROUNDING_FACTOR**2 if only_rounding else ROUNDING_FACTOR
    if not (xla_error.max() <= factor * worst and xla_error.norm() <= factor * whole):
        return "wrong"
    return "rounding" if only_rounding or whole <= TRUSTED_ERROR * size else "undecided"


def worth_judging(actual: Tensor, expected: Tensor, exact: Tensor) -> Tensor:
    """Where the values are finite, and not far larger than any on which the two sides differ.

    A mask's -1e9 is rounded by millions, on both sides alike, and must not excuse the rest.
    """
    finite = expected.isfinite() & exact.isfinite()
    sizes = torch.fmax(actual.abs(), expected.abs())
    largest = sizes.where(finite & (actual != expected), -1).max()
    return finite & (expected.abs() <= 100 * largest)


def _beyond_luck(actual: Any, expected: Any, exact: Any) -> bool:
    """So far off, over so many values, that more runs of the CPU would be wasted."""
    if not all(_inexact(t) and t.shape == actual.shape for t in (actual, expected, exact)):
        return False
    xla_error, cpu_error = (
        (widened(t) - exact).nan_to_num(0, 0, 0).norm() for t in (actual, expected)
    )
    return bool(actual.numel() >= _PLENTY and xla_error > 1000 * cpu_error)
