"""Open findings: since when, and whether the plan has marked them as known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Literal

from explore.report.changes.accepted import Accepted
from explore.report.changes.baselines import Past
from explore.report.changes.history import Digest, is_same_path
from explore.results import FINDINGS, Result
from explore.results.cases import case_id
from explore.runs.store import Execution, Known, Run

Standing = Literal["open", "changed", "expired", "known"]


@dataclass(frozen=True)
class Finding:
    result: Result
    first_seen: datetime
    standing: Standing
    mark: Known | None


def open_findings(
    run: Run, execution: Execution, past: Past, accepted: Accepted, plans: Sequence[Digest]
) -> list[Finding]:
    """The findings of `execution`. `plans` are runs whose known findings apply to it as well."""
    known = [(run.series.name, mark) for mark in run.known]
    known += ((plan.series, mark) for plan in plans for mark in _lent(plan, execution, past.now))
    found = {case_id(result): result for result in execution.results if result.verdict in FINDINGS}
    since = dict.fromkeys(found, run.started)
    unbroken = set(found)
    for earlier in reversed(past.like(execution)):
        trace = earlier.notebooks[execution.name]
        since |= dict.fromkeys(unbroken & trace.findings.keys(), earlier.started)
        if trace.status == "finished":  # a run that did not try a case does not end its streak
            unbroken &= {*trace.findings, *trace.untried}

    def standing(plan: str | None, mark: Known, result: Result) -> Standing:
        if date.fromisoformat(mark.expires) < run.started.date():
            return "expired"
        is_covered = accepted.covers(plan, mark, past.now, execution.name, result)
        return "known" if is_covered else "changed"

    findings = []
    for key, result in found.items():
        marks = [(standing(plan, m, result), m) for plan, m in known if m.fits(execution, result)]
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
