"""The only module that imports torch-xla. It is loaded in isolated cases, never by the caller.

Private calls, seen on torch-xla 2.9.0: `_XLAC._run_stablehlo`, `_xla_get_tensor_id`,
`_xla_get_cpu_tensors`, `_get_tensors_xla_device_data_node` and `_xla_get_mat_mul_precision`;
`_xla_sync_multi`; `stablehlo._run_decompositions`; and torch's for functional tensors.
"""

import contextlib
import ctypes
import functools
import gc
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from explore.running.outcomes import NeedsNewProcess

# torch-xla links to libpython, which conda's Python neither loads nor puts on the search path.
with contextlib.suppress(OSError):
    _library = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    ctypes.CDLL(str(Path(sysconfig.get_config_var("LIBDIR"), _library)))

import torch_xla
from torch_xla import stablehlo
from torch_xla.core import xla_model
from torch_xla.debug import metrics

Flat = Callable[..., tuple[torch.Tensor, ...]]
_HLO_MODULE = re.compile(r"^HloModule .*?^ENTRY .*?^}$", re.MULTILINE | re.DOTALL)
_functionalization: bool | None = None  # as the last case in this process had it

sync = torch_xla.sync
tensor_id = torch_xla._XLAC._xla_get_tensor_id  # which `detach()` and `.data` keep
use_eager_mode = torch_xla.experimental.eager_mode
decomposed = stablehlo._run_decompositions  # an exported program, with the ops that get lowered


def configure(functionalization: bool, device: str) -> None:
    """Set torch-xla up for a case, whatever the case before it did.

    torch-xla reads the flag at each call, but a live tensor keeps the wrapping that it was given.
    So the flag changes only while no XLA tensor exists. Call this before the CPU's run: autograd
    counts the devices at its first backward pass, and crashes on one that starts later.
    """
    global _functionalization
    if _functionalization not in (None, functionalization) and _has_live_tensors():
        raise NeedsNewProcess
    _functionalization = functionalization
    os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "0" if functionalization else "1"
    use_eager_mode(False)
    if torch._is_functional_tensor(torch.zeros(1).to("xla")) != functionalization:
        raise RuntimeError("this torch-xla does not obey XLA_DISABLE_FUNCTIONALIZATION")
    if device_type() != device:
        raise RuntimeError(f"torch-xla started on {device_type()}, not on {device}")
    metrics.clear_all()


def _has_live_tensors() -> bool:
    def any_alive() -> bool:
        return any(
            issubclass(type(held), torch.Tensor) and held.is_xla for held in gc.get_objects()
        )

    if any_alive():
        gc.collect()
        if any_alive():
            return True
    gc.freeze()  # so that the next search looks only at what is new
    return False


def forget_failure() -> None:
    """The runtime keeps an error from its own thread, and would raise it in the next case."""
    gc.collect()
    with contextlib.suppress(RuntimeError):
        (torch.zeros(1).to("xla") + 1).cpu()


def matmul_precision() -> str:
    return str(torch_xla._XLAC._xla_get_mat_mul_precision())


@contextlib.contextmanager
def saving_hlo() -> Iterator[None]:
    os.environ["XLA_SAVE_TENSORS_FILE"] = str(_graph_folder() / "graphs")
    os.environ["XLA_SAVE_TENSORS_FMT"] = "hlo"
    _graph_folder().mkdir(mode=0o700)
    try:
        yield
    finally:
        shutil.rmtree(_graph_folder())


def saved_hlo() -> str:
    """Each distinct graph that has been executed inside `saving_hlo`."""
    saved = "\n".join(
        file.read_text(errors="replace") for file in sorted(_graph_folder().glob("*"))
    )
    return "\n\n".join(dict.fromkeys(_HLO_MODULE.findall(saved)))


@functools.cache
def _graph_folder() -> Path:
    """torch-xla reads the name once, so all cases of a process use the same one."""
    with tempfile.TemporaryDirectory(prefix="explore-") as folder:
        return Path(folder)


def device_type() -> str:
    """The kind of device that the runtime put tensors on, such as CPU or TPU."""
    return str(xla_model.xla_device_hw(torch_xla.device()))


def is_xla(value: object) -> bool:
    """Whether this is an XLA tensor, or the XLA device."""
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "xla"


def cpu_for_xla(value: Any) -> Any:
    """The CPU, if this is the XLA device or its name. Anything else comes back as it is."""
    names_xla = isinstance(value, str | torch.device) and re.fullmatch(r"xla(:\d+)?", str(value))
    return torch.device("cpu") if names_xla else value


def without_barriers() -> contextlib.AbstractContextManager[Any]:
    """torch-xla's checkpointing puts up barriers, which change no value and refuse CPU tensors."""
    return mock.patch.object(xla_model, "optimization_barrier_", lambda tensors: None)


def compute(tensors: Sequence[torch.Tensor]) -> None:
    """In one graph. Reading them in turn would compile what they have in common for each."""
    torch_xla._XLAC._xla_sync_multi(list(tensors), [], wait=True, sync_xla_data=False)


def peek(tensor: torch.Tensor) -> torch.Tensor:
    """The values. Unlike `.cpu()`, this leaves a view tied to its base."""
    value: torch.Tensor = torch_xla._XLAC._xla_get_cpu_tensors([tensor])[0]
    return value.detach()


def read(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU of a tensor that a program holds, on either device."""
    if is_xla(tensor) and not torch._is_functional_tensor(tensor):
        return peek(tensor)
    return tensor.detach().cpu().clone()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ops see, underneath functionalization."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor


def count(name: str) -> int:
    """How often torch-xla has done something in this case: one of its counters, or its metrics."""
    timed = metrics.metric_data(name)
    return int(timed[0] if timed else metrics.counter_value(name) or 0)


def compiles(with_cached: bool = False) -> int:
    """`with_cached` adds the graphs that this process had compiled before."""
    cached = count("CachedCompile") if with_cached else 0
    return count("CompileTime") + count("EagerOpCompileTime") + cached


def fallbacks() -> list[str]:
    """The ops that ran on the CPU for want of an XLA lowering. Reading a scalar is not one."""
    return sorted(set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"})


def trace(fn: Flat, examples: Sequence[torch.Tensor]) -> tuple[Flat, str]:
    """Record `fn` lazily as StableHLO. Returns what replays it on other tensors, and its text."""
    placeholders = [example.to("xla") for example in examples]
    ids = list(map(tensor_id, placeholders))
    outputs = list(fn(*placeholders))
    operands = list(zip(*torch_xla._XLAC._get_tensors_xla_device_data_node(outputs), strict=True))
    bytecode = xla_model.get_stablehlo_bytecode(outputs)

    def replay(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(ids, tensors, strict=True))
        arguments = [given.get(key, constant) for key, constant in operands]
        return tuple(torch_xla._XLAC._run_stablehlo(bytecode, arguments))

    return replay, xla_model.get_stablehlo(outputs)


def lower(exported: torch.export.ExportedProgram) -> tuple[Flat, str]:
    """An exported program as runnable StableHLO, and its text."""
    module = stablehlo.exported_program_to_stablehlo(exported)
    return module, module.get_stablehlo_text()
