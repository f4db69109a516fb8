"""What the command line prints about notebooks and runs."""

import contextlib
import sys

from explore.batch.notebooks import Notebook
from explore.batch.store import Execution, Run
from explore.report.summary import Summary
from explore.report.words import printable, some
from explore.results import views


def announce(run: Run, execution: Execution) -> None:
    ended = sum(each.status != "pending" for each in run.notebooks)
    with contextlib.suppress(OSError):  # a closed terminal must not cost the run
        sys.stderr.write(f"[{ended}/{len(run.notebooks)}] {_progress_line(execution)}\n")


def _progress_line(execution: Execution) -> str:
    if execution.status == "pending":
        return f"{execution.name}: running"
    line = f"{execution.name}: {execution.status}"
    if execution.seconds:
        line += f" after {execution.seconds:.0f} s ({views.counts_text(execution.results)})"
    said = execution.failure.message if execution.failure else next(iter(execution.headlines), "")
    return printable(f"{line}\n  {said}".rstrip())


def verdict(summary: Summary) -> str:
    if not summary.uncompared:
        return summary.verdict
    return f"{summary.verdict}\nNot compared, as parameters changed: {some(summary.uncompared, 5)}"


def describe(notebook: Notebook) -> str:
    lines = [f"{notebook.name}: {notebook.title}"]
    if missing := notebook.missing:
        lines.append(f"  It would be skipped here. {missing}")
    rows = [
        (f"{p.name}: {p.kind_text} = {p.default_text}", p.help)
        for p in notebook.parameters.values()
    ]
    width = min(44, max((len(declaration) for declaration, _ in rows), default=0))
    lines += [f"  {declaration:<{width}}  {note}".rstrip() for declaration, note in rows]
    return printable("\n".join(lines if rows else [*lines, "  no parameters"]))
