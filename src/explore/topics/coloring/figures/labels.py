"""The lettering and the legend that the figures share."""

from collections.abc import Iterable
from typing import Any

from explore.topics.coloring.spaces import INK, fill, space_name

FAINT = "#9aa3ad"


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
