"""Handing each notebook to a worker with its device, and once more if that worker is lost.

A task is tied to one worker. Left to choose, Dask would try a lost task up to four times, and would
wait without end for a device whose last worker has gone.
"""

import contextlib
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from explore import host, packages
from explore.batch.cluster import connection
from explore.batch.cluster.connection import Access, Worker
from explore.batch.cluster.worker import inputs_of, pack, stop, work
from explore.batch.plans.plan import Entry
from explore.batch.runner import NEVER_STARTED, Job, Report
from explore.errors import InputError, one_line
from explore.runs.store import Executed, Execution

_POLL_SECONDS = 0.2
_ASKED_AT_ONCE = 32  # workers
_GRACE_SECONDS = 10  # for a nanny to restart a worker, or for a stopped kernel's results


@dataclass
class _Task:
    entry: Entry
    pending: Execution
    worker: Worker | None = None
    future: Any = None
    lost: list[str] = field(default_factory=list)  # the workers that it was on
    stranded_since: float | None = None
    document: Any = None  # the executed notebook, once it is back

    @property
    def kind(self) -> str:
        return self.entry.device or "cpu"


class Cluster(contextlib.ExitStack):
    """Executes a run's notebooks on the workers of a Dask scheduler."""

    def __init__(self, access: Access, jobs: int | None, say: Callable[[str], None]) -> None:
        super().__init__()
        self._client = connection.connect(access)
        self.callback(self._client.close, timeout=connection.CONNECT_SECONDS)
        self._jobs, self._say = jobs, say
        self._workers: dict[str, Worker] = {}  # by address
        self._look()
        self._needs: dict[str, list[str]] = {}
        self._stopped_at: float | None = None

    @property
    def devices(self) -> list[str]:
        return [kind for kind in host.DEVICES if any(w.has(kind) for w in self._workers.values())]

    def expect(self, entries: Sequence[Entry], pending: Sequence[Execution]) -> list[Execution]:
        self._inputs = {entry.name: inputs_of(entry) for entry in entries}
        self._look()
        for entry in entries:
            # Settled now: if the one worker with its packages is lost, it must not become a skip.
            required = entry.notebook.needs.requires
            self._needs[entry.name] = required if self._having(entry, required) else []
            if not entry.skip and not self._suited(entry):
                kind = entry.device or "cpu"
                raise InputError(f"{entry.name}: no worker with a {kind} device can be used.")
        nowhere = {"name": "no host", "system": "none", "cores": 0, "devices": {}}
        return [replace(each, host=nowhere) for each in pending]

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or time.monotonic()

    def execute(self, jobs: Sequence[Job], report: Report) -> None:
        tasks = [_Task(*job) for job in jobs]
        while tasks:
            try:
                self._look()
            except Exception as error:
                why = f"The scheduler was lost ({one_line(error)})."
                for task in tasks:
                    last = self._arrived(task) or task.pending.ended("interrupted", why)
                    report(Executed(last, task.document))
                return
            for task in list(tasks):
                busy = [other for other in tasks if other.future]
                if ended := self._follow(task) if task.future else self._start(task, busy, report):
                    tasks.remove(task)
                    ended = replace(ended, host=ended.host | {"lost": task.lost})
                    report(Executed(ended, task.document))
            if tasks:
                time.sleep(_POLL_SECONDS)

    def _look(self) -> None:
        """List the workers anew. One that comes back at the same address is surveyed again."""

        def current(worker: Worker) -> Worker:
            if known := self._workers.get(worker.address):
                return replace(known, load=worker.load)
            return connection.surveyed(self._client, worker, self._say)

        with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:  # each may first have to import explore
            listed = pool.map(current, connection.workers(self._client))
        self._workers = {worker.address: worker for worker in listed}

    def _having(self, entry: Entry, required: Sequence[str]) -> list[Worker]:
        return [
            worker
            for worker in self._workers.values()
            if worker.versions and worker.has(entry.device)
            if all(packages.is_among(name, worker.versions) for name in required)
        ]

    def _suited(self, entry: Entry) -> list[Worker]:
        """The workers that may run it. If some declare `cpu=N`, only those get CPU notebooks."""
        able = self._having(entry, self._needs[entry.name])
        return [worker for worker in able if (entry.device or "cpu") in worker.resources] or able

    def _start(self, task: _Task, busy: Sequence[_Task], report: Report) -> Execution | None:
        """Send the task if a worker has room. Returns its final state if it can never start."""
        entry, kind = task.entry, task.kind
        if entry.skip:
            return task.pending.ended("skipped", entry.skip)
        if self._stopped_at:
            return task.pending.ended("interrupted", NEVER_STARTED)
        if not (suited := self._suited(entry)):
            task.stranded_since = task.stranded_since or time.monotonic()
            if time.monotonic() - task.stranded_since < _GRACE_SECONDS:
                return None
            why = f"No worker that has a {kind} device and its packages is left."
            return task.pending.ended("error", why)
        task.stranded_since = None

        def room(worker: Worker) -> int:
            there = [t.kind for t in busy if t.worker and t.worker.address == worker.address]
            return min(worker.slots - len(there), worker.room_for(kind) - there.count(kind))

        def preference(worker: Worker) -> tuple[bool, bool, bool, int]:
            """Prefer an idle worker, and keep accelerators free for notebooks that need them."""
            is_plain = worker.resources.keys() <= {kind, "cpu"}
            return room(worker) > 0, worker.load < worker.slots, is_plain, room(worker)

        worker = max(suited, key=preference)
        if room(worker) > 0 and len(busy) < (self._jobs or len(busy) + 1):
            try:
                self._send(task, worker)
            except OSError as error:
                return task.pending.ended("error", f"It could not be sent: {one_line(error)}")
            report(Executed(task.pending))
        return None

    def _send(self, task: _Task, worker: Worker) -> None:
        entry = task.entry
        task.pending = replace(task.pending, host=task.pending.host | {"worker": worker.name})
        key = f"explore-{uuid.uuid4().hex}"
        parcel = pack(key, entry, task.pending, self._inputs[entry.name], worker.slots)
        declared = worker.resources.get(task.kind)
        share = {declared[0]: 1} if declared else None  # held against other runs on the cluster
        task.worker = worker
        with warnings.catch_warnings(action="ignore"):  # that the task is large
            task.future = self._client.submit(
                work, parcel, key=key, workers=[worker.address], resources=share
            )

    def _follow(self, task: _Task) -> Execution | None:
        """The task's final state, if it has ended. If its worker was lost, it is retried once."""
        assert task.worker
        if arrived := self._arrived(task):
            return arrived
        if task.worker.address in self._workers and not task.future.done():
            if not self._stopped_at:
                return None
            with contextlib.suppress(Exception):
                connection.ask(self._client, task.worker, stop, task.future.key, patience=2)
            if time.monotonic() - self._stopped_at < _GRACE_SECONDS:
                return None
            return task.pending.ended("interrupted", "The run was interrupted.")
        task.future.cancel()
        task.lost.append(task.worker.name)
        task.future = task.worker = None
        if len(task.lost) > 1:
            names = " and then ".join(task.lost)
            return task.pending.ended("crash", f"Its worker was lost twice: {names}.")
        self._say(f"Worker {task.lost[0]} was lost, so {task.entry.name} runs once more.")
        return None

    def _arrived(self, task: _Task) -> Execution | None:
        import distributed

        if not (task.future and task.worker and task.future.status in ("finished", "error")):
            return None
        try:
            returned: Executed = pickle.loads(task.future.result(timeout=300))
        except (distributed.KilledWorker, TimeoutError):
            return None
        except Exception as error:
            return task.pending.ended("error", f"Worker {task.worker.name}: {one_line(error)}")
        ended, task.document = returned.execution, returned.document
        return replace(ended, host=ended.host | {"worker": task.worker.name})
