"""What the command line prints about notebooks and runs."""

import contextlib
import sys
from collections.abc import Sequence

from explore.batch.plans.notebooks import Notebook
from explore.batch.toolchains.environments import Cached
from explore.report.changes.summary import Summary
from explore.report.wording import day, printable
from explore.results import display
from explore.runs.store import Execution, Run
from explore.words import aligned, some


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not cost the run
        sys.stderr.write(f"{printable(text)}\n")


def announce(run: Run, execution: Execution, is_counted: bool = True) -> None:
    """Say that a notebook has started, or how it has ended."""
    ended = sum(each.status != "pending" for each in run.notebooks)
    line = f"[{ended}/{len(run.notebooks)}] " if is_counted else ""
    if execution.status == "pending":
        worker = execution.host.get("worker")
        say(f"{line}{execution.name}: running" + (f" on worker {worker}" if worker else ""))
        return
    line += f"{execution.name}: {execution.status}"
    if execution.seconds:
        line += f" after {execution.seconds:.0f} s ({display.counts_text(execution.results)})"
    answer = next(iter(execution.headlines), "")
    say(f"{line}\n  {execution.failure.message if execution.failure else answer}".rstrip())


def verdict(summary: Summary) -> str:
    reasons = [
        f"Not compared: {some(names, 5)}, because {why}"
        for why, names in summary.uncompared.items()
    ]
    return "\n".join(map(printable, [summary.verdict, *reasons, *summary.idle]))


def cached(entries: Sequence[Cached]) -> str:
    rows = [(e.label, f"{e.bytes / 2**20:,.0f} MiB", day(e.used), e.folder.name) for e in entries]
    return printable(aligned([("toolchain", "size", "last used", "folder"), *rows]))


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
