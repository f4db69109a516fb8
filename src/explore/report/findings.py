"""Open findings: since when, and whether the plan has marked them as known."""

import functools
from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal

from explore.batch.patterns import is_case, is_check
from explore.batch.store import Execution, Known, Run
from explore.report.baselines import Past
from explore.report.history import case_id, mark_id
from explore.results import Result
from explore.results.result import FINDINGS

Standing = Literal["open", "changed", "expired", "known"]


@dataclass(frozen=True)
class Finding:
    result: Result
    first_seen: datetime
    standing: Standing
    mark: Known | None


def open_findings(run: Run, execution: Execution, past: Past) -> list[Finding]:
    found = {case_id(result): result for result in execution.results if result.verdict in FINDINGS}
    since = dict.fromkeys(found, run.started)
    unbroken = set(found)
    for earlier in reversed(past.like(execution)):
        trace = earlier.notebooks[execution.name]
        since |= dict.fromkeys(unbroken & trace.findings.keys(), earlier.started)
        if trace.status == "finished":  # a run that did not try a case does not end its streak
            unbroken &= {*trace.findings, *trace.untried}

    # A mark covers a finding that has stood unchanged for as long as the mark has.
    traces = [(r.marks, r.notebooks[execution.name]) for r in past.having(execution)]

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
        runs = since_marked(mark_id(mark))
        stood = all(then.get(key) == found[key].verdict or key in untried for then, untried in runs)
        return "known" if stood else "changed"

    findings = []
    for key, result in found.items():
        marks = [(standing(m, key), m) for m in run.known if fits(m, execution, result)]
        unmarked: tuple[Standing, Known | None] = ("open", None)
        best = min(marks, key=lambda pair: pair[0] != "known") if marks else unmarked
        findings.append(Finding(result, since[key], *best))
    return findings


def concerns(mark: Known, execution: Execution) -> bool:
    return not mark.entries or execution.name in mark.entries or execution.family in mark.entries


def fits(mark: Known, execution: Execution, result: Result) -> bool:
    return (
        concerns(mark, execution)
        and (mark.check is None or is_check(mark.check, result.check))
        and (mark.cause is None or mark.cause.casefold() == (result.cause or "").casefold())
        and is_case(mark.case, result.case)
    )
