"""Running a plan, here or at another `Venue`, with the run stored after every notebook."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from explore import host, packages, quiet
from explore.batch.kernels.execution import execute
from explore.batch.plans.plan import Entry, Plan
from explore.batch.toolchains import spec
from explore.batch.toolchains.environments import Environment, environment
from explore.batch.toolchains.installers import InstallError
from explore.batch.toolchains.spec import Choice
from explore.errors import one_line
from explore.files import try_lock
from explore.results import Metric, Result, Results
from explore.results.cases import identity
from explore.runs import store
from explore.runs.store import Executed, Execution, Run

Announce = Callable[[Run, Execution], None]
# Writing run.json after every notebook would make a plan cost the square of its length.
_WHOLE_SAVES = 8
Job = tuple[Entry, Execution]
Report = Callable[[Executed], None]
NEVER_STARTED = "The run was interrupted before this notebook started."
_EXCLUSIVE = ("tpu", "neuron")
_POLL_SECONDS = 0.1


class Venue(Protocol):
    """Where notebooks are executed: this machine, or a cluster."""

    def expect(self, entries: Sequence[Entry], pending: Sequence[Execution]) -> list[Execution]:
        """Get ready, and fill in what is known of each execution before it starts."""

    def execute(self, jobs: Sequence[Job], report: Report) -> None:
        """In this order. Each is reported as `pending` when it starts, and again at its end."""

    def stop(self) -> None:
        """Called from a signal handler. `execute` then reports the rest as `interrupted`."""


def start(
    plan: Plan, out: Path, venue: Venue, included: Sequence[Execution] = ()
) -> tuple[Run, list[Job]]:
    """Store a new run in `out`, with its entries pending. Returns it, and the jobs that fill it."""
    pending = venue.expect(plan.entries, list(map(pending_execution, plan.entries)))
    commit = host.git_commit(Path.cwd())
    run = store.create(out, commit, plan.series, plan.known, [*pending, *included], plan.file)
    return run, list(zip(plan.entries, pending, strict=True))


def fill(run: Run, jobs: Sequence[Job], venue: Venue, announce: Announce) -> None:
    """Execute entries that `run` holds as pending."""
    lock = threading.Lock()
    saves = itertools.count()

    def report(executed: Executed) -> None:
        with lock:
            execution = run.keep(executed)
            if execution.status != "pending":
                with contextlib.suppress(OSError):  # there may be room again by the end
                    if next(saves) < _WHOLE_SAVES:
                        run.save()
                    else:
                        run.save_one(execution)
            announce(run, execution)

    _execute(run, jobs, venue, report)


def time_again(run: Run, plan: Plan, venue: Venue, moved: Mapping[str, Mapping[str, str]]) -> None:
    """Execute notebooks once more, so that a change of speed counts only if two processes saw it.

    `moved` maps a notebook's name to the `identity` of each case that seemed "slower" or "faster".
    Of such a case's two timings, the run keeps the one that moved less, and adds `other_ratio`.
    """
    first = {execution.name: execution for execution in run.notebooks}

    def steadier(result: Result, again: Mapping[str, Result], way: str | None) -> Result:
        second = again.get(identity(result))
        if not (way and second and "ratio" in second.metrics):
            return result
        low, high = sorted((result, second), key=lambda each: each.metrics["ratio"].value)
        kept, other = (low, high) if way == "slower" else (high, low)
        other_ratio = Metric(other.metrics["ratio"].value, "x")
        return replace(kept, metrics=kept.metrics | {"other_ratio": other_ratio})

    def report(executed: Executed) -> None:
        second = executed.without_secrets().execution
        before, ways = first[second.name], moved[second.name]
        if second.results and second.hardware == before.hardware:
            again = {identity(result): result for result in second.results}
            results = Results(steadier(r, again, ways.get(identity(r))) for r in before.results)
            run.keep(Executed(replace(before, results=results)))

    jobs = [
        (entry, replace(first[entry.name], status="pending", results=Results(), cells=[]))
        for entry in plan.entries
        if entry.name in moved
    ]
    _execute(run, jobs, venue, report)


def pending_execution(entry: Entry) -> Execution:
    """What is known of an execution wherever it takes place."""
    notebook = entry.notebook
    leads = [each.toolchain.lead for each in entry.toolchain if each.name != str(each.source)]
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


def _execute(run: Run, jobs: Sequence[Job], venue: Venue, report: Report) -> None:
    """A signal only stops the venue, so the run is saved. Under nohup, SIGHUP stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN else []
    previous = {number: signal.signal(number, lambda *_: venue.stop()) for number in numbers}
    try:
        venue.execute(jobs, report)
        run.save()
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


class ThisMachine(contextlib.ExitStack):
    """Executes a run's notebooks here. Until it is closed, their environments cannot be cleared."""

    def __init__(
        self,
        jobs: int | None,
        say: Callable[[str], None],
        strict: bool = False,
        inherited: Mapping[str, str] = os.environ,
    ) -> None:
        """Run up to `jobs` notebooks at once, with the `inherited` environment variables.

        `say` shows a message. A toolchain that cannot be installed is its notebook's `error`, or
        with `strict` an exception.
        """
        super().__init__()
        self._jobs, self._say, self._strict = jobs or host.cores(), say, strict
        self._inherited = inherited
        self._environments: dict[Choice, Environment | InstallError] = {}
        self._stopped = False

    def expect(self, entries: Sequence[Entry], pending: Sequence[Execution]) -> list[Execution]:
        expected = [self._expect(*pair) for pair in zip(entries, pending, strict=True)]
        self._at_once = max(1, min(self._jobs, sum(e.status == "pending" for e in expected)))
        return [replace(each, threads=max(1, host.cores() // self._at_once)) for each in expected]

    def _expect(self, entry: Entry, pending: Execution) -> Execution:
        needs = entry.notebook.needs
        here = replace(pending, host=host.description(needs.devices, needs.library))
        if entry.skip:
            return replace(here, versions=packages.versions()).ended("skipped", entry.skip)
        if isinstance(found := self._environment(entry), InstallError):
            return here.ended("error", str(found))
        here = replace(here, versions=packages.versions(found.path))
        absent = packages.missing(needs.requires, needs.extra, found.path)
        return here.ended("skipped", absent) if absent else here

    def _environment(self, entry: Entry) -> Environment | InstallError:
        if (choice := entry.toolchain) not in self._environments:
            try:
                self._environments[choice] = self.enter_context(environment(choice, self._say))
            except InstallError as error:
                if self._strict:
                    raise
                self._environments[choice] = error
        return self._environments[choice]

    def execute(self, jobs: Sequence[Job], report: Report) -> None:
        for settled in (before for _, before in jobs if before.status != "pending"):
            report(Executed(settled))

        def work(job: Job) -> None:
            report(self._execute(*job, report))

        with ThreadPoolExecutor(self._at_once) as pool:
            try:
                futures = [pool.submit(work, job) for job in jobs if job[1].status == "pending"]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self.stop()
                raise

    def _execute(self, entry: Entry, before: Execution, report: Report) -> Executed:
        found = self._environment(entry)
        assert isinstance(found, Environment)

        def waits(what: str = "timings elsewhere") -> None:
            self._say(f"{entry.name} is waiting for its turn, because of {what}")

        with holding(entry.device, waits, lambda: self._stopped):
            if self._stopped:
                return Executed(before.ended("interrupted", NEVER_STARTED))
            report(Executed(before))
            try:
                return execute(entry, before, found, self._inherited, lambda: self._stopped, waits)
            except OSError as error:
                return Executed(before.ended("error", one_line(error)))

    def stop(self) -> None:
        self._stopped = True


@contextlib.contextmanager
def holding(
    device: str | None, on_wait: Callable[[str], None], is_stopped: Callable[[], bool]
) -> Iterator[None]:
    """Hold the lock of `device`, against every run of this user, if it is an exclusive one.

    A notebook with no `device` may choose any by itself, so it holds all that this machine has.
    `on_wait` is given the reason for a wait. The wait ends early once `is_stopped()`.
    """
    may_use = [device] if device else host.devices()
    # A run that a notebook starts must not wait for the lock of that very notebook.
    scope = os.environ.get(quiet.BATCH_VARIABLE, "")
    with contextlib.ExitStack() as stack:
        for kind in (kind for kind in _EXCLUSIVE if kind in may_use):
            lock = stack.enter_context((quiet.folder() / f"{kind}{scope}.lock").open("a"))
            if not try_lock(lock):
                on_wait(f"another notebook on the {kind} device")
                while not (is_stopped() or try_lock(lock)):
                    time.sleep(_POLL_SECONDS)
        yield
