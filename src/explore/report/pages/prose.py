"""Markdown as Jupyter reads it, with math as MathML and the headings collected."""

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from latex2mathml.converter import convert
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from explore.report.pages.sanitize import Attachments, clean

_DEFINITION = re.compile(
    r"\\(?:newcommand|DeclareMathOperator\*?|def)\s*(?:\{\s*\\\w+\s*\}|\\\w+)[^{}]*(?=\{)"
)


@dataclass(frozen=True)
class Heading:
    level: int
    text: str
    anchor: str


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
