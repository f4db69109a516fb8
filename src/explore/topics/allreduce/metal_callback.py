"""TVM's two routes for Metal source: kept for run time, or handed to a compile callback."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from explore.errors import one_of
from explore.measure.sweeps import failed
from explore.results import Result, Results
from explore.topics.allreduce import compiler, reproducers
from explore.topics.allreduce.kernels import OPS, Shape, as_shape, case_of


def check_metal_callback(shape: Sequence[int] = (1, 1, 2), op: str = "sum") -> Results:
    """Compile for Metal without and with a compile callback. What was registered is restored.

    Args:
        shape: The (d1, d2, d3) of the kernel that is compiled.
        op: "sum" or "max".
    """
    sizes = as_shape(shape)
    one_of("op", op, OPS)
    return Results(
        reproducers.of_callback(_compile(sizes, op, registered), sizes, op)
        for registered in (False, True)
    )


def _compile(shape: Shape, op: str, registered: bool) -> Result:
    has_xcode = sys.platform == "darwin" and shutil.which("xcrun") is not None
    received: list[str] = []

    def callback(source: str, target: Any) -> bytearray:
        received.append(source)
        return compiler.metal_library(source) if has_xcode else bytearray(source.encode())

    case = case_of(shape, op, "metal") | {"callback": registered}
    template = Result("allreduce/metal_compile", case, "tvm:metal", "compiled", "pass")
    with compiler.metal_callback(callback if registered else None):
        try:
            source = compiler.generate(shape, op, "metal").source
        except Exception as error:
            return failed(template, error)
    if len(received) != registered or not all(text in source for text in received):
        detail = f"expected one call with the kernel's source, and got {len(received)} calls"
        return replace(template, verdict="wrong", detail=detail)
    if registered:
        then = "xcrun compiled it" if has_xcode else "with no Xcode here, it built nothing"
        return replace(template, detail=f"the callback got the source once; {then}")
    return replace(template, detail="TVM kept the source, to compile at run time")
