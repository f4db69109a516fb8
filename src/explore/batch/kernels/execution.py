"""Executing one notebook through papermill, in a guarded kernel, and recording how it ended.

Subclasses papermill's client, as seen in papermill 2.7 with nbclient 0.11.
"""

import contextlib
import copy
import json
import math
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellExecutionComplete, CellExecutionError
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager

from explore import host, quiet
from explore.batch.kernels import guard, imported_packages
from explore.batch.plans.notebooks import is_parameters_cell
from explore.batch.plans.parameters import assignments, to_json
from explore.batch.plans.plan import Entry
from explore.batch.toolchains.environments import Environment
from explore.errors import how_it_ended, one_line
from explore.results import Result, Results
from explore.results.cases import identity
from explore.results.recording import MIME_TYPE, read_record
from explore.results.result import split_duplicates
from explore.runs.store import Executed, Execution, Failure, Status, joined

_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path may have only about 100 bytes
_LOG_LINES = 30
_LONGEST_WAITS = 2 * quiet.LONGEST_WAIT  # in all, for a notebook with a shorter time limit
_CELL_FILE = re.compile(r'File "[^"\n]*ipykernel_\d+/\d+\.py"')
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
_THREAD_LIMITS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("NUMBA_NUM_THREADS", "POCL_MAX_PTHREAD_COUNT"),
)


class _Manager(AsyncKernelManager):
    kernel_spec: Any = None  # ours, whatever kernel a notebook names and whatever is installed


class _Supervisor(contextlib.ExitStack):
    """The runner's handle on one kernel and its guard. Closing it ends both."""

    def __init__(self, python: Path) -> None:
        super().__init__()
        self._stopped: Status | None = None
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER
        folder = tempfile.TemporaryDirectory("", "explore-", "/tmp" if too_long else None)
        self._scratch = scratch = Path(self.enter_context(folder))
        log = self.enter_context((scratch / "log.txt").open("wb"))
        listening, self._lifeline = os.pipe()
        self.streams = {"stdin": listening, "stdout": log, "stderr": log}
        self.manager = _Manager(
            transport="ipc",  # kernels that start together race for TCP ports
            ip=str(scratch / "kernel"),
            connection_file=str(scratch / "connection.json"),
        )
        command = [str(python), "-P", "-m", guard.__name__, str(scratch), "-f", "{connection_file}"]
        self.manager.kernel_spec = KernelSpec(argv=command, language="python")
        self.callback(os.close, listening)
        self.callback(os.close, self._lifeline)
        self.callback(self._clean_up_for_a_killed_guard)

    def _clean_up_for_a_killed_guard(self) -> None:
        """A guard that left no status killed nothing, so its process group may still be there."""
        group = getattr(self.manager.provisioner, "pgid", None)
        if group and not self._read(guard.STATUS_FILE):
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)

    def watch(self, seconds: float, stop: Callable[[], bool], on_wait: Callable[[], None]) -> None:
        """End the kernel after `seconds`, or once `stop()`. Waits for races have a limit apart."""
        done = threading.Event()

        def count_down() -> None:
            working = waiting = this_wait = 0.0
            last = time.monotonic()
            while not stop() and working < seconds and waiting < max(seconds, _LONGEST_WAITS):
                if done.wait(0.1):
                    return
                step = time.monotonic() - last
                last += step
                guard_pid = getattr(self.manager.provisioner, "pid", None)
                if guard_pid and quiet.is_waiting(guard_pid):
                    if this_wait <= quiet.NOTICE_SECONDS < this_wait + step:
                        on_wait()
                    waiting, this_wait = waiting + step, this_wait + step
                else:
                    working, this_wait = working + step, 0.0
            self._stopped = "interrupted" if stop() else "timeout"
            os.write(self._lifeline, guard.STOP)

        (watcher := threading.Thread(target=count_down, daemon=True)).start()
        self.callback(watcher.join)
        self.callback(done.set)

    def ending(self, timeout: float, error: Exception) -> tuple[Status, str]:
        """Why the kernel is gone, which its client has met as `error`."""
        if self._stopped == "timeout":
            return "timeout", f"Stopped at the time limit of {timeout:g} s; --timeout raises it."
        if self._stopped:
            return self._stopped, "The run was interrupted."
        if status := self._read(guard.STATUS_FILE):
            return "crash", f"The kernel {how_it_ended(int(status))}."
        return "crash", f"The kernel was lost ({one_line(error)})."

    def notes(self) -> dict[str, Any]:
        """What the kernel wrote down after its last cell. Empty if none has ended."""
        return dict(json.loads(self._read(guard.NOTES_FILE) or "{}"))

    def final_stack(self) -> str:
        """The notebook's frames at a crash or a stop; failing that, the kernel's own log."""
        threads = re.split(r"\n\n+", self._read(guard.STACK_FILE))
        running = next((stack for stack in threads if _CELL_FILE.search(stack)), None)
        if running is None:
            return "\n".join(self._read("log.txt").splitlines()[-_LOG_LINES:])
        frames = [line.strip() for line in running.splitlines() if line.startswith("  File")]
        outermost = max(index for index, frame in enumerate(frames) if _CELL_FILE.search(frame))
        ours = [_CELL_FILE.sub("A cell", frame) for frame in frames[: outermost + 1]]
        return "\n".join(["Innermost call first:", *ours])

    def _read(self, name: str) -> str:
        try:
            return (self._scratch / name).read_text(errors="replace").strip()
        except OSError:
            return ""


class _Client(PapermillNotebookClient):  # type: ignore[misc]
    """Keeps records and exceptions as they arrive, so that a later `clear_output` loses none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recorded: list[Result] = []
        self.origins: dict[str, int] = {}
        self.headlines: list[str] = []
        self.cell: int | None = None  # the one that is running, or ran last
        self.raised: CellExecutionError | None = None

    def execute_cell(self, cell: Any, cell_index: int) -> None:
        if cell.cell_type == "code" and cell.source.strip():
            self.cell = cell_index
        self._errors: list[Any] = []
        try:
            super().execute_cell(cell, cell_index)
            # From a widget, a thread, %%capture or %run, an exception is displayed and the cell
            # still reports success.
            if self._errors and "raises-exception" not in cell.metadata.tags:
                if self._errors[0] not in cell.outputs:
                    cell.outputs.append(self._errors[0])
                raise CellExecutionError.from_cell_and_msg(cell, self._errors[0])
        except CellExecutionError as error:
            self.raised = error
            raise

    async def _async_poll_output_msg(self, parent_msg_id: str, cell: Any, cell_index: int) -> None:
        # nbclient's own drops what a task sends in the name of the earlier cell that started it.
        with contextlib.suppress(CellExecutionComplete):
            while True:
                msg = await self.kc.iopub_channel.get_msg(timeout=None)
                is_own = msg["parent_header"].get("msg_id") == parent_msg_id
                if is_own or msg["msg_type"] in ("display_data", "error"):
                    self.process_message(msg, cell, cell_index)

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        if msg["msg_type"] == "error":
            self._errors.append(nbformat.v4.output_from_msg(msg))
        if msg["msg_type"] == "display_data" and MIME_TYPE in msg["content"]["data"]:
            results, headline = read_record(msg["content"]["data"][MIME_TYPE])
            self.recorded += results
            for result in results:
                self.origins.setdefault(identity(result), cell_index)
            self.headlines += [headline] if headline else []
        return super().process_message(msg, cell, cell_index)


def execute(
    entry: Entry,
    pending: Execution,
    environment: Environment,
    inherited: Mapping[str, str],
    is_stopped: Callable[[], bool],
    on_wait: Callable[[], None],
) -> Executed:
    """Run the entry's notebook with the `inherited` variables, and fill in `pending`.

    `on_wait` is called when the kernel has been waiting for another's race for a while.
    """
    document = _with_parameters(entry)
    tracker = NotebookExecutionManager(document, progress_bar=False, autosave_cell_every=0)
    started = time.monotonic()
    status: Status = "finished"
    failure = None

    tracker.notebook_start()
    start = {"cwd": str(entry.folder), "env": _variables(pending, environment, inherited)}
    with _Supervisor(environment.python) as supervisor:
        supervisor.watch(entry.timeout, is_stopped, on_wait)
        patience = 2 * math.ceil(entry.timeout) + 60  # the supervisor's limit is the one that acts
        client = _Client(tracker, km=supervisor.manager)
        client.startup_timeout = client.iopub_timeout = patience
        client.extra_arguments = ["--HistoryManager.hist_file=:memory:"]
        try:
            with client.setup_kernel(cleanup_kc=False, **start, **supervisor.streams):
                client.execute(cleanup_kc=False)
            if client.raised:
                status, failure = "error", Failure(_raised(client.raised), client.cell)
        except Exception as error:
            status, message = supervisor.ending(entry.timeout, error)
            failure = Failure(message, client.cell, supervisor.final_stack())
        finally:
            with contextlib.suppress(Exception):  # the guard cleans up after any kernel
                client._cleanup_kernel()
        notes = supervisor.notes()
    if failure and failure.cell is not None and not client.raised:
        _mark_failed(tracker, failure)
    tracker.notebook_complete()

    results, duplicate = split_duplicates(client.recorded)
    if not failure and duplicate:
        status, failure = "error", Failure(duplicate)
    if not failure and (unawaited := notes.get("unawaited")):  # only now is it too late to await
        status, failure = "error", Failure(f"A task that was never awaited raised {unawaited[0]}")
    versions = imported_packages.versions(notes, pending.versions) if notes else pending.versions
    if hidden := environment.wrong_version(versions):  # its results would mislead
        status, failure, results, client.headlines = "error", Failure(hidden), [], []
    execution = replace(
        pending,
        versions=versions,
        status=status,
        seconds=round(time.monotonic() - started, 2),
        failure=failure,
        headlines=client.headlines,
        results=Results(results),
        cells=[client.origins[identity(result)] for result in results],
    )
    for cell in document.cells:
        if cell.cell_type == "code":
            cell.outputs = joined(cell.outputs)
    return Executed(execution, document, list(map(tuple, notes.get("variables", []))))


def _variables(
    pending: Execution, environment: Environment, inherited: Mapping[str, str]
) -> dict[str, str]:
    """The kernel's environment variables."""
    shares = dict.fromkeys(_THREAD_LIMITS, str(pending.threads))
    variables = {**(shares if pending.threads < host.cores() else {}), **inherited}
    variables.pop("MPLBACKEND", None)  # any but the inline one loses the figures
    if environment.promised and variables.get("PYTHONPATH"):  # no build there may hide a toolchain
        variables["PYTHONPATH"] = os.pathsep.join([environment.path[0], variables["PYTHONPATH"]])
    if pending.device:
        variables[host.DEVICE_VARIABLE] = pending.device
    # So that `!python` and `!pip` mean this environment's, even if it is not activated.
    ours = dict.fromkeys(str(Path(each).parent) for each in (environment.python, sys.executable))
    return variables | {
        "PATH": os.pathsep.join([*ours, *os.get_exec_path()]),
        "PYTHONHASHSEED": str(pending.seed % 2**32),
        host.SEED_VARIABLE: str(pending.seed),
        host.CORES_VARIABLE: str(pending.threads),
    }


def _with_parameters(entry: Entry) -> nbformat.NotebookNode:
    # papermill's own injection would turn tuples and paths into strings.
    document = copy.deepcopy(entry.notebook.document)
    if entry.injected:
        last = max(i for i, cell in enumerate(document.cells) if is_parameters_cell(cell))
        cell = nbformat.v4.new_code_cell(assignments(entry.injected, entry.notebook.parameters))
        cell.metadata.tags = ["injected-parameters"]
        document.cells.insert(last + 1, cell)
    document.metadata.papermill = {"parameters": to_json(entry.injected)}
    document.metadata.kernelspec = _KERNEL
    return document


def _raised(error: Any) -> str:
    if error.ename == "SystemExit":
        return f"The notebook called sys.exit({error.evalue}) before its end."
    message = str(error.evalue).strip().partition("\n")[0][:300]
    return f"{error.ename}: {message}" if message else str(error.ename)


def _mark_failed(tracker: Any, failure: Failure) -> None:
    """Leave the cause in the cell too, for whoever opens the executed notebook."""
    cell = tracker.nb.cells[failure.cell]
    tracker.cell_exception(cell, failure.cell, exception=None)
    lines = [failure.message, *failure.stack.splitlines()]
    cell.outputs.append(
        nbformat.v4.new_output("error", ename="Stopped", evalue=failure.message, traceback=lines)
    )
