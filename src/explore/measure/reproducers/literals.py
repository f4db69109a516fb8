"""Plain data as a Python expression that makes it again: numbers, text, containers and dtypes."""

import dataclasses
import enum
import functools
import keyword
import math
import os
import re
import sys
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from explore import secrets
from explore.measure.nesting import leaves

MOST_VALUES = 256  # that are listed for one array or list
# An array of over 256 values, as StableHLO spells it in hexadecimal or as either language lists it.
_LARGE_CONSTANT = re.compile(
    r'(?<=dense<)(?:"0x\w{514,}"|\[[^>,]*(?:,[^>,]*){256,}(?=>))'
    r"|(?<=constant\()\{[^),]*(?:,[^),]*){256,}(?=\))"
)

Write = Callable[[Any], str]  # gives the expression of a value or a module, as `Source.write` does


class Code(str):
    """An expression that is written as it is."""


def literal(value: Any, write: Write) -> str | None:
    """None if `value` is not such data, or is too large. `write` gives the expression of a part."""
    kind = type(value)

    def call(maker: Any, *args: Any, **kwargs: Any) -> str:
        return f"{write(maker)}({arguments(args, kwargs, write)})"

    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if kind is Code:
        return str(value)
    if kind is str:
        return _text(value, write)
    if kind is bytes:
        return repr(value) if len(value) <= MOST_VALUES else None
    if value is os.environ:
        return f"{write(os)}.environ"
    if kind is dict and 2 * len(os.environ.keys() & value.keys()) > len(os.environ):
        added = {name: item for name, item in value.items() if os.environ.get(name) != item}
        return f"{{**{write(os)}.environ, **{_container(added, write)}}}"
    if value is None or value is ... or kind in (bool, int, float, range):
        return repr(value)
    if kind is complex:
        return call(complex, value.real, value.imag)
    if kind is slice:
        return call(slice, value.start, value.stop, value.step)
    if kind in (tuple, list, set, frozenset, dict):
        # A model's config may hold several lists of factors.
        most = 4 * MOST_VALUES if kind is dict else MOST_VALUES
        is_small = len(value) <= MOST_VALUES and sum(1 for _ in leaves(value)) <= most
        return _container(value, write) if is_small else None
    if isinstance(value, enum.Enum):
        return f"{write(kind)}.{value.name}" if str(value.name).isidentifier() else None
    if kind is functools.partial:
        return call(kind, value.func, *value.args, **value.keywords)
    if kind is MethodType:
        return f"{write(value.__self__)}.{value.__name__}"
    if kind is SimpleNamespace:
        return call(kind, **vars(value))
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return call(kind, *value)
    if hasattr(kind, "to_diff_dict"):  # a config of transformers
        usual = {} if getattr(value, "has_no_defaults_at_init", False) else kind().to_dict()
        settings = {k: v for k, v in value.to_dict().items() if usual.get(k) != v}
        return call(kind, **{k: v for k, v in settings.items() if k != "_name_or_path"})
    if made_by := getattr(kind, "__dataclass_fields__", {}).get("made_by") and value.made_by:
        return call(made_by.func, *made_by.args, **made_by.keywords)  # a compiled kernel
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if field.init]
        return call(kind, **{name: getattr(value, name) for name in fields})
    return _of_numpy(value, write) or _of_torch(value, write)


def arguments(args: Any, kwargs: Any, write: Write) -> str:
    """The argument list of a call, without its parentheses."""
    named = [
        f"{name}={write(value)}"
        if name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        else f"**{{{name!r}: {write(value)}}}"
        for name, value in kwargs.items()
    ]
    return ", ".join([*map(write, args), *named])


def block(text: str) -> str:
    """A literal that keeps the lines. A double quote makes repr escape every single one."""
    return "'''\\\n" + "\n".join(repr(f'{line}"')[1:-2] for line in text.split("\n")) + "'''"


def without_large_constants(program: str) -> str:
    """HLO or StableHLO, less the values of its large constants, which may be a model's weights."""
    return _LARGE_CONSTANT.sub(lambda found: "{...}" if found[0][0] == "{" else '"0x…"', program)


def _text(value: str, write: Write) -> str:
    """A secret of the environment is read from there, so that the script works without it."""
    for name, secret in sorted(secrets.in_environment()):
        if secret in value:
            before, _, after = value.partition(secret)
            terms = [
                before and write(before),
                f"{write(os)}.environ[{name!r}]",
                after and write(after),
            ]
            return f"({' + '.join(filter(None, terms))})"
    return block(value) if value.count("\n") > 2 else repr(value)


def _container(value: Any, write: Write) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write(k)}: {write(v)}" for k, v in value.items()) + "}"
    items = ", ".join(map(write, value))
    if isinstance(value, tuple):
        return f"({items},)" if len(value) == 1 else f"({items})"
    return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"


def _of_numpy(value: Any, write: Write) -> str | None:
    if isinstance(value, np.dtype) and value.kind in "biufc":
        return f"{write(np)}.dtype({str(value)!r})"
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
        return f"{write(np)}.{type(value).__name__}({write(value.item())})"
    return None


def _of_torch(value: Any, write: Write) -> str | None:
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
    return None
