"""What a plan of 200 notebooks costs the runner, beside one of 20.

Each notebook runs in a real kernel and records 100 results. The CPU time is the runner's own,
without its kernels' and its imports'. The bytes are those of every file that it writes, each time.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

TARGET = 12
NOTEBOOK = """import explore
explore.record(explore.Result("demo/a", {"n": n}, "python", "cpu", "pass") for n in range(100))"""
# Every file that the runner writes is flushed to disk exactly once.
MEASURED = """
import atexit, json, os, time
import explore.batch.runner, explore.batch.plans.plan_file, explore.report.site
from explore.cli import main
sizes, fsync, start = [], os.fsync, time.process_time()
os.fsync = lambda file: sizes.append(os.fstat(file).st_size) or fsync(file)
atexit.register(lambda: print(json.dumps([time.process_time() - start, sum(sizes) / 1e6])))
main()
"""


def cost(notebooks: int) -> list[float]:
    """CPU seconds, and megabytes written."""
    with tempfile.TemporaryDirectory() as scratch:
        cells = [nbformat.v4.new_code_cell(NOTEBOOK)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), Path(scratch, "n.ipynb"))
        entries = [{"notebook": "n.ipynb", "name": f"n{index}"} for index in range(notebooks)]
        Path(scratch, "plan.yaml").write_text(json.dumps({"notebooks": entries}))
        command = [sys.executable, "-c", MEASURED, "run", "-f", "plan.yaml"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


for what, short, long in zip(("CPU seconds", "MB written"), cost(20), cost(200), strict=True):
    met = "met" if long / short <= TARGET else "MISSED"
    print(
        f"The runner's {what}: {short:,.1f} for 20 notebooks and {long:,.1f} for 200, "
        f"{long / short:.1f}x; the target is at most {TARGET}: {met}"
    )
