"""Validation of the arguments that the rotary checks share."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from explore import host, validate
from explore.measure.sweeps import function_name
from explore.topics.rotary.kernel.operands import DTYPES, NAMES
from explore.topics.rotary.layouts import Shape
from explore.words import dtype_name

Kernel = Callable[..., Any]
DEVICES = ("cuda", "mps", "cpu")
MOST_ELEMENTS = 1 << 24


def find_kernel(kernel: Any) -> Kernel:
    fn: Kernel = getattr(kernel, "apply_rotary", kernel)
    expected = f"a function ({', '.join(NAMES)}, conj), or a module that has one as apply_rotary"
    if hasattr(fn, "__getitem__") and hasattr(fn, "arg_names"):
        raise TypeError(f"This is a bare Triton kernel. Launch it from {expected}.")
    require_callable(fn, len(NAMES) + 1, f"kernel must be {expected}")
    return fn


def require_callable(fn: Any, arguments: int, expected: str) -> None:
    if not callable(fn):
        raise TypeError(f"{expected}, not {type(fn).__name__}.")
    try:
        inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).bind(
            *[None] * arguments
        )
    except ValueError:  # a compiled extension need not have a signature
        pass
    except TypeError as error:
        raise TypeError(f"{expected}. Calling {function_name(fn)} so fails: {error}.") from None


def read_device(device: str | torch.device, among: Sequence[str] = DEVICES) -> str:
    return host.pick_device(str(device), among=among)


def read_dtypes(dtypes: Any) -> list[torch.dtype]:
    """One dtype or several, as names or as torch's."""
    known = {dtype_name(dtype): dtype for dtype in DTYPES}
    listed = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    return [known[name] for name in validate.names("dtype", map(dtype_name, listed), known)]


def read_shapes(shapes: Sequence[Sequence[int]] | None) -> list[Shape] | None:
    if shapes is None:
        return None
    for shape in shapes or [()]:
        if not (
            isinstance(shape, Sequence)
            and len(shape) == 4
            and all(isinstance(size, numbers.Integral) and size >= 0 for size in shape)
        ):
            raise ValueError(f"shapes is a list of (batch, seq, heads, dim), not {shapes!r}.")
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(f"The shape {shape} has over {MOST_ELEMENTS:,} elements. Use fewer.")
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in shapes))
