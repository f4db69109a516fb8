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

from explore import host, quiet, secrets, validate
from explore.errors import one_line
from explore.measure import runtimes
from explore.measure.comparison import Comparison, error_metrics
from explore.measure.generators import SEEDING_CALLS, Seeds, seeding_cases
from explore.measure.progress import progress
from explore.measure.reproducers.scripts import ENDING, Reproducers
from explore.results import Result, Results
from explore.results.result import FINDINGS, MAX_CASES, case_key, case_text, plain_case
from explore.seeding import seed_libraries

_WORTH_PRELOADING = ("torch",)

Outcomes = Generator[tuple[int, list[Result], Seeds], None, None]  # by the index of the job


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

    The global generators are seeded anew for each case. Each finding gets the artifact
    `reproducer`, a script that shows it again, unless `fn` supplied one.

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
        outcomes = _run_apart(work, timeout, jobs, preload, None)
    else:
        outcomes = _run_here(work)
    reproducers = Reproducers(fn, timeout)

    def with_reproducers() -> Outcomes:
        with contextlib.closing(outcomes):
            for index, results, seeds in outcomes:
                yield index, [reproducers.attach(r, points[index], seeds) for r in results], seeds

    return _collect(name, work, with_reproducers())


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
    return _collect(label, work, _run_apart(work, timeout, jobs, preload, variables))


def _run_apart(
    work: Sequence[Job],
    timeout: float | None,
    jobs: int | None,
    preload: Sequence[str],
    variables: Mapping[str, str] | None,
) -> Outcomes:
    from explore.measure.isolation import run_isolated

    if timeout is not None:
        validate.timeout(timeout)
    if jobs is not None:
        validate.whole_number("jobs", jobs, 1)
    workers = max(1, min(jobs or host.cores(), len(work)))
    threads = max(1, host.cores() // workers)
    dtype = sys.modules["torch"].get_default_dtype() if "torch" in sys.modules else None

    calls = [functools.partial(_run_seeded, job, threads, dtype, workers > 1) for job in work]
    replies = run_isolated(
        calls, jobs=workers, timeout=timeout, preload=preload, variables=variables
    )
    with contextlib.closing(replies):
        for index, reply, results in replies:
            blank = work[index].blank
            if reply.ending != "returned":
                log = {"log": reply.log} if reply.log else {}
                results = [replace(blank, verdict=reply.ending, detail=reply.detail, artifacts=log)]
            yield index, results, dict.fromkeys(SEEDING_CALLS, _isolated_seed(blank))


def failed(blank: Result, error: BaseException) -> Result:
    """The `error` result of a case that raised."""
    trace = secrets.masked("".join(traceback.format_exception(error)))
    return replace(blank, verdict="error", detail=one_line(error), artifacts={"traceback": trace})


def _within_limit(cases: int) -> None:
    if cases > MAX_CASES:
        raise ValueError(f"A sweep takes at most {MAX_CASES:,} cases. Use fewer values an axis.")


def _run_here(work: Sequence[Job]) -> Outcomes:
    with seeding_cases() as seed:
        for index, job in enumerate(work):
            seeds = seed(case_key(job.blank.case))
            yield index, job.run(), seeds


def _isolated_seed(blank: Result) -> int:
    return zlib.crc32(f"{os.environ.get(host.SEED_VARIABLE, '0')} {case_key(blank.case)}".encode())


def _run_seeded(job: Job, threads: int, default_dtype: Any, has_siblings: bool) -> list[Result]:
    seed = _isolated_seed(job.blank)
    random.seed(seed)
    seed_libraries(seed)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
        torch.set_default_dtype(default_dtype or torch.float32)
    if has_siblings:
        os.environ[quiet.CROWDED_VARIABLE] = "1"
    return job.run()


def _collect(label: str, work: Sequence[Job], outcomes: Outcomes) -> Results:
    finished: dict[int, list[Result]] = {}
    try:
        with progress(label, len(work)) as step, contextlib.closing(outcomes):
            for index, results, _ in outcomes:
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
    ending = "raised"
    try:
        outcome = fn(**point)
        ending = "gave nothing usable"
        results = _as_results(outcome, blank)
        ending = {Comparison: "compared", Result: "gave one"}.get(type(outcome), "gave several")
    except Exception as error:
        results = [failed(blank, error)]
    except SystemExit as error:  # called plainly, it might end a script as if all were well
        results, ending = [failed(blank, error)], "gave nothing usable"
    return [
        replace(
            result,
            check=check or result.check,
            artifacts=result.artifacts | ({ENDING: ending} if result.verdict in FINDINGS else {}),
        )
        for result in results
    ]


def _as_results(outcome: Any, blank: Result) -> list[Result]:
    if isinstance(outcome, Result):
        outcome = Results([outcome])
    if isinstance(outcome, Results | list) and outcome and isinstance(outcome[0], Result):
        return [replace(result, case=blank.case | result.case) for result in outcome]
    if isinstance(outcome, Comparison):
        listed = secrets.masked("\n".join(map(str, outcome.first)))
        judged = replace(
            blank,
            verdict="pass" if outcome.ok else "wrong",
            evidence=runtimes.settle(outcome.evidence),
            metrics=error_metrics(outcome),
            detail=secrets.masked(repr(outcome)),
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
