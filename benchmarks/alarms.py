"""How often the speed rule cries wolf, and how often it catches a planted 30% slowdown.

Real runs of one notebook, each in its own kernel, judged by the summary as they arrive. Each
workload races two baselines: another way of doing its job, and an unrelated memory copy, whose
ratio the summary should decline to judge. `python benchmarks/alarms.py RUNS` makes fewer runs.
"""

import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import nbformat

from explore.report.changes.history import History, is_timed, load_run
from explore.report.changes.summary import Summary

RUNS, SLOWED_EVERY = int(sys.argv[1]) if sys.argv[1:] else 26, 5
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
    "sort": (lambda: -np.sort(-few)[::-1], lambda: np.sort(few)),
    "sum": (lambda: square.sum(1).sum(), x.sum),
    "matmul": (lambda: np.tensordot(m, m, 1), lambda: m @ m),
    "transpose": (lambda: np.ascontiguousarray(square.T), lambda: square.T.copy()),
    "serialize": (lambda: repr(words).replace("'", chr(34)), lambda: json.dumps(words)),
    "dict": (lambda: dict.fromkeys(words, 1), lambda: {word: 1 for word in words}),
}
def repeated(fn, times):
    def contestant():
        for _ in range(times - 1):
            fn()
        return fn()
    return contestant
for job, (other_way, ours) in jobs.items():
    for check, baseline in {"the same job": other_way, "an unrelated copy": x.copy}.items():
        pair = {"baseline": repeated(baseline, 10), "ours": repeated(ours, calls)}
        explore.record(explore.race(pair, check=check, case={"job": job}))
"""


def tally(folder: Path, calls: int) -> Counter[str]:
    """Make one run, and count its ratios and their changes. A slowed run is not kept."""
    (folder / "calls").write_text(str(calls))
    command = [sys.executable, "-m", "explore", "run", "timings.ipynb"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    run = load_run(folder / "reports", None)
    lines = Summary(run, History(folder / "reports")).changes
    if calls != 10:
        shutil.rmtree(run.folder)
    ours = run.results.where(contestant="ours")
    return Counter(
        [line.label for line in lines for _ in line.results],
        ratios=len(ours),
        judged=sum(map(is_timed, ours)),
        retimed=sum("other_ratio" in result.metrics for result in ours),
    )


unchanged: Counter[str] = Counter()
slowed: Counter[str] = Counter()
with tempfile.TemporaryDirectory() as scratch:
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SOURCE)])
    nbformat.write(document, Path(scratch, "timings.ipynb"))
    tally(Path(scratch), 10)
    for number in range(2, RUNS + 1):
        unchanged += tally(Path(scratch), 10)
        if number % SLOWED_EVERY == 0:
            slowed += tally(Path(scratch), 13)
        print(f"Run {number}: {dict(unchanged)}; slowed {dict(slowed)}", file=sys.stderr)

is_quiet = unchanged["slower"] <= 0.01 * unchanged["ratios"]
is_keen = slowed["slower"] >= 0.9 * slowed["judged"] > 0
print(
    f"False alarms: {unchanged['slower']} in {unchanged['ratios']} ratios, of which "
    f"{unchanged['judged']} were judged, {unchanged['retimed']} timed again and "
    f"{unchanged['faster']} called faster; the target is 1 in 100: "
    f"{'met' if is_quiet else 'MISSED'}\n"
    f"Slowdowns caught: {slowed['slower']} of the {slowed['judged']} that were judged; "
    f"the target is 9 in 10: {'met' if is_keen else 'MISSED'}"
)
