"""What a run's summary says, before it is HTML or Markdown."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import get_args
from urllib.parse import quote

from explore.batch import store
from explore.batch.store import Execution, Known, Run
from explore.report import findings, versions
from explore.report.baselines import Past, Since, past_of
from explore.report.changes import LOSSES, REGRESSIONS, Change, Kind, changes_between
from explore.report.findings import Finding, Standing
from explore.report.history import Digest, History, Trace, hardware_of, setting_of
from explore.report.wording import day
from explore.results import Result, display
from explore.results.result import FINDINGS, case_text, identity
from explore.words import plural, some

_GAP = 1.5  # times the plan's period
_NOTED_RUNS = 52


@dataclass(frozen=True)
class Line:
    """Cases of one notebook that have one cause, or failing that one check."""

    label: str
    notebook: str
    subject: str
    results: list[Result]
    example: str
    link: str  # to the evidence, from the reports folder
    attention: bool
    first_seen: datetime | None = None
    mark: Known | None = None


@dataclass(frozen=True)
class Card:
    execution: Execution
    link: str
    findings: list[Line]
    trend: list[Digest]  # the earlier runs of this notebook at this setting


@dataclass
class Summary:
    run: Run
    cards: list[Card] = field(default_factory=list)
    changes: list[Line] = field(default_factory=list)
    baselines: dict[str, datetime] = field(default_factory=dict)  # by run id
    context: dict[str, list[str]] = field(default_factory=dict)  # what else changed, and where
    notes: list[str] = field(default_factory=list)  # on the history
    uncompared: list[str] = field(default_factory=list)  # notebooks whose parameters changed
    left_out: list[str] = field(default_factory=list)
    scheduled: "Summary | None" = None  # for a one-off, that of the newest run of a whole plan

    @property
    def due(self) -> datetime:
        return self.run.started + timedelta(seconds=self.run.series.every_seconds)

    @property
    def tables(self) -> list[versions.Table]:
        return versions.tables(self.run)

    @property
    def regressed(self) -> bool:
        return any(line.attention and line.label in REGRESSIONS for line in self.changes)

    @property
    def concerns(self) -> list[str]:
        """Why it needs attention, in a few words each. Empty if it does not."""
        said = [] if self.run.complete else ["the run is incomplete"]
        if unfinished := sum(not execution.ok for execution in self.run.notebooks):
            said.append(f"{unfinished} of {plural(len(self.cards), 'notebook')} did not finish")
        if self.left_out:
            said.append(f"{plural(len(self.left_out), 'notebook')} left out")
        for kind in (*REGRESSIONS, *LOSSES):
            if count := _cases(line for line in self.changes if line.label == kind):
                said.append(f"{count:,} {kind}")
        if count := _cases(line for card in self.cards for line in card.findings):
            said.append(f"{plural(count, 'finding')} not marked as known")
        if all(execution.status == "skipped" for execution in self.run.notebooks):
            said.append("every notebook was skipped")
        return said

    @property
    def verdict(self) -> str:
        concerns = "; ".join(self.concerns)
        return f"Needs attention: {concerns}." if concerns else "Nothing needs attention."

    @property
    def known_cases(self) -> int:
        lines = [line for card in self.cards for line in card.findings]
        return sum(len(line.results) for line in lines if not line.attention)


def summarize(run: Run, history: History, since: Since = None) -> Summary:
    past = past_of(run, history, since)
    summary = Summary(run, notes=_history_notes(run, past, history))
    load = functools.cache(store.load)
    for execution in run.notebooks:
        like = past.like(execution)
        found = findings.open_findings(run, execution, past)
        link = linker(run, execution)
        summary.cards.append(
            Card(execution, link(None), _finding_lines(found, execution, link), like)
        )
        if baseline := past.baseline(execution):
            traces = [r.notebooks[execution.name] for r in like if r.started <= baseline.started]
            _compare(summary, load(baseline.folder), execution, found, traces)
        elif past.candidates and execution.results:
            added = [Change("new", result, "a new notebook") for result in execution.results]
            summary.changes += _change_lines(added, execution, link, set(), "the whole notebook")
    if past.candidates and not run.series.one_off:
        _note_left_out(summary, past.candidates[-1], load)
    summary.changes.sort(key=lambda line: get_args(Kind).index(line.label))
    summary.notes += _unused_marks(run)
    if run.series.one_off and (whole := [r for r in past.related if not r.one_off]):
        summary.scheduled = summarize(load(whole[-1].folder), history)
    return summary


def _cases(lines: Iterable[Line]) -> int:
    return sum(len(line.results) for line in lines if line.attention)


def linker(run: Run, execution: Execution) -> Callable[[Result | None], str]:
    page = f"runs/{quote(run.id)}/{quote(execution.name)}.html"
    cells = dict(zip(map(id, execution.results), execution.cells, strict=True))
    return lambda result: f"{page}#explore-cell-{cells[id(result)]}" if result else page


def _compare(
    summary: Summary,
    earlier: Run,
    new: Execution,
    found: Sequence[Finding],
    traces: Sequence[Trace],
) -> None:
    (old,) = [execution for execution in earlier.notebooks if execution.name == new.name]
    summary.baselines[earlier.id] = earlier.started
    for difference in _context(old, new):
        summary.context.setdefault(difference, []).append(new.name)
    if setting_of(old) != setting_of(new) and new.status != "skipped":
        summary.uncompared.append(new.name)
        return
    here, there = linker(summary.run, new), linker(earlier, old)
    present = set(map(id, new.results))
    moves = list(changes_between(old, new, traces))
    excused = {identity(finding.result) for finding in found if finding.standing == "known"}
    summary.changes += _change_lines(
        [c for c in moves if id(c.result) in present], new, here, excused
    )
    why = None if new.status == "finished" else f"the notebook's status is {new.status}"
    gone = [change for change in moves if id(change.result) not in present]
    summary.changes += _change_lines(gone, new, there, set(), why)


def _note_left_out(summary: Summary, previous: Digest, load: Callable[[Path], Run]) -> None:
    if not (names := previous.notebooks.keys() - {each.name for each in summary.run.notebooks}):
        return
    earlier = load(previous.folder)
    summary.left_out = sorted(names)
    summary.context["Left out of this run: " + some(summary.left_out, 5)] = []
    summary.baselines[earlier.id] = earlier.started
    for old in (execution for execution in earlier.notebooks if execution.name in names):
        gone = [Change("missing", result, f"was {result.verdict}") for result in old.results]
        why = "the notebook was left out of this run"
        summary.changes += _change_lines(gone, old, linker(earlier, old), set(), why)


def _change_lines(
    changes: Sequence[Change],
    execution: Execution,
    link: Callable[[Result], str],
    excused: set[str],
    subject: str | None = None,
) -> list[Line]:
    groups: dict[tuple[Kind, str, bool], list[Change]] = defaultdict(list)
    for change in changes:
        is_excused = change.kind == "newly wrong" and identity(change.result) in excused
        attention = change.kind in (*REGRESSIONS, *LOSSES) and not is_excused
        groups[change.kind, subject or _subject(change.result), attention].append(change)
    return [
        Line(
            label=kind,
            notebook=execution.name,
            subject=about,
            results=[change.result for change in group],
            example=f"{_name(group[0].result, about)}{group[0].how}",
            link=link(group[0].result),
            attention=attention,
        )
        for (kind, about, attention), group in groups.items()
    ]


def _finding_lines(
    found: Sequence[Finding], execution: Execution, link: Callable[[Result], str]
) -> list[Line]:
    groups: dict[tuple[Standing, str, int], list[Finding]] = defaultdict(list)
    for finding in sorted(found, key=lambda finding: get_args(Standing).index(finding.standing)):
        groups[finding.standing, _subject(finding.result), id(finding.mark)].append(finding)
    return [
        Line(
            label=standing,
            notebook=execution.name,
            subject=subject,
            results=display.worst_first(finding.result for finding in group),
            example=f"{_name(first.result, subject)}{first.result.detail or first.result.verdict}",
            link=link(first.result),
            attention=standing != "known",
            first_seen=min(finding.first_seen for finding in group),
            mark=first.mark,
        )
        for (standing, subject, _), group in groups.items()
        for first in group[:1]
    ]


def _subject(result: Result) -> str:
    return result.cause or result.check


def _name(result: Result, subject: str) -> str:
    parts = ["" if subject == result.check else result.check, case_text(result.case)]
    return f"{' '.join(parts).strip()}: " if any(parts) else ""


def _context(old: Execution, new: Execution) -> list[str]:
    said = []
    settings = [{**each.parameters, "device": each.device} for each in (old, new)]
    if setting_of(old) != setting_of(new):
        moved = _differences(*settings) or _differences(old.parameters, new.parameters)
        said.append(f"Not compared, because parameters changed: {', '.join(moved)}")
    elif hardware_of(old) != hardware_of(new):
        models = [{**each.host.get("devices", {}), "threads": each.threads} for each in (old, new)]
        said.append(f"Speed not compared: {', '.join(_differences(*models))}")
    if old.sha256 != new.sha256 and not new.included:
        said.append("The notebook was edited")
    if new.included and old.sha256 == new.sha256:
        said.append(f"The same file as then, saved on {new.included[:10]}")
    first = {*new.requires, "python", "torch"}
    if old.versions and new.versions and (moved := _differences(old.versions, new.versions)):
        moved.sort(key=lambda text: text.partition(" ")[0] not in first)
        said.append(f"Packages: {some(moved, 20)}")
    return said


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [
        f"{name} {old.get(name, 'absent')} → {new.get(name, 'absent')}"
        for name in dict.fromkeys([*new, *old])
        if repr(old.get(name, ...)) != repr(new.get(name, ...))
    ]


def _history_notes(run: Run, past: Past, history: History) -> list[str]:
    notes = [past.note] if past.note else []
    if not run.series.one_off:
        recent = past.related[-_NOTED_RUNS:]
        period = timedelta(seconds=run.series.every_seconds)
        gaps = [
            f"between {day(before)} and {day(after)}"
            for before, after in itertools.pairwise([*(r.started for r in recent), run.started])
            if after - before > _GAP * period
        ]
        if gaps:
            notes.append(f"Gaps in the history: no run {some(gaps[::-1], 3)}.")
        if partial := [day(r.started) for r in reversed(recent) if not r.complete]:
            notes.append(f"Earlier runs that are incomplete: {some(partial, 3)}.")
    return notes + [f"Passed over: {why}" for why in history.unreadable]


def _unused_marks(run: Run) -> list[str]:
    if run.series.one_off:
        return []
    return [
        f"The known finding {mark.check or mark.cause!r} fits no finding. Remove it or correct it."
        for mark in run.known
        if not mark.borrowed
        and all(e.status == "finished" for e in run.notebooks if findings.concerns(mark, e))
        and not any(
            findings.fits(mark, execution, result)
            for execution in run.notebooks
            for result in execution.results
            if result.verdict in FINDINGS
        )
    ]
