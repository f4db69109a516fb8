"""Running a benchmark file that was written for Hugging Face's `kernels`, with a fair timing."""

import contextlib
import functools
import inspect
import os
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from explore import host, packages, validate
from explore.errors import InputError, one_line
from explore.measure import runtimes
from explore.measure.comparison import compare, judge
from explore.measure.jobs import Job, run_jobs
from explore.measure.timing import MIN_ROUNDS, race
from explore.results import Case, Result, Results
from explore.topics.rotary import reproducers
from explore.topics.rotary.arguments import (
    Kernel,
    find_kernel,
    read_device,
)
from explore.topics.rotary.kernel.apply import apply_rotary, eager
from explore.topics.rotary.kernel.operands import Operands
from explore.topics.rotary.kernel_faults import ROUNDINGS, judge_whole

_PREFIX = "benchmark_"
_SIGNATURE = inspect.signature(apply_rotary)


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

    def run(kind: Any, workload: str, case: Case) -> Iterator[Result]:
        with _seeded(kind.seed, device):
            yield from _run(kind(), workload, _Recorder(kernel, fn), case, device, rounds)

    with _imported(path) as module:
        jobs = []
        for kind, workload in _workloads(module, Benchmark, path):
            case = whole.having(benchmark=kind.__name__, workload=workload)
            jobs.append(Job(case, functools.partial(run, kind, workload, case)))
        results = run_jobs(whole.check, jobs)
    return reproducers.of_benchmark(results, path, fn, {"device": device, "rounds": rounds})


@contextlib.contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    """The file as a module that can import its neighbours. Nothing is written beside it."""
    module, folder = ModuleType("benchmark_module"), str(path.resolve().parent)
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.append(folder)
    try:
        try:
            exec(
                compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module)
            )
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {f.lineno}" for f in frames if f.filename == module.__file__]
            raise InputError(
                f"{path}{''.join(lines[-1:])} cannot be loaded: {one_line(error)}"
            ) from error
        yield module
    finally:
        sys.modules.pop(module.__name__, None)
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def _workloads(module: ModuleType, base: type, path: Path) -> list[tuple[Any, str]]:
    classes = dict.fromkeys(value for value in vars(module).values() if isinstance(value, type))
    workloads = [
        (kind, method.removeprefix(_PREFIX))
        for kind in classes
        if issubclass(kind, base) and kind.__module__ == module.__name__
        for method in dir(kind)
        if method.startswith(_PREFIX) and callable(getattr(kind, method))
    ]
    if not workloads:
        raise InputError(
            f"{path} defines no subclass of kernels.benchmark.Benchmark with a benchmark_ method."
        )
    return workloads


@contextlib.contextmanager
def _seeded(seed: int | None, device: str) -> Iterator[None]:
    state = random.getstate()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count() if device == "cuda" else 0)):
        if seed is not None:
            torch.manual_seed(seed)
            random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


@dataclass
class _Call:
    live: Operands
    before: Operands
    after: tuple[Tensor, Tensor]
    conj: bool


@dataclass
class _Recorder:
    """Stands in as `self.kernel`, and keeps what `apply_rotary` was given and what it made."""

    original: Any
    fn: Kernel
    calls: list[_Call] = field(default_factory=list)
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
        self.calls.append(_Call(live, before, after, conj))
        return returned

    def reset(self) -> None:
        """Put back the inputs that were overwritten in place: repeated, the call may overflow."""
        for call in reversed(self.calls):
            for live, before in zip(call.live[4:], call.before[4:], strict=True):
                if any(live.data_ptr() == x.data_ptr() for x in call.live[:2]):
                    live.detach().copy_(before)

    def replay(self, fn: Kernel) -> Tensor:
        for call in self.calls:
            fn(*call.live, call.conj)
        return call.live.out1


def _run(
    instance: Any, workload: str, recorder: _Recorder, case: Case, device: str, rounds: int
) -> Iterator[Result]:
    instance.kernel, instance.device = recorder, device
    getattr(instance, f"setup_{workload}", instance.setup)()
    method, verify = (
        getattr(instance, _PREFIX + workload),
        getattr(instance, f"verify_{workload}", None),
    )
    launches = host.simulation.launches
    recorder.recording = True
    method()
    recorder.recording, calls = False, recorder.calls
    seen = runtimes.evidence_of([instance.out, *(call.after for call in calls)])
    case = case.ran_on(runtimes.settle(seen, launches))

    results = []
    if verify:
        reference = verify()  # first, since it may be what sets self.out
        results.append(_verified(case.having(step="verify"), instance.out, reference))
    if calls:
        judged = [judge_whole(case.having(step="fp64"), c.before, c.after, c.conj) for c in calls]
        results.append(next((result for result in judged if result.verdict != "pass"), judged[0]))
    yield from results
    if any(result.verdict != "pass" for result in results):
        return

    races = {"method": ({"verify": verify} if verify else {}) | {"benchmark": method}}
    if calls:
        races["kernel"] = {
            "eager": lambda: recorder.replay(eager),
            "kernel": lambda: recorder.replay(recorder.fn),
        }
    for name, contestants in races.items():
        timed = race(
            contestants,
            check=case.check,
            case=case.having(step=name).values,
            setup=recorder.reset,
            rounds=rounds,
            backend=case.backend,
        )
        ours = ("benchmark", "kernel")
        yield from [
            replace(r, evidence=case.evidence) if r.case["contestant"] in ours else r for r in timed
        ]


def _verified(case: Case, out: Any, reference: Any) -> Result:
    """The tolerance follows the largest value, since a small sum may come from large terms."""
    atol = None
    if isinstance(out, Tensor) and isinstance(reference, Tensor) and out.is_floating_point():
        eps = max(torch.finfo(t.dtype).eps for t in (out, reference) if t.is_floating_point())
        peak = float(reference.detach().nan_to_num(0, 0, 0).abs().max()) if reference.numel() else 0
        atol = 2 * ROUNDINGS * eps * peak
    return judge(case, compare(out, reference, atol=atol))
