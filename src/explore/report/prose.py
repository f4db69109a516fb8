"""Markdown as Jupyter reads it, with math as MathML and the headings collected."""

import html
import re
from dataclasses import dataclass
from typing import Any

from latex2mathml.converter import convert
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from explore.report.sanitize import Attachments, clean


@dataclass(frozen=True)
class Heading:
    level: int
    text: str
    anchor: str


class _Renderer(IPythonRenderer):
    def __init__(self, headings: list[Heading]) -> None:
        super().__init__(escape=False, exclude_anchor_links=True)
        self._headings = headings

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        plain = Markup(text).striptags()
        anchor = base = re.sub(r"\s+", "-", plain)  # as in JupyterLab, so that links carry over
        taken = [heading.anchor for heading in self._headings]
        while anchor in taken:
            anchor = f"{base}-{len(taken)}{anchor.removeprefix(base)}"
        self._headings.append(Heading(level, plain, anchor))
        return f'<h{level} id="{html.escape(anchor)}">{text}</h{level}>\n'

    def image(self, text: str, url: str, title: str | None = None) -> str:
        source = html.escape(html.unescape(url))
        return f'<img src="{source}" alt="{html.escape(Markup(text).striptags())}">'

    def block_math(self, body: str) -> str:
        return mathml(body, "block")

    def inline_math(self, body: str) -> str:
        return mathml(body, "inline")

    def latex_environment(self, name: str, body: str) -> str:
        bare = name.startswith(("equation", "displaymath"))
        return mathml(body if bare else rf"\begin{{{name}}}{body}\end{{{name}}}", "block")


def render(
    source: str,
    headings: list[Heading],
    attachments: Attachments | None = None,
    pages: dict[str, str] | None = None,
) -> Markup:
    """Safe HTML for `source`. Its headings are appended to `headings`."""
    return clean(MarkdownWithMath(_Renderer(headings)).render(source), attachments, pages)


def mathml(latex: str, display: str) -> str:
    # latex2mathml makes malformed output of `aligned`, and numbers the lines of `align`.
    mended = re.sub(r"\\(begin|end)\{(?:aligned|align|split)\}", r"\\\1{align*}", latex)
    try:
        return convert(mended, display=display)
    except Exception:  # its errors share no base class
        return f"<code>{html.escape(latex)}</code>"
