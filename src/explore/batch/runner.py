"""Running a plan: each notebook in its own kernel, with the run stored after every one."""

import contextlib
import platform
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from explore import host
from explore.batch import store
from explore.batch.execution import execute
from explore.batch.plan import Entry
from explore.batch.store import Execution, Failure, Run
from explore.batch.supervision import Supervisor
from explore.errors import one_line


def run_plan(
    plan: Sequence[Entry], out: Path, jobs: int, announce: Callable[[Execution], None]
) -> Run:
    """`announce` hears of each notebook twice: `pending` as it starts, and again at its end."""
    versions = host.versions()
    run = store.create(out, host.git_commit(Path.cwd()), [_pending(e, versions) for e in plan])
    supervisors = [Supervisor() for _ in plan]

    def work(index: int) -> Execution:
        entry, pending = plan[index], run.notebooks[index]
        if entry.skip:
            return replace(pending, status="skipped", failure=Failure(entry.skip))
        if supervisors[index].stopped:
            never = Failure("The run was interrupted before this notebook started.")
            return replace(pending, status="interrupted", failure=never)
        announce(pending)
        try:
            return execute(entry, pending, run.notebook_path(pending), supervisors[index])
        except OSError as error:
            return replace(pending, status="error", failure=Failure(one_line(error)))

    def stop_all(*_: object) -> None:
        for supervisor in supervisors:
            supervisor.stop("interrupted")

    with _on_termination(stop_all), ThreadPoolExecutor(jobs) as pool:
        futures = {pool.submit(work, index): index for index in range(len(plan))}
        try:
            for future in as_completed(futures):
                run.notebooks[futures[future]] = future.result()
                run.save()
                announce(future.result())
        finally:
            stop_all()
    return run


def _pending(entry: Entry, versions: dict[str, str]) -> Execution:
    notebook = entry.notebook
    return Execution(
        name=entry.name,
        title=notebook.title,
        source=notebook.name if notebook.shipped else str(notebook.path),
        sha256=notebook.sha256,
        git_commit=host.git_commit(notebook.path.parent),
        command=entry.command,
        parameters=entry.parameters,
        seed=entry.seed,
        device=entry.device,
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
