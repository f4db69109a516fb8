"""`grid` and `sweep`: one function over many cases, each ending as a Result."""

import contextlib
import functools
import itertools
import math
import os
import random
import sys
import traceback
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from explore import host, quiet
from explore.errors import one_line
from explore.measure import runtimes
from explore.measure.comparison import Comparison, error_metrics
from explore.measure.progress import progress
from explore.results import Result, Results
from explore.results.model import MAX_CASES, case_key, case_text, plain_case
from explore.seeding import seed_libraries

_WORTH_PRELOADING = ("torch",)


@dataclass(frozen=True)
class Job:
    """A case to run. `blank` names it, and is the mould for its result if `run` gives none."""

    blank: Result
    run: Callable[[], list[Result]]


def grid(**axes: Any) -> list[dict[str, Any]]:
    """Every combination of the axes, the last varying fastest. A lone value is an axis of one."""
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

    `fn` returns a comparison (`pass` or `wrong`), a dict of numbers (`measured`), a Result or
    Results. An exception is that case's `error`. With `isolate`, each case has a process of its
    own, `jobs` at a time (default: one a core), and may also end as `crash` or, after `timeout`
    seconds, as `timeout`. Giving `timeout`, or `jobs` above 1, isolates too.

    An interrupt returns what has finished, with the other cases `skipped`.
    """
    if isinstance(cases, Mapping):
        raise TypeError("cases is a list of dicts. To combine axes, pass grid(**axes).")
    points = list(itertools.islice(cases, MAX_CASES + 1))
    _within_limit(len(points))
    name = check or f"sweep/{function_name(fn)}"
    blanks = [Result(name, plain_case(point), backend, "none", "skipped") for point in points]
    seen = set()
    for blank in blanks:
        if (key := case_key(blank.case)) in seen:
            raise ValueError(f"The case ({case_text(blank.case)}) is listed twice.")
        seen.add(key)
    work = [
        Job(blank, functools.partial(_evaluate, fn, point, blank, check))
        for point, blank in zip(points, blanks, strict=True)
    ]
    if isolate or timeout is not None or jobs not in (None, 1):
        preload = [module for module in _WORTH_PRELOADING if module in sys.modules]
        return run_apart(name, work, timeout=timeout, jobs=jobs, preload=preload)
    return _collect(name, work, _run_here(work))


def function_name(fn: Any) -> str:
    fn = fn.func if isinstance(fn, functools.partial) else fn
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def run_apart(
    label: str,
    work: Sequence[Job],
    *,
    timeout: float | None,
    jobs: int | None,
    preload: Sequence[str],
    variables: Mapping[str, str] | None = None,
) -> Results:
    """Run each job in a process of its own, seeded by its case."""
    from explore.measure.isolation import run_isolated

    if timeout is not None and not 0 < timeout < 1e6:
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be 1 or more, not {jobs!r}")
    workers = max(1, min(jobs or host.cores(), len(work)))
    threads = max(1, host.cores() // workers)
    dtype = sys.modules["torch"].get_default_dtype() if "torch" in sys.modules else None

    def outcomes() -> Generator[tuple[int, list[Result]], None, None]:
        calls = [functools.partial(_run_seeded, job, threads, dtype, workers > 1) for job in work]
        replies = run_isolated(
            calls, jobs=workers, timeout=timeout, preload=preload, variables=variables
        )
        with contextlib.closing(replies):
            for index, reply, results in replies:
                if reply.ending != "returned":
                    log = {"log": reply.log} if reply.log else {}
                    blank = work[index].blank
                    results = [
                        replace(blank, verdict=reply.ending, detail=reply.detail, artifacts=log)
                    ]
                yield index, results

    return _collect(label, work, outcomes())


def failed(blank: Result, error: BaseException) -> Result:
    trace = "".join(traceback.format_exception(error))
    return replace(blank, verdict="error", detail=one_line(error), artifacts={"traceback": trace})


def _within_limit(cases: int) -> None:
    if cases > MAX_CASES:
        raise ValueError(f"A sweep takes at most {MAX_CASES:,} cases. Use fewer values an axis.")


def _run_here(work: Sequence[Job]) -> Generator[tuple[int, list[Result]], None, None]:
    for index, job in enumerate(work):
        yield index, job.run()


def _run_seeded(job: Job, threads: int, default_dtype: Any, has_siblings: bool) -> list[Result]:
    run_seed = os.environ.get(host.SEED_VARIABLE, "0")
    seed = zlib.crc32(f"{run_seed} {case_key(job.blank.case)}".encode())
    random.seed(seed)
    seed_libraries(seed)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
        torch.set_default_dtype(default_dtype or torch.float32)
    if has_siblings:
        os.environ[quiet.CROWDED_VARIABLE] = "1"
    return job.run()


def _collect(
    label: str, work: Sequence[Job], outcomes: Generator[tuple[int, list[Result]], None, None]
) -> Results:
    finished: dict[int, list[Result]] = {}
    try:
        with progress(label, len(work)) as step, contextlib.closing(outcomes):
            for index, results in outcomes:
                finished[index] = results
                step()
    except KeyboardInterrupt:
        print(f"Interrupted: kept {len(finished)} of {len(work)} cases.", file=sys.stderr)
    unfinished = "interrupted before this case finished; run it again"
    return Results(
        result
        for index, job in enumerate(work)
        for result in finished.get(index) or [replace(job.blank, detail=unfinished)]
    )


def _evaluate(
    fn: Callable[..., Any], point: Mapping[str, Any], blank: Result, check: str | None
) -> list[Result]:
    try:
        return [replace(r, check=check or r.check) for r in _as_results(fn(**point), blank)]
    except (Exception, SystemExit) as error:
        return [failed(blank, error)]


def _as_results(outcome: Any, blank: Result) -> list[Result]:
    if isinstance(outcome, Result):
        outcome = Results([outcome])
    if isinstance(outcome, Results | list) and outcome and isinstance(outcome[0], Result):
        return [replace(result, case=blank.case | result.case) for result in outcome]
    if isinstance(outcome, Comparison):
        listed = "\n".join(map(str, outcome.first))
        judged = replace(
            blank,
            verdict="pass" if outcome.ok else "wrong",
            evidence=runtimes.settle(outcome.evidence),
            metrics=error_metrics(outcome),
            detail=repr(outcome),
            artifacts={"first mismatches": listed} if listed else {},
        )
        return [judged]
    if isinstance(outcome, Mapping):
        evidence = runtimes.settle(runtimes.evidence_of(outcome))
        return [replace(blank, verdict="measured", evidence=evidence, metrics=dict(outcome))]
    raise TypeError(
        f"the function returned {type(outcome).__name__}; it must return "
        "compare(actual, expected), a dict of numbers, or a Result"
    )
