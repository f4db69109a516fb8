"""What every reproducer shares: its opening lines, and tensors as source."""

import base64
import importlib.metadata
import math
import sys
import sysconfig
import zlib
from pathlib import Path

import torch

from explore.measure.reproducers.sources import Source
from explore.topics.split.op_history import Ref

MAX_EMBEDDED_BYTES = 1 << 20
MOST_LITERALS = 32


def releases() -> str:
    return " and ".join(f"{p} {importlib.metadata.version(p)}" for p in ("torch", "torch-xla"))


def opening(functionalization: bool, device_type: str, modules: str = "os") -> str:
    """The lines that start torch-xla as a case does."""
    return f"""\
# Fails with {releases()}.
import {modules}
os.environ["PJRT_DEVICE"] = "{device_type}"
os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "{int(not functionalization)}"
{_libpython()}import torch, torch_xla"""


def unpacking(raw: bytes) -> str:
    """An expression for these bytes. It needs base64 and zlib."""
    return f'zlib.decompress(base64.b64decode("{base64.b64encode(zlib.compress(raw)).decode()}"))'


def tensor_source(ref: Ref, value: torch.Tensor | None) -> str:
    """An expression for `value`, or without it for random values of the same kind."""
    dtype, shape = ref.layout.dtype, list(ref.layout.shape)
    typed = "" if dtype == torch.float32 else f", dtype={dtype}"
    if not math.prod(shape):
        return f"torch.zeros({shape}{typed})"
    if value is not None and value.numel() > MOST_LITERALS:
        raw = value.resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return f"torch.frombuffer(bytearray({unpacking(raw)}), dtype={dtype}).reshape({shape})"
    if (literal := ref.values if value is None else value.tolist()) is not None:
        return f"torch.tensor({Source().write(literal)}{typed})"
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
