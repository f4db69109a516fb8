"""What a run's summary and the front page say, before they are HTML or Markdown."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import get_args

from explore.errors import InputError
from explore.files import write_atomically
from explore.report.changes import differences, versions
from explore.report.changes.differences import LOSSES, REGRESSIONS, Change, Kind
from explore.report.changes.history import Digest, History, Past, Since, digest_of
from explore.report.changes.lines import WORSE, Line, change_lines, finding_lines, link
from explore.report.wording import day, differing, verdict_sentence, version_changes, when
from explore.results.cases import case_text, identity
from explore.runs import store
from explore.runs.store import Execution, Run
from explore.words import plural, some

_GAP = 1.5  # times the plan's period
_NOTED_RUNS = 52
_WELL = ("finished", "skipped")
_STATE_FILE = ".state.json"


class Card:
    """One notebook of a run, compared with its earlier runs."""

    def __init__(self, execution: Execution, past: Past) -> None:
        run, name = past.run, execution.name
        self.execution, self.link = execution, link(run, execution)
        self.trend = past.like(name)  # the earlier runs of this notebook at this setting
        self.baselines = baselines = past.baselines(name)
        self.uncompared = list(self._lost_baselines(past))  # the reasons why
        self.context: list[str] = []  # what else has changed
        self.failures: list[Digest] = []  # the runs since its baseline from which it has recovered
        changes = self._compare(past)
        if baselines and execution.status == "finished":
            changed = {id(change.result) for change in changes}
            drifts = differences.drifts(baselines[0], execution, past) if past.period_start else ()
            changes += [change for change in drifts if id(change.result) not in changed]
            since = (each for each in self.trend if each.moment >= baselines[0].moment)
            self.failures = [r for r in since if r.notebooks[name].status not in _WELL]
        self.findings = finding_lines(execution, past, changes)
        self.changes = _in_order(change_lines(changes, run, execution, self.findings))
        if past.candidates and not baselines:
            added = [Change("new", result, "a new notebook") for result in execution.results]
            self.changes += change_lines(added, run, execution, subject="the whole notebook")

        self.known_cases = sum(len(line.results) for line in self.findings if not line.attention)
        self.is_judged = any(map(differences.is_judged, execution.results))
        self.idle = _idle(execution)
        is_urgent = any(line.attention for line in [*self.changes, *self.findings])
        is_uncompared = bool(self.uncompared) and not past.now.one_off
        self.needs_attention = is_urgent or is_uncompared or not execution.ok

    def _lost_baselines(self, past: Past) -> Iterator[str]:
        name = self.execution.name
        usable = next((r for r in self.baselines if r.notebooks[name].status == "finished"), None)
        for lost in past.unreadable if self.execution.status != "skipped" else []:
            plan = lost.last_known.plan if lost.last_known and past.now.one_off else past.now.plan
            had_it = not lost.last_known or past.having(name, [lost.last_known])
            if had_it and lost.may_follow(usable, plan):
                yield f"the run to compare with cannot be read: {lost.why.rstrip('.')}"

    def _compare(self, past: Past) -> list[Change]:
        """Every change since the first baseline, and what has got worse since the second."""
        changes: dict[str, Change] = {}
        new, name = self.execution, self.execution.name
        for baseline in self.baselines:
            old, is_first = past.load(baseline.folder).named(name), baseline is self.baselines[0]
            is_like = past.now.notebooks[name].is_like(baseline.notebooks[name])
            if is_first:
                self.context = _context(old, new, is_like)
            if not is_like and new.status != "skipped":
                settings = [{**each.parameters, "device": each.device} for each in (old, new)]
                moved = differing(*settings) or differing(old.parameters, new.parameters)
                self.uncompared.append(f"parameters changed: {', '.join(moved)}")
                continue
            for change in differences.changes_since(baseline, new, past):
                key = identity(change.result)
                if is_first:  # both its accuracy and its speed may have changed
                    changes[key + change.kind if key in changes else key] = change
                elif change.kind in WORSE and not (key in changes and changes[key].kind in WORSE):
                    how = f"{change.how} since the run of {day(baseline.started)}"
                    changes[key] = replace(change, how=how)
        return list(changes.values())


class Summary:
    """All the notebooks of a run, and what of that needs attention."""

    def __init__(self, run: Run, history: History, since: Since = None) -> None:
        past = Past(run, history, since)
        self.run, self.now = run, past.now
        self.cards = cards = [Card(execution, past) for execution in run.notebooks]
        self.changes = [line for card in cards for line in card.changes]
        self.baselines = {r.id: r.started for card in cards for r in card.baselines[:1]}
        self.context = _notebooks_by((fact, card) for card in cards for fact in card.context)
        self.uncompared = _notebooks_by((why, card) for card in cards for why in card.uncompared)
        self.recovered = {card.execution.name: card.failures[-1] for card in cards if card.failures}
        self.left_out: list[str] = []
        if past.candidates and not self.now.one_off:
            for previous in (past.candidates[-1], past.of_earlier_periods(past.candidates)[-1]):
                self._note_left_out(previous, past)
        self.changes = _in_order(self.changes)

        self.fixes = [line for line in self.changes if line.label == "fixed"]
        self.regressed = any(line.attention and line.label in REGRESSIONS for line in self.changes)
        findings = (line for card in cards for line in card.findings)
        self.open_findings = [line for line in findings if line.attention and not line.is_new]
        self.known_cases = sum(card.known_cases for card in cards)
        self.unfinished = [card for card in cards if not card.execution.ok]
        self.concerns = self._concerns()
        self.verdict = verdict_sentence(self.concerns)

        self.tables = versions.tables(run)
        self.idle = list(dict.fromkeys(sentence for card in cards for sentence in card.idle))
        self.notes = [*_history_notes(past), *_unused_marks(run)]
        # The next run is overdue a period on, and a seventh of one for it to finish.
        self.due = self.now.moment + run.series.period * 8 / 7
        self.shelf_life = (
            f"This report is out of date after {when(self.due)}, when the next run is overdue."
        )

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

    def _note_left_out(self, previous: Digest, past: Past) -> None:
        if not (names := sorted(previous.notebooks.keys() - {*self.now.notebooks, *self.left_out})):
            return
        earlier, why = past.load(previous.folder), "the notebook was left out of this run"
        self.left_out += names
        self.context[f"Left out of this run: {some(names, 5)}"] = []
        self.baselines[earlier.id] = earlier.started
        for old in map(earlier.named, names):
            gone = [
                Change("missing", r, f"was {r.verdict}", gone_from=earlier) for r in old.results
            ]
            self.changes += change_lines(gone, self.run, old, subject=why)

    def _concerns(self) -> list[str]:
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


def _cases(lines: Iterable[Line]) -> int:
    return sum(len(line.results) for line in lines if line.attention)


def _in_order(changes: Iterable[Line]) -> list[Line]:
    return sorted(changes, key=lambda line: get_args(Kind).index(line.label))


def _notebooks_by(sentences: Iterable[tuple[str, Card]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for sentence, card in sentences:
        names.setdefault(sentence, []).append(card.execution.name)
    return names


def _idle(execution: Execution) -> list[str]:
    """A sentence on each accelerator of its host that could not be used, with the fix."""
    host = execution.host
    if any(result.evidence == "accelerator" for result in execution.results):
        return []
    return [
        f"The {kind} device ({host.get('devices', {}).get(kind, 'model unknown')}) "
        f"on {host.get('name')} sat idle. {fix}"
        for kind, fix in host.get("idle", {}).items()
    ]


def _context(old: Execution, new: Execution, is_like: bool) -> list[str]:
    """What else differs between two executions, and may explain a change."""
    facts = []
    if is_like and old.hardware != new.hardware:
        models = [{**each.host.get("devices", {}), "threads": each.threads} for each in (old, new)]
        facts.append(f"Speed not compared: {', '.join(differing(*models))}")
    if old.sha256 != new.sha256 and not new.included:
        facts.append("The notebook was edited")
    if new.included and old.sha256 == new.sha256:
        facts.append(f"The same file as then, saved on {new.included[:10]}")
    if moved := version_changes(old.versions, new.versions, new.requires):
        facts.append(f"Packages: {some(moved, 20)}")
    return facts


def _history_notes(past: Past) -> list[str]:
    run, notes, recent = past.run, list(past.notes), past.related[-_NOTED_RUNS:]
    if not run.series.one_off:
        gaps = [
            f"between {day(before)} and {day(after)}"
            for before, after in itertools.pairwise(r.moment for r in [*recent, past.now])
            if after - before > _GAP * run.series.period
        ]
        if gaps:
            notes.append(f"Gaps in the history: no run {some(gaps[::-1], 3)}.")
        if partial := [day(r.started) for r in reversed(recent) if not r.complete]:
            notes.append(f"Earlier runs that are incomplete: {some(partial, 3)}.")
    notes += [
        f"The run stamped {day(each.started)} ran by {day(each.moment)}: its clock was ahead."
        for each in [*recent, past.now]
        if each.is_misdated
    ][-3:]
    return notes + [f"Passed over: {lost.why}" for lost in past.history.unreadable]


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


class State:
    """One plan; or all the one-off runs, in a folder that has no plan.

    `summary` is of its newest run that has pages, and `doubts` are newer work that gave no report.
    """

    def __init__(self, name: str | None, summary: Summary | None, doubts: Sequence[str] = ()):
        self.name, self.summary, self.doubts = name, summary, doubts
        self.concerns = [*doubts, *(summary.concerns if summary else [])]
        self.verdict = verdict_sentence(self.concerns)


def states_of(history: History, fresh: Summary | None = None) -> list[State]:
    """The first leads. `fresh` is a summary that has just been made, and need not be made again."""
    by_plan: dict[str | None, list[Digest]] = defaultdict(list)
    for run in history.runs:
        by_plan[run.plan].append(run)
    for lost in history.unreadable:
        if lost.last_known:
            by_plan.setdefault(lost.last_known.plan, [])
    if len(by_plan) > 1:
        by_plan.pop(None, None)
    states = [_state(name, runs, history, fresh) for name, runs in by_plan.items()]
    return sorted(states, key=_urgency, reverse=True)


def _state(name: str | None, runs: list[Digest], history: History, fresh: Summary | None) -> State:
    shown = next((run for run in reversed(runs) if run.has_pages), None)
    doubts = [
        f"a newer run cannot be read ({lost.why.rstrip('.')})"
        for lost in history.unreadable
        if lost.may_follow(shown, name)
    ][-1:]
    if runs and (newest := runs[-1]) is not shown:
        trouble = "has no pages yet" if newest.complete else "is still running, or was killed"
        doubts.append(
            f"the run of {when(newest.started)} {trouble} (explore render shows what it has stored)"
        )
    if not shown:
        return State(name, None, doubts)
    if fresh and fresh.run.id == shown.id:
        return State(name, fresh, doubts)
    return State(name, Summary(store.load(shown.folder), history, _since_of(shown)), doubts)


def _urgency(state: State) -> tuple[object, ...]:
    """Of plans that are equally well, the one with the most notebooks leads."""
    if not (summary := state.summary):
        return (bool(state.concerns),)
    is_broken = summary.regressed or bool(summary.unfinished)
    order = (bool(summary.concerns), len(summary.cards), summary.run.started)
    return bool(state.concerns), is_broken, *order


def remember(summary: Summary, since: Since) -> None:
    """Keep a run's verdict for the list of runs, and its --since for later front pages."""
    state = {
        "concerns": summary.concerns,
        "since_seconds": since.total_seconds() if isinstance(since, timedelta) else None,
        "since_run": str(since.folder.absolute()) if isinstance(since, Digest) else None,
    }
    write_atomically(summary.run.folder / _STATE_FILE, json.dumps(state))


def concerns_of(run: Digest) -> list[str] | None:
    """What its page says needs attention, or None if that was not kept."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return list(json.loads((run.folder / _STATE_FILE).read_bytes())["concerns"])
    return None


def _since_of(run: Digest) -> Since:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, InputError):
        state = json.loads((run.folder / _STATE_FILE).read_bytes())
        if state["since_run"]:
            named = Path(state["since_run"])
            beside = run.folder.with_name(named.name)  # the reports folder may have moved
            return digest_of(store.load(beside if beside.is_dir() else named))
        return timedelta(seconds=state["since_seconds"])
    return None
