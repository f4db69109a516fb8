"""Open findings: since when, and whether the plan has marked them as known."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Literal

from explore.report.changes.baselines import Past
from explore.report.changes.history import Digest, is_same_path
from explore.results import FINDINGS, Result
from explore.results.cases import case_id, fingerprint
from explore.runs.patterns import is_case, is_check
from explore.runs.store import Execution, Known, Run

Standing = Literal["open", "changed", "expired", "known"]


@dataclass(frozen=True)
class Finding:
    result: Result
    first_seen: datetime
    standing: Standing
    mark: Known | None


def open_findings(
    run: Run, execution: Execution, past: Past, plans: Sequence[Digest] = ()
) -> list[Finding]:
    """The findings of `execution`. `plans` are runs whose known findings apply to it as well."""
    known = [*run.known, *(mark for plan in plans for mark in _lent(plan, execution, past.now))]
    found = {case_id(result): result for result in execution.results if result.verdict in FINDINGS}
    since = dict.fromkeys(found, run.started)
    unbroken = set(found)
    for earlier in reversed(past.like(execution)):
        trace = earlier.notebooks[execution.name]
        since |= dict.fromkeys(unbroken & trace.findings.keys(), earlier.started)
        if trace.status == "finished":  # a run that did not try a case does not end its streak
            unbroken &= {*trace.findings, *trace.untried}

    # A `known:` entry silences only the failures that have been present ever since it was added.
    earlier_runs = past.having(execution) if found else []
    traces = [(set(map(_mark_id, r.known)), r.notebooks[execution.name]) for r in earlier_runs]

    @functools.cache
    def since_marked(mark: str) -> list[tuple[dict[str, str], set[str]]]:
        return [
            (t.findings, set(t.untried))
            for marks, t in traces
            if mark in marks and t.status == "finished"
        ]

    def standing(mark: Known, key: str) -> Standing:
        if date.fromisoformat(mark.expires) < run.started.date():
            return "expired"
        runs = since_marked(_mark_id(mark))
        stood = all(then.get(key) == found[key].verdict or key in untried for then, untried in runs)
        return "known" if stood else "changed"

    findings = []
    for key, result in found.items():
        marks = [(standing(m, key), m) for m in known if fits(m, execution, result)]
        unmarked: tuple[Standing, Known | None] = ("open", None)
        best = min(marks, key=lambda pair: pair[0] != "known") if marks else unmarked
        findings.append(Finding(result, since[key], *best))
    return findings


def _lent(plan: Digest, execution: Execution, now: Digest) -> Iterator[Known]:
    """The known findings that `plan` has for the same notebook file, under whichever name."""
    source = now.notebooks[execution.name].source
    entries = {name for name, trace in plan.notebooks.items() if is_same_path(trace.source, source)}
    for mark in plan.known:
        if entries and (not mark.entries or entries & set(mark.entries)):
            yield replace(mark, entries=[])


def _mark_id(mark: Known) -> str:
    """Renewing a mark keeps its id; a new note says that someone has looked again."""
    return fingerprint([mark.check, mark.cause, mark.case, mark.note])


def concerns(mark: Known, execution: Execution) -> bool:
    return not mark.entries or execution.name in mark.entries or execution.family in mark.entries


def fits(mark: Known, execution: Execution, result: Result) -> bool:
    return (
        concerns(mark, execution)
        and (mark.check is None or is_check(mark.check, result.check))
        and (mark.cause is None or mark.cause.casefold() == (result.cause or "").casefold())
        and is_case(mark.case, result.case)
    )
