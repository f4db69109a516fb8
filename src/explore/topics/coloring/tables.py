"""The topic's tables: a module's allocations, and a matrix of memory spaces."""

from collections.abc import Iterable
from html import escape

from explore.errors import InputError
from explore.results import Result
from explore.results.tables import Cell, Table
from explore.topics.coloring.assignment import Assignment, size_text, space_name
from explore.topics.coloring.figures.palette import tinted
from explore.words import plural, some


def allocations_html(assignment: Assignment) -> str:
    """Collective allocations first. Thread-local ones are a reducer's scalars, and are left out."""
    shown = [each for each in assignment.allocations if not each.is_thread_local]
    rows: list[list[str | Cell]] = [
        [
            tinted(f"{size_text(each.size)} in {space_name(each.color)}", each.color),
            f"{each.role.capitalize()}: {some((value.name for value in each.values), 6)}",
        ]
        for each in sorted(shown, key=lambda each: (not each.is_collective, -each.size))
    ]
    lead = (
        f"<p><b>{escape(assignment.name)}</b>: {plural(len(shown), 'allocation')} in memory, "
        f"with {assignment.collective_bytes:,} collective bytes.</p>"
    )
    notes = "".join(f"<p>Warning: {escape(warning)}</p>" for warning in assignment.warnings)
    return lead + notes + Table(["Allocation", "Holds"], rows).html()


def show_spaces(results: Iterable[Result]) -> Table:
    """The results of `compile_originals` or `survey` as a matrix of memory spaces."""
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
