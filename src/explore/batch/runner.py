"""Running a plan somewhere, longest notebook first, with the run stored after every one."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from explore import host, packages
from explore.batch import store
from explore.batch.plan import Entry, Plan
from explore.batch.store import Execution, Run
from explore.batch.toolchains import spec

Announce = Callable[[Run, Execution], None]
Job = tuple[Entry, Execution, Path]  # with where its executed notebook goes


class Venue(Protocol):
    """Where notebooks are executed: this machine, or a cluster."""

    def expect(self, entries: Sequence[Entry], blanks: Sequence[Execution]) -> list[Execution]:
        """Get ready, and fill in what is known of each execution before it starts."""

    def execute(self, jobs: Sequence[Job], report: Callable[[Execution], None]) -> None:
        """In this order. Each is reported as `pending` when it starts, and again at its end."""

    def stop(self) -> None:
        """Called from a signal handler. `execute` then reports the rest as `interrupted`."""


def run_plan(
    plan: Plan,
    out: Path,
    venue: Venue,
    last_seconds: Mapping[str, float],
    announce: Announce,
    included: Sequence[Execution] = (),
) -> Run:
    pending = venue.expect(plan.entries, list(map(blank, plan.entries)))
    run = store.create(
        out, host.git_commit(Path.cwd()), plan.series, plan.known, [*pending, *included]
    )
    # One that has never run may be the longest.
    order = sorted(plan.entries, key=lambda entry: -last_seconds.get(entry.name, math.inf))
    fill(run, order, venue, announce)
    return run


def fill(run: Run, entries: Sequence[Entry], venue: Venue, announce: Announce) -> None:
    """Execute entries that `run` holds as pending."""
    places = {execution.name: index for index, execution in enumerate(run.notebooks)}
    lock = threading.Lock()

    def report(execution: Execution) -> None:
        with lock:
            run.notebooks[places[execution.name]] = execution
            if execution.status != "pending":
                with contextlib.suppress(OSError):  # there may be room again by the end
                    run.save()
            announce(run, execution)

    pending = [run.notebooks[places[entry.name]] for entry in entries]
    with _on_termination(lambda *_: venue.stop()):
        venue.execute(
            list(zip(entries, pending, map(run.notebook_path, pending), strict=True)), report
        )
        run.save()


def blank(entry: Entry) -> Execution:
    """What is known of an execution wherever it takes place."""
    notebook = entry.notebook
    leads = [wish.toolchain.lead for wish in entry.toolchain if wish.name != str(wish.source)]
    return Execution(
        name=entry.name,
        title=notebook.title,
        variant=entry.variant,
        source=notebook.name if notebook.shipped else str(notebook.path),
        sha256=notebook.sha256,
        git_commit=host.git_commit(notebook.path.parent),
        command=entry.command,
        parameters=entry.parameters,
        seed=entry.seed,
        device=entry.device,
        threads=0,
        host={},
        requires=list(dict.fromkeys(map(packages.key, [*leads, *notebook.needs.requires]))),
        versions={},
        toolchain=spec.label(entry.toolchain),
        family=entry.family,
    )


@contextlib.contextmanager
def _on_termination(handler: Callable[..., None]) -> Iterator[None]:
    # Under nohup SIGHUP is ignored, and stays so.
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN else []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
