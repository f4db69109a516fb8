"""OpenCL source on the best device that works, many kernels to a program."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from explore import packages
from explore.topics.allreduce.devices.batches import (
    DidNotRun,
    Launch,
    Outcome,
    Ran,
    one_program,
    refusal,
)

NAME = "opencl"
_SYSTEM_DRIVERS = Path("/etc/OpenCL/vendors")
_FIX = (
    "Install PoCL: `apt install pocl-opencl-icd`, or `conda install -c conda-forge pocl-cpu`. "
    "PyPI's build of it cannot compile for a processor newer than its LLVM 14"
)


def absent(device: str) -> str | None:
    return packages.missing(["pyopencl"], "tvm")


def run(launches: list[Launch], device: str) -> list[Outcome]:
    _offer_drivers_of_this_environment()
    import pyopencl as cl

    context = _working_context(cl, only_cpu=device == "cpu")
    if isinstance(context, DidNotRun):
        return [context] * len(launches)
    (chosen,), queue = context.devices, cl.CommandQueue(context)
    name, on_cpu = _describe(chosen), bool(chosen.type & cl.device_type.CPU)
    source, entries = one_program([kernel.source for kernel, _ in launches])
    # PoCL before version 4 takes seconds to optimize each kernel that has many barriers.
    slow = any(f"PoCL {major}." in chosen.platform.version for major in (1, 2, 3))
    program = _build(cl, context, source, ["-cl-opt-disable"] if slow else [])

    outcomes: list[Outcome] = []
    for (kernel, inputs), entry in zip(launches, entries, strict=True):
        compiled, block, outputs = cl.Kernel(program, entry), kernel.shape[::-1], []
        limit = compiled.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, chosen)
        if refused := refusal(kernel, name, limit, chosen.max_work_item_sizes):
            outcomes.append(refused)
            continue
        for data in inputs:
            output = np.full(data.shape[:-1], np.nan, np.float32)
            buffers = [
                cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
                for array in (data, output)
            ]
            compiled.set_args(*buffers)
            cl.enqueue_nd_range_kernel(queue, compiled, block, block)
            cl.enqueue_copy(queue, output, buffers[1])
            outputs.append(output)
        outcomes.append(Ran(outputs, "cpu" if on_cpu else "accelerator", name))
    return outcomes


def _offer_drivers_of_this_environment() -> None:
    """PyPI's pyopencl has a loader of its own, which does not look where conda puts drivers."""
    # The base, since a venv may be layered over the conda environment.
    ours = Path(sys.base_prefix, "etc/OpenCL/vendors")
    if any(ours.glob("pocl*.icd")) and not {"OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"} & {*os.environ}:
        os.environ["OCL_ICD_VENDORS"] = str(ours)
        # The system's drivers stay, but not its PoCL: beside conda's, it corrupts the heap.
        system = sorted(_SYSTEM_DRIVERS.glob("*.icd"))
        if others := [file.read_text().strip() for file in system if "pocl" not in file.name]:
            os.environ["OCL_ICD_FILENAMES"] = ":".join(others)
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # a driver keeps its own


def _working_context(cl: Any, only_cpu: bool) -> Any:
    """A context on the first device that compiles anything, accelerators first; or a skip."""
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    broken = []
    for device in sorted(devices, key=lambda device: bool(device.type & cl.device_type.CPU)):
        if device.type & cl.device_type.CPU or not only_cpu:
            try:
                context = cl.Context([device])
                _build(cl, context, "__kernel void probe(__global float* x) { *x = 1; }", [])
            except (cl.Error, RuntimeError) as error:
                broken.append(
                    f"{_describe(device)} compiles nothing ({str(error).splitlines()[0]})"
                )
            else:
                return context
    return DidNotRun("skipped", f"{'; '.join(broken) or 'there is no OpenCL device'}. {_FIX}")


def _build(cl: Any, context: Any, source: str, options: list[str]) -> Any:
    try:
        return cl.Program(context, source).build(options)
    except cl.Error as error:  # the compiler's own complaint is some lines down
        lines = str(error).splitlines()
        raise RuntimeError(next((line for line in lines if "error:" in line), lines[0])) from error


def _describe(device: Any) -> str:
    words = device.platform.version.split()
    driver = " ".join(words[2:4]) if words[2:3] == ["PoCL"] else device.platform.name
    return f"{device.name.strip()} ({driver})"
