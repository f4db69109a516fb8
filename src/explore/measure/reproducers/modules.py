"""A `torch.nn.Module` as source. A module does not keep the arguments that it was made with."""

import collections
import inspect
import sys
from typing import Any

from explore.measure.reproducers.literals import arguments
from explore.measure.reproducers.tensors import Write


def from_state(module: Any, name: str, write: Write) -> list[str]:
    """Statements that rebuild `module` as the variable `name`, with the weights that it has now."""
    torch = sys.modules["torch"]
    bookkeeping = vars(torch.nn.Module())
    state = {key: value for key, value in vars(module).items() if key not in bookkeeping}
    state |= module._parameters | module._buffers | {"training": module.training}
    lines = [
        f"{name} = object.__new__({write(type(module))})",
        f"{write(torch)}.nn.Module.__init__({name})",
        *(f"setattr({name}, {key!r}, {write(value)})" for key, value in state.items()),
    ]
    for index, (key, child) in enumerate(module._modules.items()):
        child_name = "None" if child is None else f"{name}_{index}"
        if child is not None:
            lines += from_state(child, child_name, write)
        lines.append(f"setattr({name}, {key!r}, {child_name})")
    return lines


def constructor(module: Any, write: Write) -> str:
    """An expression for a module like this one, with new weights. It needs `import torch`.

    The arguments of torch's own layers are read from their repr. Raises ValueError for any other
    class that takes arguments.
    """
    nn = sys.modules["torch"].nn
    kind, children = type(module), dict(module.named_children())
    if kind is nn.Sequential:
        layers = {name: constructor(child, write) for name, child in children.items()}
        if all(name.isdigit() for name in layers):
            return f"torch.nn.Sequential({', '.join(layers.values())})"
        named = arguments((), layers, str)
        return f"torch.nn.Sequential({write(collections.OrderedDict)}({named}))"
    if kind is getattr(nn, kind.__name__, None) and not children:
        return f"torch.nn.{module!r}"
    if kind.__init__ is nn.Module.__init__ or not inspect.signature(kind).parameters:
        return f"{write(kind)}()"
    raise ValueError(f"The arguments that {kind.__name__} was made with are not known.")
