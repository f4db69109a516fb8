"""A stored run as HTML: a page for each notebook, and the summary."""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import jinja2
import nbformat
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from explore.batch.notebooks import find_title
from explore.batch.store import Execution, Run
from explore.report import cells, prose, trends, versions, wording
from explore.report.history import digest_of
from explore.report.sanitize import clean
from explore.report.summary import Summary, linker
from explore.results import Result, display, verdicts
from explore.results.result import case_text
from explore.words import plural, some


@dataclass(frozen=True)
class _Block:
    """One cell on a page. A Markdown cell has no `source`."""

    content: list[Markup]
    source: Markup | None = None
    unfolded: bool = False
    index: int = 0
    number: int = 0  # among the code cells, from 1
    failed: bool = False
    ran: bool = True
    before: tuple["_Block", ...] = ()  # the cells without output that share its fold

    @property
    def is_tucked_away(self) -> bool:
        return self.source is not None and self.ran and not (self.unfolded or self.failed)


def summary_page(summary: Summary, root: str) -> str:
    """`root` leads from the page to the reports folder."""
    now, period = digest_of(summary.run), summary.due - summary.run.started
    by_name = {execution.name: execution for execution in summary.run.notebooks}
    return (
        _environment()
        .get_template("summary.html")
        .render(
            summary=summary,
            root=root,
            linker=functools.cache(lambda name: linker(summary.run, by_name[name])),
            count=versions.count,
            verdict_bars=lambda card: trends.verdict_bars(card, now, period),
            speed_lines=lambda card: trends.speed_lines(card, now),
        )
    )


def notebook_page(run: Run, execution: Execution) -> str:
    headings: list[prose.Heading] = []
    path = run.notebook_path(execution)
    try:
        document = nbformat.v4.reads(path.read_text(encoding="utf-8"))
        blocks = _blocks(document, execution, headings, _pages_by_file(run))
    except (OSError, ValueError, AttributeError, LookupError, TypeError):  # never run, or damaged
        blocks, headings = [], []
    top = min((heading.level for heading in headings), default=0)
    return (
        _environment()
        .get_template("notebook.html")
        .render(
            run=run,
            execution=execution,
            executed=bool(blocks),
            blocks=blocks,
            by_topic={} if blocks else _by_topic(execution),
            failed=next((block for block in blocks if block.failed), None),
            contents=[heading for heading in headings if heading.level <= max(top, 2)],
        )
    )


def _blocks(
    document: nbformat.NotebookNode,
    execution: Execution,
    headings: list[prose.Heading],
    pages: dict[str, str],
) -> list[_Block]:
    stopped_at = execution.failure.cell if execution.failure else None
    title_cell = find_title(document)[0]
    blocks, number = [], 0
    for index, cell in enumerate(document.cells):
        if cell.cell_type == "markdown":
            source = cell.source.lstrip().partition("\n")[2] if index == title_cell else cell.source
            blocks.append(_Block([prose.render(source, headings, cell.get("attachments"), pages)]))
        elif cell.cell_type == "code" and cell.source.strip():
            number += 1
            block = _Block(
                content=cells.outputs_html(cell.outputs),
                source=cells.source_html(cell.source),
                unfolded="show-code" in cell.metadata.get("tags", []),
                index=index,
                number=number,
                failed=index == stopped_at,
                ran=index == stopped_at or bool(cell.execution_count),
            )
            if (
                blocks
                and blocks[-1].is_tucked_away
                and not blocks[-1].content
                and block.is_tucked_away
            ):
                before = blocks.pop()
                block = replace(block, before=(*before.before, replace(before, before=())))
            blocks.append(block)
    return blocks


def _pages_by_file(run: Run) -> dict[str, str]:
    """So that a link from one notebook to another, as JupyterLab follows it, works here too."""
    return {
        f"{Path(each.source).name.removesuffix('.ipynb')}.ipynb": f"{quote(each.name)}.html"
        for each in reversed(run.notebooks)
    }


def _by_topic(execution: Execution) -> dict[str, list[Result]]:
    topics = defaultdict(list)
    for result in execution.results:
        topics[result.check.partition("/")[0]].append(result)
    return topics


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
        chips=lambda results: Markup(display.chips(results)),
        chip=lambda verdict, title="": Markup(display.chip(verdict, title=title)),
        ran_where=display.ran_where,
        legend=verdicts,
        results_table=lambda results: clean(display.html(results)),
        case_text=case_text,
        plural=plural,
        some=some,
        status_words=wording.STATUS_WORDS,
        standing_words=wording.STANDING_WORDS,
        syntax_colours=Markup(HtmlFormatter(style="xcode").get_style_defs(".highlight")),
    )
    environment.filters.update(day=wording.day, when=wording.when)
    return environment
