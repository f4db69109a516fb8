"""A finding as a script. It starts with TVM alone where the kernel is as TVM wrote it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from explore.measure.reproducers.literals import arguments, block
from explore.measure.reproducers.scripts import attach
from explore.results import Result
from explore.topics.allreduce import compiler
from explore.topics.allreduce.kernels import TARGETS, Kernel, Shape

_COMPILING = """\
import os

os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # spares a minute where torch is installed
import tvm
from tvm.script import from_source, tirx

function = from_source({script}, {{"T": tirx}})
function = function.specialize(dict(zip(function.params[2:], {shape})))
module = tvm.IRModule({{"main": function}}, attrs={{"s_tir": True}})
built = tvm.compile(module, tvm.target.Target({target}, host="c"))
source = built.mod.imports[0].inspect_source()
print(source)
"""
_ASSERTING = """\
from explore.topics import allreduce

for result in allreduce.{call}:
    assert result.verdict != {verdict!r}, result.detail
"""
_RUNTIMES = {"cupy": "cupy", "opencl": "pyopencl", "nvrtc": "nvidia-cuda-nvrtc-cu12"}


def of_check(result: Result, kernel: Kernel, options: Mapping[str, Any]) -> Result:
    """`options` are those of `check` that lead to this result."""
    if _is_as_generated(kernel):
        top = _compiling(kernel.shape, kernel.op, kernel.target)
        top += "\n# That much needs only TVM. The verdict on its source is explore's.\n"
    else:
        top = f"source = {block(kernel.source)}\n\n"
    made = f"{kernel.shape}, {kernel.op!r}, {kernel.target!r}, source, {kernel.strategy!r}"
    call = f"check(\n    allreduce.Kernel({made}),\n    {arguments((), options, repr)},\n)"
    return _with_script(result, top + _ASSERTING.format(call=call, verdict=result.verdict))


def of_generate(result: Result, shape: Shape, op: str, target: str) -> Result:
    return _with_script(result, _compiling(shape, op, target))


def _is_as_generated(kernel: Kernel) -> bool:
    if kernel.ir:  # without it, the kernel came from a file, and TVM may not be here
        with contextlib.suppress(Exception):
            return compiler.generate(kernel.shape, kernel.op, kernel.target) == kernel
    return False


def _compiling(shape: Shape, op: str, target: str) -> str:
    described = {"kind": target, **TARGETS[target].options}
    return _COMPILING.format(script=block(compiler.script(op)), shape=shape, target=described)


def _with_script(result: Result, body: str) -> Result:
    runtime = _RUNTIMES.get(result.backend.partition(":")[0])
    return attach(result, [body], packages=["apache-tvm", "explore", *filter(None, [runtime])])
