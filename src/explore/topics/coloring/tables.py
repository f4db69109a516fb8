"""The topic's HTML tables, and the colour that each memory space has in them and in figures."""

from collections.abc import Iterable, Sequence
from html import escape

from explore.results.views import MAX_ROWS
from explore.topics.coloring.assignment import (
    COLLECTIVE_COLORS,
    Assignment,
    counted,
    size_text,
    space_name,
)

INK = "#1b1f24"
_FILLS = {0: "#e4e7eb", 2: "#bfdcf2", 5: "#f0d3e3"} | dict.fromkeys(COLLECTIVE_COLORS, "#8fd9c0")
_NAMES_SHOWN = 6


def fill(color: int | None) -> str:
    return "#ffffff" if color is None else _FILLS.get(color, "#f7dfa6")


def table(header: Sequence[str], rows: Sequence[tuple[Sequence[str], Sequence[int | None]]]) -> str:
    """A row is its cells' texts, and for each cell the memory space that tints it, or None."""

    def cell(text: str, color: int | None) -> str:
        tint = "" if color is None else f";background-color:{fill(color)};color:{INK}"
        return f'<td style="text-align:left{tint}">{escape(text)}</td>'

    head = "".join(f'<th style="text-align:left">{escape(name)}</th>' for name in header)
    body = "".join(f"<tr>{''.join(map(cell, *row))}</tr>" for row in rows[:MAX_ROWS])
    more = f"<p>The first {MAX_ROWS} of {len(rows):,} rows.</p>" if len(rows) > MAX_ROWS else ""
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{more}"


def some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    more = f" and {len(listed) - _NAMES_SHOWN:,} more" if len(listed) > _NAMES_SHOWN else ""
    return ", ".join(listed[:_NAMES_SHOWN]) + more


def allocations_html(assignment: Assignment) -> str:
    """Collective allocations first. Thread-local ones are a reducer's scalars, and are left out."""
    shown = [each for each in assignment.allocations if not each.is_thread_local]
    rows = [
        (
            [
                f"{size_text(each.size)} in {space_name(each.color)}",
                f"{each.role.capitalize()}: {some(value.name for value in each.values)}",
            ],
            [each.color, None],
        )
        for each in sorted(shown, key=lambda each: (not each.is_collective, -each.size))
    ]
    lead = (
        f"<p><b>{escape(assignment.name)}</b>: {counted(len(shown), 'allocation')} in memory, "
        f"with {assignment.collective_bytes:,} collective bytes.</p>"
    )
    notes = "".join(f"<p>Warning: {escape(warning)}</p>" for warning in assignment.warnings)
    return lead + notes + table(["Allocation", "Holds"], rows)
