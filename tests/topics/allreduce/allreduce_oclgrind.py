"""The race detector against Oclgrind, with one barrier at a time deleted from OpenCL kernels.

    apt install oclgrind
    .venv/bin/python tests/topics/allreduce/allreduce_oclgrind.py [--every N]

Both must say the same of each variant: whether it has a race, and on which lines.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from explore import host
from explore.topics import allreduce


def variants(kernel):
    yield "no barrier deleted", kernel
    for number, barrier in enumerate(re.finditer(r"barrier\(\w+\);", kernel.source), 1):
        source = kernel.source[: barrier.start()] + kernel.source[barrier.end() :]
        yield f"barrier {number} deleted", replace(kernel, source=source)


def oclgrind_races(kernel):
    """The pairs of lines between which Oclgrind finds a race."""
    d1, d2, d3 = kernel.shape
    size = f"{d3} {d2} {d1}"
    arguments = f"<size={4 * d1 * d2 * d3} float fill=1>\n<size={4 * d1 * d2} float fill=0>\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(kernel.source)
        Path(folder, "k.sim").write_text(f"k.cl\nmain_kernel\n{size}\n{size}\n{arguments}")
        options = ["--data-races", "--uniform-writes", "--max-errors", "100000"]
        done = subprocess.run(
            ["oclgrind-kernel", *options, "--num-threads", "1", "k.sim"],
            cwd=folder,
            capture_output=True,
            text=True,
        )
    reports = re.split(r"(?m)^(?=\S.* data race at)", done.stderr)
    if done.returncode or reports[0].strip():
        sys.exit(f"Oclgrind failed on {kernel}:\n{done.stderr[:2000]}")
    return {frozenset(map(int, re.findall(r"At line (\d+)", report))) for report in reports[1:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--every", type=int, default=1, help="take every Nth of the 328 kernels")
    every = parser.parse_args().every
    if not shutil.which("oclgrind-kernel"):
        sys.exit("Oclgrind is not installed. On Debian or Ubuntu: apt install oclgrind")
    points = [(shape, op) for op in ("sum", "max") for shape in allreduce.SHAPES][::every]
    cases = [case for point in points for case in variants(allreduce.generate(*point, "opencl"))]
    tally = Counter()
    with ThreadPoolExecutor(host.cores()) as pool:
        theirs = pool.map(oclgrind_races, [kernel for _, kernel in cases])
        for (name, kernel), expected in zip(cases, theirs, strict=True):
            hazards = allreduce.simulate(kernel).hazards
            ours = {frozenset((hazard.line, hazard.other_line)) for hazard in hazards}
            tally["disagree" if ours != expected else "both race" if ours else "both clean"] += 1
            if ours != expected:
                print(f"{kernel}, {name}: ours {ours}, Oclgrind {expected}")
    print(f"{len(cases):,} variants of {len(points)} kernels: {dict(tally)}")
    return 1 if tally["disagree"] or not tally["both race"] else 0


if __name__ == "__main__":
    sys.exit(main())
