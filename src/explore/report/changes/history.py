"""The stored runs of a folder, and which of them a run is compared with.

Each is held as a small digest, so that years of them read quickly.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import pydantic

from explore import validate
from explore.errors import InputError
from explore.files import write_atomically
from explore.report.changes.accepted import Accepted, outcome
from explore.results import FINDINGS, Result, Verdict
from explore.results.cases import case_id, fingerprint
from explore.results.verdicts import UNTRIED
from explore.runs import store
from explore.runs.store import Execution, Known, Run

_T = TypeVar("_T")
_DIGEST_FILE, _SAMPLES_FILE = ".digest.json", ".samples.json"
_CACHE_VERSION = 5
_BAD_CACHE = (OSError, ValueError, LookupError, TypeError)
_CLOCK_SLACK = timedelta(hours=1)
_MOST_SAMPLED_RUNS = 52
_MOST_SAMPLES = 500_000  # cases times runs, for one notebook
_LATE_START = 0.05  # last Monday's run may have started a little later in the day than today's


@dataclass(frozen=True)
class Trace:
    """What the summary needs of one past execution. Cases are keyed by `case_id`."""

    status: str
    source: list[str]  # each spelling of the notebook's path
    toolchain: str
    setting: str  # a fingerprint of its device and its parameters, but for the absolute paths
    paths: list[list[str]]  # each spelling of each of those
    hardware: str
    seconds: float
    counts: dict[Verdict, int]
    findings: dict[str, str]  # to its `outcome`
    untried: list[str]
    ratios: dict[str, float]

    @property
    def lineage(self) -> list[str]:
        """What an entry keeps when it is renamed. The file comes last, as it may be renamed too."""
        return [self.setting, self.toolchain, Path(self.source[0]).name]

    def is_like(self, other: "Trace") -> bool:
        """Whether the verdicts of the two can be compared."""
        return self.setting == other.setting and all(map(is_same_path, self.paths, other.paths))


def is_same_path(one: Sequence[str], other: Sequence[str]) -> bool:
    return any(ours == theirs for ours, theirs in zip(one, other, strict=True))


@dataclass(frozen=True)
class Digest:
    """What the summary needs of one past run."""

    folder: Path
    started: datetime
    moment: datetime  # its place in the history: `started`, unless its clock was ahead
    series: str | None
    one_off: bool
    complete: bool
    known: list[Known]
    stamped_later: list[str]
    notebooks: dict[str, Trace]

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def plan(self) -> str | None:
        """The name of its plan, or None for a one-off."""
        return None if self.one_off else self.series

    @property
    def is_misdated(self) -> bool:
        return self.started - self.moment > _CLOCK_SLACK

    @property
    def has_pages(self) -> bool:
        return (self.folder / "index.html").exists()  # which is written last


_DIGEST = pydantic.TypeAdapter(Digest)
Since = timedelta | Digest | None  # what --since asks for


@dataclass(frozen=True)
class Unreadable:
    """A run that is damaged, or of a newer format."""

    id: str
    why: str
    last_known: Digest | None  # from its cache, if it could be read once

    def may_follow(self, earlier: Digest | None, plan: str | None) -> bool:
        """Whether it could be a run of `plan` that started after `earlier`."""
        if self.last_known:
            is_later = not earlier or self.last_known.started > earlier.moment
            return is_later and self.last_known.plan == plan
        return not earlier or earlier.is_misdated or self.id > earlier.id


class Samples(TypedDict):
    """The figures of one past execution: for each `case_id`, its verdict and its metrics."""

    versions: dict[str, str]
    cases: dict[str, tuple[str, dict[str, float]]]


class History:
    """The runs of the reports folder `out`, oldest first, and those that cannot be read."""

    def __init__(self, out: Path) -> None:
        runs, self.unreadable = [], list[Unreadable]()
        for folder in store.run_folders(out):
            try:
                revive = functools.partial(_revived, folder)
                runs.append(_cached(folder / _DIGEST_FILE, lambda r: asdict(digest_of(r)), revive))
            except (InputError, OSError) as error:
                why = str(error).replace(f"{out}{os.sep}", "", 1)
                self.unreadable.append(Unreadable(folder.name, why, _last_known(folder)))
        self.out, self.runs = out, _in_order(runs)
        self.accepted = Accepted(out, self.runs)
        self._samples = functools.lru_cache(_MOST_SAMPLED_RUNS + 1)(_samples)

    def last_seconds(self) -> dict[str, float]:
        traces = (pair for run in self.runs for pair in run.notebooks.items())
        return {name: trace.seconds for name, trace in traces if trace.status == "finished"}

    def newest(self) -> Digest:
        if not self.runs:
            raise no_runs(self.out, [each.why for each in self.unreadable])
        return self.runs[-1]

    def sampled(self, runs: list[Digest], execution: Execution) -> list[tuple[Digest, Samples]]:
        """This notebook's figures in the newest of `runs`: as many as can be read in a moment."""
        most = min(_MOST_SAMPLED_RUNS, 1 + _MOST_SAMPLES // max(1, len(execution.results)))
        return [(run, self._samples(run.folder)[execution.name]) for run in runs[-most:]]


def no_runs(out: Path, reasons: list[str]) -> InputError:
    why = " ".join(reasons) or "Make one with: explore run"
    return InputError(f"There are no runs in {out} to read. {why}")


def load_run(out: Path, reference: str | None) -> Run:
    """The run that is named, or else the newest. An older one never stands in for the newest."""
    if reference:
        return store.load(store.find(out, reference))
    history = History(out)
    newest = history.newest()
    for lost in history.unreadable:
        if lost.may_follow(newest, lost.last_known.plan if lost.last_known else None):
            raise InputError(
                f"The newest run cannot be read: {lost.why} To use the one before it, name that "
                f"run: {newest.id}"
            )
    return store.load(newest.folder)


def _in_order(runs: list[Digest]) -> list[Digest]:
    """Oldest first. A run whose clock was ahead goes where it really took place."""
    now, moments = datetime.now(UTC), {run.id: run.started for run in runs}
    for run in runs:
        if run.started > now + _CLOCK_SLACK:
            written = datetime.fromtimestamp((run.folder / "run.json").stat().st_mtime, UTC)
            moments[run.id] = min(moments[run.id], written, now)
        for earlier in moments.keys() & run.stamped_later:
            moments[earlier] = min(moments[earlier], run.started - timedelta(microseconds=1))
    placed = (replace(run, moment=moments[run.id]) for run in runs)
    return sorted(placed, key=lambda run: (run.moment, run.started, run.id))


def is_timed(result: Result) -> bool:
    """Whether it has the ratio of a race against the same work. No other ratio holds steady."""
    ratio = result.metrics.get("ratio")
    is_unlike = float(result.metrics.get("outputs_differ", 0))
    return ratio is not None and (ratio.unit, ratio.better) == ("x", "lower") and not is_unlike


def digest_of(run: Run) -> Digest:
    return Digest(
        folder=run.folder,
        started=run.started,
        moment=run.started,
        series=run.series.name,
        one_off=run.series.one_off,
        complete=run.complete,
        known=run.known,
        stamped_later=run.stamped_later,
        notebooks={execution.name: _trace(run, execution) for execution in run.notebooks},
    )


def samples_of(execution: Execution) -> Samples:
    cases: dict[str, tuple[str, dict[str, float]]] = {
        case_id(result): (result.verdict, {name: m.value for name, m in result.metrics.items()})
        for result in execution.results
    }
    return Samples(versions=execution.versions, cases=cases)


def _trace(run: Run, execution: Execution) -> Trace:
    results, paths = execution.results, []

    def spellings(path: str) -> list[str]:
        """As it was stored, from the plan's folder, and from the folder of the command."""
        bases = [run.plan_file and str(Path(run.plan_file).parent), run.project]
        is_absolute = Path(path).is_absolute()
        return [path, *(os.path.relpath(path, b) if b and is_absolute else path for b in bases)]

    def take_paths_out(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: take_paths_out(value[name]) for name in sorted(value)}
        if isinstance(value, list):
            return list(map(take_paths_out, value))
        if isinstance(value, str) and Path(value).is_absolute():
            paths.append(spellings(value))
            return {"path": len(paths)}
        return value

    return Trace(
        status=execution.status,
        source=spellings(execution.source),
        toolchain=execution.toolchain,
        setting=fingerprint([take_paths_out(execution.parameters), execution.device]),
        paths=paths,
        hardware=execution.hardware,
        seconds=execution.seconds,
        counts=results.counts(),
        findings={case_id(r): outcome(r) for r in results if r.verdict in FINDINGS},
        untried=[case_id(r) for r in results if r.verdict in UNTRIED],
        ratios={case_id(r): r.metrics["ratio"].value for r in results if is_timed(r)},
    )


def _cached(path: Path, make: Callable[[Run], Any], revive: Callable[[Any], _T]) -> _T:
    """`revive` of the JSON that `make` gives for a run, kept in `path` until the run changes."""
    stamp = [_CACHE_VERSION, *store.stamp(path.parent)]
    with contextlib.suppress(*_BAD_CACHE):
        if (kept := json.loads(path.read_bytes()))["stamp"] == stamp:
            return revive(kept["content"])
    content = make(store.load(path.parent))
    text = json.dumps({"stamp": stamp, "content": content}, default=str, separators=(",", ":"))
    with contextlib.suppress(OSError):  # a read-only folder is only slower
        write_atomically(path, text)
    return revive(json.loads(text)["content"])


def _revived(folder: Path, stored: dict[str, Any]) -> Digest:
    return _DIGEST.validate_python(stored | {"folder": folder})


def _last_known(folder: Path) -> Digest | None:
    with contextlib.suppress(*_BAD_CACHE):
        return _revived(folder, json.loads((folder / _DIGEST_FILE).read_bytes())["content"])
    return None


def _samples(folder: Path) -> dict[str, Samples]:
    path = folder / _SAMPLES_FILE
    return _cached(path, lambda run: {each.name: samples_of(each) for each in run.notebooks}, dict)


def parse_since(text: str | None, out: Path) -> Since:
    """A duration with its unit, such as 7d, or a run."""
    if text is None:
        return None
    if re.fullmatch(r"[\d.]+ *[A-Za-z]+", text.strip()):
        return timedelta(seconds=validate.duration(text, "--since"))
    return digest_of(store.load(store.find(out, text)))


class Past:
    """A run, its digest `now`, and the runs before it, oldest first."""

    def __init__(self, run: Run, history: History, since: Since) -> None:
        stored = (each for each in history.runs if each.id == run.id)
        self.now = now = next(stored, None) or digest_of(run)  # it may be from another folder
        self.run, self.history, self.load = run, history, functools.cache(store.load)
        place = (now.moment, now.started, now.id)
        earlier = (past for past in history.runs if (past.moment, past.started, past.id) < place)
        self.related = [  # the runs of its plan; or, for a one-off, all runs
            past for past in earlier if now.one_off or (not past.one_off and past.plan == now.plan)
        ]
        self.candidates = self.related  # those that --since allows as a baseline
        self.unreadable = [lost for lost in history.unreadable if lost.id < now.id]
        self.by_name_alone = not now.one_off  # in a plan, an entry's name says which notebook it is
        self.period_start: datetime | None = None  # later runs belong to the same period
        self.notes: list[str] = []
        if isinstance(since, Digest):  # whoever named it means it
            self.candidates, self.unreadable, self.by_name_alone = [since], [], True
        elif since:
            latest = now.moment - since * (1 - _LATE_START)
            old_enough = [past for past in self.related if past.moment <= latest]
            self.candidates = old_enough or self.related[:1]
            if self.related and not old_enough:
                self.notes.append("No run is as old as --since asks, so the oldest is used.")
        elif not now.one_off:
            self.period_start = now.moment - run.series.period * (1 - _LATE_START)

    def having(self, name: str, among: Sequence[Digest]) -> list[Digest]:
        """Those with this notebook. Outside a plan, it must be the same file as well."""
        source = self.now.notebooks[name].source
        return [
            run
            for run in among
            if (trace := run.notebooks.get(name))
            and (self.by_name_alone or is_same_path(trace.source, source))
        ]

    def like(self, name: str, until: Digest | None = None) -> list[Digest]:
        """Those with this notebook at the same parameters and on the same kind of device."""
        ours = self.now.notebooks[name]
        runs = [run for run in self.related if not until or run.moment <= until.moment]
        return [run for run in self.having(name, runs) if ours.is_like(run.notebooks[name])]

    def of_earlier_periods(self, runs: Sequence[Digest]) -> list[Digest]:
        """Those of `runs` from before this period, or the oldest if all are from this one."""
        start = self.period_start
        return [run for run in runs if not start or run.moment <= start] or [*runs[:1]]

    def baselines(self, name: str) -> list[Digest]:
        """The run of the previous period, and then the latest run if that is another.

        With the latest alone, running a plan twice would hide what the first run had found.
        """
        ours, named = self.now.notebooks[name], self.having(name, self.candidates)
        if not named:
            return []

        def both_skipped(run: Digest) -> bool:
            return ours.status == run.notebooks[name].status == "skipped"

        def merit(run: Digest) -> tuple[bool, ...]:
            """A complete run is preferred, since nobody may have read an incomplete one."""
            trace = run.notebooks[name]
            is_no_trial = trace.toolchain in ("", ours.toolchain)  # of some other release
            return ours.is_like(trace), trace.status == "finished", is_no_trial, run.complete

        def best(runs: Sequence[Digest]) -> Digest:
            """The newest of most merit. A notebook is newly skipped only once."""
            return runs[-1] if both_skipped(runs[-1]) else max(reversed(runs), key=merit)

        latest = best(named)
        usable = [run for run in named if run is latest or all(merit(run)[:2]) or both_skipped(run)]
        previous = best(self.of_earlier_periods(usable))
        return [latest] if previous is latest else [previous, latest]
