"""Verifying a kernel and then timing it, on our two workloads or on those of a benchmark file."""

import contextlib
import functools
import inspect
import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from explore import host, packages, validate
from explore.errors import InputError, one_line, one_of
from explore.measure import runtimes
from explore.measure.comparison import compare, judge
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.measure.timing import MIN_ROUNDS, race
from explore.results import Case, Metric, Result, Results
from explore.topics.rotary import judging
from explore.topics.rotary.judging import Kernel, find_kernel, judge_whole, read_device, read_dtypes
from explore.topics.rotary.kernel.apply import apply_rotary, eager
from explore.topics.rotary.kernel.operands import Operands
from explore.topics.rotary.rope import cos_sin, halves

# batch, seq, heads, and the width of each half
WORKLOADS = {"base": (2, 128, 8, 32), "large": (8, 512, 32, 64)}
LAYOUTS = ("contiguous", "halves", "interleaved")
FLOOR = "memory floor"
_PREFIX = "benchmark_"
_SIGNATURE = inspect.signature(apply_rotary)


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
    rivals = (rivals,) if isinstance(rivals, str) else tuple(rivals)
    one_of("workload", workload, WORKLOADS)
    one_of("layout", layout, LAYOUTS)
    for rival in rivals:
        one_of("rival", rival, RIVALS)
    device, seed = read_device(device, among=("cuda", "cpu")), validate.seed(seed)
    rounds = validate.whole_number("rounds", rounds, MIN_ROUNDS)
    values = {"workload": workload, "layout": layout, "dtype": dtype}
    case = Case("rotary/workload", values, f"torch:{device}")

    def run() -> Iterator[Result]:
        memory, operands = operands_for(workload, layout, dtype, device, seed)
        x1, x2 = operands.x1.clone(), operands.x2.clone()
        try:
            ran, _ = judging.attempt(case, fn, *operands, False)
        except judging.CallFailedError as failure:
            yield failure.result
            return
        before = operands._replace(x1=x1, x2=x2, out1=x1, out2=x2)
        yield (verified := judge_whole(ran, before, operands[4:], False))
        if verified.verdict != "pass":
            return
        kernels = {"kernel": fn} | {rival: RIVALS[rival]() for rival in rivals}
        # As fp32 whatever the dtype, since torch converts narrow floats even to negate them.
        floor = {FLOOR: memory.view(torch.float32).neg_}
        timing = Case("rotary/speed", values, case.backend, verified.evidence)
        for result in _race(timing, floor | _replaying(kernels, [(operands, False)]), rounds):
            yield _with_bandwidth(result, 2 * memory.nbytes)

    options = {"dtype": dtype, "layout": layout, "rivals": rivals, "device": device}
    options |= {"rounds": rounds, "seed": seed}
    return calling_again(run_jobs(None, [Job(case, run)]), time_workload, [workload, fn], options)


def operands_for(
    workload: str, layout: str, dtype: torch.dtype, device: str, seed: int
) -> tuple[Tensor, Operands]:
    """A workload's memory, and the operands that rotate it in place."""
    batch, seq, heads, dim = shape = WORKLOADS[workload]
    random = torch.Generator().manual_seed(seed)
    memory = torch.randn(batch, seq, heads, 2 * dim, generator=random).to(device, dtype)
    x1, x2 = halves(memory, 2 * dim, layout == "interleaved")
    if layout == "contiguous":
        x1, x2 = memory.view(2, *shape)
    # True rotations keep the norm, so calls can follow each other with no copy between them.
    cos, sin = (t[:, None].to(device) for t in cos_sin(range(seq), 2 * dim, dtype=dtype))
    return memory, Operands(x1, x2, cos, sin, x1, x2)


def _replaying(kernels: dict[str, Kernel], calls: list[tuple[Operands, bool]]) -> dict[str, Any]:
    """For each kernel, a contestant that makes these calls of it."""

    def replay(fn: Kernel) -> Tensor:
        for operands, conj in calls:
            fn(*operands, conj)
        return operands.out1

    return {name: functools.partial(replay, fn) for name, fn in kernels.items()}


def _race(case: Case, contestants: Any, rounds: int, setup: Any = None) -> Iterator[Result]:
    """The contestants that call the user's kernel are labelled with what ran it, as `case` is."""
    about: dict[str, Any] = {"check": case.check, "case": case.values, "backend": case.backend}
    for result in race(contestants, rounds=rounds, setup=setup, **about):
        is_theirs = result.case["contestant"] in ("benchmark", "kernel")
        yield replace(result, evidence=case.evidence) if is_theirs else result


def _with_bandwidth(result: Result, moved: int) -> Result:
    """Counts one read and one write of x, which is the least that any contestant must move."""
    if not (time := result.metrics.get("time")) or not time.interval:
        return result
    high, low = (moved / 1e9 / seconds for seconds in time.interval)
    bandwidth = Metric(moved / 1e9 / time.value, "GB/s", "higher", (low, high))
    return replace(result, metrics=result.metrics | {"bandwidth": bandwidth})


@functools.cache
def _compiled() -> Kernel:
    def in_place(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor) -> None:
        eager(x1, x2, cos, sin, x1, x2, False)

    compiled = torch.compile(in_place, dynamic=False, fullgraph=True)
    return lambda *operands: compiled(*operands[:4])


RIVALS: dict[str, Callable[[], Kernel]] = {"eager": lambda: eager, "torch.compile": _compiled}


def run_benchmark(
    path: str | os.PathLike[str],
    kernel: Any = apply_rotary,
    *,
    name: str | None = None,
    device: str = "auto",
    rounds: int = 30,
) -> Results:
    """Run each `benchmark_X` of each `Benchmark` class in the file, with `kernel` as `self.kernel`.

    The case key `step` says what a Result is: a verification (`verify`, `fp64`) or a timing
    (`method`, `kernel`). A workload that is wrong is not timed.

    Args:
        path: A Python file with subclasses of `kernels.benchmark.Benchmark`.
        kernel: A function with the signature of `apply_rotary`, or a module that has one.
        name: The check is called `rotary/<name>`. The default is the file's name.
        device: What `self.device` is: "auto", "cuda", "mps" or "cpu".
        rounds: How many samples `race` takes of each contestant.
    """
    fn, path = find_kernel(kernel), Path(path).expanduser()
    device = read_device(device)
    rounds = validate.whole_number("rounds", rounds, MIN_ROUNDS)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a benchmark's Python file.")
    whole = Case(f"rotary/{name or path.stem}", {}, f"torch:{device}")
    if why := packages.missing(["kernels"], "models"):
        return Results([whole.skipped(why)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # of a bar that is never shown
        from kernels.benchmark import Benchmark

    with _imported(path) as module:
        jobs = []
        for kind, workload in _workloads(module, Benchmark):
            case = whole.having(benchmark=kind.__name__, workload=workload)
            run = functools.partial(_run, kind, kernel, case, device, rounds)
            jobs.append(Job(case, run))
        if not jobs:
            expected = "subclass of kernels.benchmark.Benchmark with a benchmark_ method"
            raise InputError(f"{path} defines no {expected}.")
        results = run_jobs(whole.check, jobs)
    return calling_again(results, run_benchmark, [path, fn], {"device": device, "rounds": rounds})


@contextlib.contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    """The file as a module that can import its neighbours. Nothing is written beside it."""
    module, folder = ModuleType("benchmark_module"), str(path.resolve().parent)
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.append(folder)
    try:
        try:
            code = compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True)
            exec(code, vars(module))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {f.lineno}" for f in frames if f.filename == module.__file__]
            where = f"{path}{lines[-1] if lines else ''}"
            raise InputError(f"{where} cannot be loaded: {one_line(error)}") from error
        yield module
    finally:
        sys.modules.pop(module.__name__, None)
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def _workloads(module: ModuleType, base: type) -> Iterator[tuple[Any, str]]:
    for kind in dict.fromkeys(value for value in vars(module).values() if isinstance(value, type)):
        if issubclass(kind, base) and kind.__module__ == module.__name__:
            for method in dir(kind):
                if method.startswith(_PREFIX) and callable(getattr(kind, method)):
                    yield kind, method.removeprefix(_PREFIX)


@dataclass
class _Recorder:
    """Stands in as `self.kernel`, and keeps what `apply_rotary` was given and what it made."""

    original: Any
    fn: Kernel
    calls: list[tuple[Operands, bool]] = field(default_factory=list)
    copies: list[tuple[Operands, tuple[Tensor, Tensor], bool]] = field(default_factory=list)
    recording: bool = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def apply_rotary(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:  # the kernel may have other names for them
            args = _SIGNATURE.bind(*args, **kwargs).args
        if not self.recording:
            return self.fn(*args)
        *tensors, conj = args
        live = Operands(*tensors)
        before = Operands(*(tensor.detach().clone() for tensor in live))
        returned = self.fn(*live, conj)
        after = live.out1.detach().clone(), live.out2.detach().clone()
        self.calls.append((live, conj))
        self.copies.append((before, after, conj))
        return returned

    def reset(self) -> None:
        """Put back the inputs that were overwritten in place: repeated, the call may overflow."""
        for (live, _), (before, _, _) in zip(self.calls[::-1], self.copies[::-1], strict=True):
            for out, original in zip(live[4:], before[4:], strict=True):
                if any(out.data_ptr() == x.data_ptr() for x in live[:2]):
                    out.detach().copy_(original)


def _run(kind: Any, kernel: Any, case: Case, device: str, rounds: int) -> Iterator[Result]:
    if kind.seed is not None:  # run_jobs puts the generators back
        torch.manual_seed(kind.seed)
        random.seed(kind.seed)
    instance, workload = kind(), case.values["workload"]
    recorder = _Recorder(kernel, find_kernel(kernel))
    instance.kernel, instance.device = recorder, device
    getattr(instance, f"setup_{workload}", instance.setup)()
    method = getattr(instance, _PREFIX + workload)
    verify = getattr(instance, f"verify_{workload}", None)
    launches = host.simulation.launches
    recorder.recording = True
    method()
    recorder.recording = False
    seen = runtimes.evidence_of([instance.out, *(after for _, after, _ in recorder.copies)])
    case = case.ran_on(runtimes.settle(seen, launches))

    results = []
    if verify:
        reference = verify()  # first, since it may be what sets self.out
        results.append(_verified(case.having(step="verify"), instance.out, reference))
    if judged := [judge_whole(case.having(step="fp64"), *copy) for copy in recorder.copies]:
        results.append(next((result for result in judged if result.verdict != "pass"), judged[0]))
    yield from results
    if any(result.verdict != "pass" for result in results):
        return

    methods = ({"verify": verify} if verify else {}) | {"benchmark": method}
    yield from _race(case.having(step="method"), methods, rounds, recorder.reset)
    if recorder.calls:
        alone = _replaying({"eager": eager, "kernel": recorder.fn}, recorder.calls)
        yield from _race(case.having(step="kernel"), alone, rounds, recorder.reset)


def _verified(case: Case, out: Any, reference: Any) -> Result:
    """The tolerance follows the largest value, since a small sum may come from large terms."""
    atol = None
    if isinstance(out, Tensor) and isinstance(reference, Tensor) and out.is_floating_point():
        eps = max(torch.finfo(t.dtype).eps for t in (out, reference) if t.is_floating_point())
        peak = float(reference.detach().nan_to_num(0, 0, 0).abs().max()) if reference.numel() else 0
        atol = 2 * judging.ROUNDINGS * eps * peak
    return judge(case, compare(out, reference, atol=atol))
