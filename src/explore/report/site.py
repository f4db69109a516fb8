"""Writing the reports folder. Every link is relative, so the folder can be moved or served."""

import fcntl
from collections.abc import Sequence
from pathlib import Path

from explore.batch import store
from explore.batch.store import Run
from explore.files import write_atomically
from explore.report import markdown, pages
from explore.report.baselines import Since
from explore.report.history import History, read_history
from explore.report.summary import Summary, summarize


def publish(run: Run, out: Path, since: Since = None) -> tuple[Summary, Path]:
    """Write one run's pages. It takes the front page, unless a newer run has got there."""
    history = read_history(out)
    summary = _write_run(run, history, since)
    _write_absent_pages(summary, out, history)
    with (out / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        newer = [other for other in read_history(out).runs if other.started > run.started]
        is_newest = not any((other.folder / "index.html").exists() for other in newer)
        if is_newest:
            _write_summary(summary, out, "")
    return summary, (out if is_newest else run.folder) / "index.html"


def render_all(out: Path, since: Since = None) -> tuple[int, Sequence[str]]:
    """Rebuild every page. Returns how many runs there were, and why any were passed over."""
    history = read_history(out)
    newest = history.newest(out)
    for digest in history.runs[:-1]:
        _write_run(store.load(digest.folder), history, None)
    publish(store.load(newest.folder), out, since)
    return len(history.runs), history.unreadable


def _write_run(run: Run, history: History, since: Since) -> Summary:
    for execution in run.notebooks:
        write_atomically(run.folder / f"{execution.name}.html", pages.notebook_page(run, execution))
    summary = summarize(run, history, since)
    _write_summary(summary, run.folder, "../../")
    return summary


def _write_absent_pages(summary: Summary, out: Path, history: History) -> None:
    """A run that was killed has no pages, and the summary may link to it."""
    for name in [*summary.baselines, *([summary.scheduled.run.id] if summary.scheduled else [])]:
        folder = out / "runs" / name
        if folder.is_dir() and not (folder / "index.html").exists():
            _write_run(store.load(folder), history, None)


def _write_summary(summary: Summary, folder: Path, root: str) -> None:
    write_atomically(folder / "summary.md", markdown.to_markdown(summary, root))
    write_atomically(folder / "index.html", pages.summary_page(summary, root))
