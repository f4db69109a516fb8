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
from time import perf_counter
from typing import Any

from explore import quiet
from explore.measure import runtimes
from explore.measure.progress import progress
from explore.measure.reproducers import scripts
from explore.measure.sweeps import failed
from explore.results import Metric, Result, Results

CONFIDENCE = 0.99
MIN_EFFECT = 0.03  # a smaller difference is as likely to come from where memory happens to lie
MIN_ROUNDS = 8  # the fewest whose extremes bound a median at that confidence
_WARM_UP_CALLS = 3
_SHORTEST_SAMPLE = 1e-3  # seconds; faster functions are repeated to fill it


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
    `setup` runs before every call and is not timed. A contestant should return its output: lazy
    XLA computes only what is kept, and the evidence label is read from it.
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
        _Lane(fn, Result(check, {**(case or {}), "contestant": name}, backend, "none", "measured"))
        for name, fn in contestants.items()
    ]
    order = random.Random(0)
    with progress(check, rounds) as step:
        # Before others are paused: compiling may need a lock that one of them holds.
        for lane in lanes:
            lane.warm_up(setup)
        flush = runtimes.cache_flusher()
        with quiet.machine_to_myself():
            for _ in range(rounds):
                for lane in order.sample(lanes, len(lanes)):
                    lane.sample(setup, flush)
                step()
    return Results(_summary(lane, lanes[0], setup) for lane in lanes)


@dataclass
class _Lane:
    """One contestant and its samples. Once it has raised, `result` says so and it sits out."""

    fn: Callable[[], Any]
    result: Result
    seconds: list[float] = field(default_factory=list)
    barriers: list[Callable[[Any], object]] = field(default_factory=list)
    repeats: int = 1
    calls: int = 0  # begun, or about to be

    def warm_up(self, setup: Callable[[], Any] | None) -> None:
        for _ in range(_WARM_UP_CALLS):
            if setup:
                setup()
            self.calls += 1
            try:
                start = perf_counter()
                output = self.fn()
                took = perf_counter() - start
                self.barriers = runtimes.barriers(output)
                self._finish(output)
            except Exception as error:
                self.result = failed(self.result, error)
                return
        self.result = replace(self.result, evidence=runtimes.settle(runtimes.evidence_of(output)))
        if not setup and not self.barriers:
            self.repeats = math.ceil(_SHORTEST_SAMPLE / max(took, 1e-7))

    def sample(self, setup: Callable[[], Any] | None, flush: Callable[[], object] | None) -> None:
        if self.result.verdict == "error":
            return
        for prepare in filter(None, (setup, flush)):
            prepare()
        self.calls += self.repeats
        try:
            self._finish(None)
            with _no_collection():
                start = perf_counter()
                for _ in range(self.repeats):
                    output = self.fn()
                self._finish(output)
                self.seconds.append((perf_counter() - start) / self.repeats)
        except Exception as error:
            self.result = failed(self.result, error)

    def _finish(self, output: Any) -> None:
        for barrier in self.barriers:
            barrier(output)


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


def _summary(lane: _Lane, baseline: _Lane, setup: Callable[[], Any] | None) -> Result:
    if lane.result.verdict == "error":
        return scripts.of_contestant(lane.result, lane.fn, setup, lane.calls)
    lower, median, upper = statistics.quantiles(lane.seconds, n=4, method="inclusive")
    metrics = {
        "time": Metric(median, "s", "lower", median_interval(lane.seconds)),
        "spread": Metric(upper - lower, "s", "lower"),
    }
    first = baseline.result.case["contestant"]
    if baseline.result.verdict == "error":
        return replace(lane.result, metrics=metrics, detail=f"no ratio, because {first} failed")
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
    return replace(lane.result, metrics=metrics, detail=detail)
