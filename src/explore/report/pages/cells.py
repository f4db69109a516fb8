"""A notebook's cells as safe HTML: Markdown as Jupyter reads it, math, source and outputs."""

import contextlib
import html
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from latex2mathml.converter import convert
from markupsafe import Markup
from nbconvert.filters.ansi import ansi2html
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from explore.report.pages.sanitize import Attachments, clean, data_url
from explore.results import FINDINGS, display, viewer
from explore.results.cases import case_id
from explore.results.recording import MIME_TYPE, read_record
from explore.runs.store import Execution, find_title, joined
from explore.words import plural

MAX_STREAM_CHARACTERS = 40_000
_MOST_CASES_IN_VIEW = 12
_FINDINGS_IN_VIEW = 4  # under a record of more cases than that
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")
_RICHEST_FIRST = ("text/html", "text/markdown", "text/latex", *_IMAGES)
_OMITTED = Markup('<p class="note">This output needs scripts. Open the executed notebook.</p>')
_DEFINITION = re.compile(
    r"\\(?:newcommand|DeclareMathOperator\*?|def)\s*(?:\{\s*\\\w+\s*\}|\\\w+)[^{}]*(?=\{)"
)


class Heading(NamedTuple):
    level: int
    text: str
    anchor: str


@dataclass(frozen=True)
class Block:
    """One cell on a page. A Markdown cell has no `source`."""

    content: list[Markup]
    source: str = ""
    unfolded: bool = False
    index: int = 0
    number: int = 0  # among the code cells, from 1
    failed: bool = False
    ran: bool = True
    headings: Sequence[Heading] = ()

    @property
    def is_tucked_away(self) -> bool:
        return bool(self.source) and self.ran and not (self.unfolded or self.failed)

    @property
    def is_silent(self) -> bool:
        return self.is_tucked_away and not self.content


class Prose(IPythonRenderer):
    """Renders the Markdown of one notebook, whose cells share their headings and LaTeX macros.

    `pages` maps the file names of other notebooks to their pages, for links.
    """

    def __init__(self, pages: Mapping[str, str]) -> None:
        super().__init__(escape=False, exclude_anchor_links=True)
        self.headings: list[Heading] = []
        self._pages = pages
        self._macros = ""

    def to_html(self, source: str, attachments: Attachments | None = None) -> Markup:
        return clean(MarkdownWithMath(self).render(source), attachments, self._pages)

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        plain = Markup(text).striptags()
        anchor = base = re.sub(r"\s+", "-", plain)  # as in JupyterLab, so that links carry over
        taken = [heading.anchor for heading in self.headings]
        while anchor in taken:
            anchor = f"{base}-{len(taken)}{anchor.removeprefix(base)}"
        self.headings.append(Heading(level, plain, anchor))
        return f'<h{level} id="{html.escape(anchor)}">{text}</h{level}>\n'

    def image(self, text: str, url: str, title: str | None = None) -> str:
        source = html.escape(html.unescape(url))
        return f'<img src="{source}" alt="{html.escape(Markup(text).striptags())}">'

    def block_math(self, body: str) -> str:
        return self._mathml(body, "block")

    def inline_math(self, body: str) -> str:
        return self._mathml(body, "inline")

    def latex_environment(self, name: str, body: str) -> str:
        bare = name.startswith(("equation", "displaymath"))
        return self._mathml(body if bare else rf"\begin{{{name}}}{body}\end{{{name}}}", "block")

    def _mathml(self, latex: str, display: str) -> str:
        mended = re.sub(r"\\(?:re)?(?:new|provide)command\*?", r"\\newcommand", latex)
        # latex2mathml makes malformed output of `aligned`, and numbers the lines of `align`.
        mended = re.sub(r"\\(begin|end)\{(?:aligned|align|split)\}", r"\\\1{align*}", mended)
        definitions, formula = _split_definitions(mended)
        self._macros += definitions
        if definitions and not formula.strip():
            return ""
        try:
            mathml = convert(self._macros + formula, display=display)
        except Exception:  # its errors share no base class
            mathml = None
        if mathml is None or re.search(r"<mi[^<>]*>\\[A-Za-z]", mathml):  # an unknown command
            return f"<code>{html.escape(latex)}</code> <small>[LaTeX that was not typeset]</small>"
        return mathml


def _split_definitions(latex: str) -> tuple[str, str]:
    """The macro definitions in `latex`, and the rest of it."""
    definitions = ""
    while found := _DEFINITION.search(latex):
        depth = 0
        for brace in re.compile(r"\\.|[{}]").finditer(latex, found.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        if depth:
            break
        definitions += latex[found.start() : brace.end()]
        latex = latex[: found.start()] + latex[brace.end() :]
    return definitions, latex


def blocks_of(
    document: Any, execution: Execution, prose: Prose, statuses: viewer.Statuses
) -> list[Block]:
    models = document.metadata.get("widgets", {}).get(_WIDGET_STATE, {}).get("state", {})
    title_cell = find_title(document)[0]
    stopped_at = execution.failure.cell if execution.failure else None
    blocks, number = list[Block](), 0
    for index, cell in enumerate(document.cells):
        if cell.cell_type == "markdown":
            source = cell.source.lstrip().partition("\n")[2] if index == title_cell else cell.source
            before_it = len(prose.headings)
            content = prose.to_html(source, cell.get("attachments"))
            blocks.append(Block([content], headings=prose.headings[before_it:]))
        elif cell.cell_type == "raw" and cell.source.strip():
            blocks.append(Block([_raw(cell)]))
        elif cell.cell_type == "code" and cell.source.strip():
            number += 1
            outputs = joined(_with_caught(cell.outputs, models))
            block = Block(
                content=list(filter(None, (_output(each, prose, statuses) for each in outputs))),
                source=Markup(highlight(cell.source, PythonLexer(), HtmlFormatter())),
                unfolded="show-code" in cell.metadata.get("tags", []),
                index=index,
                number=number,
                failed=index == stopped_at,
                ran=index == stopped_at or bool(cell.execution_count),
            )
            if blocks and blocks[-1].is_silent and block.is_tucked_away:  # they share one fold
                block = replace(block, source=blocks.pop().source + block.source)
            blocks.append(block)
    return blocks


def _raw(cell: Any) -> Markup:
    """A raw cell: as HTML if it says that it is, and otherwise as the text that it holds."""
    if (cell.metadata.get("raw_mimetype") or cell.metadata.get("format")) == "text/html":
        return _html(cell.source) or _OMITTED
    return Markup("<pre>{}</pre>").format(cell.source)


def _with_caught(outputs: Iterable[Any], models: dict[str, Any]) -> Iterator[Any]:
    """`models` holds the notebook's widgets. What an Output widget caught is shown after it."""
    for output in outputs:
        key = output.get("data", {}).get(_WIDGET_VIEW, {}).get("model_id")
        caught = list(_outputs_of(key, models)) if key else []
        is_only_a_frame = caught and "outputs" in models[key]["state"]
        yield from caught if is_only_a_frame else [output, *caught]


def _outputs_of(key: str, models: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The outputs that this widget holds, and those of the widgets that it contains."""
    state = models.get(key, {}).get("state", {})
    yield from state.get("outputs", [])
    others = {other: each for other, each in models.items() if other != key}
    for child in state.get("children", []):
        yield from _outputs_of(str(child).removeprefix("IPY_MODEL_"), others)


def _record(embedded: Any, statuses: viewer.Statuses) -> Markup:
    """What `record` showed. Each case is a link into the page's list of cases."""
    results, headline = read_record(embedded)
    shown = viewer.news_first(display.worst_first(results), statuses)
    parts = [Markup("<p><b>{}</b></p>").format(headline) if headline else ""]
    parts.append(display.overview(results, linked=True) if results else "")
    if len(shown) > _MOST_CASES_IN_VIEW:
        shown = [result for result in shown[:_FINDINGS_IN_VIEW] if result.verdict in FINDINGS]
    for result in shown:
        heading = viewer.heading(result, statuses)
        parts.append(f'<a class="case" href="#case-{case_id(result)}">{heading}</a>')
    if rest := len(results) - len(shown):
        cases = plural(rest, "other case" if shown else "case")
        parts.append(f'<p class="note"><a href="#explore-cases">Search the {cases}</a></p>')
    return Markup(f'<div class="explore-results">{"".join(parts)}</div>')


def _output(output: dict[str, Any], prose: Prose, statuses: viewer.Statuses) -> Markup:
    if output["output_type"] == "stream":
        return _terminal(output["text"], output["name"])
    if output["output_type"] == "error":
        lines = output["traceback"] or [f"{output['ename']}: {output['evalue']}"]
        return _terminal("\n".join(lines), "traceback")
    data = output["data"]
    if MIME_TYPE in data and "text/html" in data:
        with contextlib.suppress(ValueError, LookupError, TypeError):  # then its HTML will do
            return _record(data[MIME_TYPE], statuses)
    for kind in _RICHEST_FIRST:
        if isinstance(data.get(kind), str) and (shown := _drawn(kind, output, prose)):
            return shown
    if (value := data.get("application/json")) is not None:
        return _terminal(json.dumps(value, indent=1, ensure_ascii=False), "stdout")
    if MIME_TYPE in data:  # a record that %%capture hid
        return Markup()
    is_a_program = any("javascript" in kind or "vnd." in kind for kind in data)
    if is_a_program or "<script" in str(data.get("text/html")):
        return _OMITTED
    return _terminal(str(data.get("text/plain", "")), "stdout")


def _drawn(kind: str, output: dict[str, Any], prose: Prose) -> Markup:
    """One form of an output. If this is empty, the next form is tried."""
    content, metadata = output["data"][kind], output.get("metadata", {})
    if kind == "text/html":
        return _html(content)
    if kind == "text/markdown":
        return prose.to_html(content)
    if kind == "text/latex":
        return prose.to_html(re.sub(r"(?<!\\)\\[][]", "$$", content))
    about = metadata[kind] if isinstance(metadata.get(kind), dict) else metadata
    width = Markup(' width="{}"').format(about["width"]) if "width" in about else ""
    alt = about.get("alt")
    # The description is also the caption, which a screen reader need not read a second time.
    caption = Markup('<figcaption aria-hidden="true">{}</figcaption>').format(alt) if alt else ""
    figure = Markup('<figure><img src="{}" alt="{}"{}>{}</figure>')
    return figure.format(data_url(kind, content), alt or "Figure", width, caption)


def _html(text: str) -> Markup:
    safe = clean(text)
    return safe if safe.striptags() or "data:image/" in safe else Markup()


def _terminal(text: str, kind: str) -> Markup:
    """Text as a terminal would leave it: coloured, and with a progress bar's last state only."""
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")).strip("\n")
    if (over := len(text) - MAX_STREAM_CHARACTERS) > 0:
        half = MAX_STREAM_CHARACTERS // 2
        gap = f"\n… {over:,} more characters are in the executed notebook …\n"
        text = text[:half] + gap + text[-half:]
    if not text.strip():
        return Markup()
    return Markup('<pre class="{}">{}</pre>').format(kind, clean(ansi2html(text)))
