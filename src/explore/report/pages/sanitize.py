"""The one gate that a notebook's HTML passes on its way into a page: no script, and no request."""

import base64
import re
from collections.abc import Mapping
from urllib.parse import unquote
from xml.etree import ElementTree

import nh3
from markupsafe import Markup, escape

_MATH_TAGS = {
    *("math", "mrow", "mi", "mn", "mo", "ms", "mtext", "mspace", "mstyle", "mpadded", "mphantom"),
    *("mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"),
    *("mtable", "mtr", "mtd", "menclose", "merror"),
}
_MATH_ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "stretchy", "fence", "separator"),
    *("form", "accent", "accentunder", "movablelimits", "lspace", "rspace", "minsize", "maxsize"),
    *("width", "height", "depth", "linethickness", "columnalign"),
}
_ATTRIBUTES = {
    **{tag: set(names) for tag, names in nh3.ALLOWED_ATTRIBUTES.items()},
    **dict.fromkeys(_MATH_TAGS, _MATH_ATTRIBUTES),
    "*": {"class", "id", "style", "title"},
    "details": {"open"},
}
# None of these takes a URL, or can move an element over the rest of the page.
_STYLES = {
    *("color", "background-color", "font-weight", "font-style", "font-size", "font-family"),
    *("text-align", "vertical-align", "text-decoration", "white-space", "display", "width"),
    *("padding", "border", "border-radius", "border-collapse"),
    *("flex", "flex-wrap", "gap", "min-width", "line-height"),
}
_STYLE_BLOCK = re.compile(r"<style[^<>]*>([^<]*)</style>", re.IGNORECASE)
_STYLER_SELECTORS = re.compile(r"#T_\w+(?:,\s*#T_\w+)*")
_DECLARATION = re.compile(r"\s*([a-z-]+)\s*:\s*([#\w .%-]+|rgba?\([\d .,%]+\))\s*")
_SVG_TAG = re.compile(r"<(?P<end>/)?svg\b[^<>]*>", re.IGNORECASE)
_SVG_NAMESPACES = {
    "xmlns": "http://www.w3.org/2000/svg",
    "xmlns:xlink": "http://www.w3.org/1999/xlink",
}
_DRAWING_LEFT_OUT = "<small>[A drawing was left out, because it is not well-formed SVG.]</small>"

Attachments = Mapping[str, Mapping[str, str]]


def clean(
    html: str, attachments: Attachments | None = None, pages: Mapping[str, str] | None = None
) -> Markup:
    """A relative link survives only if `pages` has a page for the file that it names."""

    def keep(tag: str, attribute: str, value: str) -> str | None:
        if attribute == "src":
            return value if value.startswith("data:image/") else _attached(value, attachments or {})
        if attribute == "href":
            if value.lower().startswith(("#", "http:", "https:", "mailto:")):
                return value
            file, mark, anchor = value.partition("#")
            page = (pages or {}).get(unquote(file).removeprefix("./"))
            return page and page + mark + anchor
        return value

    safe = nh3.clean(
        _drawings_as_images(html),
        tags=nh3.ALLOWED_TAGS | _MATH_TAGS | {"tfoot"},
        clean_content_tags={"script", "style", "title", "svg"},
        attributes=_ATTRIBUTES,
        attribute_filter=keep,
        url_schemes={"http", "https", "mailto", "data", "attachment"},
        filter_style_properties=_STYLES,
    )
    return Markup(_table_styles(html) + safe)


def data_url(kind: str, content: str) -> str:
    """An image as a notebook stores it (base64, or SVG as text), for an <img>: no script runs."""
    if content.lstrip().startswith("<"):
        content = base64.b64encode(content.encode(errors="replace")).decode()
    return f"data:{kind};base64,{''.join(content.split())}"


def _drawings_as_images(html: str) -> str:
    """Each inline SVG as an <img>, in which it can run no script and make no request."""
    parts, depth, start = [], 0, 0
    for tag in _SVG_TAG.finditer(html):
        if not depth and not tag["end"]:
            parts.append(html[start : tag.start()])
            start = tag.start()
        elif not depth:
            continue
        depth += -1 if tag["end"] else not tag[0].endswith("/>")
        if not depth:
            parts.append(_drawing(html[start : tag.end()]))
            start = tag.end()
    return "".join(parts) + (_DRAWING_LEFT_OUT if depth else "") + html[start:]


def _drawing(svg: str) -> str:
    for name, space in _SVG_NAMESPACES.items():
        if f"{name}=" not in svg.partition(">")[0]:
            svg = f'<svg {name}="{space}"{svg[len("<svg") :]}'
    try:
        title = ElementTree.fromstring(svg).findtext("{*}title")
    except (ElementTree.ParseError, ValueError):
        return _DRAWING_LEFT_OUT
    return f'<img src="{data_url("image/svg+xml", svg)}" alt="{escape(title or "Drawing")}">'


def _attached(source: str, attachments: Attachments) -> str | None:
    for kind, content in attachments.get(unquote(source).removeprefix("attachment:"), {}).items():
        if kind.startswith("image/"):
            return data_url(kind, content)
    return None


def _table_styles(html: str) -> str:
    """The cell colours of a pandas Styler, rebuilt from parts that cannot say anything else."""
    rules = []
    for rule in "".join(_STYLE_BLOCK.findall(html)).split("}"):
        selectors, _, body = rule.strip().partition(" {")
        found = filter(None, map(_DECLARATION.fullmatch, body.split(";")))
        kept = ";".join(f"{match[1]}:{match[2]}" for match in found if match[1] in _STYLES)
        if kept and _STYLER_SELECTORS.fullmatch(selectors):
            # A cell's colours were chosen for a light page, whatever the reader's theme.
            kept = f"color:#1b1f24;{kept}" if "background-color" in kept else kept
            rules.append(f"{selectors}{{{kept}}}")
    return f"<style>{''.join(rules)}</style>" if rules else ""
