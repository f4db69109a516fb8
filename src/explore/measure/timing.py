"""`race`: time several ways of doing one thing, side by side."""

import contextlib
import gc
import inspect
import math
import os
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from time import perf_counter
from typing import Any

from explore import host, quiet
from explore.errors import one_line
from explore.measure import cuda_timer, runtimes
from explore.measure.comparison import Comparison, compare
from explore.measure.nesting import is_array, leaves
from explore.measure.reproducers import scripts
from explore.results import Case, Metric, Result, Results
from explore.results.result import plain_case
from explore.running import interrupts
from explore.running.outcomes import NOT_FINISHED
from explore.running.progress import progress
from explore.words import clauses

CONFIDENCE = 0.99
MIN_EFFECT = 0.03  # a smaller difference is as likely to come from where memory happens to lie
MIN_ROUNDS = 8  # the fewest whose extremes bound a median at that confidence
SAME_WORK = 0.05  # outputs this close in relative L2 do one job, if at another precision
_MOST_PARTS = 10_000  # of an output; more would take minutes to compare one by one
_WARM_UP_CALLS = 3
_SHORTEST_SAMPLE = 1e-3  # seconds; faster functions are repeated to fill it


@interrupts.scope()
def race(
    contestants: Mapping[str, Callable[[], Any]],
    *,
    check: str | None = None,
    case: Mapping[str, Any] | None = None,
    setup: Callable[[], Any] | None = None,
    rounds: int = 30,
    backend: str = "python",
) -> Results:
    """Time each contestant once a round, in shuffled order. One `measured` Result for each.

    The metrics are `time` (the median of one call), `spread` (the interquartile range) and
    `ratio` (its time over the first contestant's, so lower is faster), with 99% intervals.
    `outputs_differ` is 1 if its output is over 5% from the first contestant's. The detail then says
    so, and the report does not judge its speed.
    On an NVIDIA GPU, `time` is the GPU's own, from a cold cache, and `launch` is the host's.
    After an interrupt the figures are those of the finished rounds, if there were eight.

    Args:
        contestants: Names, and functions of no arguments. Each should return its output: lazy XLA
            computes only what is kept, and the output shows where the work ran.
        check: The results' name. By default it is made of the contestants' names.
        case: Further keys for every result's case, such as the size of the problem.
        setup: Runs before every call, and is not timed. Use it to restore what is changed in place.
        rounds: How many samples to take of each contestant; 8 at least.
        backend: A label for what did the work, such as "torch:cuda".
    """
    if not isinstance(contestants, Mapping) or not contestants:
        raise TypeError('race takes a dict of names to functions, such as {"eager": f, "ours": g}')
    for name, fn in contestants.items():
        if not callable(fn):
            raise TypeError(f"{name!r} is {type(fn).__name__}. Pass the function, not its result.")
        if inspect.iscoroutinefunction(fn):
            raise TypeError(
                f"{name!r} is async, so a call would do nothing. Wrap it in asyncio.run."
            )
    if quiet.CROWDED_VARIABLE in os.environ:
        raise ValueError("This race would be timed beside other cases. Give its sweep jobs=1.")
    if rounds < MIN_ROUNDS:
        raise ValueError(f"rounds must be {MIN_ROUNDS} or more to give an interval, not {rounds}")
    if "contestant" in (case or {}):
        raise ValueError("race adds 'contestant' to the case itself; use another name.")
    check = check or "race/" + "-vs-".join(map(str, contestants))
    lanes = [
        _Lane(fn, Case(check, plain_case({**(case or {}), "contestant": name}), backend))
        for name, fn in contestants.items()
    ]
    _settle_the_allocator()
    order, done, warnings = random.Random(0), 0, []
    with progress(check, rounds) as step, cuda_timer.Timers() as timers, interrupts.breakable():
        if interrupts.requested():
            raise KeyboardInterrupt
        # Before the others are held: compiling may need a lock that one of them has.
        for lane in lanes:
            lane.warm_up(setup, timers, keeps_output=len(lanes) > 1)
            if lane is not lanes[0] and not (lane.error or lanes[0].error):
                lane.agreement, lane.output = _agreement(lane.output, lanes[0].output), None
        lanes[0].output = None
        with quiet.machine_to_myself() as warnings:
            while done < rounds and not interrupts.requested():
                for lane in order.sample(lanes, len(lanes)):
                    lane.sample(setup)
                done += not interrupts.requested()
                step()
    if done < rounds:
        warnings = [*warnings, f"interrupted after {done} of {rounds} rounds"]
    for lane in lanes:
        del lane.seconds[done:], lane.on_gpu[done:]
    return Results(_summary(lane, lanes[0], setup, warnings) for lane in lanes)


def _settle_the_allocator() -> None:
    """Once glibc has freed a block this large, it keeps freed memory for the next allocation.

    Until then, the layout of the heap decides whether each call pays for fresh pages, and a ratio
    can differ twofold from one process to the next.
    """
    bytes(31 << 20)


@dataclass
class _Lane:
    """One contestant and its samples. Once it has raised, it sits out."""

    fn: Callable[[], Any]
    case: Case
    error: Exception | None = None
    seconds: list[float] = field(default_factory=list)
    barriers: list[Callable[[Any], object]] = field(default_factory=list)
    repeats: int = 1
    calls: int = 0  # begun, or about to be
    timer: cuda_timer.Timer | None = None  # if its work is on an NVIDIA GPU
    streams: cuda_timer.Streams | None = None
    on_gpu: list[cuda_timer.Sample] = field(default_factory=list)
    note: str = ""
    host_seconds: float = 0.0  # what the last warm-up call took to return
    output: Any = None  # a copy of what that call returned, until it has been compared
    agreement: Comparison | None = None  # with the first contestant's output

    def warm_up(
        self, setup: Callable[[], Any] | None, timers: cuda_timer.Timers, keeps_output: bool
    ) -> None:
        launches = host.simulation.launches
        for _ in range(_WARM_UP_CALLS):
            if setup:
                setup()
            self.calls += 1
            try:
                start = perf_counter()
                output = self.fn()
                self.host_seconds = perf_counter() - start
                self.barriers = runtimes.barriers(output)
                self._finish(output)
            except Exception as error:
                self._fail(error)
                return
        self.case = self.case.ran_on(runtimes.settle(runtimes.evidence_of(output), launches))
        try:
            self.output = _copied(output) if keeps_output else None
            self._look_for_kernels(output, setup, timers)
        except Exception as error:
            self._fail(error)
        if not setup and not self.barriers and not self.timer:
            self.repeats = math.ceil(_SHORTEST_SAMPLE / max(self.host_seconds, 1e-7))

    def _look_for_kernels(
        self, output: Any, setup: Callable[[], Any] | None, timers: cuda_timer.Timers
    ) -> None:
        """Take the GPU's clock if it shows this function's work, which may return no array."""
        gpus = runtimes.gpus_of(output)
        gpu = next(iter(gpus)) if gpus else timers.current_gpu()
        if len(gpus) > 1 or gpu is None or not (timer := timers.on(gpu)):
            return

        def trial(streams: cuda_timer.Streams) -> cuda_timer.Sample:
            if setup:
                setup()
            self.calls += 1
            return timer.time(self.fn, self.host_seconds, streams)

        if streams := timer.find_work(trial, runtimes.stream_of(output, gpu)):
            self.timer, self.streams = timer, streams
            self.case = self.case.ran_on("accelerator")
        else:  # it runs on the CPU, or it waits for the GPU itself, or it is too slow to queue
            self.barriers.append(lambda _: timer.synchronize())
            self.note = "timed by the wall clock, with the host's part" if gpus else ""

    def sample(self, setup: Callable[[], Any] | None) -> None:
        if self.error:
            return
        if setup:
            setup()
        self.calls += self.repeats
        try:
            self._finish(None)
            with _no_collection():
                self.seconds.append(self._on(self.timer) if self.timer else self._on_the_host())
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if interrupts.requested():  # some libraries turn an interrupt into an error
            raise KeyboardInterrupt
        self.error = error

    def _on(self, timer: cuda_timer.Timer) -> float:
        self.on_gpu.append(timer.time(self.fn, self.host_seconds, self.streams))
        return self.on_gpu[-1].device_seconds

    def _on_the_host(self) -> float:
        start = perf_counter()
        for _ in range(self.repeats):
            output = self.fn()
        self._finish(output)
        return (perf_counter() - start) / self.repeats

    def _finish(self, output: Any) -> None:
        for barrier in self.barriers:
            barrier(output)


def _copied(output: Any) -> Any:
    """Contestants may share a buffer, which the next one overwrites."""
    if isinstance(output, Mapping):
        return {name: _copied(part) for name, part in output.items()}
    if isinstance(output, tuple | list):
        return tuple(map(_copied, output))
    if is_array(output) and hasattr(output, "clone"):
        return output.clone()
    return output.copy() if is_array(output) and hasattr(output, "copy") else output


def _agreement(output: Any, first: Any) -> Comparison:
    with contextlib.suppress(Exception):  # arrays inside a container have no truth value
        if not is_array(output) and (output == first) is True:
            return Comparison()
    if any(True for _ in islice(leaves(first), _MOST_PARTS, None)):
        return Comparison(problems=("they are unequal, with too many parts to say by how much",))
    try:
        return compare(output, first)
    except Exception as error:
        return Comparison(problems=(f"they cannot be compared ({one_line(error)})",))


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Order statistics that hold the true median at `CONFIDENCE`, whatever the distribution."""
    ordered, n = sorted(samples), len(samples)
    trimmed, tail = 0, 1
    while (tail := tail + math.comb(n, trimmed + 1)) / 2**n <= (1 - CONFIDENCE) / 2:
        trimmed += 1
    return ordered[trimmed], ordered[-1 - trimmed]


def _summary(
    lane: _Lane, baseline: _Lane, setup: Callable[[], Any] | None, warnings: Sequence[str]
) -> Result:
    if lane.error:
        return scripts.of_contestant(lane.case.failed(lane.error), lane.fn, setup, lane.calls)
    if len(lane.seconds) < MIN_ROUNDS:
        return lane.case.skipped(NOT_FINISHED)
    lower, median, upper = statistics.quantiles(lane.seconds, n=4, method="inclusive")
    metrics = {
        "time": Metric(median, "s", "lower", median_interval(lane.seconds)),
        "spread": Metric(upper - lower, "s", "lower"),
    }
    if launches := [sample.launch_seconds for sample in lane.on_gpu]:
        launch = statistics.median(launches)
        metrics["launch"] = Metric(launch, "s", "lower", median_interval(launches))
    first = baseline.case.values["contestant"]
    if baseline.error:
        detail = clauses(f"no ratio, because {first} failed", *warnings)
        return lane.case.result("measured", detail, metrics)
    # Pairing by round cancels whatever slowed the whole machine during that round.
    ratios = [a / b for a, b in zip(lane.seconds, baseline.seconds, strict=True)]
    ratio, (low, high) = statistics.median(ratios), median_interval(ratios)
    metrics["ratio"] = Metric(ratio, "x", "lower", (low, high))
    if lane is baseline:
        detail = "the baseline"
    elif low > 1 + MIN_EFFECT:
        detail = f"{ratio:.2f}x slower than {first}"
    elif high < 1 / (1 + MIN_EFFECT):
        detail = f"{1 / ratio:.2f}x faster than {first}"
    else:
        detail = f"inconclusive: {low:.2f} to {high:.2f} times the time of {first}"
    if (agreement := lane.agreement) is not None:
        differ = bool(agreement.problems) or not (agreement.ok or agreement.rel_l2 <= SAME_WORK)
        metrics["outputs_differ"] = Metric(int(differ), better="lower")
        if differ:
            detail += f", but their outputs differ: {agreement!r}"
        elif not agreement.ok:
            detail += f", with outputs {agreement.rel_l2:.2g} apart in relative L2"
    detail = clauses(detail, _what_was_timed(lane, metrics), *warnings)
    return lane.case.result("measured", detail, metrics)


def _what_was_timed(lane: _Lane, metrics: Mapping[str, Metric]) -> str:
    """A warning where a GPU's time alone would mislead."""
    if not lane.on_gpu:
        return lane.note
    if 2 * sum(sample.waited for sample in lane.on_gpu) > len(lane.on_gpu):
        return "the GPU waited for the host, so its time includes the host's"
    if metrics["launch"].value > metrics["time"].value:
        launch = replace(metrics["launch"], interval=None)
        return f"launching it takes the host {launch}, longer than it runs"
    return ""
