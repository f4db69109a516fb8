"""`run_calls`: many calls, each ending as an Outcome, whatever happens to it or to the others."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from explore.running import interrupts, processes
from explore.running.outcomes import INTERRUPTED, Call, Outcome, attempt
from explore.running.processes import Isolation
from explore.running.progress import progress

_T = TypeVar("_T")


def run_calls(
    label: str | None,
    calls: Sequence[Call],
    isolation: Isolation | None = None,
    *,
    batches: Sequence[Sequence[int]] | None = None,
    until: Callable[[int, Outcome], object] = lambda index, outcome: False,
) -> list[Outcome]:
    """The outcomes, in the order of the calls. Those that never ran are `interrupted`.

    Args:
        label: Of the progress bar, or None for no bar.
        calls: Functions of no arguments.
        isolation: How to run each in another process. Without it they run here, in turn.
        batches: The calls that share a process, by their indices. By default none do.
        until: Is given each outcome as it arrives. Once it returns true, the rest are dropped.
    """
    outcomes = [INTERRUPTED] * len(calls)
    ending = processes.run(calls, isolation, batches) if isolation else _run_here(calls)
    with interrupts.scope(), progress(label, len(calls)) as step, contextlib.closing(ending):
        for index, outcome in ending:
            outcomes[index] = outcome
            if until(index, outcome):
                break
            step()
    return outcomes


def _run_here(calls: Sequence[Call]) -> Generator[tuple[int, Outcome], None, None]:
    for index, call in enumerate(calls):
        if not interrupts.requested():
            yield index, attempt(call)


def run_one(label: str | None, call: Call, isolation: Isolation) -> Outcome:
    """One call in another process. It has no partial result, so an interrupt is raised."""
    with interrupts.unbreakable():
        return run_calls(label, [call], isolation)[0]


def finished(label: str, calls: Sequence[Callable[[], _T]]) -> list[_T]:
    """The values of calls that run here in turn, up to an interrupt. An exception is raised."""
    outcomes = run_calls(label, calls, until=lambda _, outcome: outcome.ending == "error")
    values: list[Any] = [each.returned() for each in outcomes if each.ending != "interrupted"]
    return values
