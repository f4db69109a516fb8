"""A function with its arguments, taken apart so that it can be rebuilt on any device.

Pickling finds every tensor, wherever it is: an argument, a module's weight, or a variable that
the function closes over. Each rebuild is a fresh copy, so the caller's objects are never touched.
"""

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from explore.measure.nesting import leaves
from explore.measure.shipping import pack

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Slot:
    """One of the program's tensors."""

    name: str
    value: torch.Tensor  # detached, contiguous and on the CPU
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool

    def leaf(self, device: str, wide: bool = False) -> torch.Tensor:
        """A copy on `device`; with `wide`, floating point becomes fp64."""
        dtype = torch.float64 if wide and self.value.is_floating_point() else self.value.dtype
        copy = self.value.to(dtype, copy=True).to(device)
        if self.is_parameter:
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Program:
    pickled: bytes
    slots: tuple[Slot, ...]

    def bind(self, tensors: Sequence[torch.Tensor]) -> Call:
        """The function and its arguments, with `tensors` in the slots."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> torch.Tensor:
                return tensors[position]

        call: Call = Unpickler(io.BytesIO(self.pickled)).load()
        return call


def capture(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
    if not callable(fn):
        raise TypeError(f"The first argument is a function or a module, not {type(fn).__name__}")
    found: dict[int, tuple[int, torch.Tensor]] = {}

    def position(value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        return found.setdefault(id(value), (len(found), value))[0]

    pickled = pack((fn, tuple(args), dict(kwargs)), persistent_id=position)
    names = _names(fn, args, kwargs)
    slots = tuple(
        Slot(
            name=names.get(key, f"captured tensor {position}"),
            value=tensor.detach().cpu().clone(memory_format=torch.contiguous_format),
            requires_grad=tensor.requires_grad,
            is_leaf=tensor.is_leaf,
            is_parameter=isinstance(tensor, torch.nn.Parameter),
        )
        for key, (position, tensor) in found.items()
    )
    return Program(pickled, slots)


def _names(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, str]:
    """What a person would call each tensor, by its id."""
    named = [("", getattr(fn, "__self__", fn)), *leaves(list(args), "input")]
    named += [pair for key, value in kwargs.items() for pair in leaves(value, key)]
    if code := getattr(fn, "__code__", None):
        cells = zip(code.co_freevars, fn.__closure__ or (), strict=True)
        named += [(name, cell.cell_contents) for name, cell in cells if "empty" not in repr(cell)]
        named += [(name, fn.__globals__.get(name)) for name in code.co_names]
    names: dict[int, str] = {}
    for name, value in named:
        if isinstance(value, torch.nn.Module):
            for path, tensor in (*value.named_parameters(name), *value.named_buffers(name)):
                names.setdefault(id(tensor), path)
        elif isinstance(value, torch.Tensor):
            names.setdefault(id(value), name)
    return names
