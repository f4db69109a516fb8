"""How often the speed rule cries wolf, and how often it catches a planted 30% slowdown.

Real runs of one notebook, each in its own kernel, judged by the summary as they arrive. Each
workload races two baselines: another way of doing its job, and an unrelated memory copy.
"""

import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import nbformat

from explore.report.changes.history import load_run, read_history
from explore.report.changes.summary import summarize

RUNS, SLOWED_EVERY, WORKLOADS = 26, 5, 8
# The slowdown is real work, 13 calls in place of 10, and comes from a file: a parameter would
# make the runs unlike.
SOURCE = """
import json, numpy as np, explore

calls = int(open("calls").read())
x, m = np.random.rand(1_000_000), np.random.rand(200, 200)
square, few, words = x.reshape(1000, -1), x[:50_000], [str(n) for n in range(5000)]
jobs = {
    "double": (lambda: x * 2, lambda: x + x),
    "exp": (lambda: np.exp2(few * 1.442695), lambda: np.exp(few)),
    "sort": (lambda: -np.sort(-few), lambda: np.sort(few)),
    "sum": (lambda: square.sum(1).sum(), x.sum),
    "matmul": (lambda: np.tensordot(m, m, 1), lambda: m @ m),
    "transpose": (lambda: np.asfortranarray(square), lambda: square.T.copy()),
    "serialize": (lambda: repr(words), lambda: json.dumps(words)),
    "dict": (lambda: dict.fromkeys(words, 1), lambda: {word: 1 for word in words}),
}
def repeated(fn, times):
    def contestant():
        for _ in range(times):
            fn()
    return contestant
for job, (other_way, ours) in jobs.items():
    for check, baseline in {"the same job": other_way, "an unrelated copy": x.copy}.items():
        pair = {"baseline": repeated(baseline, 10), "ours": repeated(ours, calls)}
        explore.record(explore.race(pair, check=check, case={"job": job}))
"""


def alarms(folder: Path, calls: int) -> Counter[tuple[str, str]]:
    """Make one run, and count its changes by baseline and kind. A slowed run is not kept."""
    (folder / "calls").write_text(str(calls))
    command = [sys.executable, "-m", "explore", "run", "timings.ipynb"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    run = load_run(folder / "reports", None)
    lines = summarize(run, read_history(folder / "reports")).changes
    if calls != 10:
        shutil.rmtree(run.folder)
    return Counter((line.subject, line.label) for line in lines for _ in line.results)


false: Counter[tuple[str, str]] = Counter()
caught: Counter[tuple[str, str]] = Counter()
with tempfile.TemporaryDirectory() as scratch:
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SOURCE)])
    nbformat.write(document, Path(scratch, "timings.ipynb"))
    for number in range(1, RUNS + 1):
        false += alarms(Path(scratch), 10)
        if number % SLOWED_EVERY == 0:
            caught += alarms(Path(scratch), 13)

unchanged, slowed = WORKLOADS * (RUNS - 1), WORKLOADS * (RUNS // SLOWED_EVERY)
for baseline in ("the same job", "an unrelated copy"):
    slower, faster, found = (
        false[baseline, "slower"],
        false[baseline, "faster"],
        caught[baseline, "slower"],
    )
    print(
        f"Against {baseline}:\n"
        f"  false alarms {slower} of {unchanged}, and {faster} called faster; "
        f"the target is 1 in 100: {'met' if slower <= 0.01 * unchanged else 'MISSED'}\n"
        f"  slowdowns caught {found} of {slowed}; the target is 9 in 10: "
        f"{'met' if found >= 0.9 * slowed else 'MISSED'}"
    )
