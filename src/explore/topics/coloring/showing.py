"""Pictures of memory: the symmetric heap, a module's allocations, and the survey."""

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from explore.errors import InputError
from explore.figures import Picture, canvas
from explore.results import Result
from explore.results.legend import VERDICT_LOOKS
from explore.topics.coloring import tables
from explore.topics.coloring.assignment import (
    COLLECTIVE_COLORS,
    NEEDS_PROTO,
    Allocation,
    Assignment,
    size_text,
)
from explore.topics.coloring.graph_figure import shortened, space_legend, write
from explore.topics.coloring.tables import INK, fill

if TYPE_CHECKING:
    from IPython.display import HTML

MAX_PANELS = 8
_MOST_LABELS = 200
_EDGE = "#59636e"


def show_symmetric_memory() -> Picture:
    """A sketch of why a put needs both of its buffers in the symmetric heap."""
    from matplotlib.patches import Rectangle

    alarm, collective = VERDICT_LOOKS["wrong"].fill, fill(COLLECTIVE_COLORS[0])
    with canvas(3.1) as figure:
        axes = figure.subplots()

        def box(x: float, y: float, width: float, color: str, label: str = "") -> None:
            axes.add_patch(Rectangle((x, y), width, 0.7, facecolor=color, edgecolor=_EDGE))
            write(axes, x + width / 2, y + 0.35, label, ha="center", size=12)

        for rank, (y, ordinary) in enumerate([(2.0, 1.0), (0.0, 3.2)]):
            write(axes, -0.15, y + 0.35, f"GPU {rank}", ha="right", size=12)
            box(0, y, 4.6, fill(0))
            box(ordinary, y, 0.9, "white", "y")
            box(5, y, 4.6, collective)
            box(6.4, y, 0.9, "white", "x")
        write(axes, 2.3, 3.1, "Default memory\neach GPU places its own", ha="center", size=11)
        write(axes, 7.3, 3.1, "Symmetric heap\nthe same offsets on every GPU", ha="center", size=11)
        puts = [
            (1.45, alarm, "y is somewhere else:\nthe put misses"),
            (6.85, INK, "heap + offset\nfinds the peer's x"),
        ]
        for x, color, label in puts:
            arrow = {"arrowstyle": "-|>", "color": color, "linewidth": 2}
            axes.annotate("", (x, 0.7), (x, 2.0), arrowprops=arrow)
            write(axes, x + 0.2, 1.35, label, color=color, size=11)
        axes.set(xlim=(-1, 9.7), ylim=(-0.1, 3.5))
        axes.set_axis_off()
    alt = (
        "Two GPUs, each with default memory and a symmetric heap. Buffer x has the same offset in "
        "both heaps, so a put reaches it. Buffer y is placed differently on each, so a put misses."
    )
    return Picture(figure, alt)


def show_allocations(assignment: Assignment) -> Picture:
    """Each allocation's values by offset and lifetime: collective ones, then the largest others."""
    blocks = [each for each in assignment.allocations if each.size and not each.is_thread_local]
    timed = [each for each in blocks if any(value.lifetime for value in each.values)]
    if not timed:
        raise InputError(
            f"{assignment.name} has no lifetimes to draw. Keep its *-live-range.txt beside it, "
            f"or {NEEDS_PROTO}."
        )
    shown = sorted(timed, key=lambda each: (not each.is_collective, -each.size))[:MAX_PANELS]
    steps = max(value.lifetime[1] for each in timed for value in each.values if value.lifetime)
    heights = [1.25 if len(each.values) > 1 else 0.4 for each in shown]
    with canvas(0.9 + sum(heights) + 0.36 * len(shown)) as figure:
        panels = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)
        for axes, allocation in zip(panels[:, 0], shown, strict=True):
            _draw_allocation(axes, allocation, steps)
        rest = f" ({len(shown)} of {len(blocks):,} allocations)" if len(shown) < len(blocks) else ""
        axes.set_xlabel(f"step of the schedule{rest}")
        axes.xaxis.get_major_locator().set_params(integer=True)
        figure.supylabel("offset in the allocation", fontsize=10)
        space_legend(figure, (each.color for each in shown))
    alt = (
        f"The allocations of {assignment.name}, by offset and lifetime. "
        f"{size_text(assignment.collective_bytes)} are collective."
    )
    return Picture(figure, alt)


def _draw_allocation(axes: Any, allocation: Allocation, steps: int) -> None:
    from matplotlib.collections import PolyCollection

    boxes, labels = [], []
    for value in allocation.values:
        if value.lifetime:
            start, end = value.lifetime[0], max(value.lifetime[1], value.lifetime[0] + 0.3)
            # A scalar in a large allocation is drawn thicker than it is, so that it shows.
            low, high = value.offset, value.offset + max(value.size, allocation.size / 40)
            boxes.append([(start, low), (end, low), (end, high), (start, high)])
            labels.append((value.name, start, end, low, high))
    color = fill(allocation.color)
    axes.add_collection(PolyCollection(boxes, facecolor=color, edgecolor=_EDGE, linewidth=0.7))
    for name, start, end, low, high in labels[:_MOST_LABELS]:
        letters = int(112 * (end - start) / (steps + 1))
        lines = min(3, int(7 * (high - low) / allocation.size))
        if letters >= 5 and lines:
            text = shortened(name, max(8, letters * lines))
            broken = textwrap.wrap(text.replace("_", "_ "), letters + 1)  # at _ or -, if it can
            wrapped = "\n".join(broken).replace(" ", "")
            write(axes, (start + end) / 2, (low + high) / 2, wrapped, ha="center", size=8.5)
    axes.set(xlim=(0, steps + 0.3), ylim=(0, allocation.size * 1.03))
    axes.set_yticks([0, allocation.size], ["0", size_text(allocation.size)])
    axes.set_title(f"allocation {allocation.index}: {allocation.role}", pad=3)


def show_spaces(results: Iterable[Result]) -> "HTML":
    """The results of `compile_originals` or `survey` as a matrix of memory spaces."""
    from IPython.display import HTML

    cells: dict[str, dict[str, tuple[str, int | None]]] = {}
    for result in results:
        (_, row), *rest = result.case.items()
        on = [name.replace("_", " ") for name, setting in rest if setting is True]
        column = str(result.case.get("flags") or " + ".join(on) or "none")
        cells.setdefault(str(row).replace("_", " "), {})[column] = _cell(result)
    if not cells:
        return HTML("<p>No results.</p>")
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = []
    for name, found in cells.items():
        texts, colors = zip((name, None), *(found.get(c, ("", None)) for c in columns), strict=True)
        rows.append((texts, colors))
    return HTML(tables.table(["flags:", *columns], rows))


def _cell(result: Result) -> tuple[str, int | None]:
    if "space" not in result.metrics:
        return result.verdict, None
    space = int(result.metrics["space"].value)
    notes = [
        f"S({space})",
        "NVSHMEM" if "nvshmem" in result.metrics and result.metrics["nvshmem"].value else "",
        result.verdict if result.verdict in ("wrong", "hazard") else "",
    ]
    return ", ".join(filter(None, notes)), space
