"""A torch module as an expression: from its parts, or by its constructor and with new weights."""

import inspect
import sys
from typing import Any

from explore.measure.reproducers.literals import Write, arguments

ASSEMBLE = '''\
def assemble(kind, /, **attributes):
    """A module does not keep its constructor's arguments, so this one is built from its parts."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module'''


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def parts(module: Any, write: Write) -> str:
    """The arguments for `assemble`."""
    named = _attributes(module) | module._parameters | module._modules
    given = [arguments([type(module)], named | {"training": module.training}, write)]
    for name, buffer in module._buffers.items():
        wrapper = f"{write(sys.modules['torch'])}.nn.Buffer"
        made = "None" if buffer is None else f"{wrapper}({write(buffer)})"
        given.append(arguments((), {name: made}, str))
    return ", ".join(given)


def constructed(module: Any, write: Write) -> str | None:
    """A call of the constructor, or None if the module does not show the arguments for it."""
    torch, kind, layers = sys.modules["torch"], type(module), module._modules
    if kind is torch.nn.Sequential and all(name.isdigit() for name in layers):
        return f"{write(kind)}({arguments(layers.values(), {}, write)})"
    has_own = kind.__init__ is not torch.nn.Module.__init__
    declared = inspect.signature(kind).parameters if has_own else {}
    attributes = _attributes(module)
    dtype, *others = {weight.dtype for weight in module.parameters()} or {torch.float32}
    is_uniform = not others and all(part.training == module.training for part in module.modules())
    if kind is getattr(torch.nn, kind.__name__, None) and not layers:
        call = f"{write(torch)}.nn.{module!r}"  # the repr of torch's own layers gives the arguments
    elif is_uniform and all(name in attributes for name in declared):
        given = {name: attributes[name] for name in declared}
        call = f"{write(kind)}({arguments((), given, write)})"
    else:
        return None
    call += "" if dtype == torch.float32 else f".to({write(dtype)})"
    call += "" if module.training else ".eval()"
    is_frozen = {weight.requires_grad for weight in module.parameters()} == {False}
    return f"{call}.requires_grad_(False)" if is_frozen else call


def _attributes(module: Any) -> dict[str, Any]:
    """Those that its class has set, besides its weights, buffers and layers."""
    of_every_module = vars(sys.modules["torch"].nn.Module())
    return {name: value for name, value in vars(module).items() if name not in of_every_module}
