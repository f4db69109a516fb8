"""XLA's memory spaces: their numbers, their names, and their colors in tables and figures."""

from explore.results.tables import Cell

COLLECTIVE_COLORS = (1, 7)  # 1 up to jaxlib 0.11, and 7 from 0.12
INK = "#1b1f24"
_NAMES = {0: "default", 2: "temporary", 5: "pinned host"} | dict.fromkeys(
    COLLECTIVE_COLORS, "collective"
)
_FILLS = {0: "#e4e7eb", 2: "#bfdcf2", 5: "#f0d3e3"} | dict.fromkeys(COLLECTIVE_COLORS, "#8fd9c0")


def space_name(color: int) -> str:
    return f"space {color}" + (f" ({_NAMES[color]})" if color in _NAMES else "")


def size_text(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{float(f'{size / scale:.3g}'):g} {unit}"
    return f"{size:.0f} B"


def fill(color: int | None) -> str:
    """The background of whatever is in the memory space `color`. White stands for no buffer."""
    return "#ffffff" if color is None else _FILLS.get(color, "#f7dfa6")


def tinted(text: str, color: int) -> Cell:
    """A table cell with the background of the memory space `color`."""
    return Cell(text, style=f"background-color:{fill(color)};color:{INK}")
