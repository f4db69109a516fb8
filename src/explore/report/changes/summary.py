"""What a run's summary says, before it is HTML or Markdown."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import get_args

from explore.report.changes import findings, versions
from explore.report.changes.baselines import Past, Since, past_of
from explore.report.changes.differences import (
    LOSSES,
    PERIODS,
    REGRESSIONS,
    Change,
    Kind,
    changes_between,
    drifts,
    is_judged,
    past_ratios,
)
from explore.report.changes.history import Digest, History, sampled
from explore.report.changes.lines import WORSE, Line, Sourced, change_lines, finding_lines, link
from explore.report.wording import day, differences, verdict_sentence, version_changes, when
from explore.results.cases import case_text, identity
from explore.runs import store
from explore.runs.store import Execution, Run
from explore.words import plural, some

_GAP = 1.5  # times the plan's period
_NOTED_RUNS = 52
_EVERY_SHIPPED = "shipped notebooks"  # the series of a bare `explore run`


@dataclass(frozen=True)
class Card:
    execution: Execution
    link: str
    findings: list[Line]
    trend: list[Digest]  # the earlier runs of this notebook at this setting

    @property
    def known_cases(self) -> int:
        return sum(len(line.results) for line in self.findings if not line.attention)

    @property
    def is_judged(self) -> bool:
        return any(map(is_judged, self.execution.results))

    @property
    def idle(self) -> list[str]:
        """A sentence on each accelerator of its host that could not be used, with the fix."""
        host = self.execution.host
        if any(result.evidence == "accelerator" for result in self.execution.results):
            return []
        return [
            f"The {kind} device ({host.get('devices', {}).get(kind, 'model unknown')}) "
            f"on {host.get('name')} sat idle. {fix}"
            for kind, fix in host.get("idle", {}).items()
        ]


@dataclass
class Summary:
    run: Run
    now: Digest
    cards: list[Card] = field(default_factory=list)
    changes: list[Line] = field(default_factory=list)
    baselines: dict[str, datetime] = field(default_factory=dict)  # by run id
    context: dict[str, list[str]] = field(default_factory=dict)  # what else changed, and where
    notes: list[str] = field(default_factory=list)  # on the history
    uncompared: dict[str, list[str]] = field(default_factory=dict)  # why, and which notebooks
    left_out: list[str] = field(default_factory=list)
    recovered: dict[str, Digest] = field(default_factory=dict)  # with the run where it failed

    @property
    def due(self) -> datetime:
        """When the next run is overdue: a period on, and a seventh of one for it to finish."""
        return self.now.moment + timedelta(seconds=self.run.series.every_seconds * 8 / 7)

    @property
    def shelf_life(self) -> str:
        return f"This report is out of date after {when(self.due)}, when the next run is overdue."

    @property
    def fixes(self) -> list[Line]:
        return [line for line in self.changes if line.label == "fixed"]

    @property
    def tables(self) -> list[versions.Table]:
        return versions.tables(self.run)

    @property
    def regressed(self) -> bool:
        return any(line.attention and line.label in REGRESSIONS for line in self.changes)

    @property
    def speed_changes(self) -> dict[str, dict[str, str]]:
        """For each notebook that was executed, "slower" or "faster" by the `identity` of a case."""
        executed = {each.name for each in self.run.notebooks if not each.included}
        moved: dict[str, dict[str, str]] = {}
        for line in self.changes:
            if line.label in ("slower", "faster") and line.notebook in executed:
                cases = dict.fromkeys(map(identity, line.results), line.label)
                moved.setdefault(line.notebook, {}).update(cases)
        return moved

    @property
    def unfinished(self) -> list[Card]:
        return [card for card in self.cards if not card.execution.ok]

    @property
    def open_findings(self) -> list[Line]:
        """Those that need attention and are not among the changes."""
        lines = (line for card in self.cards for line in card.findings)
        return [line for line in lines if line.attention and not line.is_new]

    @property
    def concerns(self) -> list[str]:
        """Why it needs attention, in a few words each. Empty if it does not."""
        reasons = [] if self.run.complete else ["the run is incomplete"]
        if names := [card.execution.name for card in self.unfinished]:
            total = plural(len(self.cards), "notebook")
            reasons.append(f"{len(names)} of {total} did not finish ({some(names, 3)})")
        if self.left_out:
            reasons.append(f"{plural(len(self.left_out), 'notebook')} left out")
        for kind in (*REGRESSIONS, *LOSSES):
            if count := _cases(line for line in self.changes if line.label == kind):
                reasons.append(f"{count:,} {kind}")
        if count := _cases(self.open_findings):
            reasons.append(f"{plural(count, 'finding')} not marked as known")
        if self.uncompared and not self.now.one_off:  # a one-off is often meant to be different
            count = len({name for names in self.uncompared.values() for name in names})
            reasons.append(f"{plural(count, 'notebook')} not compared with the last run")
        if all(execution.status == "skipped" for execution in self.run.notebooks):
            reasons.append("every notebook was skipped")
        elif not self.unfinished and not any(card.is_judged for card in self.cards):
            reasons.append("no case was judged" if self.run.results else "no result was recorded")
        return reasons

    @property
    def verdict(self) -> str:
        return verdict_sentence(self.concerns)

    @property
    def known_cases(self) -> int:
        return sum(card.known_cases for card in self.cards)

    @property
    def idle(self) -> list[str]:
        """A sentence on each accelerator that was present and could not be used."""
        return list(dict.fromkeys(sentence for card in self.cards for sentence in card.idle))

    def lines_of(self, card: Card) -> list[Line]:
        changes = (line for line in self.changes if line.notebook == card.execution.name)
        return [*changes, *card.findings]

    def needs_attention(self, card: Card) -> bool:
        name, lines = card.execution.name, self.lines_of(card)
        is_uncompared = not self.now.one_off and any(name in n for n in self.uncompared.values())
        return not card.execution.ok or is_uncompared or any(line.attention for line in lines)


def summarize(run: Run, history: History, since: Since = None) -> Summary:
    past = past_of(run, history, since)
    summary = Summary(run, past.now, notes=_history_notes(run, past, history))
    load = functools.cache(store.load)
    plans = _plans_to_borrow_from(run, past.now, history)
    for execution in run.notebooks:
        found = findings.open_findings(run, execution, past, history.accepted, plans)
        excused = {identity(finding.result) for finding in found if finding.standing == "known"}
        baselines = past.baselines(execution)
        _note_lost_baseline(summary, execution, past, baselines)
        changes = _compare(summary, execution, past, baselines, load)
        if baselines and past.period_start and execution.status == "finished":
            changes += _drifts(run, execution, past, history, baselines[0], changes)
        summary.changes += change_lines(changes, run, execution, excused)
        if not baselines and past.candidates and execution.results:
            added = [(Change("new", r, "a new notebook"), run) for r in execution.results]
            summary.changes += change_lines(added, run, execution, set(), "the whole notebook")
        new = {id(change.result) for change, _ in changes if change.kind == "newly wrong"}
        lines, like = finding_lines(found, run, execution, new), past.like(execution)
        summary.cards.append(Card(execution, link(run, execution), lines, like))
        for earlier in like if baselines and execution.status == "finished" else []:
            failed = earlier.notebooks[execution.name].status not in ("finished", "skipped")
            if failed and earlier.moment >= baselines[0].moment:
                summary.recovered[execution.name] = earlier
    if past.candidates and not past.now.one_off:
        for previous in (past.candidates[-1], past.of_earlier_periods(past.candidates)[-1]):
            _note_left_out(summary, previous, load)
    summary.changes.sort(key=lambda line: get_args(Kind).index(line.label))
    summary.notes += _unused_marks(run)
    return summary


def _cases(lines: Iterable[Line]) -> int:
    return sum(len(line.results) for line in lines if line.attention)


def _plans_to_borrow_from(run: Run, now: Digest, history: History) -> list[Digest]:
    """A run that has no plan file takes the known findings of each plan's latest run."""
    if run.plan_file or run.known or not (now.one_off or now.series == _EVERY_SHIPPED):
        return []
    earlier = (each for each in history.runs if each.plan and each.moment < now.moment)
    return list({each.plan: each for each in earlier}.values())


def _note_lost_baseline(
    summary: Summary, execution: Execution, past: Past, baselines: Sequence[Digest]
) -> None:
    finished = (each for each in baselines if each.notebooks[execution.name].status == "finished")
    usable = next(finished, None)
    for lost in past.unreadable:
        plan = lost.last_known.plan if lost.last_known and past.now.one_off else past.now.plan
        had_it = not lost.last_known or past.having(execution, [lost.last_known])
        if had_it and execution.status != "skipped" and lost.may_follow(usable, plan):
            why = f"the run to compare with cannot be read: {lost.why.rstrip('.')}"
            summary.uncompared.setdefault(why, []).append(execution.name)


def _compare(
    summary: Summary,
    new: Execution,
    past: Past,
    baselines: Sequence[Digest],
    load: Callable[[Path], Run],
) -> list[Sourced]:
    """Every change since the first baseline, and what has got worse since the second."""
    changes: dict[str, Sourced] = {}
    present = set(map(id, new.results))
    for baseline in baselines:
        earlier, is_first = load(baseline.folder), baseline is baselines[0]
        (old,) = [execution for execution in earlier.notebooks if execution.name == new.name]
        is_like = past.is_like(baseline, new)
        if is_first:
            summary.baselines[earlier.id] = earlier.started
            for difference in _context(old, new, is_like):
                summary.context.setdefault(difference, []).append(new.name)
        if not is_like and new.status != "skipped":
            settings = [{**each.parameters, "device": each.device} for each in (old, new)]
            moved = differences(*settings) or differences(old.parameters, new.parameters)
            why = f"parameters changed: {', '.join(moved)}"
            summary.uncompared.setdefault(why, []).append(new.name)
            continue
        traces = [r.notebooks[new.name] for r in past.like(new) if r.moment <= baseline.moment]
        for change in changes_between(old, new, traces):
            key = identity(change.result)
            if not is_first:
                if change.kind not in WORSE or (key in changes and changes[key][0].kind in WORSE):
                    continue
                change = replace(
                    change, how=f"{change.how} since the run of {day(earlier.started)}"
                )
            elif key in changes:  # both its accuracy and its speed have changed
                key += change.kind
            changes[key] = change, summary.run if id(change.result) in present else earlier
    return list(changes.values())


def _drifts(
    run: Run,
    execution: Execution,
    past: Past,
    history: History,
    baseline: Digest,
    changes: Sequence[Sourced],
) -> list[Sourced]:
    name, hardware = execution.name, execution.hardware
    start = past.now.moment - timedelta(seconds=run.series.every_seconds) * (PERIODS + 0.5)
    like = [each for each in past.like(execution) if each.moment <= baseline.moment]
    recent = [r for r in like if r.moment >= start and r.notebooks[name].status == "finished"]
    if len(recent) < 2:
        return []
    earlier = [
        (r.started, history.samples(r.folder)[name], r.notebooks[name].hardware == hardware)
        for r in sampled(recent, execution)
    ]
    changed = {id(change.result) for change, _ in changes}
    quiet = [result for result in execution.results if id(result) not in changed]
    timings = past_ratios(execution, [each.notebooks[name] for each in like])
    return [(change, run) for change in drifts(quiet, earlier, timings)]


def _note_left_out(summary: Summary, previous: Digest, load: Callable[[Path], Run]) -> None:
    accounted_for = {*summary.now.notebooks, *summary.left_out}
    if not (names := sorted(previous.notebooks.keys() - accounted_for)):
        return
    earlier = load(previous.folder)
    summary.left_out += names
    summary.context[f"Left out of this run: {some(names, 5)}"] = []
    summary.baselines[earlier.id] = earlier.started
    for old in (execution for execution in earlier.notebooks if execution.name in names):
        gone = [(Change("missing", r, f"was {r.verdict}"), earlier) for r in old.results]
        why = "the notebook was left out of this run"
        summary.changes += change_lines(gone, summary.run, old, set(), why)


def _context(old: Execution, new: Execution, is_like: bool) -> list[str]:
    """What else differs between two executions, and may explain a change."""
    facts = []
    if is_like and old.hardware != new.hardware:
        models = [{**each.host.get("devices", {}), "threads": each.threads} for each in (old, new)]
        facts.append(f"Speed not compared: {', '.join(differences(*models))}")
    if old.sha256 != new.sha256 and not new.included:
        facts.append("The notebook was edited")
    if new.included and old.sha256 == new.sha256:
        facts.append(f"The same file as then, saved on {new.included[:10]}")
    if moved := version_changes(old.versions, new.versions, new.requires):
        facts.append(f"Packages: {some(moved, 20)}")
    return facts


def _history_notes(run: Run, past: Past, history: History) -> list[str]:
    notes = [past.note] if past.note else []
    if not run.series.one_off:
        recent = past.related[-_NOTED_RUNS:]
        period = timedelta(seconds=run.series.every_seconds)
        gaps = [
            f"between {day(before)} and {day(after)}"
            for before, after in itertools.pairwise(r.moment for r in [*recent, past.now])
            if after - before > _GAP * period
        ]
        if gaps:
            notes.append(f"Gaps in the history: no run {some(gaps[::-1], 3)}.")
        if partial := [day(r.started) for r in reversed(recent) if not r.complete]:
            notes.append(f"Earlier runs that are incomplete: {some(partial, 3)}.")
    notes += [
        f"The run stamped {day(each.started)} ran by {day(each.moment)}: its clock was ahead."
        for each in [*past.related[-_NOTED_RUNS:], past.now]
        if each.is_misdated
    ][-3:]
    return notes + [f"Passed over: {lost.why}" for lost in history.unreadable]


def _unused_marks(run: Run) -> list[str]:
    if run.series.one_off:
        return []
    return [
        f"The known finding {mark.check or mark.cause!r}"
        + (f" ({case_text(mark.case)})" if mark.case else "")
        + " fits no finding. Remove it or correct it."
        for mark in run.known
        if not mark.borrowed
        and all(e.status == "finished" for e in run.notebooks if mark.concerns(e))
        and not any(mark.fits(each, result) for each in run.notebooks for result in each.results)
    ]
