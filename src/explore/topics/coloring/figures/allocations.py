"""Where buffers went: a module's allocations by offset and lifetime, and a matrix of spaces."""

import textwrap
from collections.abc import Iterable
from typing import Any

from explore.errors import InputError
from explore.figures import Picture, canvas
from explore.results import Result
from explore.results.tables import Cell, Table
from explore.topics.coloring.assignment import (
    NEEDS_PROTO,
    Allocation,
    Assignment,
    require_one,
)
from explore.topics.coloring.figures.graph import shortened, space_legend, write
from explore.topics.coloring.spaces import fill, size_text, tinted

MAX_PANELS = 8
_MOST_LABELS = 200
_EDGE = "#59636e"


def show_allocations(assignment: Assignment) -> Picture:
    """Draw up to 8 allocations: the collective ones first, and then the largest of the others.

    Each buffer is a box. Its width is its lifetime, and its height is the bytes that it occupies.

    Args:
        assignment: One module, from `compile_hlo`, `compile_jax` or `load_dump`.
    """
    require_one(assignment, "show_allocations")
    blocks = [each for each in assignment.allocations if each.size and not each.is_thread_local]
    if not blocks:
        raise InputError(f"{assignment.name} allocates no memory, so there is nothing to draw.")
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


def show_spaces(results: Iterable[Result]) -> Table:
    """A matrix of the memory space that each program got under each setting of the flags.

    Args:
        results: What `compile_originals` or `survey` returned.
    """
    cells: dict[str, dict[str, str | Cell]] = {}
    for result in results:
        if result.check not in ("coloring/original", "coloring/survey"):
            raise InputError(
                f"show_spaces takes the results of compile_originals or survey, not {result.check}."
            )
        (_, row), *rest = result.case.items()
        on = [name.replace("_", " ") for name, setting in rest if setting is True]
        column = str(result.case.get("flags") or " + ".join(on) or "none")
        cells.setdefault(str(row).replace("_", " "), {})[column] = _cell(result)
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [[name, *(row.get(column, "") for column in columns)] for name, row in cells.items()]
    return Table(["flags:", *columns], rows)


def _cell(result: Result) -> str | Cell:
    if "space" not in result.metrics:
        return result.verdict
    space = int(result.metrics["space"].value)
    notes = [
        f"S({space})",
        "NVSHMEM" if "nvshmem" in result.metrics and result.metrics["nvshmem"].value else "",
        result.verdict if result.verdict in ("wrong", "hazard") else "",
    ]
    return tinted(", ".join(filter(None, notes)), space)
