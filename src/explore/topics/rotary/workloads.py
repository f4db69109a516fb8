"""The two workloads of the original benchmark, verified and raced against the memory floor."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore import validate
from explore.errors import one_of
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.measure.timing import MIN_ROUNDS, race
from explore.results import Case, Metric, Result, Results
from explore.topics.rotary.arguments import (
    Kernel,
    find_kernel,
    read_device,
    read_dtypes,
)
from explore.topics.rotary.kernel.apply import apply_rotary, eager, rotated
from explore.topics.rotary.kernel.operands import Operands
from explore.topics.rotary.kernel_faults import judge_whole
from explore.topics.rotary.rope import cos_sin, halves
from explore.topics.rotary.user_calls import CallFailedError, attempt

# batch, seq, heads, and the width of each half
WORKLOADS = {"base": (2, 128, 8, 32), "large": (8, 512, 32, 64)}
LAYOUTS = ("contiguous", "halves", "interleaved")
FLOOR = "memory floor"


def time_workload(
    workload: str,
    kernel: Any = apply_rotary,
    *,
    dtype: Any = torch.float32,
    layout: str = "contiguous",
    rivals: tuple[str, ...] = ("eager",),
    device: str = "auto",
    rounds: int = 30,
    seed: int = 42,
) -> Results:
    """Verify `kernel` in place on one of `WORKLOADS`, and time it against the memory floor.

    The floor is one in-place pass over the same bytes. The first Result is the verification, and
    a wrong kernel is not timed.

    Args:
        workload: "base" or "large".
        kernel: A function with the signature of `apply_rotary`, or a module that has one.
        dtype: float32, float16, bfloat16 or float64.
        layout: How the two halves lie in memory: "contiguous", "halves" or "interleaved".
        rivals: What else to time: "eager", "torch.compile", both or neither.
        device: "auto", "cuda" or "cpu".
        rounds: How many samples `race` takes.
        seed: For the random input.
    """
    fn, (dtype,) = find_kernel(kernel), read_dtypes([dtype])
    rivals = (rivals,) if isinstance(rivals, str) else rivals
    for kind, name, known in [
        ("workload", workload, WORKLOADS),
        ("layout", layout, LAYOUTS),
        *(("rival", rival, RIVALS) for rival in rivals),
    ]:
        one_of(kind, name, known)
    options: dict[str, Any] = {
        "dtype": dtype,
        "layout": layout,
        "rivals": tuple(rivals),
        "device": read_device(device, among=("cuda", "cpu")),
        "rounds": validate.whole_number("rounds", rounds, MIN_ROUNDS),
        "seed": validate.seed(seed),
    }
    values = {"workload": workload, "layout": layout, "dtype": dtype}
    case = Case("rotary/workload", values, f"torch:{options['device']}")
    job = Job(case, functools.partial(_verify_and_time, case, workload, fn, **options))
    return calling_again(run_jobs(None, [job]), time_workload, [workload, fn], options)


def operands_for(
    workload: str, layout: str, dtype: torch.dtype, device: str, seed: int
) -> tuple[Tensor, Operands]:
    """A workload's memory, and the operands that rotate it in place."""
    batch, seq, heads, dim = shape = WORKLOADS[workload]
    random = torch.Generator().manual_seed(seed)
    memory = torch.randn(batch, seq, heads, 2 * dim, generator=random).to(device, dtype)
    x1, x2 = (
        memory.view(2, *shape)
        if layout == "contiguous"
        else halves(memory, 2 * dim, layout == "interleaved")
    )
    # True rotations keep the norm, so calls can follow each other with no copy between them.
    cos, sin = (t[:, None].to(device) for t in cos_sin(range(seq), 2 * dim, dtype=dtype))
    return memory, Operands(x1, x2, cos, sin, x1, x2)


def _verify_and_time(
    case: Case,
    workload: str,
    fn: Kernel,
    dtype: torch.dtype,
    layout: str,
    rivals: tuple[str, ...],
    device: str,
    rounds: int,
    seed: int,
) -> Iterator[Result]:
    memory, operands = operands_for(workload, layout, dtype, device, seed)
    x1, x2, cos, sin = operands[:4]
    before = x1.clone(), x2.clone()
    try:
        ran, _ = attempt(case, fn, *operands, False)
        verified = judge_whole(ran, Operands(*before, cos, sin, *before), (x1, x2), False)
    except CallFailedError as failure:
        verified = failure.result
    yield verified
    if verified.verdict != "pass":
        return

    def calling(contestant: Callable[..., Any]) -> Callable[[], Tensor]:
        def call() -> Tensor:
            contestant(*operands, False)
            return memory

        return call

    # As fp32 whatever the dtype, since torch converts narrow floats even to negate them.
    contestants = {FLOOR: memory.view(torch.float32).neg_, "kernel": calling(fn)}
    contestants |= {rival: calling(RIVALS[rival]()) for rival in rivals}
    timed = race(
        contestants, check="rotary/speed", case=case.values, rounds=rounds, backend=case.backend
    )
    yield from (_with_bandwidth(result, 2 * memory.nbytes, verified) for result in timed)


def _with_bandwidth(result: Result, moved: int, verified: Result) -> Result:
    """Counts one read and one write of x, which is the least that any contestant must move."""
    if result.case["contestant"] == "kernel" and verified.evidence == "simulated":
        result = replace(result, evidence="simulated")
    if not (time := result.metrics.get("time")) or not time.interval:
        return result
    high, low = (moved / 1e9 / seconds for seconds in time.interval)
    bandwidth = Metric(moved / 1e9 / time.value, "GB/s", "higher", (low, high))
    return replace(result, metrics=result.metrics | {"bandwidth": bandwidth})


@functools.cache
def _compiled() -> Callable[..., Any]:
    def in_place(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor) -> None:
        first, second = rotated(x1, x2, cos, sin, False)
        x1.copy_(first)
        x2.copy_(second)

    compiled = torch.compile(in_place, dynamic=False, fullgraph=True)
    return lambda *operands: compiled(*operands[:4])


RIVALS: dict[str, Callable[[], Callable[..., Any]]] = {
    "eager": lambda: eager,
    "torch.compile": _compiled,
}
