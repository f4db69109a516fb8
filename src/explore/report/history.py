"""The stored runs of a folder, each as a small digest, so that years of them read quickly."""

import contextlib
import hashlib
import json
import os
import warnings
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explore.batch import store
from explore.batch.store import Execution, Known, Run
from explore.errors import InputError
from explore.files import write_atomically
from explore.results import Result
from explore.results.collection import flatten
from explore.results.result import FINDINGS, UNTRIED, Verdict, identity

if TYPE_CHECKING:
    import pandas

_CACHE_FILE = ".digest.json"
_CACHE_VERSION = 2


@dataclass(frozen=True)
class Trace:
    """What the summary needs of one past execution. Cases are keyed by `case_id`."""

    status: str
    source: str
    toolchain: str
    setting: str
    hardware: str
    seconds: float
    counts: dict[Verdict, int]
    findings: dict[str, str]  # to its verdict
    untried: list[str]
    ratios: dict[str, float]


@dataclass(frozen=True)
class Digest:
    folder: Path
    started: datetime
    series: str | None
    one_off: bool
    complete: bool
    marks: list[str]
    notebooks: dict[str, Trace]

    @property
    def id(self) -> str:
        return self.folder.name


@dataclass(frozen=True)
class History:
    runs: list[Digest]  # oldest first
    unreadable: list[str]  # a sentence for each run that was passed over

    def last_seconds(self) -> dict[str, float]:
        traces = (pair for run in self.runs for pair in run.notebooks.items())
        return {name: trace.seconds for name, trace in traces if trace.status == "finished"}

    def newest(self, out: Path) -> Digest:
        if not self.runs:
            raise _no_runs(out, self.unreadable)
        return self.runs[-1]


def _no_runs(out: Path, reasons: list[str]) -> InputError:
    why = " ".join(reasons) or "Make one with: explore run"
    return InputError(f"There are no runs in {out} to read. {why}")


def load_run(out: Path, reference: str | None, stored: History | None = None) -> Run:
    """The run that is named, or else the newest readable one."""
    if reference:
        return store.load(store.find(out, reference))
    return store.load((stored or read_history(out)).newest(out).folder)


def read_history(out: Path) -> History:
    runs, unreadable = [], []
    for folder in store.run_folders(out):
        try:
            runs.append(_cached_digest(folder))
        except (InputError, OSError) as error:
            unreadable.append(str(error).replace(f"{out}{os.sep}", "", 1))
    return History(sorted(runs, key=lambda run: (run.started, run.id)), unreadable)


def history(out: str | os.PathLike[str] = "reports") -> "pandas.DataFrame":
    """Every result of every stored run: `run`, `started`, `notebook`, then as in `to_frame`."""
    import pandas

    labels = []
    results: list[Result] = []
    if not (folders := store.run_folders(Path(out))):
        raise _no_runs(Path(out), [])
    for folder in folders:
        try:
            run = store.load(folder)
        except InputError as error:
            warnings.warn(f"Passed over: {error}", stacklevel=2)
            continue
        for each in run.notebooks:
            label = (run.id, run.started, run.series.one_off, each.name, each.status)
            labels += [label] * len(each.results)
            results += each.results
    names = ["run", "started", "one_off", "notebook", "status"]
    columns, rows = flatten(results, reserved=names)
    frames = [pandas.DataFrame(labels, columns=names), pandas.DataFrame(rows, columns=columns)]
    return pandas.concat(frames, axis="columns")


def case_id(result: Result) -> str:
    return _fingerprint(identity(result))


def is_timed(result: Result) -> bool:
    ratio = result.metrics.get("ratio")
    return ratio is not None and (ratio.unit, ratio.better) == ("x", "lower")


def mark_id(mark: Known) -> str:
    """Renewing a mark keeps its id; a new note says that someone has looked again."""
    return _fingerprint([mark.check, mark.cause, mark.case, mark.note])


def setting_of(execution: Execution) -> str:
    """Equal for two executions of a notebook whose verdicts can be compared."""
    return _fingerprint([execution.parameters, execution.device])


def hardware_of(execution: Execution) -> str:
    """Equal, beyond that, for two whose timings can be."""
    return _fingerprint([execution.host.get("devices"), execution.threads])


def digest_of(run: Run) -> Digest:
    traces = {execution.name: _trace(execution) for execution in run.notebooks}
    marks, series = list(map(mark_id, run.known)), run.series
    return Digest(run.folder, run.started, series.name, series.one_off, run.complete, marks, traces)


def _trace(execution: Execution) -> Trace:
    results = execution.results
    return Trace(
        status=execution.status,
        source=execution.source,
        toolchain=execution.toolchain,
        setting=setting_of(execution),
        hardware=hardware_of(execution),
        seconds=execution.seconds,
        counts=results.counts(),
        findings={case_id(r): r.verdict for r in results if r.verdict in FINDINGS},
        untried=[case_id(r) for r in results if r.verdict in UNTRIED],
        ratios={case_id(r): r.metrics["ratio"].value for r in results if is_timed(r)},
    )


def _cached_digest(folder: Path) -> Digest:
    if not (folder / "run.json").exists():
        raise InputError(f"{folder} has lost its run.json.")
    source = (folder / "run.json").stat()
    stamp = [_CACHE_VERSION, source.st_size, source.st_mtime_ns]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        kept = json.loads((folder / _CACHE_FILE).read_bytes())
        if kept.pop("stamp") == stamp:
            kept["started"] = datetime.fromisoformat(kept["started"])
            kept["notebooks"] = {name: Trace(**trace) for name, trace in kept["notebooks"].items()}
            return Digest(folder, **kept)
    digest = digest_of(store.load(folder))
    fields = {name: value for name, value in asdict(digest).items() if name != "folder"}
    with contextlib.suppress(OSError):  # a read-only folder is only slower
        write_atomically(folder / _CACHE_FILE, json.dumps({**fields, "stamp": stamp}, default=str))
    return digest


def _fingerprint(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
