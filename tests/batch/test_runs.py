"""Real kernels, through the real command."""

import importlib.metadata
import json
import os
import random
import signal
import subprocess
import sys

import nbformat
import numpy as np
import pytest
import torch
from driving import (
    COMMAND,
    RECORD_ONE,
    explore,
    is_gone,
    newest_run,
    parameters,
    stored,
    wait_for,
    write_notebook,
)

NEVER = "open('reached', 'w')"
ENDINGS = {
    "raises": "def load(): raise KeyError('weights ' * 500_000)\nload()",
    "segfaults": "import ctypes\ndef poke(): ctypes.string_at(0)\npoke()",
    "exits": "import sys; sys.exit(0)",
    "quits": "import os; os._exit(0)",
    "leaves": "exit(3)",
    "hides": "get_ipython().run_cell_magic('capture', '', '1 / 0')",
    "clears": "import ipywidgets\nwith (out := ipywidgets.Output()): [][0]\nout.clear_output()",
    "spawns": "from threading import *\n(t := Thread(target=int, args='x')).start(); t.join()",
    "repeats": RECORD_ONE,
    "forgets": "import asyncio\nasync def load(): {}['bias']\nheld = asyncio.create_task(load())",
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One run of notebooks that end badly right after recording, and one that ends well."""
    folder = tmp_path_factory.mktemp("mixed")
    for name, ending in ENDINGS.items():
        after = "1" if name in ("repeats", "forgets") else NEVER
        write_notebook(folder / f"{name}.ipynb", "1", f"{RECORD_ONE}\n{ending}", after)
    isolated = (
        "import explore, os\nfrom IPython.display import clear_output\n"
        "def fn(n): return os.abort() if n else explore.compare(offset, 3)\n"
        "explore.record(explore.sweep(fn, explore.grid(n=[0, 1]), isolate=True)); clear_output()"
    )
    starts = (
        "import asyncio, explore; offset, go = 3, asyncio.Event()\n"
        "late = explore.Result('demo/late', {}, 'python', 'cpu', 'wrong')\n"
        "async def later(): await go.wait(); explore.record(late)\n"
        "async def fails(): 1 / 0\n"
        "task, failing = asyncio.create_task(later()), asyncio.create_task(fails())"
    )
    awaits = (
        "go.set(); await asyncio.gather(task, failing, return_exceptions=True)\n"
        "import weakref; (cancelled := asyncio.create_task(asyncio.sleep(99))).cancel()\n"
        "result = weakref.ref(await asyncio.create_task(asyncio.sleep(0, {1})))\n"
        "await asyncio.sleep(0); assert result() is None, 'the result of a task is kept'"
    )
    cells = starts, isolated, f"%%capture\n{RECORD_ONE}", awaits
    write_notebook(folder / "fine.ipynb", *cells)
    return folder, explore(folder, "run", *ENDINGS, "fine", "--jobs", 3)


def test_the_others_finish_and_the_exit_status_is_1(mixed):
    folder, done = mixed
    assert done.returncode == 1, done.stderr
    fine = stored(folder)["fine"]
    assert fine["status"] == "finished"
    assert [result["verdict"] for result in fine["results"]] == ["pass", "crash", "pass", "wrong"]
    assert not (folder / "reached").exists()
    assert "10 of 11 notebooks did not finish" in (folder / "reports/index.html").read_text()
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("name", "status", "why"),
    [
        ("raises", "error", "KeyError"),
        ("segfaults", "crash", "SIGSEGV"),
        ("exits", "error", "sys.exit(0)"),
        ("leaves", "error", "sys.exit(3)"),
        ("hides", "error", "ZeroDivisionError"),
        ("clears", "error", "IndexError"),
        ("spawns", "error", "ValueError"),
        ("quits", "crash", "exited with status 0"),
    ],
)
def test_a_failure_says_where_and_why_and_keeps_its_results(mixed, name, status, why):
    folder, _ = mixed
    entry = stored(folder)[name]
    assert (entry["status"], entry["failure"]["cell"]) == (status, 1)
    assert [result["check"] for result in entry["results"]] == ["demo/first"]
    page = (newest_run(folder) / f"{name}.html").read_text()
    for text in (why, "code cell 2", "The first part holds.", "Code cell 3 (not run)"):
        assert text in page
    executed = nbformat.read(newest_run(folder) / f"{name}.ipynb", 4)
    nbformat.validate(executed)
    states = [cell.metadata.papermill.status for cell in executed.cells]
    assert states == ["completed", "failed", "pending"]


def test_an_exception_of_4_mb_is_not_stored_whole(mixed):
    text = (newest_run(mixed[0]) / "raises.ipynb").read_text()
    assert len(text) < 500_000
    assert "characters are left out here" in text


def test_a_crash_names_the_function(mixed):
    assert "A cell, line 4 in poke" in stored(mixed[0])["segfaults"]["failure"]["stack"]


def test_a_duplicate_result_is_an_error(mixed):
    entry = stored(mixed[0])["repeats"]
    assert (entry["status"], len(entry["results"])) == ("error", 1)
    assert "recorded twice" in entry["failure"]["message"]


def test_a_task_that_raised_and_was_never_awaited_is_an_error(mixed):
    entry = stored(mixed[0])["forgets"]
    assert (entry["status"], len(entry["results"])) == ("error", 1)
    assert "KeyError: 'bias'" in entry["failure"]["message"]


@pytest.mark.slow
def test_a_hang_in_c_is_stopped_at_the_limit(tmp_path):
    hang = "import ctypes\ndef spin():\n    while True: ctypes.PyDLL(None).sleep(600)\nspin()"
    write_notebook(tmp_path / "n.ipynb", f"{RECORD_ONE}\n{hang}")
    assert explore(tmp_path, "run", "n", "--timeout", 8).returncode == 1
    entry = stored(tmp_path)["n"]
    assert (entry["status"], len(entry["results"])) == ("timeout", 1)
    assert "in spin" in entry["failure"]["stack"]


def test_a_users_own_notebook(tmp_path):
    """It has a colleague's kernel, a shadowing kernelspec, a local module and an awkward path."""
    spec = tmp_path / "jupyter/kernels/python3"
    spec.mkdir(parents=True)
    (spec / "kernel.json").write_text(json.dumps({"argv": ["false"], "language": "python"}))
    notebook = write_notebook(
        tmp_path / "my work {x}" / "étude #1.ipynb",
        parameters("fast: bool = True\nsizes: list[int] = [1]\nshape = (1, 2)\nseed = 5"),
        "import json, random, sys, helper; first = random.random(); import numpy, torch\n"
        "draws = [first, numpy.random.rand(), torch.rand(()).item()]\n"
        "seen = repr([fast, sizes, shape]), sys.executable, get_ipython().kernel.parent.transport\n"
        "open('seen.json', 'w').write(json.dumps([*seen, draws]))",
        kernelspec={"name": "conda-env-theirs", "display_name": "Theirs", "language": "python"},
    )
    (notebook.parent / "helper.py").touch()
    kept = {"jupyter": {"source_hidden": True}, "slideshow": {"slide_type": "skip"}}
    document = json.loads(notebook.read_text())
    document["cells"][1]["metadata"] = kept | {"collapsed": "an invalid value"}
    notebook.write_text(json.dumps(document))
    before = notebook.read_bytes()
    long_temporary = tmp_path / ("t" * 120)
    long_temporary.mkdir()
    variables = {"JUPYTER_PATH": str(tmp_path / "jupyter"), "TMPDIR": str(long_temporary)}
    settings = ["-p", "fast=false", "-p", "sizes=[4,8]", "-p", "shape=3,4", "--device", "cpu"]
    done = explore(tmp_path, "run", notebook, *settings, env=os.environ | variables)
    assert done.returncode == 0, done.stderr

    *seen, draws = json.loads((notebook.parent / "seen.json").read_text())
    assert seen == ["[False, [4, 8], (3, 4)]", sys.executable, "ipc"]
    from_torch = torch.rand((), generator=torch.Generator().manual_seed(5)).item()
    assert draws == [random.Random(5).random(), np.random.RandomState(5).rand(), from_torch]
    assert notebook.read_bytes() == before
    executed = nbformat.read(newest_run(tmp_path) / "étude_1.ipynb", 4)
    nbformat.validate(executed)
    assert {key: executed.cells[2].metadata[key] for key in kept} == kept
    entry = stored(tmp_path)["étude_1"]
    assert entry["parameters"] == {"fast": False, "sizes": [4, 8], "shape": [3, 4], "seed": 5}
    assert (entry["seed"], entry["device"]) == (5, "cpu")
    assert entry["versions"]["papermill"] == importlib.metadata.version("papermill")


def test_bad_input_exits_2_before_anything_starts(tmp_path):
    write_notebook(tmp_path / "n.ipynb", parameters("batch = 2"), NEVER)
    (tmp_path / "file").touch()
    for arguments, said in [
        (["-p", "bacth=4"], "Did you mean 'batch'"),
        (["-p", "batch=two"], "does not fit its type"),
        (["--device", "abacus"], "Present: "),
        (["--timeout", "nan"], "--timeout"),
        (["--out", "file/reports"], "Cannot write a run"),
    ]:
        done = explore(tmp_path, "run", "n", *arguments)
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "n.ipynb"]


def test_a_missing_toolchain_is_a_labelled_skip(tmp_path):
    write_notebook(tmp_path / "n.ipynb", NEVER, explore={"requires": ["no-such-kit"]})
    assert explore(tmp_path, "run", "n").returncode == 0
    assert "pip install no-such-kit" in (newest_run(tmp_path) / "n.html").read_text()
    assert "1 notebook was skipped" in (tmp_path / "reports/index.html").read_text()


STARTS_CHILDREN = (
    "import os, subprocess\n"
    "pids = [subprocess.Popen(['sleep', '600'], start_new_session=s).pid for s in (False, True)]\n"
    "pids.append(int(subprocess.check_output('setsid sleep 600 >&- & echo $!', shell=True)))\n"
    "with open('draft', 'w') as file: print(*pids, os.getpid(), os.getppid(), file=file)\n"
    "os.rename('draft', 'pids')"
)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None])
@pytest.mark.slow
def test_nothing_outlives_the_runner(tmp_path, number):
    hang = "\nimport ctypes\nwhile True: ctypes.PyDLL(None).sleep(600)" if number else ""
    write_notebook(tmp_path / "first.ipynb", RECORD_ONE)
    write_notebook(tmp_path / "second.ipynb", RECORD_ONE, STARTS_CHILDREN + hang)
    write_notebook(tmp_path / "third.ipynb", "1")
    with subprocess.Popen(
        [*COMMAND, "run", "first", "second", "third", "--jobs=1"], cwd=tmp_path
    ) as runner:
        wait_for((tmp_path / "pids").exists)
        if number:
            runner.send_signal(number)
    wait_for(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())), seconds=10)
    rest = {None: "finished", signal.SIGKILL: "pending"}.get(number, "interrupted")
    assert [entry["status"] for entry in stored(tmp_path).values()] == ["finished", rest, rest]
    if rest == "interrupted":
        assert runner.returncode == 1
        assert "The first part holds." in (newest_run(tmp_path) / "second.html").read_text()


@pytest.mark.parametrize("name", ["index.html", "summary.md", "runs.html"])
def test_somebody_elses_page_is_never_replaced(tmp_path, name):
    write_notebook(tmp_path / "n.ipynb", "open('ran', 'w')")
    (tmp_path / name).write_text("# My notes on explore")
    for command in (["run", "n.ipynb"], ["render"]):
        done = explore(tmp_path, *command, "--out", ".")
        assert (done.returncode, "was not written by explore" in done.stderr) == (2, True)
    assert {path.name for path in tmp_path.iterdir()} == {"n.ipynb", name}
    assert (tmp_path / name).read_text() == "# My notes on explore"


DISPLAYS = f"""
from IPython.display import HTML, SVG, clear_output
get_ipython().kernel.session.send.__globals__['DISPLAYED_CHARACTERS'] = 30_000  # for speed
for _ in range(3): display(HTML('x' * 11_000))
clear_output()
for _ in range(4): display(HTML('y' * 9_950))
{RECORD_ONE}
display(SVG('<svg xmlns="http://www.w3.org/2000/svg"/>'))
HTML('z' * 31_000)
"""


def test_a_flood_keeps_its_first_and_last_lines_and_its_records_and_figures(tmp_path):
    flood = "print('first')\nfor _ in range(50): print(('x' * 99 + '\\n') * 10_000)\nprint('last')"
    write_notebook(tmp_path / "n.ipynb", flood, "print('next')", DISPLAYS)
    assert explore(tmp_path, "run", "n.ipynb").returncode == 0
    *cells, displays = json.loads((newest_run(tmp_path) / "n.ipynb").read_text())["cells"]
    *kept, record, figure, note = displays["outputs"]
    assert [output["data"]["text/html"][0] for output in kept] == ["y"] * 3
    assert "The first part holds." in record["data"]["text/plain"]
    assert "image/svg+xml" in figure["data"]
    assert "Outputs left out: 3." in note["text"]
    text, following = ("".join(cell["outputs"][0]["text"]) for cell in cells)
    assert (text[:6], text[-5:], following) == ("first\n", "last\n", "next\n")
    assert len(text) < 1_100_000
    assert "characters are left out here" in text
