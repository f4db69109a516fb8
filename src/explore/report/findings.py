"""Open findings: since when, and whether the plan has marked them as known."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Literal

from explore.batch.store import Execution, Known, Run
from explore.report.history import Digest, case_id, mark_id
from explore.results import Result
from explore.results.model import FINDINGS, Plain

Standing = Literal["open", "changed", "expired", "known"]
_SPELLINGS: dict[Plain, tuple[str, ...]] = {
    True: ("true", "yes", "on"),
    False: ("false", "no", "off"),
    None: ("none", "null", "~"),
}


@dataclass(frozen=True)
class Finding:
    result: Result
    first_seen: datetime
    standing: Standing
    mark: Known | None


def open_findings(run: Run, execution: Execution, like: Sequence[Digest]) -> list[Finding]:
    """`like` are the earlier runs that had this notebook at this setting, oldest first."""
    found = {case_id(result): result for result in execution.results if result.verdict in FINDINGS}
    since = dict.fromkeys(found, run.started)
    unbroken = set(found)
    for past in reversed(like):
        trace = past.notebooks[execution.name]
        since |= dict.fromkeys(unbroken & trace.findings.keys(), past.started)
        if trace.status == "finished":  # a run that did not try a case does not end its streak
            unbroken &= {*trace.findings, *trace.untried}

    # A mark covers the findings as they stood in the first finished run that had it.
    covered = {}
    for key in map(mark_id, run.known):
        traces = (past.notebooks[execution.name] for past in like if key in past.marks)
        covered[key] = next((t.findings for t in traces if t.status == "finished"), None)

    def standing(mark: Known, key: str) -> Standing:
        if date.fromisoformat(mark.expires) < run.started.date():
            return "expired"
        then = covered[mark_id(mark)]
        return "known" if then is None or then.get(key) == found[key].verdict else "changed"

    findings = []
    for key, result in found.items():
        marks = [(standing(m, key), m) for m in run.known if fits(m, execution, result)]
        unmarked: tuple[Standing, Known | None] = ("open", None)
        best = min(marks, key=lambda pair: pair[0] != "known") if marks else unmarked
        findings.append(Finding(result, since[key], *best))
    return findings


def concerns(mark: Known, execution: Execution) -> bool:
    return mark.notebook in (None, execution.name, PurePath(execution.source).stem)


def fits(mark: Known, execution: Execution, result: Result) -> bool:
    return (
        concerns(mark, execution)
        and (mark.check in (None, result.check) or fnmatchcase(result.check, mark.check or ""))
        and (mark.cause is None or mark.cause.casefold() == (result.cause or "").casefold())
        and all(
            name in result.case and _spells(text, result.case[name])
            for name, text in mark.case.items()
        )
    )


def _spells(text: str, value: Plain) -> bool:
    if value is None or isinstance(value, bool):
        return text.lower() in _SPELLINGS[value]
    if not isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(text) == value or text.lower() == str(value)
    return text.casefold() == str(value).casefold()
