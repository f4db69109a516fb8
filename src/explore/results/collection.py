"""A sequence of Results: select, count, tabulate, save and load."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from explore.errors import InputError, nearest, one_line
from explore.files import write_atomically
from explore.results import display
from explore.results.result import Result, plain_case, require_label
from explore.results.verdicts import Verdict

if TYPE_CHECKING:
    import pandas

FORMAT = 1
_LABELS = ("check", "backend", "evidence", "verdict", "detail", "cause")


class NewerFormat(ValueError):
    """A later release wrote this."""


class Results(Sequence[Result]):
    """An immutable sequence made from `results`, any iterable of `Result`. Join two with `+`."""

    def __init__(self, results: Iterable[Result] = ()) -> None:
        self._results = tuple(results)
        for result in self._results:
            if not isinstance(result, Result):
                raise TypeError(f"Results holds Result objects, not {type(result).__name__}")

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> "Results": ...
    def __getitem__(self, index: int | slice) -> "Result | Results":
        return Results(self._results[index]) if isinstance(index, slice) else self._results[index]

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __add__(self, other: Iterable[Result]) -> "Results":
        return Results([*self, *other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Results) and self._results == other._results

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def where(self, test: Callable[[Result], Any] | None = None, /, **wanted: Any) -> "Results":
        """Those that meet every condition, on any column of `to_frame()`.

        A condition is a value, a list or set of values, or a lambda of the value:
        `where(verdict=["wrong", "crash"], shape=(2, 8), max_abs=lambda error: error > 1e-3)`.
        `test` is a function of the whole Result.
        """
        if not (test is None or callable(test)):
            raise TypeError(f"Name the field, as in where(verdict={test!r}).")
        columns, rows = flatten(self)
        for name in wanted:
            if self and name not in columns:
                hint = nearest(name, columns)
                raise KeyError(f"No field, case value or metric is called {name!r}.{hint}")
        conditions = {name: _condition(name, value, rows) for name, value in wanted.items()}
        return Results(
            result
            for result, row in zip(self, rows, strict=True)
            if all(name in row and holds(row[name]) for name, holds in conditions.items())
            and (test is None or test(result))
        )

    def counts(self) -> dict[Verdict, int]:
        """How many have each verdict that occurs, worst first."""
        return display.counts(self)

    def to_frame(self) -> "pandas.DataFrame":
        """One row a result, with a column for each case value and each metric."""
        import pandas

        columns, rows = flatten(self)
        return pandas.DataFrame(rows, columns=columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file `path` as JSON, which `Results.load` reads in every later release."""
        write_atomically(Path(path), json.dumps(to_payload(self), indent=1, allow_nan=False))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the file `path`, which `Results.save` wrote."""
        raw = Path(path).read_bytes()
        try:
            return cls(from_payload(json.loads(raw)))
        except ValueError as error:
            raise InputError(f"{path} is not a file of saved Results: {error}") from None


def to_payload(results: Iterable[Result]) -> dict[str, Any]:
    return {"format": FORMAT, "results": [result.to_dict() for result in results]}


def from_payload(payload: Any) -> Results:
    try:
        require_format(payload["format"], FORMAT)
        return Results(map(Result.from_dict, payload["results"]))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a field is missing or malformed ({one_line(error)})") from None


def require_format(found: int, newest: int) -> None:
    if found > newest:
        raise NewerFormat(f"it has format {found}, newer than this release reads. Upgrade explore.")


def flatten(
    results: Sequence[Result], reserved: Sequence[str] = ()
) -> tuple[list[str], list[dict[str, Any]]]:
    """Column names and rows. A name that is taken gets the prefix `case.` or `metric.`."""
    figures = [figures_of(result) for result in results]
    cases, metrics, columns = column_names(
        (name for result in results for name in result.case),
        (name for row in figures for name in row),
        reserved,
    )
    rows = [
        {
            **labels_of(result),
            **{cases[name]: value for name, value in result.case.items()},
            **{metrics[name]: value for name, value in row.items()},
        }
        for result, row in zip(results, figures, strict=True)
    ]
    return columns, rows


def column_names(
    case_names: Iterable[str], metric_names: Iterable[str], reserved: Sequence[str]
) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """The column of each case value, the column of each metric, and all the columns in order."""
    taken = {*_LABELS, *reserved}

    def claim(names: Iterable[str], prefix: str) -> dict[str, str]:
        columns = {}
        for name in dict.fromkeys(names):
            column = name
            while column in taken:
                column = prefix + column
            taken.add(column)
            columns[name] = column
        return columns

    cases, metrics = claim(case_names, "case."), claim(metric_names, "metric.")
    order = ["check", *cases.values(), *_LABELS[1:4], *metrics.values(), *_LABELS[4:]]
    return cases, metrics, order


def _condition(name: str, wanted: Any, rows: Sequence[dict[str, Any]]) -> Callable[[Any], Any]:
    # A function can be a case's value too, and is then stored as its name.
    is_lambda = getattr(wanted, "__name__", "") == "<lambda>"
    if callable(wanted) and (is_lambda or not any(isinstance(row.get(name), str) for row in rows)):
        return lambda value: value is not None and wanted(value)
    several = isinstance(wanted, list | set | frozenset | range)
    if name in _LABELS and isinstance(wanted, tuple):  # elsewhere a tuple is one shape
        several = True
    options = [plain_case({name: each})[name] for each in (wanted if several else [wanted])]
    for option in options:
        require_label(name, option)
    if isinstance(wanted, list):
        options.append(plain_case({name: wanted})[name])  # a shape, written as a list
    allowed, has_nan = set(options), any(option != option for option in options)
    return lambda value: value in allowed or (has_nan and value != value)


def labels_of(result: Result) -> dict[str, Any]:
    return {name: getattr(result, name) for name in _LABELS}


def figures_of(result: Result) -> dict[str, float]:
    figures = {}
    for name, metric in result.metrics.items():
        figures[name] = metric.value
        if metric.interval:
            figures[f"{name}.low"], figures[f"{name}.high"] = metric.interval
    return figures
