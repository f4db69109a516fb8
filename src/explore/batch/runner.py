"""Running a plan: notebooks side by side, longest first, with the run stored after every one."""

import contextlib
import math
import platform
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from explore import host
from explore.batch import store
from explore.batch.execution import execute
from explore.batch.plan import Entry, Plan
from explore.batch.store import Execution, Failure, Run
from explore.batch.supervision import Supervisor
from explore.errors import one_line

# The library that runs these gives the device to one process at a time.
_EXCLUSIVE_DEVICES = ("tpu", "neuron")


def run_plan(
    plan: Plan,
    out: Path,
    jobs: int | None,
    last_seconds: Mapping[str, float],
    announce: Callable[[Run, Execution], None],
) -> Run:
    """`announce` hears of each notebook twice: `pending` as it starts, and again at its end."""
    entries = plan.entries
    jobs = max(1, min(jobs or host.cores(), sum(not entry.skip for entry in entries)))
    threads, versions = max(1, host.cores() // jobs), host.versions()
    pending = [_pending(entry, threads, versions) for entry in entries]
    run = store.create(out, host.git_commit(Path.cwd()), plan.series, plan.known, pending)
    supervisors = [Supervisor() for _ in entries]
    turns = {kind: threading.Lock() for kind in _EXCLUSIVE_DEVICES}

    def work(index: int) -> Execution:
        entry, before = entries[index], run.notebooks[index]
        if entry.skip:
            return replace(before, status="skipped", failure=Failure(entry.skip))
        with turns.get(entry.device or "", contextlib.nullcontext()):
            if supervisors[index].stopped:
                never = Failure("The run was interrupted before this notebook started.")
                return replace(before, status="interrupted", failure=never)
            announce(run, before)
            try:
                return execute(entry, before, run.notebook_path(before), supervisors[index])
            except OSError as error:
                return replace(before, status="error", failure=Failure(one_line(error)))

    def stop_all(*_: object) -> None:
        for supervisor in supervisors:
            supervisor.stop("interrupted")

    # One that has never run may be the longest.
    order = sorted(range(len(entries)), key=lambda i: -last_seconds.get(entries[i].name, math.inf))
    with _on_termination(stop_all), ThreadPoolExecutor(jobs) as pool:
        futures = {pool.submit(work, index): index for index in order}
        try:
            for future in as_completed(futures):
                run.notebooks[futures[future]] = future.result()
                with contextlib.suppress(OSError):  # there may be room again by the end
                    run.save()
                announce(run, future.result())
        finally:
            stop_all()
        run.save()
    return run


def _pending(entry: Entry, threads: int, versions: dict[str, str]) -> Execution:
    notebook = entry.notebook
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
        threads=threads,
        host={
            "name": platform.node(),
            "system": f"{platform.system()} {platform.machine()}",
            "cores": host.cores(),
            "devices": host.devices(),
        },
        requires=[host.package_key(name) for name in notebook.needs.requires],
        versions=versions,
    )


@contextlib.contextmanager
def _on_termination(handler: Callable[..., None]) -> Iterator[None]:
    # Under nohup SIGHUP is ignored, and stays so.
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else []
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
