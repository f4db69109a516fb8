"""Metal source on a Mac, through TVM's runtime. Tested against a mock only."""

from typing import Any

import numpy as np

from explore import host, packages
from explore.topics.allreduce import compiler
from explore.topics.allreduce.devices.batches import DidNotRun, Launch, Outcome, Ran, refusal
from explore.topics.allreduce.kernels import Kernel

NAME = "tvm:metal"


def absent(device: str) -> str | None:
    if "mps" not in host.devices():  # TVM drives it, so whether torch can does not matter
        return host.obstacle("mps")
    if device not in ("auto", "mps"):
        return f"the device is {device}; choose mps or auto"
    return packages.missing(["apache-tvm"], "tvm")


def run(launches: list[Launch], device: str) -> list[Outcome]:
    tvm = compiler.load_tvm()
    if not (gpu := tvm.metal(0)).exist:
        why = "this TVM has no Metal runtime; build it with USE_METAL=ON"
        return [DidNotRun("skipped", why)] * len(launches)
    name = str(gpu.device_name or "the Metal device")
    outcomes: list[Outcome] = []
    for kernel, inputs in launches:
        if refused := refusal(kernel, name, gpu.max_threads_per_block, ()):
            outcomes.append(refused)
            continue
        compiled, outputs = _build(kernel), []
        for data in inputs:
            output = tvm.runtime.tensor(np.full(data.shape[:-1], np.nan, np.float32), gpu)
            compiled(tvm.runtime.tensor(data, gpu), output)
            outputs.append(output.numpy())
        outcomes.append(Ran(outputs, "accelerator", name))
    return outcomes


def _build(kernel: Kernel) -> Any:
    """TVM's runtime takes no source from outside, so an edit goes in through the callback."""
    with compiler.metal_callback(None):
        built = compiler.build(kernel.shape, kernel.op, "metal", host_kind="llvm")
    if built.mod.imports[0].inspect_source() == kernel.source:
        return built
    with compiler.metal_callback(lambda *_: compiler.metal_library(kernel.source)):
        return compiler.build(kernel.shape, kernel.op, "metal", host_kind="llvm")
