"""Results as text and as HTML. Styles are inline, so JupyterLab and the report look the same."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape

from explore.results import charts
from explore.results.filters import Filters
from explore.results.result import (
    FINDINGS,
    VERDICTS,
    Evidence,
    Result,
    Verdict,
    case_text,
    metrics_text,
)
from explore.results.tables import MAX_ROWS as MAX_ROWS
from explore.results.verdicts import EVIDENCE_MEANINGS
from explore.results.verdicts import chip as chip

MAX_ARTIFACT_CHARACTERS = 20_000
_MAX_TEXT_ROWS = 20
_MOST_UNFOLDED = 12
_FIRST_OF_MANY = 4  # findings that stay in view above the folded rest
_MOST_UNFOLDED_LINES = 40  # of an artifact of a lone result
_LEFT = 'style="text-align:left;vertical-align:top"'


def counts(results: Iterable[Result]) -> dict[Verdict, int]:
    tally = Counter(result.verdict for result in results)
    return {verdict: tally[verdict] for verdict in VERDICTS if tally[verdict]}


def counts_text(results: Iterable[Result]) -> str:
    return ", ".join(f"{n:,} {verdict}" for verdict, n in counts(results).items()) or "no results"


def ran_where(results: Iterable[Result]) -> list[tuple[Evidence, str, int]]:
    """Each evidence label that occurs, with its backends and its number of cases."""
    backends: dict[Evidence, list[str]] = defaultdict(list)
    for result in results:
        backends[result.evidence].append(result.backend)
    return [
        (label, ", ".join(dict.fromkeys(backends[label])), len(backends[label]))
        for label in EVIDENCE_MEANINGS
        if label in backends
    ]


def worst_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: VERDICTS.index(result.verdict))


def text(results: Sequence[Result]) -> str:
    lines = [f"Results: {counts_text(results)}"]
    for r in worst_first(results)[:_MAX_TEXT_ROWS]:
        said = r.detail or metrics_text(r)
        lines.append(f"  {r.verdict:<8} {r.check} ({case_text(r.case)}) [{r.evidence}] {said}")
    if len(results) > _MAX_TEXT_ROWS:
        lines.append(f"  and {len(results) - _MAX_TEXT_ROWS:,} more")
    return "\n".join(line.rstrip() for line in lines)


def chips(results: Iterable[Result]) -> str:
    return " ".join(chip(verdict, f"{n:,} {verdict}") for verdict, n in counts(results).items())


def html(results: Sequence[Result]) -> str:
    """A few results as a table; many as a matrix or a heat map, with the findings under it."""
    if not results:
        return "<p>No results.</p>"
    where = "; ".join(
        f'<b title="{EVIDENCE_MEANINGS[evidence]}">{evidence}</b> for {n:,}'
        + ("" if evidence == "none" else f" on {escape(backends)}")
        for evidence, backends, n in ran_where(results)
    )
    filters = Filters(results)
    parts = [f"<p>{chips(results)} <small>Evidence: {where}</small></p>", filters.html()]
    matrix = charts.matrix(results, filters)
    if not matrix and len(results) <= _MOST_UNFOLDED:
        parts.append(_table(worst_first(results), filters))
    else:
        findings = worst_first(result for result in results if result.verdict in FINDINGS)
        others = worst_first(result for result in results if result.verdict not in FINDINGS)
        parts.append(matrix or charts.heat_map(results, filters))
        folds = {"Findings, with their evidence": findings}
        if findings and not matrix:  # a matrix names each one's case and verdict itself
            first = _FIRST_OF_MANY if len(findings) > _MOST_UNFOLDED else len(findings)
            label = f"Findings, with their evidence ({len(findings):,})"
            parts.append(_folded(label, _table(findings[:first], filters), is_open=True))
            folds = {"More findings": findings[first:]}
        folds["Other cases" if findings else "Each case"] = others
        for label, folded in folds.items():
            if folded:
                parts.append(_folded(f"{label} ({len(folded):,})", _table(folded, filters)))
    return _boxed("".join(parts))


def html_of_one(result: Result) -> str:
    """Every field of a result, with its short artifacts unfolded."""
    where = f"{EVIDENCE_MEANINGS[result.evidence]} ({result.backend})"
    return _boxed(
        f"<p>{chip(result.verdict)} <b>{escape(result.check)}</b> "
        f"{escape(case_text(result.case))}<br><small>Evidence: <b>{result.evidence}</b>, "
        f"{escape(where)}</small></p>{_what_happened(result, _MOST_UNFOLDED_LINES)}"
    )


def _boxed(content: str) -> str:
    # Without the last two, JupyterLab typesets whatever stands between two dollar signs.
    return f'<div class="explore-results tex2jax_ignore mathjax_ignore">{content}</div>'


def _table(results: Sequence[Result], filters: Filters) -> str:
    head = "".join(f"<th {_LEFT}>{name}</th>" for name in ("verdict", "case", "what happened"))
    mixed = len({(result.evidence, result.backend) for result in results}) > 1
    body = "".join(_row(result, mixed, filters) for result in results[:MAX_ROWS])
    table = f'<table class="cases"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    if len(results) > MAX_ROWS:
        table += (
            f"<p>The first {MAX_ROWS} of {len(results):,} rows. <code>where()</code> searches "
            "them all; <code>to_frame()</code> and <code>explore export</code> list them.</p>"
        )
    return table


def _row(result: Result, with_evidence: bool, filters: Filters) -> str:
    case = f"<b>{escape(result.check)}</b><br>{escape(case_text(result.case))}"
    if with_evidence:
        case += f"<br><small>{result.evidence} on {escape(result.backend)}</small>"
    cells = (chip(result.verdict), case, _what_happened(result))
    joined = "".join(f"<td {_LEFT}>{cell}</td>" for cell in cells)
    return f'<tr class="{filters.classes(result)}">{joined}</tr>'


def _what_happened(result: Result, unfolded_lines: int = 0) -> str:
    said = [
        f"<div>{escape(result.detail)}</div>",
        f"<div>Cause: {escape(result.cause)}</div>" if result.cause else "",
        f"<small>{escape(metrics_text(result, ' · '))}</small>",
        *(
            _folded(name, _listing(content), is_open=content.count("\n") < unfolded_lines)
            for name, content in result.artifacts.items()
        ),
    ]
    return "".join(said)


def _listing(content: str) -> str:
    if (over := len(content) - MAX_ARTIFACT_CHARACTERS) > 0:
        content = f"{content[:-over]}\n… and {over:,} more characters in the result's artifacts"
    return f'<pre style="white-space:pre-wrap">{escape(content)}</pre>'


def _folded(summary: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(summary)}</summary>{content}</details>"
