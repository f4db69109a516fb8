"""Changes and findings grouped into the lines of a summary, each with the address of a case."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import get_args
from urllib.parse import quote

from explore.report.changes.differences import LOSSES, REGRESSIONS, Change, Kind
from explore.report.changes.findings import Finding, Standing
from explore.results import Result, display
from explore.results.cases import case_id, case_text, identity
from explore.runs.store import Execution, Known, Run

WORSE = (*REGRESSIONS, *LOSSES)
Sourced = tuple[Change, Run]  # with the run that holds its result: an earlier one, if it is gone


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
    chart: str = ""  # a link to the history of the example
    is_new: bool = False  # findings that the changes already list as newly wrong


def link(run: Run, execution: Execution, result: Result | None = None) -> str:
    """The address of a notebook's page or of one case on it, from the reports folder."""
    page = f"runs/{quote(run.id)}/{quote(execution.name)}.html"
    return f"{page}#case-{case_id(result)}" if result else page


def change_lines(
    changes: Sequence[Sourced],
    run: Run,
    execution: Execution,
    excused: set[str],
    subject: str | None = None,
) -> list[Line]:
    """A line for each kind of change and cause. `excused` holds the known findings."""
    stopped = f"the notebook's status is {execution.status}"
    groups: dict[tuple[Kind, str, bool], list[Sourced]] = defaultdict(list)
    for change, source in changes:
        is_excused = change.kind == "newly wrong" and identity(change.result) in excused
        was_not_reached = source is not run and execution.status != "finished"
        about = subject or (stopped if was_not_reached else _subject(change.result))
        groups[change.kind, about, change.kind in WORSE and not is_excused].append((change, source))
    lines = []
    for (kind, about, attention), group in groups.items():
        first, source = group[0]
        # The reason why a notebook stopped is on this run's page.
        address = (
            link(run, execution) if about == stopped else link(source, execution, first.result)
        )
        is_charted = source is run and not subject
        lines.append(
            Line(
                label=kind,
                notebook=execution.name,
                subject=about,
                results=[change.result for change, _ in group],
                example=f"{_name(first.result, about)}{first.how}",
                link=address,
                attention=attention,
                chart=f"{address}/{quote(first.metric, safe='')}" if is_charted else "",
            )
        )
    return lines


def finding_lines(
    found: Sequence[Finding], run: Run, execution: Execution, new: set[int]
) -> list[Line]:
    """A line for each standing and cause. `new` holds the `id` of each newly wrong result."""
    groups: dict[tuple[Standing, str, int, bool], list[Finding]] = defaultdict(list)
    for finding in sorted(found, key=lambda finding: get_args(Standing).index(finding.standing)):
        is_new = finding.standing != "known" and id(finding.result) in new
        groups[finding.standing, _subject(finding.result), id(finding.mark), is_new].append(finding)
    return [
        Line(
            label=standing,
            notebook=execution.name,
            subject=subject,
            results=display.worst_first(finding.result for finding in group),
            example=f"{_name(first.result, subject)}{first.result.detail or first.result.verdict}",
            link=link(run, execution, first.result),
            attention=standing != "known",
            first_seen=min(finding.first_seen for finding in group),
            mark=first.mark,
            is_new=is_new,
        )
        for (standing, subject, _, is_new), group in groups.items()
        for first in group[:1]
    ]


def _subject(result: Result) -> str:
    return result.cause or result.check


def _name(result: Result, subject: str) -> str:
    parts = ["" if subject == result.check else result.check, case_text(result.case)]
    return f"{' '.join(parts).strip()}: " if any(parts) else ""
