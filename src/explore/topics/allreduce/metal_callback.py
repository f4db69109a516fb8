"""TVM's two routes for Metal source: kept for run time, or handed to a compile callback."""

import functools
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from explore.errors import one_of
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.results import Case, Result, Results
from explore.topics.allreduce import compiler
from explore.topics.allreduce.kernels import OPS, Shape, as_shape, case_of


def check_metal_callback(shape: Sequence[int] = (1, 1, 2), op: str = "sum") -> Results:
    """Compile for Metal without and with a compile callback. What was registered is restored.

    Args:
        shape: The (d1, d2, d3) of the kernel that is compiled.
        op: "sum" or "max".
    """
    sizes = as_shape(shape)
    one_of("op", op, OPS)
    both = Case("allreduce/metal_compile", case_of(sizes, op, "metal"), "tvm:metal", "compiled")
    cases = [both.having(callback=registered) for registered in (False, True)]
    jobs = [Job(case, functools.partial(_compile, case, sizes, op)) for case in cases]
    return calling_again(run_jobs(both.check, jobs), check_metal_callback, [sizes, op], {})


def _compile(case: Case, shape: Shape, op: str) -> Result:
    registered = case.values["callback"]
    has_xcode = sys.platform == "darwin" and shutil.which("xcrun") is not None
    received: list[str] = []

    def callback(source: str, target: Any) -> bytearray:
        received.append(source)
        return compiler.metal_library(source) if has_xcode else bytearray(source.encode())

    with compiler.metal_callback(callback if registered else None):
        source = compiler.generate(shape, op, "metal").source
    if len(received) != registered or not all(text in source for text in received):
        detail = f"expected one call with the kernel's source, and got {len(received)} calls"
        return case.result("wrong", detail)
    if registered:
        then = "xcrun compiled it" if has_xcode else "with no Xcode here, it built nothing"
        return case.result("pass", f"the callback got the source once; {then}")
    return case.result("pass", "TVM kept the source, to compile at run time")
