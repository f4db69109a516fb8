"""Data as a Python expression that makes it again: numbers, containers, dtypes and small arrays."""

import dataclasses
import enum
import functools
import keyword
import math
import os
import pathlib
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from explore import secrets
from explore.measure.reproducers.tensors import MOST_VALUES, tensor


def literal(value: Any, write: Callable[[Any], str]) -> str | None:
    """None if `value` is not such data. `write` gives the expression of a part, class or module."""
    kind = type(value)

    def call(maker: Any, *args: Any, **kwargs: Any) -> str:
        return f"{write(maker)}({arguments(args, kwargs, write)})"

    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if kind in (str, bytes) and len(secrets.split(os.fsdecode(value))) > 1:
        return secrets.expression(value, write(os) + ".environ[{!r}]")
    if value is os.environ:
        return f"{write(os)}.environ"
    if kind is dict and secrets.is_copy_of_environment(list(value.items())):
        added = {name: item for name, item in value.items() if not secrets.is_variable(name, item)}
        return f"{{**{write(os)}.environ, **{_container(added, write)}}}"
    if value is None or value is ... or kind in (bool, int, float, str, bytes, range):
        return repr(value)
    if kind is complex:
        return call(complex, value.real, value.imag)
    if kind is slice:
        return call(slice, value.start, value.stop, value.step)
    if kind in (tuple, list, set, frozenset, dict):
        return _container(value, write) if len(value) <= MOST_VALUES else None
    if isinstance(value, enum.Enum):
        return f"{write(kind)}.{value.name}" if str(value.name).isidentifier() else None
    if isinstance(value, pathlib.Path):
        return call(pathlib.Path, str(value))
    if kind is functools.partial:
        return call(kind, value.func, *value.args, **value.keywords)
    if kind is MethodType:
        return f"{write(value.__self__)}.{value.__name__}"
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return call(kind, *value)
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if field.init]
        return f"{write(kind)}({arguments((), {f: getattr(value, f) for f in fields}, write)})"
    return _of_numpy(value, write) or _of_torch(value, write)


def arguments(args: Any, kwargs: Any, write: Callable[[Any], str]) -> str:
    """The argument list of a call, without its parentheses."""
    named = [
        f"{name}={write(value)}"
        if name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        else f"**{{{name!r}: {write(value)}}}"
        for name, value in kwargs.items()
    ]
    return ", ".join([*map(write, args), *named])


def _container(value: Any, write: Callable[[Any], str]) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write(k)}: {write(v)}" for k, v in value.items()) + "}"
    items = ", ".join(map(write, value))
    if isinstance(value, tuple):
        return f"({items}{',' * (len(value) == 1)})"
    return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"


def _of_numpy(value: Any, write: Callable[[Any], str]) -> str | None:
    if isinstance(value, np.dtype):
        return f"{write(np)}.dtype({str(value)!r})" if value.kind in "biufc" else None
    is_array = type(value) is np.ndarray and value.flags.c_contiguous
    if not (is_array or isinstance(value, np.generic)) or value.dtype.kind not in "biufcU":
        return None
    if not is_array:
        return f"{write(np)}.{type(value).__name__}({write(value.item())})"
    if not 0 < value.size <= MOST_VALUES:
        return None
    return f"{write(np)}.array({write(value.tolist())}, dtype={str(value.dtype)!r})"


def _of_torch(value: Any, write: Callable[[Any], str]) -> str | None:
    if not (torch := sys.modules.get("torch")):
        return None
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return write(torch) + str(value).removeprefix("torch")
    if isinstance(value, torch.device):
        return f"{write(torch)}.device({str(value)!r})"
    if isinstance(value, torch.Size):
        return f"{write(torch)}.Size({list(value)})"
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"{write(torch)}.ops.{value}"
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    if value.is_meta or not 0 < value.numel() <= MOST_VALUES:
        return None
    made, options = tensor(value, write), f"dtype={write(value.dtype)}"
    if value.device.type != "cpu":
        made += f".to({str(value.device)!r})"
        options += f", device={str(value.device)!r}"
    if not value.is_contiguous():  # a kernel's fault is often in the strides
        if 0 in value.stride():
            return None
        layout = f"{tuple(value.shape)}, {value.stride()}, {options}"
        made = f"{write(torch)}.empty_strided({layout}).copy_({made})"
    return f"{made}.requires_grad_()" if value.requires_grad else made
