"""Pictures of a buffer assignment: its dataflow graph, its allocations, and a matrix of spaces."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from explore import validate
from explore.errors import InputError, nearest
from explore.figures import Picture, canvas
from explore.results import Result
from explore.results.tables import Cell, Table
from explore.results.verdicts import VERDICT_LOOKS
from explore.topics.coloring.assignment import (
    INK,
    NEEDS_PROTO,
    Allocation,
    Assignment,
    Instruction,
    fill,
    require_one,
    size_text,
    space_name,
    tinted,
)
from explore.words import plural, some

_FAINT = "#9aa3ad"
_MOST_ROWS = 300
_ROW_INCHES = 0.44
_BOX = (0.0, 3.3)  # the left and right of a box, in a row that is 8.4 wide with its lanes
_LANE = 0.2
_LANES = 5
_MAX_PANELS = 8
_MOST_LABELS = 200
_EDGE = "#59636e"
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
        title = f"{_shortened(assignment.name, 40)}, in the order of the schedule{share}"
        axes.set_title(title, parse_math=False)
        _space_legend(figure, (space for op in ops for space in op.spaces))
    collective = (op.name for op in ops if any(value.is_collective for value in op.values))
    alt = f"In collective memory: {some(collective, 6) or 'nothing'}."
    return Picture(figure, f"The dataflow of {assignment.name}. {alt}")


def _rows(assignment: Assignment, around: str | None, fold: bool) -> list[_Row]:
    ops = assignment.instructions
    across = {copy.name for copy in assignment.copies if copy.from_space != copy.to_space}

    def interest(op: Instruction) -> int:
        if assignment.misplaced(op):
            return 4
        if op.demand or op.collective:
            return 3
        if op.name in across:
            return 2
        return int(not _is_plumbing(op) and len({value.color for value in op.arrays}) > 1)

    def run_of(op: Instruction) -> object:
        """Consecutive instructions with the same key share a row."""
        plain = fold and op.opcode == "fusion" and not interest(op) and op.name != around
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
        rows.append(_Row(run, frozenset(sources - {number}), interest(run[0])))
    return rows


def _is_plumbing(op: Instruction) -> bool:
    return op.opcode in _PLUMBING or op.opcode.endswith("-done")


def _chosen(rows: Sequence[_Row], around: str | None, most: int) -> list[int]:
    """The most interesting rows, or the one with `around`, and then their nearest neighbors."""
    if len(rows) <= most:
        return list(range(len(rows)))
    if around is None:
        ranked = sorted(range(len(rows)), key=lambda number: -rows[number].interest)
        hazards = [number for number in ranked if rows[number].interest == 4]
        interesting = [number for number in ranked if rows[number].interest]
        # A hazard is read together with its operands, so those come before anything else.
        operands = [source for number in hazards for source in sorted(rows[number].sources)]
        queue = list(dict.fromkeys([*hazards, *operands, *interesting]))[:most] or ranked[:most]
    else:
        queue = [number for number, row in enumerate(rows) if row.ops[0].name == around]
    for number in queue:  # it grows meanwhile
        readers = [other for other, row in enumerate(rows) if number in row.sources]
        neighbors = [n for n in (*sorted(rows[number].sources), *readers) if n not in queue]
        queue += neighbors[: most - len(queue)]
    return sorted(queue)


def _draw_row(axes: Any, line: int, row: _Row, assignment: Assignment, is_copy: bool) -> None:
    from matplotlib.patches import Rectangle

    op, (left, right), top = row.ops[-1], _BOX, line - 0.31
    spaces: Sequence[int | None] = list(dict.fromkeys(op.spaces)) or [None]
    width = (right - left) / len(spaces)
    for position, space in enumerate(spaces):
        corner = (left + position * width, top)
        axes.add_patch(Rectangle(corner, width, 0.62, facecolor=fill(space), linewidth=0))
    ink, weight = (INK, 2.2) if op.demand else (_FAINT, 0.8)
    ink = VERDICT_LOOKS["hazard"].fill if assignment.misplaced(op) else ink
    axes.add_patch(Rectangle((left, top), right - left, 0.62, fill=False, ec=ink, lw=weight))

    is_run = len(row.ops) > 1
    name = plural(len(row.ops), "fusion") if is_run else _shortened(op.name, 24)
    size = sum(value.size for each in row.ops for value in each.values)
    _write(axes, left + 0.08, line, name, size=10.5)
    _write(axes, right - 0.08, line, size_text(size), ha="right", size=10.5)
    notes = [
        op.demand,
        "inserted copy" if is_copy else None if op.kind in op.name + "fusion" else op.kind,
        f"in {op.computation}" if op.computation != assignment.root.computation else None,
    ]
    # The end of an op's name is the part that the user wrote, so that is what is kept.
    origin = op.origin if len(op.origin) <= 54 else f"…{op.origin[-53:]}"
    text = "\n".join(filter(None, [_shortened(", ".join(filter(None, notes)), 54), origin]))
    _write(axes, right + 0.12, line, text, size=9)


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


def show_allocations(assignment: Assignment) -> Picture:
    """Draw up to 8 allocations: the collective ones first, and then the largest of the others.

    Each buffer is a box. Its width is its lifetime, and its height is the bytes that it occupies.

    Args:
        assignment: One module, from `compile_hlo`, `compile_jax` or `load_dump`.
    """
    require_one(assignment, "show_allocations")
    blocks = [each for each in assignment.allocations if each.size and not each.is_thread_local]
    timed = [each for each in blocks if any(value.lifetime for value in each.values)]
    if not timed:
        raise InputError(
            f"{assignment.name} has no buffer with a lifetime to draw. For a dump in text, "
            f"keep its *-live-range.txt beside it, or {NEEDS_PROTO}."
        )
    shown = sorted(timed, key=lambda each: (not each.is_collective, -each.size))[:_MAX_PANELS]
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
        _space_legend(figure, (each.color for each in shown))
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
            text = _shortened(name, max(8, letters * lines))
            broken = textwrap.wrap(text.replace("_", "_ "), letters + 1)  # at _ or -, if it can
            wrapped = "\n".join(broken).replace(" ", "")
            _write(axes, (start + end) / 2, (low + high) / 2, wrapped, ha="center", size=8.5)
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


def _write(axes: Any, x: float, y: float, text: str, **style: Any) -> Any:
    return axes.text(x, y, text, **{"va": "center", "color": INK, "parse_math": False, **style})


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 7]}…{text[-6:]}"


def _space_legend(figure: Any, spaces: Iterable[int]) -> None:
    from matplotlib.patches import Patch

    keys = [
        Patch(facecolor=fill(space), edgecolor=_FAINT, label=space_name(space))
        for space in sorted(set(spaces))
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
