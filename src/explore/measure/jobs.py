"""`run_jobs`: cases that end as Results, each from known seeds, here or in other processes."""

import contextlib
import functools
import os
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explore import host, quiet
from explore.results import Case, Result, Results
from explore.results.cases import case_key
from explore.results.result import plain_case
from explore.running.calls import run_calls
from explore.running.outcomes import NOT_FINISHED, Call, Outcome
from explore.running.processes import Isolation
from explore.seeding import Seeds, seed_libraries, seeding_cases


@dataclass(frozen=True)
class Job:
    """`run` gives the case's Result, or several. What it yields is kept even if it then dies."""

    case: Case
    run: Callable[[], Result | Iterable[Result]]


def run_jobs(
    label: str | None,
    jobs: Sequence[Job],
    isolation: Isolation | None = None,
    batches: Sequence[Sequence[int]] | None = None,
) -> Results:
    """The results in the order of the jobs. The other arguments are those of `run_calls`."""
    with seeded([(job.case, job.run) for job in jobs], isolation) as (calls, _):
        outcomes = run_calls(label, calls, isolation, batches=batches)
    pairs = zip(jobs, outcomes, strict=True)
    return Results(
        r for job, outcome in pairs for r in results_of(job.case, outcome.value, outcome)
    )


def results_of(
    case: Case, given: Result | Iterable[Result] | None, outcome: Outcome
) -> list[Result]:
    """What a case gave; and unless it returned, a Result that says how it ended."""
    if outcome.ending == "returned":
        return [given] if isinstance(given, Result) else list(given or ())
    # One Result from an interrupted case may be a verdict on half of the evidence.
    kept = [] if isinstance(given, Result) else list(given or ())
    is_counted = any(result.detail == NOT_FINISHED for result in kept)
    return kept if is_counted else [*kept, case.unfinished(outcome)]


@contextlib.contextmanager
def seeded(
    work: Sequence[tuple[Case, Call]], isolation: Isolation | None
) -> Iterator[tuple[list[Call], dict[int, Seeds]]]:
    """Yields the calls, each seeded by its case, and by index the seeds of those that have run."""
    keys = [case_key(plain_case(case.values)) for case, _ in work]
    seeds: dict[int, Seeds] = {}
    if not isolation:
        with seeding_cases() as seed:

            def here(index: int) -> Any:
                seeds[index] = seed(keys[index])
                return work[index][1]()

            yield [functools.partial(here, index) for index in range(len(work))], seeds
        return
    workers = max(1, min(isolation.jobs, len(work)))
    dtype = sys.modules["torch"].get_default_dtype() if "torch" in sys.modules else None
    setting = max(1, host.cores() // workers), dtype, workers > 1
    calls: list[Call] = []
    for index, (_, call) in enumerate(work):
        own = zlib.crc32(f"{os.environ.get(host.SEED_VARIABLE, '0')} {keys[index]}".encode())
        seeds[index] = dict.fromkeys(("random", "numpy", "torch"), own)
        calls.append(functools.partial(_apart, call, own, *setting))
    yield calls, seeds


def _apart(call: Call, seed: int, threads: int, default_dtype: Any, has_siblings: bool) -> Any:
    random.seed(seed)
    seed_libraries(seed)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
        torch.set_default_dtype(default_dtype or torch.float32)
    if has_siblings:
        os.environ[quiet.CROWDED_VARIABLE] = "1"
    return call()
