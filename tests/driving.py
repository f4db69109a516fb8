"""Driving the product as its user does: notebooks on disk, the command, and a browser."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil

from explore.running.calls import run_calls
from explore.running.processes import Isolation

COMMAND = [sys.executable, "-m", "explore"]
PYTHONPATH = os.environ.get("PYTHONPATH")
RECORD_ONE = (
    "import explore\n"
    "explore.record(explore.Result('demo/first', {'n': 1}, 'python', 'cpu', 'pass'), "
    "headline='The first part holds.')"
)


def markdown(source):
    return nbformat.v4.new_markdown_cell(source)


def parameters(source):
    return nbformat.v4.new_code_cell(source, metadata={"tags": ["parameters"]})


def write_notebook(path, *cells, **metadata):
    cells = [nbformat.v4.new_code_cell(c) if isinstance(c, str) else c for c in cells]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    return path


def explore(folder, *arguments, **options):
    """The command. It gets a new Python if it has `options` for `subprocess.run`, or a new path."""
    command = [*COMMAND, *map(str, arguments)]
    if options or os.environ.get("PYTHONPATH") != PYTHONPATH:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    return warm_python(folder, "import explore.__main__", *arguments)


def warm_python(folder, source, *arguments):
    """Like `python -c`, in a fork of a process that has imported what a run needs.

    Those imports take longer than the whole run of a small notebook.
    """

    def main():
        os.chdir(folder)
        sys.argv = ["-c", *map(str, arguments)]
        for descriptor, path in enumerate(streams, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        try:
            exec(source, {"__name__": "__main__"})
        except SystemExit as leaving:
            return leaving.code or 0
        return 0

    with tempfile.TemporaryDirectory(prefix="tests-") as scratch:
        streams = [Path(scratch, "stdout"), Path(scratch, "stderr")]
        preload = ["explore.cli", "explore.batch.runner", "explore.report.site"]
        outcome = isolated(main, preload=preload)
        status = {"returned": outcome.value, "error": 1}.get(outcome.ending, outcome.detail)
        return subprocess.CompletedProcess(arguments, status, *map(Path.read_text, streams))


def isolated(call, **isolation):
    """The outcome of one call in a process of its own."""
    return run_calls(None, [call], Isolation(**isolation))[0]


def newest_run(folder):
    return sorted((folder / "reports" / "runs").iterdir())[-1]


def stored(folder):
    """The newest run.json's notebooks by name, read as strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (newest_run(folder) / "run.json").read_text()
    return {entry["name"]: entry for entry in json.loads(text, parse_constant=refuse)["notebooks"]}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "still not so"
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_page(browser, path, width=1280, **options):
    """The page, and the list of everything else that it asks for. No such request is sent."""
    page = browser.new_page(viewport={"width": width, "height": 800}, **options)
    asked = []
    page.route("http*://**", lambda route: route.abort())
    page.on("request", lambda request: asked.append(request.url))
    page.goto(path.as_uri())
    asked.remove(path.as_uri())
    return page, asked


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > window.innerWidth")
