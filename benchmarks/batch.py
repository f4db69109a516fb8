"""`explore run` beside a shell loop of the papermill and nbconvert commands."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

from explore.batch.plans import notebooks

PLAN = Path(__file__).resolve().parents[1] / "reports" / "weekly.yaml"
LOOP = """for notebook; do
  papermill "$notebook" executed.ipynb && jupyter nbconvert --to html executed.ipynb || exit
done"""
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def seconds(folder: Path, *command: str | Path) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - start


def compare(
    label: str, folder: Path, paths: list[Path], ours: list[str | Path], target: float
) -> None:
    """Too slow for `race`: after one run that warms the caches, each side is timed once."""
    run = [sys.executable, "-m", "explore", "run", *ours]
    seconds(folder, *run)
    loop, batch = seconds(folder, "sh", "-c", LOOP, "sh", *paths), seconds(folder, *run)
    met = "met" if batch / loop <= target else "MISSED"
    print(
        f"{label}: {batch:.1f} s against {loop:.1f} s, {batch / loop:.2f}x; target {target}: {met}"
    )


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    trivial = [folder / f"trivial_{n}.ipynb" for n in range(10)]
    for path in trivial:
        cells = [nbformat.v4.new_code_cell("1 + 1")]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), path)
    compare("Ten trivial notebooks", folder, trivial, [*trivial], 0.35)
    compare("The default plan", folder, [*notebooks.shipped().values()], ["-f", PLAN], 0.65)
