"""The dataflow graph, colored by memory space, and folded down to what crosses between spaces."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from explore import validate
from explore.errors import InputError, nearest
from explore.figures import Picture, canvas
from explore.results.verdicts import VERDICT_LOOKS
from explore.topics.coloring.assignment import Assignment, Instruction, require_one
from explore.topics.coloring.spaces import COLLECTIVE_COLORS, INK, fill, size_text, space_name
from explore.words import plural, some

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


_MOST_ROWS = 300
_ROW_INCHES = 0.44
_BOX = (0.0, 3.3)  # the left and right of a box, in a row that is 8.4 wide with its lanes
_LANE = 0.2
_LANES = 5
_PLUMBING = ("bitcast", "tuple", "get-tuple-element", "async-update")


@dataclass(frozen=True)
class _Row:
    """One instruction, or a run of fusions that stay within one memory space."""

    ops: tuple[Instruction, ...]
    sources: frozenset[int]  # the rows that it reads
    interest: int  # from 4, for a hazard, down to 0


def show_graph(
    assignment: Assignment, *, around: str | None = None, most: int = 40, fold: bool = True
) -> Picture:
    """Draw one instruction a row, in the order of the schedule, with a line from each operand.

    Args:
        assignment: One module. If it is from a dump, the dump must include the proto.
        around: The name of an instruction to center on. By default, a graph that is too large
            keeps its hazards, then its collectives, then whatever crosses between memory spaces.
        most: The most rows to draw, up to 300.
        fold: Whether to leave out bitcasts, tuples and the `-done` halves of asynchronous ops, and
            to draw consecutive fusions that stay within one memory space as one row.
    """
    require_one(assignment, "show_graph")
    most = validate.whole_number("most", most, 1, _MOST_ROWS)
    if around is not None and around not in assignment.instructions:
        hint = nearest(around, assignment.instructions)
        raise InputError(f"There is no instruction {around!r}.{hint}")
    rows = _rows(assignment, around, fold)
    shown = _chosen(rows, around, most)
    ops = [op for number in shown for op in rows[number].ops]
    copies = {copy.name for copy in assignment.copies}
    with canvas(0.85 + _ROW_INCHES * len(shown)) as figure:
        axes = figure.subplots()
        for line, number in enumerate(shown):
            _draw_row(axes, line, rows[number], assignment, rows[number].ops[0].name in copies)
        lines = {number: line for line, number in enumerate(shown)}
        _draw_edges(
            axes, ((lines[s], lines[n]) for n in shown for s in rows[n].sources if s in lines)
        )
        axes.set(xlim=(-_LANE * (_LANES + 0.5), 7.3), ylim=(len(shown) - 0.5, -0.5))
        axes.set_axis_off()
        total = len(assignment.instructions)
        share = f", {len(ops)} of its {total:,} instructions" if len(ops) < total else ""
        title = f"{shortened(assignment.name, 40)}, in the order of the schedule{share}"
        axes.set_title(title, parse_math=False)
        space_legend(figure, (space for op in ops for space in op.spaces))
    collective = (op.name for op in ops if not set(op.spaces).isdisjoint(COLLECTIVE_COLORS))
    alt = f"In collective memory: {some(collective, 6) or 'nothing'}."
    return Picture(figure, f"The dataflow of {assignment.name}. {alt}")


def _rows(assignment: Assignment, around: str | None, fold: bool) -> list[_Row]:
    ops = assignment.instructions
    interests = _interests(assignment)

    def run_of(op: Instruction) -> object:
        """Consecutive instructions with the same key share a row."""
        plain = fold and op.opcode == "fusion" and not interests[op.name] and op.name != around
        return (op.computation, op.space) if plain else op.name

    kept = [op for op in ops.values() if not (fold and _is_plumbing(op)) or op.name == around]
    runs = [tuple(run) for _, run in itertools.groupby(kept or ops.values(), run_of)]
    numbers = {op.name: number for number, run in enumerate(runs) for op in run}
    stands_for: dict[str, set[int]] = {}  # a folded instruction stands for the rows behind it
    for name, op in ops.items():
        behind = (stands_for.get(operand, ()) for operand in op.operands)
        stands_for[name] = {numbers[name]} if name in numbers else set().union(*behind)
    rows = []
    for number, run in enumerate(runs):
        sources = {row for op in run for operand in op.operands for row in stands_for[operand]}
        rows.append(_Row(run, frozenset(sources - {number}), interests[run[0].name]))
    return rows


def _is_plumbing(op: Instruction) -> bool:
    return op.opcode in _PLUMBING or op.opcode.endswith("-done")


def _interests(assignment: Assignment) -> dict[str, int]:
    across = {copy.name for copy in assignment.copies if copy.from_space != copy.to_space}
    interests = {}
    for name, op in assignment.instructions.items():
        touched = () if _is_plumbing(op) else assignment.touched_by(op).values()
        if assignment.misplaced(op):
            interests[name] = 4
        elif op.demand or op.collective:
            interests[name] = 3
        elif name in across:
            interests[name] = 2
        else:
            interests[name] = int(len({value.color for value, _ in touched}) > 1)
    return interests


def _chosen(rows: Sequence[_Row], around: str | None, most: int) -> list[int]:
    """The most interesting rows, or the one with `around`, and then their nearest neighbors."""
    if len(rows) <= most:
        return list(range(len(rows)))
    neighbors = defaultdict(list)
    for number, row in enumerate(rows):
        for source in sorted(row.sources):
            neighbors[number].append(source)
            neighbors[source].append(number)
    if around is None:
        ranked = sorted(range(len(rows)), key=lambda number: -rows[number].interest)
        hazards = [number for number in ranked if rows[number].interest == 4]
        interesting = [number for number in ranked if rows[number].interest]
        # A hazard is read together with its operands, so those come before anything else.
        operands = [source for number in hazards for source in sorted(rows[number].sources)]
        queue = list(dict.fromkeys([*hazards, *operands, *interesting]))[:most] or ranked[:most]
    else:
        queue = [number for number, row in enumerate(rows) if row.ops[0].name == around]
    chosen = set(queue)
    for number in queue:
        for other in neighbors[number]:
            if other not in chosen and len(chosen) < most:
                chosen.add(other)
                queue.append(other)
    return sorted(chosen)


def _draw_row(axes: Any, line: int, row: _Row, assignment: Assignment, is_copy: bool) -> None:
    from matplotlib.patches import Rectangle

    op, (left, right) = row.ops[-1], _BOX
    spaces: Sequence[int | None] = list(dict.fromkeys(op.spaces)) or [None]
    width = (right - left) / len(spaces)
    for position, space in enumerate(spaces):
        corner = (left + position * width, line - 0.31)
        axes.add_patch(Rectangle(corner, width, 0.62, facecolor=fill(space), linewidth=0))
    edge = INK if op.demand else FAINT
    outline = Rectangle((left, line - 0.31), right - left, 0.62, fill=False)
    outline.set_edgecolor(VERDICT_LOOKS["hazard"].fill if assignment.misplaced(op) else edge)
    outline.set_linewidth(2.2 if op.demand else 0.8)
    axes.add_patch(outline)

    is_run = len(row.ops) > 1
    name = plural(len(row.ops), "fusion") if is_run else shortened(op.name, 24)
    size = sum(value.size for each in row.ops for value in each.values)
    write(axes, left + 0.08, line, name, size=10.5)
    write(axes, right - 0.08, line, size_text(size), ha="right", size=10.5)
    notes = [
        op.demand,
        "inserted copy" if is_copy else None if op.kind in op.name + "fusion" else op.kind,
        f"in {op.computation}" if op.computation != assignment.root.computation else None,
    ]
    # The end of an op's name is the part that the user wrote, so that is what is kept.
    origin = op.origin if len(op.origin) <= 54 else f"…{op.origin[-53:]}"
    text = "\n".join(filter(None, [shortened(", ".join(filter(None, notes)), 54), origin]))
    write(axes, right + 0.12, line, text, size=9)


def _draw_edges(axes: Any, edges: Iterable[tuple[int, int]]) -> None:
    """Neighboring rows are joined directly, and others through a lane on the left."""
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
