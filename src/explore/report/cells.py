"""A code cell's source and outputs as safe HTML."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from markupsafe import Markup
from nbconvert.filters.ansi import ansi2html
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from explore.report import prose
from explore.report.sanitize import clean, data_url
from explore.results.recording import MIME_TYPE

MAX_STREAM_CHARACTERS = 40_000
_IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")
_OMITTED = Markup('<p class="note">This output needs scripts. Open the executed notebook.</p>')


def source_html(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), HtmlFormatter()))


def outputs_html(outputs: Iterable[Any]) -> list[Markup]:
    return [shown for output in _join_streams(outputs) if (shown := _output(output))]


def _join_streams(outputs: Iterable[Any]) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for output in outputs:
        if joined and "name" in output and joined[-1].get("name") == output["name"]:
            joined[-1]["text"] += output["text"]
        else:
            joined.append(dict(output))
    return joined


def _output(output: dict[str, Any]) -> Markup:
    if output["output_type"] == "stream":
        return _terminal(output["text"], output["name"])
    if output["output_type"] == "error":
        lines = output["traceback"] or [f"{output['ename']}: {output['evalue']}"]
        return _terminal("\n".join(lines), "traceback")
    data = output["data"]
    for kind, draw in _drawers(output.get("metadata", {})):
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


def _drawers(metadata: dict[str, Any]) -> Iterator[tuple[str, Callable[[str], Markup]]]:
    """How to show each MIME type, richest first. An empty answer passes to the next."""
    yield "text/html", _html
    yield "text/markdown", lambda text: prose.render(text, [])
    yield "text/latex", lambda text: prose.render(re.sub(r"(?<!\\)\\[][]", "$$", text), [])
    for kind in _IMAGES:
        about = metadata[kind] if isinstance(metadata.get(kind), dict) else metadata
        yield kind, lambda content, kind=kind, about=about: _image(kind, content, about)  # type: ignore[misc]


def _html(text: str) -> Markup:
    if whole := re.fullmatch(r"(?s)\s*(<svg\b.*</svg>)\s*", text):
        drawing = whole[1]
        if "xmlns=" not in drawing.partition(">")[0]:
            drawing = drawing.replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1)
        return _image("image/svg+xml", drawing, {})
    safe = clean(text)
    return safe if safe.striptags() or "data:image/" in safe else Markup()


def _image(kind: str, content: str, about: dict[str, Any]) -> Markup:
    width = Markup(' width="{}"').format(about["width"]) if "width" in about else ""
    tag = Markup('<img src="{}" alt="{}"{}>')
    return tag.format(data_url(kind, content), about.get("alt", "Figure"), width)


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
