"""The colour that each memory space has in tables and in figures, and the figures' lettering."""

from collections.abc import Iterable
from typing import Any

from explore.results.tables import Cell
from explore.topics.coloring.assignment import COLLECTIVE_COLORS, space_name

INK = "#1b1f24"
FAINT = "#9aa3ad"
_FILLS = {0: "#e4e7eb", 2: "#bfdcf2", 5: "#f0d3e3"} | dict.fromkeys(COLLECTIVE_COLORS, "#8fd9c0")


def fill(color: int | None) -> str:
    return "#ffffff" if color is None else _FILLS.get(color, "#f7dfa6")


def tinted(text: str, color: int) -> Cell:
    return Cell(text, style=f"background-color:{fill(color)};color:{INK}")


def write(axes: Any, x: float, y: float, text: str, **style: Any) -> Any:
    return axes.text(x, y, text, **{"va": "center", "color": INK, "parse_math": False, **style})


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 7]}…{text[-6:]}"


def space_legend(figure: Any, spaces: Iterable[int]) -> None:
    from matplotlib.patches import Patch

    keys = [
        Patch(facecolor=fill(space), edgecolor=FAINT, label=space_name(space))
        for space in sorted(set(spaces))
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
