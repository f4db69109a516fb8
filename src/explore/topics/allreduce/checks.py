"""`check`: kernels through every executor that can take them."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Any

from explore import host, validate
from explore.cuda import nvrtc as cuda_compiler
from explore.errors import one_of
from explore.measure.progress import progress
from explore.results import Metric, Result, Results
from explore.results.result import FINDINGS, plain_case
from explore.topics.allreduce import reproducers, simulation
from explore.topics.allreduce.devices import cuda, metal, nvrtc, opencl
from explore.topics.allreduce.devices.batches import DidNotRun, Outcome, run_batches
from explore.topics.allreduce.dialects import programs
from explore.topics.allreduce.kernels import (
    TARGETS,
    Kernel,
    Shape,
    as_kernels,
    case_of,
)
from explore.topics.allreduce.reference import inputs, judge
from explore.topics.allreduce.simulation import MAX_STEPS

EXECUTORS = ("simulator", "device", "nvrtc")
RUNTIMES: dict[str, Any] = {"cuda": cuda, "metal": metal, "opencl": opencl}
_WRITTEN_BY_TVM = re.compile(r"// Function: main_kernel|#define TVM_")
_BATCH = 82  # kernels to a program and a process


@dataclass(frozen=True)
class _Options:
    name: str | None = None
    executors: str | Iterable[str] = EXECUTORS
    lanes: int = 32
    device: str = "auto"
    seed: int = 0
    max_steps: int = MAX_STEPS
    timeout: float = 60.0

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "executors", tuple(validate.names("executor", self.executors, EXECUTORS))
        )
        simulation.require_model(self.lanes, self.max_steps)
        validate.whole_number("seed", self.seed)
        validate.timeout(self.timeout)
        if self.device != "auto" or host.DEVICE_VARIABLE in os.environ:
            chosen = host.pick_device(self.device, among=("cuda", "mps", "cpu"), library="cupy")
            object.__setattr__(self, "device", chosen)

    def template(self, question: str, backend: str, shape: Shape, op: str, target: str) -> Result:
        check = "/".join(filter(None, ("allreduce", self.name, question)))
        return Result(check, case_of(shape, op, target), backend, "none", "skipped")

    def template_for(self, question: str, backend: str, kernel: Kernel) -> Result:
        return self.template(question, backend, kernel.shape, kernel.op, kernel.target)

    def leading_to(self, result: Result) -> dict[str, Any]:
        """The arguments of `check` that give this result, and few others."""
        if result.backend == nvrtc.NAME:
            return {"executors": "nvrtc"}
        if result.backend.startswith("simulator"):
            wanted = {"executors": "simulator", "lanes": self.lanes, "max_steps": self.max_steps}
        else:
            wanted = {"executors": "device", "device": self.device, "timeout": self.timeout}
        wanted["seed"] = self.seed
        # As plain values, since NumPy's numbers are accepted too.
        return {k: v for k, v in plain_case(wanted).items() if v != getattr(_Options, k)}


def check(
    kernel: Kernel | Iterable[Kernel],
    *,
    name: str | None = None,
    executors: str | Iterable[str] = EXECUTORS,
    lanes: int = 32,
    device: str = "auto",
    seed: int = 0,
    max_steps: int = MAX_STEPS,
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
        timeout: Seconds for a batch of up to 82 kernels on a device.
    """
    options = _Options(name, executors, lanes, device, seed, max_steps, timeout)
    return _check(as_kernels(kernel), options)


def read_options(given: Mapping[str, Any]) -> _Options:
    for name in given:
        one_of("option", name, [field.name for field in fields(_Options)])
    return _Options(**given)


def _check(kernels: list[Kernel], options: _Options) -> Results:
    found: list[list[Result]] = [[] for _ in kernels]
    risky = [False] * len(kernels)
    by_target = {t: [i for i, k in enumerate(kernels) if k.target == t] for t in TARGETS}
    rounds = sum(executor in options.executors for executor in ("simulator", "device"))
    pool = ThreadPoolExecutor(max(1, host.cores() - 1))  # NVRTC works while the simulator does
    try:
        compiling = [
            (batch, pool.submit(nvrtc.usage, [kernels[i] for i in batch]))
            for batch in _batches(by_target["cuda"] if "nvrtc" in options.executors else [])
        ]
        total = rounds * len(kernels) + sum(len(batch) for batch, _ in compiling)
        with progress("allreduce: check", total) as step:
            for indices in by_target.values() if "simulator" in options.executors else ():
                for batch in _batches(indices):
                    outcomes = _simulate([kernels[i] for i in batch], options)
                    for i, (results, is_risky) in zip(batch, outcomes, strict=True):
                        found[i], risky[i] = results, is_risky
                        step()
            for target, indices in by_target.items() if "device" in options.executors else ():
                with contextlib.closing(_launch(target, indices, kernels, risky, options)) as ran:
                    for i, outcome in ran:
                        found[i].append(_device_result(kernels[i], outcome, options))
                        step()
            for batch, future in compiling:
                for i, usage in zip(batch, future.result(), strict=True):
                    found[i].append(_resources(kernels[i], usage, options))
                    step()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return Results(
        _finished(result, kernel, options)
        for kernel, results in zip(kernels, found, strict=True)
        for result in results
    )


def _batches(indices: list[int]) -> list[list[int]]:
    return [indices[start : start + _BATCH] for start in range(0, len(indices), _BATCH)]


def _simulate(kernels: list[Kernel], options: _Options) -> Iterator[tuple[list[Result], bool]]:
    """For each kernel of one target, its two results, and whether it is a risk to a device."""
    backend, why_not = f"simulator:{options.lanes}", cuda_compiler.absent()
    compiled = (
        [None] * len(kernels) if why_not else programs.compile_together(kernels, options.lanes)
    )
    for kernel, program in zip(kernels, compiled, strict=True):
        values, hazards = (
            options.template_for(ask, backend, kernel) for ask in ("values", "hazards")
        )
        if why_not:
            yield [replace(values, detail=why_not), replace(hazards, detail=why_not)], False
        else:
            settings = options.seed, options.lanes, options.max_steps
            yield simulation.verdicts(values, hazards, kernel, program, *settings)


def _launch(
    target: str,
    indices: list[int],
    kernels: list[Kernel],
    risky: list[bool],
    options: _Options,
) -> Generator[tuple[int, Outcome], None, None]:
    runtime = RUNTIMES[target]
    if indices and (why_not := runtime.absent(options.device)):
        return ((i, DidNotRun("skipped", why_not)) for i in indices)
    # What may hang, or write outside its memory, must not share a process with other kernels.
    groups = _batches([i for i in indices if not risky[i]]) + [[i] for i in indices if risky[i]]
    batches = [{i: (kernels[i], inputs(kernels[i], options.seed)) for i in g} for g in groups]
    run = functools.partial(runtime.run, device=options.device)
    jobs = None if target == "opencl" else 1  # a GPU in exclusive mode takes one process
    return run_batches(run, batches, jobs=jobs, timeout=options.timeout)


def _device_result(kernel: Kernel, outcome: Outcome, options: _Options) -> Result:
    template = options.template_for("values", RUNTIMES[kernel.target].NAME, kernel)
    if isinstance(outcome, DidNotRun):
        return _unfinished(template, outcome, kernel)
    result = judge(
        replace(template, evidence=outcome.evidence), kernel, options.seed, outcome.outputs
    )
    return replace(result, detail=f"{result.detail}; on {outcome.device}")


def _resources(kernel: Kernel, usage: nvrtc.Usage | DidNotRun, options: _Options) -> Result:
    template = options.template_for("resources", nvrtc.NAME, kernel)
    if isinstance(usage, DidNotRun):
        return _unfinished(template, usage, kernel)
    metrics = {
        "registers": Metric(usage.registers, better="lower"),
        "shared_memory": Metric(usage.shared_bytes, "B", "lower"),
    }
    return replace(template, evidence="compiled", verdict="measured", metrics=metrics)


def _unfinished(template: Result, outcome: DidNotRun, kernel: Kernel) -> Result:
    kept = {} if outcome.verdict == "skipped" else {"log": outcome.log, "source": kernel.source}
    return replace(template, verdict=outcome.verdict, detail=outcome.detail, artifacts=kept)


def _finished(result: Result, kernel: Kernel, options: _Options) -> Result:
    result = _in_context(result, kernel)
    if result.verdict not in FINDINGS:
        return result
    return reproducers.of_check(result, kernel, options.leading_to(result))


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
