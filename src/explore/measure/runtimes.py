"""Asking the runtimes that this process has already started where work ran, and waiting for it.

Nothing here imports a runtime or starts one. The one private name that it reads is torch-xla
2.9's `_XLAC._xla_runtime_is_initialized`.
"""

import sys
from collections.abc import Callable
from typing import Any

from explore.host import simulation
from explore.measure.nesting import is_array, leaves
from explore.results import Evidence

_DLPACK_CUDA = 2


def evidence_of(output: Any) -> Evidence | None:
    """Where the tensors in `output` live, or None if it holds none."""
    arrays = [leaf for _, leaf in leaves(output) if is_array(leaf) and hasattr(leaf, "device")]
    if not arrays:
        return None
    if not any(map(_on_accelerator, arrays)):
        return "cpu"
    return "simulated" if simulation.is_pretending else "accelerator"


def _on_accelerator(array: Any) -> bool:
    device = array.device
    kind = getattr(device, "type", None) or getattr(device, "platform", None)  # torch, JAX
    if kind == "xla":
        return _xla_device_type() != "CPU"
    return kind not in ("cpu", "meta") if kind else hasattr(array, "__cuda_array_interface__")


def _xla_device_type() -> str | None:
    xla = sys.modules.get("torch_xla")
    if xla is None or not xla._XLAC._xla_runtime_is_initialized():
        return None
    return str(xla.runtime.device_type())


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def _mps() -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not torch.backends.mps.is_available():
        return None
    return torch.mps if torch.mps.current_allocated_memory() else None


def settle(seen: Evidence | None, launches: int | None = None) -> Evidence:
    """The label for work that may have left no tensor to look at.

    That ran on the CPU if this process has started no accelerator. Otherwise nothing is claimed.
    `launches` is what `simulation.launches` was before the work.
    """
    if launches not in (None, simulation.launches):
        return "simulated"
    if seen:
        return seen
    return "none" if _cuda() or _mps() or _xla_device_type() not in (None, "CPU") else "cpu"


def barriers(output: Any) -> list[Callable[[Any], object]]:
    """The calls that finish a function's work, given an output of it. Empty if it is synchronous.

    Each takes the output, which must be alive: lazy XLA never computes a tensor that was dropped.
    """
    waits: list[Callable[[Any], object]] = []
    if _xla_device_type():
        waits.append(_finish_xla)
    if cuda := _cuda():
        waits.append(lambda _: cuda.synchronize())
    if mps := _mps():
        waits.append(lambda _: mps.synchronize())
    arrays = [leaf for _, leaf in leaves(output) if is_array(leaf)]
    if any(hasattr(array, "block_until_ready") for array in arrays):
        waits.append(sys.modules["jax"].block_until_ready)
    if any(type(array).__module__.startswith("cupy") for array in arrays):
        waits.append(lambda _: sys.modules["cupy"].cuda.runtime.deviceSynchronize())
    return waits


def _finish_xla(output: Any) -> None:
    xla = sys.modules["torch_xla"]
    xla.sync(wait=True)  # this waits for the launch only
    xla.core.xla_model.wait_device_ops()


def gpus_of(output: Any) -> set[int | None]:
    """The NVIDIA GPUs that hold the arrays in `output`. None stands for any other place."""
    arrays = [leaf for _, leaf in leaves(output) if hasattr(leaf, "__dlpack_device__")]
    return set(map(_gpu_of, arrays))


def stream_of(output: Any, gpu: int) -> int | None:
    """The CUDA stream on which JAX computes, if `output` is JAX's. None is the default stream."""
    if not any(hasattr(leaf, "block_until_ready") for _, leaf in leaves(output)):
        return None
    try:
        import jax
        from jax.experimental.buffer_callback import buffer_callback  # seen on 0.10 and 0.11
    except ImportError:
        return None  # then the timer looks for the work on all streams

    streams: list[int] = []
    tell = buffer_callback(
        lambda context, out: streams.append(context.stream),
        jax.ShapeDtypeStruct((1,), "float32"),
        has_side_effect=True,
    )
    (device,) = [each for each in jax.local_devices() if each.local_hardware_id == gpu]
    with jax.default_device(device):
        jax.block_until_ready(tell())
    return streams[0]


def _gpu_of(array: Any) -> int | None:
    try:
        kind, index = array.__dlpack_device__()
    except (BufferError, ValueError, TypeError, RuntimeError):  # it is sharded, or on XLA or Metal
        return None
    return int(index) if kind == _DLPACK_CUDA else None
