"""The dataflow graph, coloured by memory space."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from explore import validate
from explore.errors import InputError, nearest
from explore.figures import Picture, canvas
from explore.results.verdicts import VERDICT_LOOKS
from explore.topics.coloring.assignment import (
    COLLECTIVE_COLORS,
    Assignment,
    Instruction,
    require_one,
    size_text,
)
from explore.topics.coloring.figures.palette import FAINT, INK, fill, shortened, space_legend, write
from explore.words import some

_MOST_ROWS = 300
_ROW_INCHES = 0.4
_BOX = (0.0, 4.3)  # the left and right of a box, in a row that is 8.2 wide with its arcs
_LANE = 0.2
_LANES = 5


def show_graph(assignment: Assignment, *, around: str | None = None, most: int = 40) -> Picture:
    """One instruction a row, in the order of the schedule, with a line from each operand.

    Of a graph with over `most` instructions it shows those nearest to the collective buffers, or
    nearest to the instruction `around`.
    """
    from matplotlib.patches import Rectangle

    require_one(assignment, "show_graph")
    ops = _nearest_ops(assignment, around, validate.whole_number("most", most, 1, _MOST_ROWS))
    rows = {op.name: row for row, op in enumerate(ops)}
    inserted = {copy.name for copy in assignment.copies}
    total, left, right = len(assignment.instructions), *_BOX
    entry = assignment.root.computation
    with canvas(0.85 + _ROW_INCHES * len(ops)) as figure:
        axes = figure.subplots()
        for row, op in enumerate(ops):
            spaces: Sequence[int | None] = list(dict.fromkeys(op.spaces)) or [None]
            width = (right - left) / len(spaces)
            for part, space in enumerate(spaces):
                corner = (left + part * width, row - 0.31)
                axes.add_patch(Rectangle(corner, width, 0.62, facecolor=fill(space), linewidth=0))
            outline = Rectangle((left, row - 0.31), right - left, 0.62, fill=False)
            outline.set(linewidth=2.2 if op.demand else 0.8, edgecolor=_edge(assignment, op))
            axes.add_patch(outline)
            size = size_text(sum(value.size for value in op.values))
            write(axes, left + 0.08, row, shortened(op.name, 30), size=11)
            write(axes, right - 0.08, row, size, ha="right", size=11)
            notes = [
                op.demand,
                "inserted copy" if op.name in inserted else _kind(op),
                f"in {op.computation}" if op.computation != entry else None,
            ]
            write(axes, right + 0.12, row, shortened(", ".join(filter(None, notes)), 38), size=10)
        _draw_edges(axes, ops, rows)
        axes.set(xlim=(-_LANE * (_LANES + 0.5), 7.3), ylim=(len(ops) - 0.5, -0.5))
        axes.set_axis_off()
        part_of = f", {len(ops)} of its {total:,} instructions" if len(ops) < total else ""
        title = f"{shortened(assignment.name, 40)}, in the order of the schedule{part_of}"
        axes.set_title(title, parse_math=False)
        space_legend(figure, (space for op in ops for space in op.spaces))
    collective = some((op.name for op in ops if _is_collective(op)), 6) or "nothing"
    return Picture(
        figure, f"The dataflow of {assignment.name}. In collective memory: {collective}."
    )


def _edge(assignment: Assignment, op: Instruction) -> str:
    if assignment.misplaced(op):
        return VERDICT_LOOKS["hazard"].fill
    return INK if op.demand else FAINT


def _kind(op: Instruction) -> str | None:
    """What it is, unless its name says so."""
    kind = op.collective or op.target or op.opcode
    return None if kind in op.name else kind


def _is_collective(op: Instruction) -> bool:
    return any(space in COLLECTIVE_COLORS for space in op.spaces)


def _nearest_ops(assignment: Assignment, around: str | None, most: int) -> list[Instruction]:
    ops = assignment.instructions
    if around is not None and around not in ops:
        raise InputError(f"There is no instruction {around!r}.{nearest(around, ops)}")
    if len(ops) <= most:
        return list(ops.values())
    neighbours = defaultdict(list)
    for op in ops.values():
        for operand in op.operands:
            neighbours[op.name].append(operand)
            neighbours[operand].append(op.name)
    seeds = [
        name for name, op in ops.items() if op.demand or (op.collective and _is_collective(op))
    ]
    seeds = seeds or [name for name, op in ops.items() if op.collective] or list(ops)
    seeds.sort(key=lambda name: not assignment.misplaced(ops[name]))
    queue = [around] if around else seeds[: max(1, most // 4)]
    chosen = set(queue)
    for name in queue:
        for other in neighbours[name]:
            if other not in chosen and len(chosen) < most:
                chosen.add(other)
                queue.append(other)
    return [op for name, op in ops.items() if name in chosen]


def _draw_edges(axes: Any, ops: Sequence[Instruction], rows: Mapping[str, int]) -> None:
    """Neighbouring rows are joined directly, and others through a lane on the left."""
    edges = {(rows[name], rows[op.name]) for op in ops for name in op.operands if name in rows}
    arrow = {"arrowstyle": "-|>", "color": INK, "shrinkA": 0, "shrinkB": 0, "mutation_scale": 9}
    lanes: list[list[tuple[int, int]]] = [[] for _ in range(_LANES)]
    for start, end in sorted(edges, key=lambda edge: (edge[1] - edge[0], edge)):
        if end == start + 1:
            middle = sum(_BOX) / 2
            axes.annotate("", (middle, end - 0.31), (middle, start + 0.31), arrowprops=arrow)
            continue
        clashes = [sum(a < end and start < b and a != start for a, b in lane) for lane in lanes]
        lane = clashes.index(min(clashes))
        lanes[lane].append((start, end))
        x, top, bottom = -_LANE * (lane + 1), start + 0.14, end - 0.14
        axes.plot([0, x, x], [top, top, bottom], color=INK, linewidth=1)
        axes.annotate("", (0, bottom), (x, bottom), arrowprops=arrow)
