"""A matrix of memory spaces, with a row for each program and a column for each flag set."""

from collections.abc import Iterable

from explore.errors import InputError
from explore.results import Result
from explore.results.tables import Cell, Table
from explore.topics.coloring.spaces import tinted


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
