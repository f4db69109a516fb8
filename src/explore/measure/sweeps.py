"""`grid` and `sweep`: one function over many cases, each ending as a Result."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from explore import host
from explore.measure import runtimes
from explore.measure.comparison import Comparison, judge
from explore.measure.jobs import results_of, seeded
from explore.measure.reproducers.scripts import Ending, SweepScripts
from explore.results import Case, Result, Results
from explore.results.cases import case_key, case_text
from explore.results.result import MAX_CASES, plain_case
from explore.running import interrupts
from explore.running.calls import run_calls
from explore.running.outcomes import Outcome
from explore.running.processes import Isolation

_WORTH_PRELOADING = ("torch",)


def grid(**axes: Any) -> list[dict[str, Any]]:
    """Every combination of the axes, as the cases for `sweep`. The last axis varies fastest.

    Args:
        **axes: Each parameter's name, and its values. A string or any other lone value is an axis
            with one value, but a tuple is several: write one shape as `shape=[(2, 8)]`.
    """
    columns = [
        list(itertools.islice(axis, MAX_CASES + 1))
        if isinstance(axis, Iterable) and not isinstance(axis, str | bytes)
        else [axis]
        for axis in axes.values()
    ]
    _within_limit(math.prod(map(len, columns)))
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*columns)]


def sweep(
    fn: Callable[..., Any],
    cases: Iterable[Mapping[str, Any]],
    *,
    check: str | None = None,
    isolate: bool = False,
    timeout: float | None = None,
    jobs: int | None = None,
    backend: str = "python",
) -> Results:
    """Call `fn(**case)` for each case, and return the Results in the order of the cases.

    The global generators are seeded anew for each case. Each finding gets the artifact
    `reproducer`, a script that shows it again, unless `fn` supplied one. An interrupt returns
    what has finished, with the other cases `skipped`.

    Args:
        fn: Returns a comparison (`pass` or `wrong`; `measured` if it compared only NaN or None),
            a dict of numbers (`measured`), a Result or Results. An exception ends that case as
            an `error`.
        cases: A dict of keyword arguments for each case, such as `grid` makes. At most 100,000.
        check: The results' name, as "topic/name". By default it is "sweep/" and the name of `fn`.
        isolate: Give each case a process of its own, so that it may also end as `crash`.
        timeout: Seconds after which a case ends as `timeout`. Giving it isolates the cases.
        jobs: How many isolated cases run at once; by default, one for each core. Above 1, it
            isolates the cases.
        backend: A label for what did the work, such as "torch:cuda".
    """
    if isinstance(cases, Mapping):
        raise TypeError("cases is a list of dicts. To combine axes, pass grid(**axes).")
    points = list(itertools.islice(cases, MAX_CASES + 1))
    _within_limit(len(points))
    name = check or f"sweep/{function_name(fn)}"
    named = [Case(name, plain_case(point), backend) for point in points]
    seen = set()
    for case in named:
        if (key := case_key(case.values)) in seen:
            raise ValueError(f"The case ({case_text(case.values)}) is listed twice.")
        seen.add(key)
    isolation = None
    if isolate or timeout is not None or jobs not in (None, 1):
        preload = [module for module in _WORTH_PRELOADING if module in sys.modules]
        isolation = Isolation(host.cores() if jobs is None else jobs, timeout, preload)
    work = [
        (case, functools.partial(_evaluate, fn, point, case, check))
        for point, case in zip(points, named, strict=True)
    ]
    scripts, ended = SweepScripts(fn, timeout), dict[int, list[Result]]()

    def finish(index: int, outcome: Outcome) -> None:
        """At once, since a later case may change what the reproducer has to hold."""
        ending: Ending
        given, ending = outcome.value or (None, "raised")
        ended[index] = [
            scripts.attach(result, points[index], seeds.get(index, {}), ending)
            for result in results_of(named[index], given, outcome)
        ]

    with interrupts.scope(), seeded(work, isolation) as (calls, seeds):
        outcomes = run_calls(name, calls, isolation, until=finish)
        return Results(
            result
            for index, case in enumerate(named)
            for result in ended.get(index) or [case.unfinished(outcomes[index])]
        )


def function_name(fn: Any) -> str:
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def _within_limit(cases: int) -> None:
    if cases > MAX_CASES:
        raise ValueError(f"A sweep takes at most {MAX_CASES:,} cases. Use fewer values an axis.")


def _evaluate(
    fn: Callable[..., Any], point: Mapping[str, Any], case: Case, check: str | None
) -> tuple[Result | list[Result] | None, Ending]:
    """The case's results, and what a script has to do to see them again."""
    ending: Ending = "raised"
    launches = host.simulation.launches
    try:
        returned = fn(**point)
        ending = "gave nothing usable"
        if isinstance(returned, Comparison):
            ran = case.ran_on(runtimes.settle(returned.evidence, launches))
            listed = {"first mismatches": "\n".join(map(str, returned.first))}
            return judge(ran, returned, artifacts=listed), "compared"
        if isinstance(returned, Mapping):
            ran = case.ran_on(runtimes.settle(runtimes.evidence_of(returned), launches))
            return ran.result("measured", metrics=returned), "gave one"
        if isinstance(returned, Result):
            return _within(case, returned, check), "gave one"
        if isinstance(returned, Results | list) and returned and isinstance(returned[0], Result):
            return [_within(case, result, check) for result in returned], "gave several"
        raise TypeError(
            f"the function returned {type(returned).__name__}; it must return "
            "compare(actual, expected), a dict of numbers, or a Result"
        )
    except Exception as error:
        return case.failed(error), ending
    except SystemExit as error:  # called plainly, it might end a script as if all were well
        return case.failed(error), "gave nothing usable"


def _within(case: Case, result: Result, check: str | None) -> Result:
    return replace(result, check=check or result.check, case={**case.values, **result.case})
