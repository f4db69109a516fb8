"""What shapes and strides imply: the shortest loop nest, and whether two views share memory."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Ints = tuple[int, ...]
# Any, since NumPy before 2.5 declares that max_work is only ever 0 or -1.
_MOST_WORK: Any = 1_000_000  # candidates that NumPy's exact solver may try: a few milliseconds


class Axis(NamedTuple):
    size: int
    strides: Ints  # in elements, one for each operand


def broadcast_strides(shape: Ints, strides: Ints, to: Ints) -> Ints:
    """Strides over the shape `to`, with 0 on each axis that is broadcast or has one element."""
    own = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return (0,) * (len(to) - len(shape)) + tuple(own)


def loop_nest(shape: Ints, strides: Sequence[Ints], *, at_least: int) -> list[Axis]:
    """The fewest loops that visit every element, in the memory order of the last operand.

    Outermost first, and padded there to `at_least` loops.
    """
    axes = [Axis(size, tuple(s[i] for s in strides)) for i, size in enumerate(shape) if size > 1]
    nest: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -axis.strides[-1]):
        if nest and nest[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            nest[-1] = Axis(nest[-1].size * axis.size, axis.strides)
        else:
            nest.append(axis)
    return [Axis(1, (0,) * len(strides))] * (at_least - len(nest)) + nest


def extent(shape: Ints, strides: Ints) -> int:
    """Elements from the first of a view that is not empty to just past its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=1024)
def views_meet(shape: Ints, first: Ints, second: Ints, gap: int, itemsize: int) -> bool:
    """Whether two views share a byte, when the second starts `gap` bytes after the first."""
    return _share(
        _phantom(max(0, -gap), shape, first, itemsize),
        _phantom(max(0, gap), shape, second, itemsize),
    )


def repeats_itself(shape: Ints, strides: Ints) -> bool:
    """Whether two indices of one view have the same address."""
    view = _phantom(0, shape, strides, 1)
    # Two such indices differ first on some axis, and shifting both makes one of them 0 there.
    for _ in shape:
        if _share(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


def _phantom(start: int, shape: Ints, strides: Ints, itemsize: int) -> np.ndarray:
    """An array of addresses only, so it can stand for any device's memory. Never read it."""
    interface = {
        "version": 3,
        "data": (4096 + start, True),
        "shape": shape,
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"<u{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return True
