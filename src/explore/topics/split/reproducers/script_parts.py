"""What every reproducer shares: its opening lines, and tensors as source."""

import math
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch

from explore.measure.reproducers.sources import Source
from explore.packages import find
from explore.topics.split.locating.op_history import Ref
from explore.words import listed

# What turns a function into one that runs in a mode. A lazy run is the graph that a trace records.
_WRAPPERS = {
    "compile": """\
def in_mode(fn):
    return torch.compile(fn, backend="openxla", fullgraph={fullgraph}, dynamic=False)""",
    "export": """\
def in_mode(fn):
    from torch_xla.stablehlo import exported_program_to_stablehlo as lower

    class Exported(torch.nn.Module):
        def forward(self, *inputs):
            return fn(*[t.clone() for t in inputs])

    return lambda *inputs: lower(torch.export.export(Exported(), inputs, strict=False))(*inputs)""",
    "neuron": """\
def in_mode(fn):
    import torch_neuronx

    return lambda *inputs: torch_neuronx.trace(fn, inputs)(*inputs)""",
}


def releases(packages: Iterable[str] = ()) -> str:
    """The versions of torch and torch-xla, and of those `packages` that have one."""
    named = dict.fromkeys(["torch", "torch-xla", *packages])
    installed = {name: find(name) for name in named if name != "torch_xla"}
    return listed(f"{name} {package.version}" for name, package in installed.items() if package)


def mode_wrapper(mode: str, device_type: str, fullgraph: bool = False) -> str:
    """The definition of `in_mode`, or an empty string if the mode needs none."""
    kind = "neuron" if (mode, device_type) == ("trace", "NEURON") else mode
    return _WRAPPERS.get(kind, "").format(fullgraph=fullgraph)


def takes_cpu_tensors(mode: str, device_type: str) -> bool:
    return mode == "export" or (mode, device_type) == ("trace", "NEURON")


def opening(functionalization: bool, device_type: str, packages: Iterable[str] = ()) -> str:
    """The lines that start torch-xla as a case does."""
    return f"""\
# Fails with {releases(packages)}.
import os
os.environ["PJRT_DEVICE"] = "{device_type}"
os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "{int(not functionalization)}"
{_libpython()}import torch, torch_xla"""


def expression(value: object) -> str:
    """An expression for a number, a list, a dtype, or a module that the script imports itself."""
    return Source().write(value)


def random_tensor(ref: Ref) -> str:
    """An expression for random values of this kind; or for the values, if they may be indices."""
    dtype, shape = ref.layout.dtype, list(ref.layout.shape)
    typed = "" if dtype == torch.float32 else f", dtype={dtype}"
    if not math.prod(shape):
        return f"torch.zeros({shape}{typed})"
    if ref.values is not None:
        return f"torch.tensor({expression(ref.values)}{typed})"
    if dtype.is_floating_point or dtype.is_complex:
        return f"torch.randn({shape}{typed})"
    low, high = ref.bounds
    return f"torch.randint({low}, {high + 1}, {shape}{typed})"


def _libpython() -> str:
    """What a Python that does not load its own shared library has to do first."""
    library = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    if not Path(sysconfig.get_config_var("LIBDIR"), library).exists():
        return ""
    if sysconfig.get_config_var("Py_ENABLE_SHARED"):
        return ""
    return (
        "import contextlib, ctypes, sysconfig\n"
        "with contextlib.suppress(OSError):  # conda's Python hides libpython from torch_xla\n"
        f'    ctypes.CDLL(sysconfig.get_config_var("LIBDIR") + "/{library}")\n'
    )
