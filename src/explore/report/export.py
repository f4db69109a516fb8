"""A run's results as JSON or CSV."""

import csv
import io
import json
from typing import Any

from explore.batch.store import Run
from explore.results.collection import flatten


def to_json(run: Run) -> str:
    rows = [
        {"notebook": execution.name, **result.to_dict()}
        for execution in run.notebooks
        for result in execution.results
    ]
    return json.dumps(rows, indent=1, allow_nan=False) + "\n"


def to_csv(run: Run) -> str:
    names = [execution.name for execution in run.notebooks for _ in execution.results]
    columns, rows = flatten(run.results, reserved=["notebook"])
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, ["notebook", *columns]))
    for name, row in zip(names, rows, strict=True):
        writer.writerow(map(_as_text, [name, *map(row.get, columns)]))
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
