"""The peak memory of `explore.history` on ten years of weekly runs.

It runs the default plan once, or takes the run's folder that is given as its argument, and stores
that run 520 times. `history` reads them in a new process.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PLAN = Path(__file__).resolve().parents[1] / "reports" / "weekly.yaml"
RUNS = 520
TARGET_BYTES = 2e9
MEASURED = f"""
import resource, sys, time, explore
frame = explore.history("decade")
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print(
    f"history() of {RUNS} runs, {{len(frame):,}} rows by {{len(frame.columns)}} columns: "
    f"{{peak / 1e9:.2f}} GB at its peak, in {{time.process_time():.0f}} s; the target is at most "
    f"{TARGET_BYTES / 1e9:g} GB: {{'met' if peak <= {TARGET_BYTES} else 'MISSED'}}"
)
"""

with tempfile.TemporaryDirectory() as scratch:
    if sys.argv[1:]:
        stored = Path(sys.argv[1], "run.json").absolute()
    else:
        command = [sys.executable, "-m", "explore", "run", "-f", PLAN]
        subprocess.run(command, cwd=scratch, capture_output=True, check=True)
        (stored,) = Path(scratch).glob("reports/runs/*/run.json")
    for week in range(RUNS):
        folder = Path(scratch, f"decade/runs/{week:03}")
        folder.mkdir(parents=True)
        (folder / "run.json").symlink_to(stored)
    subprocess.run([sys.executable, "-c", MEASURED], cwd=scratch, check=True)
