"""An artifact as a listing: whole, in colour, with line numbers and the offending lines marked."""

import re
from collections.abc import Collection, Iterator
from html import escape
from typing import Any

_LEXERS = {"reproducer": "python", "traceback": "pytb", "ptx": "ptx"}  # by the artifact's name
_MOST_COLOURED_CHARACTERS = 100_000


def lines_named(text: str) -> set[int]:
    """The numbers in each "line 12" or "lines 12 and 14", but not in "line 12 of other.h"."""
    numbers = r"\bline (\d{1,9}+)|\blines (\d{1,9}+(?:(?:, | and )\d{1,9}\b)*+)"
    mentions = map("".join, re.findall(rf"(?:{numbers})(?! of \S*[./]\w)", text))
    return {int(number) for mention in mentions for number in re.findall(r"\d+", mention)}


def listing(name: str, text: str, marked: Collection[int] = (), coloured: bool = True) -> str:
    """The listing's text content is exactly `text`, so a copy or a download of it is whole."""
    lines = [""]
    for style, piece in _pieces(name, text) if coloured else [("", text)]:
        for index, part in enumerate(piece.split("\n")):
            if index:
                lines[-1] += "\n"
                lines.append("")
            # An HTML parser would turn a bare carriage return into a line feed.
            shown = escape(part, quote=False).replace("\r", "&#13;")
            lines[-1] += f'<span class="{style}">{shown}</span>' if style and shown else shown
    body = "".join(
        f"<mark>{line}</mark>" if number in marked else f"<span>{line}</span>"
        for number, line in enumerate(filter(None, lines), 1)
    )
    if name == "reproducer":  # a page shortens the paths that it finds, and a script needs its own
        body = re.sub(r"(?<!<)/", "&#47;", body)
    return f'<pre class="listing">{body}</pre>'


def _pieces(name: str, text: str) -> Iterator[tuple[str, str]]:
    """`text` in pieces, each with its class in viewer.css or with none."""
    from pygments.lexers import get_lexer_by_name
    from pygments.token import Comment, Keyword, Number, String

    language = _LEXERS.get(name.lower()) or (_language(text) if name == "source" else None)
    if language and len(text) <= _MOST_COLOURED_CHARACTERS:
        tokens: list[Any] = list(get_lexer_by_name(language).get_tokens_unprocessed(text))
        if "".join(piece for *_, piece in tokens) == text:
            styles = {Comment: "c", Keyword: "k", Number: "m", String: "s"}
            for _, token, piece in tokens:
                yield next((style for kind, style in styles.items() if token in kind), ""), piece
            return
    yield "", text


def _language(source: str) -> str:
    if re.search(r"(?m)^\.version ", source):
        return "ptx"
    return "python" if re.search(r"(?m)^\s*def \w+\(", source) else "cuda"
