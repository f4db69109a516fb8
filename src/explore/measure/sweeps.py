"""`grid` and `sweep`: one function over many cases, each ending as a Result."""

import contextlib
import contextvars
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
from explore.measure.comparison import Comparison, error_metrics, verdict_of
from explore.measure.generators import SEEDING_CALLS, Seeds, seeding_cases
from explore.measure.progress import progress
from explore.measure.reproducers.scripts import ENDING, Reproducers
from explore.results import Result, Results
from explore.results.result import FINDINGS, MAX_CASES, case_key, case_text, plain_case
from explore.seeding import seed_libraries

_WORTH_PRELOADING = ("torch",)
_is_sweeping = contextvars.ContextVar("is_sweeping", default=False)

Outcomes = Generator[tuple[int, list[Result], Seeds], None, None]  # by the index of the job


@dataclass(frozen=True)
class Job:
    """A case to run. `template` holds the check and the case, and is reused if the process dies."""

    template: Result
    run: Callable[[], list[Result]]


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
    templates = [Result(name, plain_case(point), backend, "none", "skipped") for point in points]
    seen = set()
    for template in templates:
        if (key := case_key(template.case)) in seen:
            raise ValueError(f"The case ({case_text(template.case)}) is listed twice.")
        seen.add(key)
    work = [
        Job(template, functools.partial(_evaluate, fn, point, template, check))
        for point, template in zip(points, templates, strict=True)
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
            template = work[index].template
            if reply.ending != "returned":
                log = {"log": reply.log} if reply.log else {}
                results = [
                    replace(template, verdict=reply.ending, detail=reply.detail, artifacts=log)
                ]
            yield index, results, dict.fromkeys(SEEDING_CALLS, _isolated_seed(template))


def failed(template: Result, error: BaseException) -> Result:
    """The `error` result of a case that raised."""
    trace = secrets.masked("".join(traceback.format_exception(error)))
    return replace(
        template, verdict="error", detail=one_line(error), artifacts={"traceback": trace}
    )


def _within_limit(cases: int) -> None:
    if cases > MAX_CASES:
        raise ValueError(f"A sweep takes at most {MAX_CASES:,} cases. Use fewer values an axis.")


def _run_here(work: Sequence[Job]) -> Outcomes:
    with seeding_cases() as seed:
        for index, job in enumerate(work):
            seeds = seed(case_key(job.template.case))
            yield index, job.run(), seeds


def _isolated_seed(template: Result) -> int:
    return zlib.crc32(
        f"{os.environ.get(host.SEED_VARIABLE, '0')} {case_key(template.case)}".encode()
    )


def _run_seeded(job: Job, threads: int, default_dtype: Any, has_siblings: bool) -> list[Result]:
    seed = _isolated_seed(job.template)
    random.seed(seed)
    seed_libraries(seed)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
        torch.set_default_dtype(default_dtype or torch.float32)
    if has_siblings:
        os.environ[quiet.CROWDED_VARIABLE] = "1"
    return job.run()


def is_inside_a_sweep() -> bool:
    """If so, an interrupt has to be raised, so that it stops the outer sweep as well."""
    return _is_sweeping.get()


def _collect(label: str, work: Sequence[Job], outcomes: Outcomes) -> Results:
    """Gather the outcomes in order. Only the outermost sweep absorbs an interrupt."""
    finished: dict[int, list[Result]] = {}
    is_nested = is_inside_a_sweep()
    _is_sweeping.set(True)
    try:
        with progress(label, len(work)) as step, contextlib.closing(outcomes):
            for index, results, _ in outcomes:
                finished[index] = results
                step()
    except KeyboardInterrupt:
        if is_nested:
            raise
        print(f"Interrupted: kept {len(finished)} of {len(work)} cases.", file=sys.stderr)
    finally:
        _is_sweeping.set(is_nested)
    unfinished = "interrupted before this case finished; run it again"
    return Results(
        result
        for index, job in enumerate(work)
        for result in finished.get(index) or [replace(job.template, detail=unfinished)]
    )


def _evaluate(
    fn: Callable[..., Any], point: Mapping[str, Any], template: Result, check: str | None
) -> list[Result]:
    ending = "raised"
    try:
        outcome = fn(**point)
        ending = "gave nothing usable"
        results = _as_results(outcome, template)
        ending = {Comparison: "compared", Result: "gave one"}.get(type(outcome), "gave several")
    except Exception as error:
        results = [failed(template, error)]
    except SystemExit as error:  # called plainly, it might end a script as if all were well
        results, ending = [failed(template, error)], "gave nothing usable"
    return [
        replace(
            result,
            check=check or result.check,
            artifacts=result.artifacts | ({ENDING: ending} if result.verdict in FINDINGS else {}),
        )
        for result in results
    ]


def _as_results(outcome: Any, template: Result) -> list[Result]:
    if isinstance(outcome, Result):
        outcome = Results([outcome])
    if isinstance(outcome, Results | list) and outcome and isinstance(outcome[0], Result):
        return [replace(result, case=template.case | result.case) for result in outcome]
    if isinstance(outcome, Comparison):
        listed = secrets.masked("\n".join(map(str, outcome.first)))
        judged = replace(
            template,
            verdict=verdict_of(outcome),
            evidence=runtimes.settle(outcome.evidence),
            metrics=error_metrics(outcome),
            detail=secrets.masked(repr(outcome)),
            artifacts={"first mismatches": listed} if listed else {},
        )
        return [judged]
    if isinstance(outcome, Mapping):
        evidence = runtimes.settle(runtimes.evidence_of(outcome))
        return [replace(template, verdict="measured", evidence=evidence, metrics=dict(outcome))]
    raise TypeError(
        f"the function returned {type(outcome).__name__}; it must return "
        "compare(actual, expected), a dict of numbers, or a Result"
    )
