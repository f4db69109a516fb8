"""Changes and findings grouped into the lines of a summary, each with the address of a case."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from urllib.parse import quote

from explore.report.changes.differences import LOSSES, REGRESSIONS, Change, Kind
from explore.report.changes.history import Past, is_same_path
from explore.report.wording import STANDING_WORDS
from explore.results import FINDINGS, Result, display
from explore.results.cases import case_id, case_text, identity
from explore.runs.store import SHIPPED_SERIES, Execution, Known, Run

WORSE = (*REGRESSIONS, *LOSSES)
_STATUS_OF_KIND = {"newly wrong": "new", "new": "added"}  # any other kind is its own status
_MOST_LISTED = 100  # cases that an address names one by one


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
    status: str  # the word that marks its cases on the notebook's page
    chart: str = ""  # a link to the history of the example
    first_seen: datetime | None = None
    mark: Known | None = None
    is_new: bool = False  # findings that the changes already list as newly wrong


def link(run: Run, execution: Execution, result: Result | None = None, search: str = "") -> str:
    """The address of a notebook's page, with a search and an open case, from the reports folder."""
    page = f"runs/{quote(run.id)}/{quote(execution.name)}.html"
    page += f"?q={quote(search, safe='=')}" if search else ""
    return f"{page}#case-{case_id(result)}" if result else page


def statuses(lines: Iterable[Line]) -> dict[str, list[str]]:
    """The words that mark each case of these lines, by its `case_id`."""
    words = defaultdict(list)
    for line in (line for line in lines if not line.is_new):
        for result in line.results:
            words[case_id(result)].append(line.status)
    return dict(words)


def _search(status: str, results: Sequence[Result]) -> str:
    """What finds the cases that have this status, and share the subject of `results`."""
    terms = {"status": status}
    if len(set(map(_subject, results))) == 1:
        cause = results[0].cause
        terms |= {"cause": cause} if cause else {"check": results[0].check, "cause": ""}
    return " ".join(f"{name}={_quoted(value)}" for name, value in terms.items())


def _exactly(results: Sequence[Result], execution: Execution) -> str:
    """What finds just these cases of a notebook: their ids, or a bit for each of its cases."""
    chosen = dict.fromkeys(map(case_id, results))
    if len(chosen) <= _MOST_LISTED:  # unlike the bits, these mean the same in the next run
        return f"id={'|'.join(chosen)}"
    bits = "".join("1" if key in chosen else "0" for key in sorted(map(case_id, execution.results)))
    return f"bits={int('1' + bits, 2):x}"


def _quoted(value: str) -> str:
    return value if value.isalpha() else json.dumps(value, ensure_ascii=False)


def change_lines(
    changes: Sequence[Change],
    run: Run,
    execution: Execution,
    findings: Sequence[Line] = (),
    subject: str | None = None,
) -> list[Line]:
    """A line for each kind of change and cause. The known ones of `findings` are excused."""
    excused = {identity(r) for line in findings if not line.attention for r in line.results}
    stopped = f"the notebook's status is {execution.status}"
    groups: dict[tuple[Kind, str, bool, str], list[Change]] = defaultdict(list)
    for change in changes:
        is_excused = change.kind == "newly wrong" and identity(change.result) in excused
        was_not_reached = change.gone_from and execution.status != "finished"
        about = subject or (stopped if was_not_reached else change.cured or _subject(change.result))
        groups[change.kind, about, is_excused, (change.gone_from or run).id].append(change)
    lines = []
    for (kind, about, is_excused, _), group in groups.items():
        first, results = group[0], [change.result for change in group]
        source = first.gone_from or run
        status = "newly known" if is_excused else _STATUS_OF_KIND.get(kind, kind)
        search = _search(status, results)
        # An earlier run's page has no such status, and a fixed case has lost its cause.
        if first.gone_from or kind == "fixed":
            search = _exactly(results, source.named(execution.name))
        address = link(source, execution, first.result, search)
        if about == stopped:  # the reason why is on this run's page
            address = link(run, execution)
        example = _name(first.result, about) + first.how
        attention = kind in WORSE and not is_excused
        chart = "" if first.gone_from or subject else f"{address}/{quote(first.metric, safe='')}"
        lines.append(
            Line(kind, execution.name, about, results, example, address, attention, status, chart)
        )
    return lines


def finding_lines(execution: Execution, past: Past, changes: Sequence[Change]) -> list[Line]:
    """A line for each standing and cause. What `changes` has as newly wrong is kept apart."""
    run, new = past.run, {id(change.result) for change in changes if change.kind == "newly wrong"}
    found = {case_id(result): result for result in execution.results if result.verdict in FINDINGS}
    since, unbroken = dict.fromkeys(found, run.started), set(found)
    for earlier in reversed(past.like(execution.name)):
        trace = earlier.notebooks[execution.name]
        since |= dict.fromkeys(unbroken & trace.findings.keys(), earlier.started)
        if trace.status == "finished":  # a run that did not try a case does not end its streak
            unbroken &= {*trace.findings, *trace.untried}

    def standing_under(plan: str | None, mark: Known, result: Result) -> str:
        if date.fromisoformat(mark.expires) < run.started.date():
            return "expired"
        is_covered = past.history.accepted.covers(plan, mark, past.now, execution.name, result)
        return "known" if is_covered else "changed"

    marks = list(_marks(execution, past))
    groups: dict[tuple[str, str, int, bool], list[Result]] = defaultdict(list)
    for result in found.values():
        fitting = (
            (standing_under(plan, mark, result), place)
            for place, (plan, mark) in enumerate(marks)
            if mark.fits(execution, result)
        )
        standing, place = min(fitting, key=lambda pair: pair[0] != "known", default=("open", -1))
        is_new = standing != "known" and id(result) in new
        groups[standing, _subject(result), place, is_new].append(result)
    lines = []
    for (standing, subject, place, is_new), results in groups.items():
        first, status = results[0], "new" if is_new else standing
        lines.append(
            Line(
                label=standing,
                notebook=execution.name,
                subject=subject,
                results=display.worst_first(results),
                example=_name(first, subject) + (first.detail or first.verdict),
                link=link(run, execution, first, _search(status, results)),
                attention=standing != "known",
                status=status,
                first_seen=min(since[case_id(result)] for result in results),
                mark=None if standing == "open" else marks[place][1],
                is_new=is_new,
            )
        )
    return sorted(lines, key=lambda line: list(STANDING_WORDS).index(line.label))


def _marks(execution: Execution, past: Past) -> Iterator[tuple[str | None, Known]]:
    """Each mark that applies, with its plan.

    A run that has no plan file takes those of each plan's latest run, for the same notebook file.
    """
    run, now = past.run, past.now
    yield from ((run.series.name, mark) for mark in run.known)
    if run.plan_file or run.known or not (now.one_off or now.series == SHIPPED_SERIES):
        return
    source = now.notebooks[execution.name].source
    latest = {r.plan: r for r in past.history.runs if r.plan and r.moment < now.moment}
    for plan, lender in latest.items():
        entries = {name for name, t in lender.notebooks.items() if is_same_path(t.source, source)}
        for mark in lender.known:
            if entries and (not mark.entries or entries & set(mark.entries)):
                yield plan, replace(mark, entries=[])


def _subject(result: Result) -> str:
    return result.cause or result.check


def _name(result: Result, subject: str) -> str:
    parts = ["" if subject == result.check else result.check, case_text(result.case)]
    return f"{' '.join(parts).strip()}: " if any(parts) else ""
