"""A few steps as a script that needs only torch and torch-xla."""

import base64
import importlib.metadata
import math
import sys
import sysconfig
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from explore.topics.split.history import Ref, Step

MAX_EMBEDDED_BYTES = 1 << 20
_MOST_LITERALS = 32


def script(
    steps: Sequence[Step],
    shown: Sequence[Ref],
    *,
    functionalization: bool,
    device_type: str,
    tolerances: tuple[float, float],
    values: Mapping[Ref, torch.Tensor],
) -> str:
    """Run `steps` on XLA and on the CPU, and compare the tensors `shown`.

    An input has its `values`, or else random ones. `tolerances` are rtol and atol.
    """
    names: dict[Ref, str] = {}
    body = []

    def name(ref: Ref) -> str:
        return names.setdefault(ref, f"t{len(names)}")

    for step in steps:
        if step.kind == "sync":
            body += ['if device == "xla":', "    torch_xla.sync()"]
            continue
        for ref in step.inputs:
            if ref not in names:
                moved = ".to(device)" if ref.on_xla else ""
                body.append(f"{name(ref)} = {_data(ref, values.get(ref))}{moved}")
        arguments = [_source(value, names) for value in step.args]
        arguments += [f"{key}={_source(value, names)}" for key, value in step.kwargs.items()]
        call = f"torch.ops.{step.op}({', '.join(arguments)})"
        if any(step.made):
            targets = ", ".join(name(ref) if ref else "_" for ref in step.made)
            is_list = "List" in str(step.op._schema.returns[0].type)
            call = f"{f'[{targets}]' if is_list else targets} = {call}"
        body.append(call)
    returned = ", ".join(names[ref] for ref in shown if ref in names)

    versions = (f"{p} {importlib.metadata.version(p)}" for p in ("torch", "torch-xla"))
    indented = "\n".join(f"    {line}" for line in body)
    imports = "import base64, os, zlib" if "base64" in indented else "import os"
    limits = "rtol={:.2g}, atol={:.2g}, equal_nan=True".format(*tolerances)
    return f"""\
# Fails with {" and ".join(versions)}.
{imports}
os.environ["PJRT_DEVICE"] = "{device_type}"
os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "{int(not functionalization)}"
{_libpython()}import torch, torch_xla

def run(device):
    torch.manual_seed(0)
{indented}
    return [t.cpu() for t in [{returned}]]

expected = run("cpu")
torch.testing.assert_close(run("xla"), expected, {limits})
"""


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


def _data(ref: Ref, value: torch.Tensor | None) -> str:
    dtype, shape = ref.layout.dtype, list(ref.layout.shape)
    typed = "" if dtype == torch.float32 else f", dtype={dtype}"
    if not math.prod(shape):
        return f"torch.zeros({shape}{typed})"
    if value is not None and value.numel() > _MOST_LITERALS:
        raw = value.resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        packed = base64.b64encode(zlib.compress(raw)).decode()
        unpacked = f'bytearray(zlib.decompress(base64.b64decode("{packed}")))'
        return f"torch.frombuffer({unpacked}, dtype={dtype}).reshape({shape})"
    if (literal := ref.values if value is None else value.tolist()) is not None:
        return f"torch.tensor({_source(literal, {})}{typed})"
    if dtype.is_floating_point or dtype.is_complex:
        return f"torch.randn({shape}{typed})"
    low, high = ref.bounds
    return f"torch.randint({low}, {high + 1}, {shape}{typed})"


def _source(value: Any, names: Mapping[Ref, str]) -> str:
    if isinstance(value, Ref):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, names) for item in value)}]"
    if isinstance(value, torch.device):
        return "device" if value.type == "xla" else f'"{value}"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)
