"""The rotary kernel and `rotate` on each accelerator of this host."""

import functools
import importlib.util
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from explore import host, packages
from explore.measure.comparison import Comparison, compare
from explore.measure.sweeps import grid, sweep
from explore.results import Case, Result
from explore.topics import rotary

_XLA = ("tpu", "neuron")


def checks() -> Iterator[Result]:
    for device in ("cuda", "mps", *_XLA):
        on_xla = device in _XLA
        check = "rotary/rotate" if on_xla else "rotary/apply_rotary"
        backend = f"torch-xla:{device.upper()}" if on_xla else f"torch:{device}"
        if why_not := _in_the_way(device):
            yield Case(check, {}, backend).skipped(why_not)
        elif on_xla:
            run = functools.partial(_against_the_cpu, device.upper())
            yield from sweep(run, grid(interleaved=[False, True]), check=check, backend=backend)
        else:
            yield from _on_gpu(device)


def probe_cuda() -> str | None:
    """For `explore doctor`: why torch cannot use the GPU, or None if it can."""
    return host.obstacle("cuda")


def _in_the_way(device: str) -> str | None:
    needs_triton = packages.missing(["triton"], "triton") if device == "cuda" else None
    return host.obstacle(device) or needs_triton


def _on_gpu(device: str) -> Iterator[Result]:
    yield from rotary.check(rotary.apply_rotary, device=device)
    yield from rotary.diagnose(_rope, name="rotate", device=device)
    if device == "cuda":
        if not packages.missing(["transformers"]):
            for architecture in ("llama", "phi3", "qwen2_vl"):
                yield from rotary.diagnose_model(architecture, device=device)
        yield from rotary.time_workload("large", device=device)


def _rope(x: Tensor, positions: Tensor, interleaved: bool = False) -> Tensor:
    return rotary.rotate(x, *rotary.cos_sin(positions, x.shape[-1]), interleaved=interleaved)


def _against_the_cpu(device_type: str, interleaved: bool) -> Comparison:
    os.environ["PJRT_DEVICE"] = device_type
    importlib.import_module("torch_xla")
    x = torch.randn(2, 16, 4, 64, generator=torch.Generator().manual_seed(0))
    turned = _rope(x.to("xla"), torch.arange(16).to("xla"), interleaved)
    return compare(turned, _rope(x, torch.arange(16), interleaved))
