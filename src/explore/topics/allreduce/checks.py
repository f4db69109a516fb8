"""`check` and `sweep`: kernels through every executor that can take them."""

import contextlib
import functools
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from explore import host, validate
from explore.errors import InputError, one_of
from explore.measure.reproducers.literals import arguments, block
from explore.measure.reproducers.scripts import attach
from explore.measure.sweeps import grid
from explore.results import FINDINGS, Case, Result, Results
from explore.results.result import plain_case
from explore.running import interrupts
from explore.running.calls import finished, run_calls
from explore.topics.allreduce import compiler, devices, kernels, simulation
from explore.topics.allreduce.kernels import OPS, SHAPES, TARGETS, Kernel, Shape
from explore.words import plural

Shapes = Iterable[Sequence[int]] | None
Names = str | Iterable[str]
EXECUTORS = ("simulator", "device", "nvrtc")
_WRITTEN_BY_TVM = re.compile(r"// Function: main_kernel|#define TVM_")
_ASSERTING = """\
from explore.topics import allreduce

for result in allreduce.check(
    allreduce.Kernel({made}),
    {given},
):
    assert result.verdict != {verdict!r}, result.detail
"""
_PACKAGES = {"cupy": "cupy", "opencl": "pyopencl", "nvrtc": "nvidia-cuda-nvrtc-cu12"}


@interrupts.scope()
def check(
    kernel: Kernel | Iterable[Kernel],
    *,
    name: str | None = None,
    executors: str | Iterable[str] = EXECUTORS,
    lanes: int = 32,
    device: str = "auto",
    seed: int = 0,
    max_steps: int = simulation.MAX_STEPS,
    timeout: float = 60.0,
) -> Results:
    """Check one kernel or many. It needs no TVM, except to run on a Mac's GPU.

    The checks are `allreduce/values`, `allreduce/hazards` and `allreduce/resources`.

    Args:
        kernel: One or several, from `generate` or `load`, edited or not.
        name: Makes the checks `allreduce/<name>/...`, to tell an edit from its original.
        executors: Any of "simulator" (values and hazards), "device" (values, on a real runtime)
            and "nvrtc" (registers and shared memory).
        lanes: The threads in a simulated warp: 16, 32 or 64.
        device: "cpu" keeps every launch off the GPU.
        seed: For the inputs.
        max_steps: When the simulator gives up. A step is about one statement.
        timeout: Seconds for a batch of up to 82 kernels on a device, or in NVRTC.
    """
    chosen = validate.names("executor", executors, EXECUTORS)
    simulation.require_model(lanes, max_steps)
    validate.whole_number("seed", seed)
    validate.timeout(timeout)
    if device != "auto" or host.DEVICE_VARIABLE in os.environ:
        device = host.pick_device(device, among=("cuda", "mps", "cpu"), library="cupy")
    given = kernels.as_kernels(kernel)
    results: dict[Kernel, list[Result]] = {each: [] for each in given}

    def run(executor: str, judge: Callable[..., kernels.Judged], **options: Any) -> None:
        if executor in chosen:
            for each, result in judge(list(results), **options):
                result = replace(_in_context(result, each), check=_named(result.check, name))
                results[each].append(_with_reproducer(result, each, executor, options))

    # The simulator finds the kernels that could hang a device, or write outside their memory.
    risky: set[Kernel] = set()
    simulate = functools.partial(simulation.verdicts, on_risk=risky.add)
    launch = functools.partial(devices.verdicts, risky=risky)
    run("simulator", simulate, lanes=lanes, max_steps=max_steps, seed=seed)
    run("device", launch, device=device, timeout=timeout, seed=seed)
    run("nvrtc", devices.resources, timeout=timeout)
    return Results(result for each in given for result in results[each])


def generate_all(
    shapes: Shapes = None, *, ops: Names = OPS, targets: Names = tuple(TARGETS)
) -> list[Kernel]:
    """A kernel for every combination. By default, the 164 shapes of TVM's own test.

    After an interrupt, it returns those that were generated.

    Args:
        shapes: A list of (d1, d2, d3). By default, `SHAPES`.
        ops: "sum", "max" or both.
        targets: Any of "cuda", "metal" and "opencl".
    """
    calls = [functools.partial(compiler.generate, *p) for p in _points(shapes, ops, targets)]
    made = finished("allreduce: generate", calls)
    if len(made) < len(calls):
        print(f"Generated {len(made):,} of {plural(len(calls), 'kernel')}.", file=sys.stderr)
    return made


@interrupts.scope()
def sweep(
    shapes: Shapes = None, *, ops: Names = OPS, targets: Names = tuple(TARGETS), **options: Any
) -> Results:
    """`check` what `generate_all` gives. A kernel that TVM fails on is that case's `error`.

    Args:
        shapes: A list of (d1, d2, d3). By default, `SHAPES`.
        ops: "sum", "max" or both.
        targets: Any of "cuda", "metal" and "opencl".
        **options: Those of `check`: name, executors, lanes, device, seed, max_steps and timeout.
    """
    points = _points(shapes, ops, targets)
    for name in options:
        one_of("option", name, list(inspect.signature(check).parameters)[1:])
    check([], **options)  # so that a bad option is refused before TVM starts
    compiler.load_tvm()
    calls = [functools.partial(compiler.generate, *point) for point in points]
    made, failures = [], []
    for point, outcome in zip(points, run_calls("allreduce: generate", calls), strict=True):
        if outcome.ending == "returned":
            made.append(outcome.value)
        else:
            question = _named("allreduce/generate", options.get("name"))
            failure = Case(question, kernels.case_of(*point), "tvm").unfinished(outcome)
            script = compiler.standalone_script(*point)
            failures.append(attach(failure, [script], packages=["apache-tvm", "explore"]))
    return check(made, **options) + failures


def _points(shapes: Shapes, ops: Names, targets: Names) -> list[tuple[Shape, str, str]]:
    cases = grid(
        target=validate.names("target", targets, TARGETS),
        op=validate.names("op", ops, OPS),
        shape=SHAPES if shapes is None else shapes,
    )
    if not cases or not isinstance(cases[0]["shape"], Iterable):
        raise InputError(f"shapes is a list of one or more, as in [(1, 1, 48)], not {shapes!r}.")
    points = ((kernels.as_shape(case["shape"]), case["op"], case["target"]) for case in cases)
    return list(dict.fromkeys(points))


def _named(check: str, name: str | None) -> str:
    return check.replace("/", f"/{name}/") if name else check


def _in_context(result: Result, kernel: Kernel) -> Result:
    """For TVM's source, add its strategy to the hazards, and its thread limit to a wrong value."""
    threads, limit = math.prod(kernel.shape), TARGETS[kernel.target].max_threads
    by_tvm = _WRITTEN_BY_TVM.search(kernel.source)
    if result.verdict == "wrong" and threads > limit and by_tvm:
        note = f"{threads} threads exceed the {limit} that TVM's {kernel.target} target allows"
        return replace(result, detail=f"{result.detail}; {note}")
    if result.check.endswith("/hazards") and result.verdict in ("pass", "hazard") and by_tvm:
        return replace(result, detail=f"{result.detail}; TVM's strategy: {kernel.strategy}")
    return result


def _with_reproducer(
    result: Result, kernel: Kernel, executor: str, options: dict[str, Any]
) -> Result:
    """A finding gets its source and a script, which starts with TVM alone if TVM wrote it."""
    if result.verdict not in FINDINGS:
        return result
    top = f"source = {block(kernel.source)}\n"
    if kernel.ir:  # without it, the kernel came from a file, and TVM may not be here
        with contextlib.suppress(Exception), interrupts.breakable():
            if compiler.generate(kernel.shape, kernel.op, kernel.target) == kernel:
                top = compiler.standalone_script(kernel.shape, kernel.op, kernel.target)
                top += "\n# That much needs only TVM. The verdict on its source is explore's."
    made = f"{kernel.shape}, {kernel.op!r}, {kernel.target!r}, source, {kernel.strategy!r}"
    given = arguments((), plain_case({"executors": executor, **options}), repr)
    runtime = _PACKAGES.get(result.backend.partition(":")[0])
    return attach(
        replace(result, artifacts={**result.artifacts, "source": kernel.source}),
        [top, _ASSERTING.format(made=made, given=given, verdict=result.verdict)],
        packages=["apache-tvm", "explore", *filter(None, [runtime])],
    )
