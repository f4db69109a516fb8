"""A run's results as JSON or CSV."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from explore.batch.store import Execution, Run
from explore.results.collection import flatten


def to_json(run: Run) -> str:
    rows = [
        {"notebook": execution.name, **result.to_dict(), **_origin(execution)}
        for execution in run.notebooks
        for result in execution.results
    ]
    return json.dumps(rows, indent=1, allow_nan=False) + "\n"


def to_csv(notebooks: Sequence[Execution]) -> str:
    executions = [execution for execution in notebooks for _ in execution.results]
    results = [result for execution in notebooks for result in execution.results]
    columns, rows = flatten(results, reserved=["notebook", "host", "versions"])
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, ["notebook", *columns, "host", "versions"]))
    for execution, row in zip(executions, rows, strict=True):
        where = (execution.host.get("name"), execution.key_versions_text)
        writer.writerow(map(_as_text, [execution.name, *map(row.get, columns), *where]))
    return text.getvalue()


def _origin(execution: Execution) -> dict[str, Any]:
    return {"host": execution.host.get("name"), "versions": execution.key_versions}


def _as_text(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
