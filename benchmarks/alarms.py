"""How often the speed rule cries wolf, and how often it catches a planted 30% slowdown.

Real runs of one notebook, each in its own kernel, and each compared with the run before it.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

from explore.batch import store
from explore.report.changes import changes_between
from explore.report.history import load_run

RUNS = 21
# The slowdown is real work, 13 calls in place of 10, and comes from a file: a parameter would
# make the runs unlike.
SOURCE = """
import json, numpy as np, explore

calls = int(open("calls").read())
x, m = np.random.rand(1_000_000), np.random.rand(200, 200)
words = [str(n) for n in range(5000)]
workloads = {
    "add": lambda: x + x, "exp": lambda: np.exp(x[:100_000]), "sort": lambda: np.sort(x[:50_000]),
    "sum": x.sum, "matmul": lambda: m @ m, "transpose": lambda: x.reshape(1000, -1).T.copy(),
    "json": lambda: json.dumps(words), "dict": lambda: {word: 1 for word in words},
}
def repeated(fn, times):
    def contestant():
        for _ in range(times):
            fn()
    return contestant
for name, fn in workloads.items():
    pair = {"copy": repeated(x.copy, 10), name: repeated(fn, calls)}
    explore.record(explore.race(pair, check=name))
"""


def run(folder: Path, calls: int) -> store.Execution:
    (folder / "calls").write_text(str(calls))
    command = [sys.executable, "-m", "explore", "run", "timings.ipynb"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return load_run(folder / "reports", None).notebooks[0]


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SOURCE)])
    nbformat.write(document, folder / "timings.ipynb")
    unchanged = [run(folder, 10) for _ in range(RUNS)]
    slowed = [run(folder, 13) for _ in range(RUNS // 4)]

races = len(unchanged[0].results) // 2
false = [c for pair in itertools.pairwise(unchanged) for c in changes_between(*pair)]
pairs = list(zip(unchanged[::4], slowed, strict=False))
caught = [c for pair in pairs for c in changes_between(*pair) if c.kind == "slower"]
for label, found, total, target, is_met in [
    ("False alarms", false, races * (RUNS - 1), "at most 1 in 100", lambda share: share <= 0.01),
    ("Slowdowns caught", caught, races * len(pairs), "9 in 10", lambda share: share >= 0.9),
]:
    met = "met" if is_met(len(found) / total) else "MISSED"
    print(f"{label}: {len(found)} of {total}; the target is {target}: {met}")
for change in false:
    print(f"  {change.result.check}: {change.how}")
