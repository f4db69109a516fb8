"""Results as text and as HTML. Styles are inline, so JupyterLab and the report look the same."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape

from explore.results.legend import EVIDENCE_MEANINGS, VERDICT_LOOKS
from explore.results.model import FINDINGS, VERDICTS, Evidence, Result, Verdict, case_text

MAX_ROWS = 200
MAX_ARTIFACT_CHARACTERS = 20_000
_MAX_TEXT_ROWS = 20
_MAX_COLUMNS = 14
_MAX_MATRIX_ROWS = 60
_FEWEST_FOR_A_MATRIX = 6
_MOST_UNFOLDED = 12
_LEFT = 'style="text-align:left;vertical-align:top"'
_CENTER = 'style="text-align:center"'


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
        said = r.detail or ", ".join(f"{name} {metric}" for name, metric in r.metrics.items())
        lines.append(f"  {r.verdict:<8} {r.check} ({case_text(r.case)}) [{r.evidence}] {said}")
    if len(results) > _MAX_TEXT_ROWS:
        lines.append(f"  and {len(results) - _MAX_TEXT_ROWS:,} more")
    return "\n".join(line.rstrip() for line in lines)


def chip(verdict: Verdict, label: str | None = None, title: str = "") -> str:
    look = VERDICT_LOOKS[verdict]
    style = (
        f"background-color:{look.fill};color:{look.ink};padding:1px 7px;border-radius:4px;"
        "font-size:0.9em;font-weight:600;white-space:nowrap;display:inline-block"
    )
    hint = escape(title or look.meaning)
    return f'<span style="{style}" title="{hint}">{escape(label or verdict)}</span>'


def chips(results: Iterable[Result]) -> str:
    return " ".join(chip(verdict, f"{n:,} {verdict}") for verdict, n in counts(results).items())


def html(results: Sequence[Result]) -> str:
    """A few results as a table; many as a matrix of verdicts, with the table folded under it."""
    if not results:
        return "<p>No results.</p>"
    where = "; ".join(
        f'<b title="{EVIDENCE_MEANINGS[evidence]}">{evidence}</b> for {n:,}'
        + ("" if evidence == "none" else f" on {escape(backends)}")
        for evidence, backends, n in ran_where(results)
    )
    parts = [f"<p>{chips(results)} <small>Evidence: {where}</small></p>"]
    across = _matrix_columns(results)
    if not across and len(results) <= _MOST_UNFOLDED:
        parts.append(_table(results))
    else:
        findings = [result for result in results if result.verdict in FINDINGS]
        others = [result for result in results if result.verdict not in FINDINGS]
        if across:
            parts.append(_matrix(results, across))
        if findings:
            label = f"Findings, with their evidence ({len(findings):,})"
            parts.append(
                _folded(
                    label, _table(findings), is_open=not across and len(findings) <= _MOST_UNFOLDED
                )
            )
        if others:
            label = f"{'Other cases' if findings else 'Each case'} ({len(others):,})"
            parts.append(_folded(label, _table(others)))
    return f'<div class="explore-results">{"".join(parts)}</div>'


def _matrix_columns(results: Sequence[Result]) -> list[str]:
    """The last one or two case names, if every result has them and they fit across a page."""
    if len(results) < _FEWEST_FOR_A_MATRIX or any(r.verdict == "measured" for r in results):
        return []
    shared = [name for name in results[0].case if all(name in r.case for r in results)]
    for names in (shared[-2:], shared[-1:]):
        rows = len({(r.check, _rest(r, names)) for r in results})
        # Many rows of one verdict say no more than the count does.
        most = _MAX_MATRIX_ROWS if len(counts(results)) > 1 else _MOST_UNFOLDED
        if 1 < len({_values(r, names) for r in results}) <= _MAX_COLUMNS and rows <= most:
            return names
    return []


def _values(result: Result, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(result.case[name]) for name in names)


def _rest(result: Result, across: Sequence[str]) -> str:
    return case_text({name: value for name, value in result.case.items() if name not in across})


def _matrix(results: Sequence[Result], across: Sequence[str]) -> str:
    columns = list(dict.fromkeys(_values(result, across) for result in results))
    groups = list(dict.fromkeys(column[0] for column in columns))
    columns.sort(key=lambda column: groups.index(column[0]))
    rows: dict[str, dict[tuple[str, ...], list[Result]]] = defaultdict(lambda: defaultdict(list))
    one_check = len({result.check for result in results}) == 1
    for result in results:
        rest = _rest(result, across)
        label = rest if one_check and rest else f"{result.check} {rest}".strip()
        rows[label][_values(result, across)].append(result)

    head = ""
    for level, name in enumerate(across):
        spans = itertools.groupby(column[: level + 1] for column in columns)
        cells = "".join(
            f'<th colspan="{len(list(run))}" {_CENTER}>{escape(key[-1])}</th>' for key, run in spans
        )
        head += f'<tr><th style="text-align:right"><i>{escape(name)}</i></th>{cells}</tr>'
    body = ""
    for label, row in rows.items():
        marks = (" ".join(map(_mark, row[column])) for column in columns)
        cells = "".join(f"<td {_CENTER}>{mark}</td>" for mark in marks)
        body += f"<tr><th {_LEFT}>{escape(label)}</th>{cells}</tr>"
    return _framed(head, body, len(rows), "matrix")


def _mark(result: Result) -> str:
    label = "n/a" if result.verdict == "unsupported" else result.verdict  # keeps columns narrow
    return chip(result.verdict, label, f"{result.verdict}: {result.detail}")


def _table(results: Sequence[Result]) -> str:
    head = "".join(f"<th {_LEFT}>{name}</th>" for name in ("verdict", "case", "what happened"))
    mixed = len({(result.evidence, result.backend) for result in results}) > 1
    body = "".join(_row(result, mixed) for result in worst_first(results)[:MAX_ROWS])
    return _framed(f"<tr>{head}</tr>", body, len(results), "cases")


def _row(result: Result, with_evidence: bool) -> str:
    case = f"<b>{escape(result.check)}</b><br>{escape(case_text(result.case))}"
    if with_evidence:
        case += f"<br><small>{result.evidence} on {escape(result.backend)}</small>"
    figures = " · ".join(f"{name} {metric}" for name, metric in result.metrics.items())
    said = [
        f"<div>{escape(result.detail)}</div>",
        f"<div>Cause: {escape(result.cause)}</div>" if result.cause else "",
        f"<small>{escape(figures)}</small>",
        *(_folded(name, _listing(content)) for name, content in result.artifacts.items()),
    ]
    cells = (chip(result.verdict), case, "".join(said))
    return "<tr>" + "".join(f"<td {_LEFT}>{cell}</td>" for cell in cells) + "</tr>"


def _listing(content: str) -> str:
    if (over := len(content) - MAX_ARTIFACT_CHARACTERS) > 0:
        content = f"{content[:-over]}\n… and {over:,} more characters in the result's artifacts"
    return f'<pre style="white-space:pre-wrap">{escape(content)}</pre>'


def _framed(head: str, body: str, rows: int, kind: str) -> str:
    table = f'<table class="{kind}"><thead>{head}</thead><tbody>{body}</tbody></table>'
    if rows > MAX_ROWS:
        table += (
            f"<p>The first {MAX_ROWS} of {rows:,} rows. "
            "<code>to_frame()</code> and <code>explore export</code> give them all.</p>"
        )
    return table


def _folded(summary: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(summary)}</summary>{content}</details>"
