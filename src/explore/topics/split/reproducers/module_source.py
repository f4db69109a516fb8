"""An `nn.Module` as an expression that builds one like it, with new random weights."""

import collections
import contextlib
import inspect
import textwrap
from typing import Any

import torch
from torch import nn

from explore.measure.reproducers import modules
from explore.measure.reproducers.literals import arguments, literal
from explore.measure.reproducers.sources import Source
from explore.topics.split.reproducers import script_parts

ASSEMBLE = '''\
def assemble(kind, /, **attributes):
    """A module does not keep its constructor's arguments, so this one is built from its parts."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module'''
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def constructor(module: nn.Module, source: Source) -> str:
    """`source` gets the classes that the expression needs. It may also need `ASSEMBLE`."""
    kind = type(module)

    def write(value: Any) -> str:
        if isinstance(value, nn.Module):
            return constructor(value, source)
        if isinstance(value, torch.Tensor):
            made = script_parts.tensor_like(value.detach())
            is_weight = isinstance(value, nn.Parameter)
            return f"torch.nn.Parameter({made}, {value.requires_grad})" if is_weight else made
        if hasattr(value, "to_diff_dict"):  # a configuration of transformers
            return _call(source.write(type(value)), _settings(value), write)
        return literal(value, write) or source.write(value)

    children = dict(module._modules)
    if kind in (nn.Sequential, nn.ModuleList) and all(name.isdigit() for name in children):
        layers = "".join(f"\n{_indented(write(child))}," for child in children.values())
        return (
            f"torch.nn.Sequential({layers}\n)"
            if kind is nn.Sequential
            else (f"torch.nn.ModuleList([{layers}\n])")
        )
    if kind in (nn.Sequential, nn.ModuleDict):
        named = _call(source.write(collections.OrderedDict), children, write)
        return f"torch.nn.{kind.__name__}({named})"
    with contextlib.suppress(ValueError):  # one of torch's own layers, or a class without arguments
        return modules.constructor(module, source.write)
    declared = inspect.signature(kind).parameters
    attributes = {name: v for name, v in vars(module).items() if name not in _OF_EVERY_MODULE}
    if all(name in attributes for name in declared):
        return _call(source.write(kind), {name: attributes[name] for name in declared}, write)
    parts = {**attributes, **module._parameters, **children}
    lines = [arguments((), {name: value}, write) for name, value in parts.items()]
    for name, buffer in module._buffers.items():
        lines.append(f"{name}={'None' if buffer is None else f'torch.nn.Buffer({write(buffer)})'}")
    listed = "".join(f"\n{_indented(line)}," for line in [source.write(kind), *lines])
    return f"assemble({listed}\n)"


def _settings(config: Any) -> dict[str, Any]:
    """Those that differ from the defaults of the configuration's class."""
    defaults = type(config)().to_dict()
    return {name: value for name, value in config.to_dict().items() if defaults.get(name) != value}


def _call(function: str, keywords: dict[str, Any], write: Any) -> str:
    return f"{function}({arguments((), keywords, write)})"


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")
