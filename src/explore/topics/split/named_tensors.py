"""Finding the tensors and modules that a call can reach, under the names a person would use."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

Named = tuple[str, Any]


def roots(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Named]:
    """The called object, its arguments, and the variables that a function refers to."""
    named = [(f"input[{position}]", value) for position, value in enumerate(args)]
    named += kwargs.items()
    if isinstance(fn, functools.partial):
        return [*named, *roots(fn.func, (), fn.keywords), ("args", fn.args)]
    named.insert(0, ("", getattr(fn, "__self__", fn)))
    if code := getattr(fn, "__code__", None):
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                named.append((name, cell.cell_contents))
        named += [(name, fn.__globals__.get(name)) for name in code.co_names]
    return named


def reachable(named: Iterable[Named]) -> Iterator[Named]:
    """Each tensor and module in these containers and objects, once, by its shortest path."""
    waiting, seen = collections.deque(named), {}
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # kept, so that its id is not used again
        if isinstance(value, torch.Tensor | torch.nn.Module):
            yield path.removeprefix("."), value
        waiting += [(path + suffix, part) for suffix, part in _parts(value)]


def tensors_in(named: Iterable[Named]) -> dict[str, torch.Tensor]:
    return {path: value for path, value in reachable(named) if isinstance(value, torch.Tensor)}


def _parts(value: Any) -> list[Named]:
    if isinstance(value, torch.Tensor | type | types.ModuleType | types.FunctionType):
        return []
    if isinstance(value, dict):
        return [
            (f"[{key!r}]" if isinstance(key, str | int) else f"[key {position}]", part)
            for position, (key, part) in enumerate(value.items())
        ]
    if isinstance(value, tuple | list | collections.deque):
        return [(f"[{position}]", part) for position, part in enumerate(value)]
    fields = dict(getattr(value, "__dict__", {}))
    if isinstance(slots := getattr(type(value), "__slots__", ()), tuple | list):
        fields |= {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
    if isinstance(value, torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            fields |= dict(fields.pop(table, {}).items())
    return [(f".{name}", part) for name, part in fields.items()]
