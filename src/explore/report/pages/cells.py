"""A cell's source and outputs as safe HTML."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from markupsafe import Markup
from nbconvert.filters.ansi import ansi2html
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from explore.report.pages.prose import Prose
from explore.report.pages.sanitize import clean, data_url
from explore.results import FINDINGS, display, viewer
from explore.results.cases import case_id
from explore.results.recording import MIME_TYPE, read_record
from explore.runs import documents
from explore.words import plural

MAX_STREAM_CHARACTERS = 40_000
_MOST_CASES_IN_VIEW = 12
_FINDINGS_IN_VIEW = 4  # under a record of more cases than that
_IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")
_OMITTED = Markup('<p class="note">This output needs scripts. Open the executed notebook.</p>')


def source_html(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter()))


def raw_html(cell: Any) -> Markup:
    """A raw cell: as HTML if it says that it is, and otherwise as the text that it holds."""
    kind = cell.metadata.get("raw_mimetype") or cell.metadata.get("format")
    if kind == "text/html":
        return _html(cell.source) or _OMITTED
    return Markup("<pre>{}</pre>").format(cell.source)


def outputs_html(
    outputs: Iterable[Any], prose: Prose, models: dict[str, Any], statuses: viewer.Statuses
) -> list[Markup]:
    """`models` holds the notebook's widgets. What an Output widget caught is shown after it."""
    unpacked: list[Any] = []
    for output in outputs:
        view = output.get("data", {}).get(documents.VIEW)
        caught = list(documents.outputs_of(view["model_id"], models)) if view else []
        is_only_a_frame = caught and "outputs" in models[view["model_id"]]
        unpacked += caught if is_only_a_frame else [output, *caught]
    return list(filter(None, (_output(each, prose, statuses) for each in _join_streams(unpacked))))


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


def _join_streams(outputs: Iterable[Any]) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for output in outputs:
        if joined and "name" in output and joined[-1].get("name") == output["name"]:
            joined[-1]["text"] += output["text"]
        else:
            joined.append(dict(output))
    return joined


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
    for kind, draw in _drawers(output.get("metadata", {}), prose):
        if isinstance(data.get(kind), str) and (shown := draw(data[kind])):
            return shown
    if "application/json" in data:
        return _terminal(
            json.dumps(data["application/json"], indent=1, ensure_ascii=False), "stdout"
        )
    if MIME_TYPE in data:  # a record that %%capture hid
        return Markup()
    if any("javascript" in kind or "vnd." in kind for kind in data) or "<script" in str(
        data.get("text/html")
    ):
        return _OMITTED
    return _terminal(str(data.get("text/plain", "")), "stdout")


def _drawers(
    metadata: dict[str, Any], prose: Prose
) -> Iterator[tuple[str, Callable[[str], Markup]]]:
    """How to show each MIME type, richest first. An empty answer passes to the next."""
    yield "text/html", _html
    yield "text/markdown", prose.to_html
    yield "text/latex", lambda text: prose.to_html(re.sub(r"(?<!\\)\\[][]", "$$", text))
    for kind in _IMAGES:
        about = metadata[kind] if isinstance(metadata.get(kind), dict) else metadata
        yield kind, lambda content, kind=kind, about=about: _image(kind, content, about)  # type: ignore[misc]


def _html(text: str) -> Markup:
    safe = clean(text)
    return safe if safe.striptags() or "data:image/" in safe else Markup()


def _image(kind: str, content: str, about: dict[str, Any]) -> Markup:
    width = Markup(' width="{}"').format(about["width"]) if "width" in about else ""
    alt = about.get("alt")
    # The description is also the caption, which a screen reader need not read a second time.
    caption = Markup('<figcaption aria-hidden="true">{}</figcaption>').format(alt) if alt else ""
    figure = Markup('<figure><img src="{}" alt="{}"{}>{}</figure>')
    return figure.format(data_url(kind, content), alt or "Figure", width, caption)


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
