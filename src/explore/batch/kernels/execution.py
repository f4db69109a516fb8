"""Executing one notebook through papermill, and recording how it ended.

Subclasses papermill's manager and client, as seen in papermill 2.7 with nbclient 0.11.
"""

import contextlib
import copy
import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
from nbclient.exceptions import CellExecutionError
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager

from explore import host
from explore.batch.kernels.supervisor import Supervisor
from explore.batch.plans import values
from explore.batch.plans.notebooks import is_parameters_cell
from explore.batch.plans.plan import Entry
from explore.batch.toolchains.environments import Environment
from explore.errors import one_line
from explore.results import Result, Results
from explore.results.cases import identity
from explore.results.recording import MIME_TYPE, read_record
from explore.results.result import split_duplicates
from explore.runs.store import Executed, Execution, Failure, Status

_THREAD_LIMITS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("NUMBA_NUM_THREADS", "POCL_MAX_PTHREAD_COUNT"),
)


@dataclass(frozen=True)
class Setting:
    """The environment, working folder, supervisor and variables of one kernel."""

    environment: Environment
    folder: Path
    supervisor: Supervisor
    inherited: Mapping[str, str]  # environment variables


class _Tracker(NotebookExecutionManager):  # type: ignore[misc]
    """Remembers which cell is running, and which one raised."""

    cell: int | None = None
    raised: Any = None

    def cell_start(self, cell: Any, cell_index: int | None = None, **kwargs: Any) -> None:
        if cell.cell_type == "code" and cell.source.strip():
            self.cell = cell_index
        super().cell_start(cell, cell_index, **kwargs)

    def cell_exception(self, cell: Any, cell_index: int | None = None, **kwargs: Any) -> None:
        self.raised = kwargs["exception"]
        super().cell_exception(cell, cell_index)


class _Client(PapermillNotebookClient):  # type: ignore[misc]
    """Keeps records and exceptions as they arrive, so that a later `clear_output` loses none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recorded: list[Result] = []
        self.origins: dict[str, int] = {}
        self.headlines: list[str] = []

    def execute_cell(self, cell: Any, cell_index: int) -> None:
        self._errors: list[Any] = []
        super().execute_cell(cell, cell_index)
        # From a widget, a thread, %%capture or %run, an exception is displayed and the cell still
        # reports success.
        if self._errors and "raises-exception" not in cell.metadata.tags:
            if self._errors[0] not in cell.outputs:
                cell.outputs.append(self._errors[0])
            raise CellExecutionError.from_cell_and_msg(cell, self._errors[0])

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


def execute(entry: Entry, pending: Execution, setting: Setting) -> Executed:
    """Run the entry's notebook, and return it with `pending` filled in."""
    try:
        return _execute(entry, pending, setting)
    except OSError as error:
        return Executed(pending.ended("error", one_line(error)))


def _execute(entry: Entry, pending: Execution, setting: Setting) -> Executed:
    document, supervisor = _with_parameters(entry), setting.supervisor
    tracker = _Tracker(document, progress_bar=False, autosave_cell_every=0)
    started = time.monotonic()
    status: Status = "finished"
    failure = None

    tracker.notebook_start()
    launch = supervisor.launch(
        setting.environment.python, setting.folder, _variables(pending, setting)
    )
    with launch as (manager, arguments):
        patience = 2 * math.ceil(entry.timeout) + 60  # the supervisor's limit is the one that acts
        client = _Client(tracker, km=manager, startup_timeout=patience, iopub_timeout=patience)
        client.extra_arguments = ["--HistoryManager.hist_file=:memory:"]
        try:
            with (
                supervisor.time_limit(entry.timeout),
                client.setup_kernel(cleanup_kc=False, **arguments),
            ):
                client.execute(cleanup_kc=False)
            if tracker.raised:
                status, failure = "error", Failure(_raised(tracker.raised), tracker.cell)
        except Exception as error:
            status, message = _died(supervisor, entry.timeout, error)
            failure = Failure(message, tracker.cell, supervisor.final_stack())
        finally:
            with contextlib.suppress(Exception):  # the guard cleans up after any kernel
                client._cleanup_kernel()
        versions, variables = supervisor.notes(pending.versions)
    if failure and failure.cell is not None and not tracker.raised:
        _mark_failed(tracker, failure)
    tracker.notebook_complete()

    results, duplicate = split_duplicates(client.recorded)
    if not failure and duplicate:
        status, failure = "error", Failure(duplicate)
    if hidden := setting.environment.wrong_version(versions):  # its results would mislead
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
            cell.outputs = _joined(cell.outputs)
    return Executed(execution, document, variables)


def _joined(outputs: list[Any]) -> list[Any]:
    """Text arrives in pieces, which may part anywhere. A finished progress bar is dropped."""
    joined: list[Any] = []
    shown = (output for output in outputs if output.get("data") != {"text/plain": ""})
    for stream, group in itertools.groupby(shown, lambda output: output.get("name")):
        if stream:
            text = "".join(output.text for output in group)
            joined.append(nbformat.v4.new_output("stream", name=stream, text=text))
        else:
            joined += group
    return joined


def _variables(pending: Execution, setting: Setting) -> dict[str, str]:
    variables = {
        host.SEED_VARIABLE: str(pending.seed),
        "PYTHONHASHSEED": str(pending.seed % 2**32),
        host.CORES_VARIABLE: str(pending.threads),
    }
    if pending.device:
        variables[host.DEVICE_VARIABLE] = pending.device
    has_every_core = pending.threads >= host.cores()
    shares = {} if has_every_core else dict.fromkeys(_THREAD_LIMITS, str(pending.threads))
    return {**shares, **setting.environment.variables(setting.inherited), **variables}


def _with_parameters(entry: Entry) -> nbformat.NotebookNode:
    # papermill's own injection would turn tuples and paths into strings.
    document = copy.deepcopy(entry.notebook.document)
    if entry.injected:
        last = max(i for i, cell in enumerate(document.cells) if is_parameters_cell(cell))
        cell = nbformat.v4.new_code_cell(
            values.assignments(entry.injected, entry.notebook.parameters)
        )
        cell.metadata.tags = ["injected-parameters"]
        document.cells.insert(last + 1, cell)
    document.metadata.papermill = {"parameters": values.to_json(entry.injected)}
    document.metadata.kernelspec = {
        "name": "python3",
        "display_name": "Python 3",
        "language": "python",
    }
    return document


def _raised(error: Any) -> str:
    if error.ename == "SystemExit":
        return f"The notebook called sys.exit({error.evalue}) before its end."
    message = str(error.evalue).strip().partition("\n")[0][:300]
    return f"{error.ename}: {message}" if message else str(error.ename)


def _died(supervisor: Supervisor, timeout: float, error: Exception) -> tuple[Status, str]:
    if supervisor.stopped == "timeout":
        return "timeout", f"Stopped at the time limit of {timeout:g} s; --timeout raises it."
    if supervisor.stopped:
        return supervisor.stopped, "The run was interrupted."
    if ending := supervisor.ending():
        return "crash", f"The kernel {ending}."
    return "crash", f"The kernel was lost ({one_line(error)})."


def _mark_failed(tracker: _Tracker, failure: Failure) -> None:
    """Leave the cause in the cell too, for whoever opens the executed notebook."""
    cell = tracker.nb.cells[failure.cell]
    tracker.cell_exception(cell, failure.cell, exception=None)
    lines = [failure.message, *failure.stack.splitlines()]
    cell.outputs.append(
        nbformat.v4.new_output("error", ename="Stopped", evalue=failure.message, traceback=lines)
    )
