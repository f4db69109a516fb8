"""A race-checked tree sum on the PTX simulator, beside Oclgrind with --data-races on the same
algorithm. Then the simulator's time and memory against those at a tenth of the size."""

import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import explore
from explore import cuda

THREADS, BLOCK = 262_144, 256
FASTER, LINEAR = 15, 12  # the second allows a fifth more than ten times
BODY = """
  partial[t] = x[block * 256 + t];
  BARRIER;
  for (int gap = 128; gap > 0; gap /= 2) {
    if (t < gap) partial[t] += partial[t + gap];
    BARRIER;
  }
  if (t == 0) sums[block] = partial[0];
}"""
CUDA = """__global__ void tree(const float* x, float* sums) {
  __shared__ float partial[256];
  const int t = threadIdx.x, block = blockIdx.x;""" + BODY.replace("BARRIER", "__syncthreads()")
OPENCL = """kernel void tree(global const float* x, global float* sums) {
  local float partial[256];
  const int t = get_local_id(0), block = get_group_id(0);
""" + BODY.replace("BARRIER", "barrier(CLK_LOCAL_MEM_FENCE)")


def simulate(threads: int = THREADS, kernel=None) -> None:
    """Like Oclgrind, this compiles the source too, unless it is given a kernel."""
    blocks = threads // BLOCK
    x, sums = np.ones(blocks * BLOCK, np.float32), np.zeros(blocks, np.float32)
    run = cuda.launch(kernel or cuda.compile(CUDA), x, sums, grid=blocks, block=BLOCK, device="cpu")
    if run.hazards or (sums != BLOCK).any():
        sys.exit(f"The simulator got the sum wrong: {run}")


def oclgrind() -> None:
    arrays = f"<size={4 * THREADS} float fill=1>\n<size={4 * THREADS // BLOCK} float fill=0 dump>"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(OPENCL)
        Path(folder, "k.sim").write_text(f"k.cl\ntree\n{THREADS} 1 1\n{BLOCK} 1 1\n{arrays}\n")
        command = ["oclgrind-kernel", "--data-races", "k.sim"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.stderr or done.stdout.count(f"= {BLOCK}\n") != THREADS // BLOCK:
        sys.exit(f"Oclgrind got the sum wrong: {done.stderr[:500]}")


def peak_memory(threads: int, kernel) -> int:
    tracemalloc.start()
    simulate(threads, kernel)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


if shutil.which("oclgrind-kernel"):
    ours, theirs = explore.race({"explore.cuda": simulate, "Oclgrind": oclgrind}, rounds=8)
    ratio = theirs.metrics["ratio"]
    print(f"explore.cuda {ours.metrics['time']}, Oclgrind {theirs.metrics['time']}")
    print(f"{ratio} times faster; the target is {FASTER}: {verdict(ratio.value >= FASTER)}")
else:
    print("Oclgrind is not installed, so it is not raced. On Debian: apt install oclgrind")

tree, tenth = cuda.compile(CUDA), THREADS // 10
sizes = {"a tenth": lambda: simulate(tenth, tree), "all": lambda: simulate(THREADS, tree)}
time = explore.race(sizes)[1].metrics["ratio"]
memory = peak_memory(THREADS, tree) / peak_memory(tenth, tree)
print(
    f"ten times the threads take {time} times as long and {memory:.1f} times the memory; "
    f"the target is at most {LINEAR}: {verdict(max(time.value, memory) <= LINEAR)}"
)
