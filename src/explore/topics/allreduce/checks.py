"""`check`: kernels through every executor that can take them."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Any

from explore import host, validate
from explore.cuda import nvrtc as cuda_compiler
from explore.errors import one_of
from explore.results import FINDINGS, Case, Metric, Result, Results
from explore.results.result import plain_case
from explore.running import interrupts
from explore.running.calls import finished
from explore.running.outcomes import NOT_FINISHED
from explore.topics.allreduce import reproducers, simulation
from explore.topics.allreduce.devices import cuda, metal, nvrtc, opencl
from explore.topics.allreduce.devices.batches import DidNotRun, Outcome, launch_all
from explore.topics.allreduce.dialects import programs
from explore.topics.allreduce.kernels import (
    TARGETS,
    Kernel,
    Shape,
    as_kernels,
    case_of,
    inputs,
    judge,
)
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

    def case(self, question: str, backend: str, shape: Shape, op: str, target: str) -> Case:
        check = "/".join(filter(None, ("allreduce", self.name, question)))
        return Case(check, case_of(shape, op, target), backend)

    def case_for(self, question: str, backend: str, kernel: Kernel) -> Case:
        return self.case(question, backend, kernel.shape, kernel.op, kernel.target)

    def simulated(self, kernel: Kernel) -> list[Case]:
        backend = f"simulator:{self.lanes}"
        return [self.case_for(question, backend, kernel) for question in ("values", "hazards")]

    def cases(self, kernel: Kernel) -> list[Case]:
        """All that these options ask of a kernel."""
        asked = {
            "simulator": self.simulated(kernel),
            "device": [self.case_for("values", RUNTIMES[kernel.target].NAME, kernel)],
            "nvrtc": [self.case_for("resources", nvrtc.NAME, kernel)]
            if kernel.target == "cuda"
            else [],
        }
        return [
            case for executor in EXECUTORS if executor in self.executors for case in asked[executor]
        ]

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


@interrupts.scope()
def _check(kernels: list[Kernel], options: _Options) -> Results:
    results: list[list[Result]] = [[] for _ in kernels]
    risky: set[int] = set()

    def batches(executor: str, target: str) -> list[list[int]]:
        chosen = [i for i, kernel in enumerate(kernels) if kernel.target == target]
        return _batches(chosen if executor in options.executors else [])

    def simulate(batch: list[int]) -> None:
        outcomes = _simulate([kernels[i] for i in batch], options)
        for i, (own, is_risky) in zip(batch, outcomes, strict=True):
            results[i] += own
            risky.update([i] if is_risky else [])

    def count_resources(batch: list[int], compiled: Callable[[], list[Any]]) -> None:
        for i, usage in zip(batch, compiled(), strict=True):
            results[i].append(_resources(kernels[i], usage, options))

    pool = ThreadPoolExecutor(max(1, host.cores() - 1))  # NVRTC works while the simulator does
    try:
        counting = [
            functools.partial(count_resources, batch, future.result)
            for batch in batches("nvrtc", "cuda")
            for future in [pool.submit(nvrtc.usage, [kernels[i] for i in batch])]
        ]
        every = [batch for target in TARGETS for batch in batches("simulator", target)]
        finished("allreduce: simulate", [functools.partial(simulate, batch) for batch in every])
        for target in TARGETS:
            indices = [i for batch in batches("device", target) for i in batch]
            for i, outcome in _launch(target, indices, kernels, risky, options).items():
                results[i].append(_device_result(kernels[i], outcome, options))
        finished("allreduce: compile", counting)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return Results(
        _finished(
            by_case.get((case.check, case.backend)) or case.skipped(NOT_FINISHED), kernel, options
        )
        for kernel, own in zip(kernels, results, strict=True)
        for by_case in [{(result.check, result.backend): result for result in own}]
        for case in options.cases(kernel)
    )


def _batches(indices: list[int]) -> list[list[int]]:
    return [indices[start : start + _BATCH] for start in range(0, len(indices), _BATCH)]


def _simulate(kernels: list[Kernel], options: _Options) -> Iterator[tuple[list[Result], bool]]:
    """For each kernel of one target, its two results, and whether it is a risk to a device."""
    why_not = cuda_compiler.absent()
    compiled = (
        [None] * len(kernels) if why_not else programs.compile_together(kernels, options.lanes)
    )
    for kernel, program in zip(kernels, compiled, strict=True):
        values, hazards = options.simulated(kernel)
        if why_not:
            yield [values.skipped(why_not), hazards.skipped(why_not)], False
        else:
            settings = options.seed, options.lanes, options.max_steps
            yield simulation.verdicts(values, hazards, kernel, program, *settings)


def _launch(
    target: str,
    indices: list[int],
    kernels: list[Kernel],
    risky: set[int],
    options: _Options,
) -> dict[int, Outcome]:
    runtime = RUNTIMES[target]
    if indices and (why_not := runtime.absent(options.device)):
        return dict.fromkeys(indices, DidNotRun("skipped", why_not))
    # What may hang, or write outside its memory, must not share a process with other kernels.
    groups = _batches([i for i in indices if i not in risky]) + [[i] for i in indices if i in risky]
    batches = [{i: (kernels[i], inputs(kernels[i], options.seed)) for i in g} for g in groups]
    run = functools.partial(runtime.run, device=options.device)
    jobs = host.cores() if target == "opencl" else 1  # a GPU in exclusive mode takes one process
    return launch_all(run, batches, jobs=jobs, timeout=options.timeout)


def _device_result(kernel: Kernel, outcome: Outcome, options: _Options) -> Result:
    case = options.case_for("values", RUNTIMES[kernel.target].NAME, kernel)
    if isinstance(outcome, DidNotRun):
        return _unfinished(case, outcome, kernel)
    result = judge(case.ran_on(outcome.evidence), kernel, options.seed, outcome.outputs)
    return replace(result, detail=f"{result.detail}; on {outcome.device}")


def _resources(kernel: Kernel, usage: nvrtc.Usage | DidNotRun, options: _Options) -> Result:
    case = options.case_for("resources", nvrtc.NAME, kernel)
    if isinstance(usage, DidNotRun):
        return _unfinished(case, usage, kernel)
    metrics = {
        "registers": Metric(usage.registers, better="lower"),
        "shared_memory": Metric(usage.shared_bytes, "B", "lower"),
    }
    return case.ran_on("compiled").result("measured", metrics=metrics)


def _unfinished(case: Case, outcome: DidNotRun, kernel: Kernel) -> Result:
    kept = {} if outcome.verdict == "skipped" else {"log": outcome.log, "source": kernel.source}
    return case.result(outcome.verdict, outcome.detail, artifacts=kept)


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
