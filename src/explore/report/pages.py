"""A stored run as HTML: a page for each notebook, and the summary."""

import functools
from dataclasses import dataclass
from pathlib import Path

import jinja2
import nbformat
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from explore.batch import store
from explore.batch.notebooks import find_title
from explore.batch.store import Execution, Run
from explore.files import write_atomically
from explore.report import outputs, prose
from explore.results import legend, views
from explore.results.model import FINDINGS

_ALWAYS_SHOWN = ("python", "accel-explore")
_STATUS_WORDS = {
    "skipped": "Skipped",
    "error": "Stopped by an error",
    "crash": "Crashed",
    "timeout": "Timed out",
    "interrupted": "Interrupted",
    "pending": "Never finished",
}


@dataclass(frozen=True)
class _Block:
    """One cell on a page. A Markdown cell has no `source`."""

    content: list[Markup]
    source: Markup | None = None
    unfolded: bool = False
    number: int = 0  # among the code cells, from 1
    failed: bool = False
    ran: bool = True


def write_site(run: Run, out: Path) -> Path:
    """Write the run's pages, and make it the front page unless a newer run has got there."""
    for execution in run.notebooks:
        write_atomically(run.folder / f"{execution.name}.html", _notebook_page(run, execution))
    summary = _environment().get_template("summary.html")
    write_atomically(run.folder / "index.html", summary.render(run=run, root=""))
    if any(page.parent.name > run.id for page in store.run_files(out, "index.html")):
        return run.folder / "index.html"
    write_atomically(out / "index.html", summary.render(run=run, root=f"runs/{run.id}/"))
    return out / "index.html"


def _notebook_page(run: Run, execution: Execution) -> str:
    headings: list[prose.Heading] = []
    path = run.notebook_path(execution)
    blocks = _blocks(path, execution, headings) if path.exists() else []
    top = min((heading.level for heading in headings), default=0)
    return (
        _environment()
        .get_template("notebook.html")
        .render(
            run=run,
            execution=execution,
            executed=path.exists(),
            blocks=blocks,
            failed=next((block for block in blocks if block.failed), None),
            contents=[heading for heading in headings if heading.level <= max(top, 2)],
        )
    )


def _blocks(path: Path, execution: Execution, headings: list[prose.Heading]) -> list[_Block]:
    document = nbformat.v4.reads(path.read_text(encoding="utf-8"))
    stopped_at = execution.failure.cell if execution.failure else None
    title_cell = find_title(document)[0]
    blocks, number = [], 0
    for index, cell in enumerate(document.cells):
        if cell.cell_type == "markdown":
            source = cell.source.lstrip().partition("\n")[2] if index == title_cell else cell.source
            blocks.append(_Block([prose.render(source, headings, cell.get("attachments"))]))
        elif cell.cell_type == "code" and cell.source.strip():
            number += 1
            block = _Block(
                content=outputs.outputs_html(cell.outputs),
                source=outputs.source_html(cell.source),
                unfolded="show-code" in cell.metadata.get("tags", []),
                number=number,
                failed=index == stopped_at,
                ran=index == stopped_at or bool(cell.execution_count),
            )
            blocks.append(block)
    return blocks


def _key_versions(execution: Execution) -> dict[str, str]:
    names = dict.fromkeys([*execution.requires, *_ALWAYS_SHOWN])
    return {name: execution.versions.get(name, "not installed") for name in names}


def _findings(execution: Execution) -> dict[str, Markup]:
    """The verdict counts of each check that has a finding."""
    checks = dict.fromkeys(r.check for r in execution.results if r.verdict in FINDINGS)
    found = [result for result in execution.results if result.verdict in FINDINGS]
    return {check: Markup(views.chips(r for r in found if r.check == check)) for check in checks}


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("explore.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        chips=lambda results: Markup(views.chips(results)),
        chip=lambda verdict: Markup(views.chip(verdict)),
        ran_where=views.ran_where,
        legend=legend,
        status_words=_STATUS_WORDS,
        key_versions=_key_versions,
        findings=_findings,
        finding_verdicts=FINDINGS,
        syntax_colours=Markup(HtmlFormatter(style="xcode").get_style_defs(".highlight")),
    )
    return environment
